"""The host function that gives the random operators their keys."""

from tvm.script import tirx as T

from .kernels import Kernel


def host_entropy(name: str) -> Kernel:
    """Returns 31 bits from the operating system, which a symbolic size can hold."""

    @T.prim_func(private=True, s_tir=True)
    def draw() -> T.int64:
        T.func_attr({"tirx.is_host_func": True, "tirx.is_scheduled": True})
        word: T.let = T.tvm_stack_alloca("shape", 1)
        bits = T.decl_buffer((1,), "int64", data=word)
        status: T.let = T.call_extern("int32", "getentropy", word, T.uint64(8))
        assert status == 0, ("RuntimeError", ["the operating system gives no random numbers"])
        return bits[0] & T.int64(2**31 - 1)

    return draw.with_attr("global_symbol", name)
