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

# NVRTC has it built in, and nvcc does not.
_ASSERT_FAIL = """
#ifndef __CUDACC_RTC__
extern "C" __device__ void __assertfail(const void*, const void*, unsigned, const void*, size_t);
#endif
"""


def host_assertion(name: str, message: str) -> Kernel:
    """Raises a ValueError if it is given 0. Relax's own assertion needs Python at run time."""

    @T.prim_func(private=True, s_tir=True)
    def check(holds: T.int64) -> None:
        T.func_attr({"tirx.is_host_func": True, "tirx.is_scheduled": True})
        assert holds != 0, ("ValueError", [message])

    return check.with_attr("global_symbol", name)


def _required_on_cuda(holds: Value, error: str) -> Value:
    body = f'if (!a) __assertfail({json.dumps(error)}, "relax_blas", 0, "", 1); return true;'
    name = f"require_{zlib.crc32(error.encode()):08x}"
    return cuda_math.call(name, "bool", body, holds, declarations=_ASSERT_FAIL)


def assertion(holds: Value, target_kind: str, error: str) -> Statement:
    if target_kind == "cuda":
        return tirx.Evaluate(_required_on_cuda(holds, error))
    if target_kind == "rocm":
        trap = tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.trap"))
        return tirx.IfThenElse(tirx.Not(holds), trap, None)
    exception, message = map(tvm.ir.StringImm, error.split(": ", 1))
    return tirx.AssertStmt(holds, exception, [message])


def asserting_guards(kernel: Kernel, target_kind: str, error: str, *, of_stores: bool) -> Kernel:
    """Asserts the condition of each guarded store, or else of each stored `if_then_else`."""

    def asserted(holds: Value, guarded: Callable[[Value], Statement]) -> Statement:
        if target_kind == "cuda":  # TVM's scheduler takes a block of one statement.
            return guarded(_required_on_cuda(holds, error))
        return tirx.SeqStmt([assertion(holds, target_kind, error), guarded(holds)])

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
