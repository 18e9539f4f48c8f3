"""Kernels that stop at a failed condition. An error reads as in "IndexError: the reason"."""

import json
import zlib
from collections.abc import Callable

import tvm
import tvm_ffi
from tvm import tirx
from tvm.script import tirx as T

from . import cuda_math
from .kernels import Kernel
from .statements import Statement
from .values import Value, kind_of


def host_assertion(name: str, message: str) -> Kernel:
    """Raises a ValueError if it is given 0. Relax's own assertion needs Python at run time."""

    @T.prim_func(private=True, s_tir=True)
    def check(holds: T.int64) -> None:
        T.func_attr({"tirx.is_host_func": True, "tirx.is_scheduled": True})
        assert holds != 0, ("ValueError", [message])

    return check.with_attr("global_symbol", name)


def asserting_guards(kernel: Kernel, target_kind: str, error: str, *, of_stores: bool) -> Kernel:
    """Asserts the condition of each guarded store, or else of each stored `if_then_else`."""

    def asserted(holds: Value, guarded: Callable[[Value], Statement]) -> Statement:
        if target_kind == "cuda":
            # It stays an expression, so that TVM still fuses the kernel with its neighbours.
            body = f'if (!a) __assertfail({json.dumps(error)}, "relax_blas", 0, "", 1);'
            name = f"require_{zlib.crc32(error.encode()):08x}"
            return guarded(cuda_math.call(name, "bool", f"{body} return true;", holds))
        if target_kind == "rocm":
            trap = tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.trap"))
            return tirx.SeqStmt([tirx.IfThenElse(tirx.Not(holds), trap, None), guarded(holds)])
        exception, message = map(tvm.ir.StringImm, error.split(": ", 1))
        return tirx.SeqStmt([tirx.AssertStmt(holds, exception, [message]), guarded(holds)])

    def of_value(store: Statement) -> Statement:
        if kind_of(store.value) != "if_then_else":
            return store
        condition, *values = store.value.args
        return asserted(
            condition,
            lambda x: tirx.BufferStore(store.buffer, tirx.if_then_else(x, *values), store.indices),
        )

    def of_store(branch: Statement) -> Statement:
        return asserted(branch.condition, lambda x: tirx.IfThenElse(x, branch.then_case, None))

    change = (tirx.IfThenElse, of_store) if of_stores else (tirx.BufferStore, of_value)
    return kernel.with_body(tvm_ffi.structural_map(kernel.body, change))
