"""Makes a kernel stop at a bad operand, such as an index out of range.

`Builder.compute` and `write_in_place` guard each such access and name its error, which is all that
stock TVM needs to be safe. Here the guard becomes an exception on the CPU, and a device-side
assertion on a GPU, as in torch: the host does not wait, and fails at its next synchronization.
"""

import json
import zlib
from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from ....ops.builder import ERROR_ATTRIBUTE
from ....ops.expressions import op_name
from ...rules import Rewrite
from . import cuda_functions as cuda
from .kernels import PRIMITIVES, device_kind

_CALLS = ("call_tir", "call_tir_inplace")
# From a guard's condition and a function that makes the guarded statement of a condition.
_Check = Callable[[Any, Callable[[Any], tirx.Stmt]], tirx.Stmt]


def checked(rewrite: Rewrite, result: relax.Expr | None) -> relax.Expr | None:
    """`result` from a kernel that raises its error, if it is from one that names an error."""
    if (view := rewrite.graph.call(result, "memory.view")) is not None:
        return rewrite.emit(relax.Call(view.op, [checked(rewrite, view.args[0]), *view.args[1:]]))
    call = rewrite.graph.call(result, *_CALLS)
    kernel = None if call is None else rewrite.blocks.get()[call.args[0]]
    if call is None or kernel is None or ERROR_ATTRIBUTE not in kernel.attrs:
        return result
    check = _check_for(device_kind(rewrite), str(kernel.attrs[ERROR_ATTRIBUTE]))

    def of_read(store: tirx.BufferStore) -> tirx.Stmt:
        if op_name(store.value) != "prim.if_then_else":
            return store
        condition, *branches = store.value.args
        return check(
            condition,
            lambda x: tirx.BufferStore(
                store.buffer, tirx.if_then_else(x, *branches), store.indices
            ),
        )

    def of_write(branch: tirx.IfThenElse) -> tirx.Stmt:
        return check(branch.condition, lambda x: tirx.IfThenElse(x, branch.then_case, None))

    reads = op_name(call) == "call_tir"
    change = (tirx.BufferStore, of_read) if reads else (tirx.IfThenElse, of_write)
    raising = kernel.with_body(tvm_ffi.structural_map(kernel.body, change))
    # A new kernel, as another call of the old one may run on another device.
    name = rewrite.blocks.add_func(raising.without_attr(ERROR_ATTRIBUTE), call.args[0].name_hint)
    return rewrite.emit(relax.Call(call.op, [name, *call.args[1:]], call.attrs, call.ty_args))


def without_unchecked(mod: tvm.IRModule) -> tvm.IRModule:
    """Drops the kernels that `checked` has replaced, which TVM would still compile."""
    unchecked = {name for name, kernel in mod.functions_items() if ERROR_ATTRIBUTE in kernel.attrs}
    for function in mod.functions.values() if unchecked else ():
        if isinstance(function, relax.Function):
            unchecked.difference_update(relax.analysis.all_global_vars(function))
    for name in unchecked:
        del mod[name]
    return mod


def _check_for(kind: str, error: str) -> _Check:
    if kind == "cuda":
        # It stays an expression, so that TVM still fuses the kernel with its neighbours.
        body = f'if (!a) __assertfail({json.dumps(error)}, "relax_blas", 0, "", 1); return true;'
        name = f"require_{zlib.crc32(error.encode()):08x}"
        return lambda holds, guarded: guarded(cuda.call(name, "bool", body, holds))

    def stop_unless(holds: Any) -> tirx.Stmt:
        if kind == "rocm":
            trap = tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.trap"))
            return tirx.IfThenElse(tirx.Not(holds), trap, None)
        exception, message = map(tvm.ir.StringImm, error.split(": ", 1))
        return tirx.AssertStmt(holds, exception, [message])

    return lambda holds, guarded: tirx.SeqStmt([stop_unless(holds), guarded(holds)])


@PRIMITIVES.on(*_CALLS)
def _imported_kernel(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    result = checked(rewrite, call)
    return None if result is call else result
