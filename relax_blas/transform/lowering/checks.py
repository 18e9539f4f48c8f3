"""Makes a kernel stop at a bad operand, such as an index out of range.

`Builder.compute` and `write_in_place` guard each such access and name its error, which is all that
stock TVM needs to be safe. Here the guard becomes an exception on the CPU, and a device-side
assertion on a GPU, as in torch: the host does not wait, and fails at its next synchronization.
A fusion does the same for the kernels that it takes, so this runs after fusing.
"""

import tvm
from tvm import relax

from ... import tir
from ...ir.builder import ERROR_ATTRIBUTE
from ...ir.queries import op_name
from ..rules import Rewrite, Rules, without_uncalled
from .primitives.kernels import device_kind

_CHECKS = Rules()


def raising(kernel: tir.Kernel, call: relax.Call, target_kind: str) -> tir.Kernel:
    """A copy of the kernel that raises its error, if it names one."""
    if ERROR_ATTRIBUTE not in kernel.attrs:
        return kernel
    error, in_place = str(kernel.attrs[ERROR_ATTRIBUTE]), op_name(call) != "call_tir"
    checked = tir.asserting_guards(kernel, target_kind, error, of_stores=in_place)
    return checked.without_attr(ERROR_ATTRIBUTE)


@_CHECKS.on("call_tir", "call_tir_inplace")
def _raising_call(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    kernel = rewrite.blocks.get()[call.args[0]]
    if ERROR_ATTRIBUTE not in kernel.attrs:
        return None
    # A new kernel, as another call of the old one may run on another device.
    checked = raising(kernel, call, device_kind(rewrite))
    name = rewrite.blocks.add_func(checked, call.args[0].name_hint)
    return relax.Call(call.op, [name, *call.args[1:]], call.attrs, call.ty_args)


def with_checks(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    unchecked = {name for name, kernel in mod.functions_items() if ERROR_ATTRIBUTE in kernel.attrs}
    return without_uncalled(_CHECKS.apply(mod, target), unchecked) if unchecked else mod
