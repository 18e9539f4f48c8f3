"""Makes a kernel stop at a bad operand, such as an index out of range.

`Builder.compute` and `write_in_place` guard each such access and name its error, which is all that
stock TVM needs to be safe. Here the guard becomes an exception on the CPU, and a device-side
assertion on a GPU, as in torch: the host does not wait, and fails at its next synchronization.
"""

import tvm
from tvm import relax

from .... import tir
from ....ir.builder import ERROR_ATTRIBUTE
from ....ir.queries import op_name
from ...rules import Rewrite, without_uncalled
from .kernels import PRIMITIVES, device_kind

_CALLS = ("call_tir", "call_tir_inplace")


def checked(rewrite: Rewrite, result: relax.Expr | None) -> relax.Expr | None:
    """If the kernel of `result` names an error, the result of a copy of it that raises that."""
    if (view := rewrite.graph.call(result, "memory.view")) is not None:
        return rewrite.emit(relax.Call(view.op, [checked(rewrite, view.args[0]), *view.args[1:]]))
    call = rewrite.graph.call(result, *_CALLS)
    raising = None if call is None else _raising_call(rewrite, call)
    return result if raising is None else rewrite.emit(raising)


@PRIMITIVES.on(*_CALLS)
def _raising_call(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """It is not emitted here: the alias of a write in place would keep it out of a router."""
    kernel = rewrite.blocks.get()[call.args[0]]
    if ERROR_ATTRIBUTE not in kernel.attrs:
        return None
    error, in_place = str(kernel.attrs[ERROR_ATTRIBUTE]), op_name(call) != "call_tir"
    raising = tir.asserting_guards(kernel, device_kind(rewrite), error, of_stores=in_place)
    # A new kernel, as another call of the old one may run on another device.
    name = rewrite.blocks.add_func(raising.without_attr(ERROR_ATTRIBUTE), call.args[0].name_hint)
    return relax.Call(call.op, [name, *call.args[1:]], call.attrs, call.ty_args)


def without_unchecked(mod: tvm.IRModule) -> tvm.IRModule:
    """Drops the kernels that `checked` has replaced, which TVM would still compile."""
    unchecked = {name for name, kernel in mod.functions_items() if ERROR_ATTRIBUTE in kernel.attrs}
    return without_uncalled(mod, unchecked)
