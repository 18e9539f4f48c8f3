"""The kernel of a call, without a change to its module."""

from typing import Any

import tvm
from tvm import relax

from .. import tir
from ..ir.queries import has_shape, is_tensor, op_name

_CALLS = ("call_tir", "call_tir_inplace")


def legalized(
    mod: tvm.IRModule, call: relax.Expr, legalize: Any = None
) -> tuple[tir.Kernel, relax.Call] | None:
    """With the call of it. For an operator it is what `legalize` makes, or TVM, if that is one."""
    if op_name(call) in _CALLS:
        return (mod[call.args[0]], call) if isinstance(call.args[0], relax.GlobalVar) else None
    if not isinstance(getattr(call, "op", None), tvm.ir.Op):
        return None
    legalize = legalize or call.op.get_attr("FLegalize")
    arguments = (y for x in call.args for y in getattr(x, "fields", [x]))
    if not legalize or not all(has_shape(x) for x in arguments if is_tensor(x)):
        return None
    blocks = relax.BlockBuilder()
    blocks._begin_binding_block()
    try:
        result = blocks.normalize(legalize(blocks, call))
    finally:
        emitted = blocks._end_block().bindings
    is_one = op_name(result) == "call_tir" and not emitted
    return (blocks.get()[result.args[0]], result) if is_one else None
