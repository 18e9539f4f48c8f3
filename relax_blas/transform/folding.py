"""Folds what a convolution's result is scaled and shifted by, channel by channel, into it.

That is a batch norm, however it is spelled. TVM computes the new weight and bias once if they are
constants. The CPU's epilogue takes these steps as they are, and so does a half-precision GEMM's.
"""

import math

from tvm import relax

from ..descriptions.dtypes import HALF
from ..ir.convolution import CONVOLUTIONS, convolved, logical_axes
from ..ir.queries import compute_dtype, dtype_of, is_constant, op_name, shape_of
from .patterns import before_upcast, by_filter, is_real, keeps_shape
from .rules import Rewrite, Rules

FOLDS = Rules()
_STEPS = ("add", "subtract", "multiply", "divide")


@FOLDS.on(*_STEPS)
def _fold(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """At the last step of a chain."""
    if rewrite.target.kind.name != "cuda" or not (found := _chain(rewrite, call)):
        return None
    conv, steps = found
    user = rewrite.graph.consumer(rewrite.var)
    if op_name(user) in _STEPS and _chain(rewrite, user, call):
        return None
    weight, wide = before_upcast(rewrite, conv.args[1]), compute_dtype(dtype_of(call))
    _, order, result = logical_axes(conv) or []
    is_gemm = math.prod(shape_of(weight)[axis] for axis in order[2:]) == conv.attrs.groups == 1
    names = {op_name(step) for step in steps}
    is_absorbed = is_gemm and dtype_of(weight) in HALF and not is_constant(weight)
    if is_absorbed or names.isdisjoint(("multiply", "divide")):
        return None
    dtypes = {dtype_of(step) for step in steps if op_name(step) == "astype"} | {dtype_of(conv)}
    # The new weight is rounded, which is fair only if the graph rounds the sums as coarsely.
    if dtypes | {wide} != {dtype_of(weight), wide}:
        return None
    is_transposed = str(op_name(conv)).endswith("transpose")
    if is_transposed and conv.attrs.groups != 1:
        return None

    filters = shape_of(conv)[result[1]]
    along = [filters if axis == order[is_transposed] else 1 for axis in range(len(order))]
    scaled, bias = rewrite.cast(weight, wide), None
    for step in (step for step in steps if op_name(step) != "astype"):
        vector = rewrite.cast(by_filter(step, conv), wide)
        if op_name(step) in ("add", "subtract"):
            vector = vector if op_name(step) == "add" else relax.op.negative(vector)
            bias = rewrite.emit(vector if bias is None else bias + vector)
        else:
            scaled = rewrite.emit(relax.Call(step.op, [scaled, rewrite.reshape(vector, along)]))
            bias = bias if bias is None else rewrite.emit(relax.Call(step.op, [bias, vector]))

    def rounded(x: relax.Expr, dtype: str) -> relax.Expr:
        return rewrite.cast(rewrite.cast(x, dtype_of(weight)), dtype)

    weighted = rounded(scaled, dtype_of(conv.args[1]))
    sums = rewrite.emit(convolved(conv, conv.args[0], weighted, out_dtype=wide))
    total = sums if bias is None else rewrite.emit(sums + rounded(bias, wide))
    return rewrite.cast(total, dtype_of(call))


def _chain(
    rewrite: Rewrite, last: relax.Call, current: relax.Call | None = None
) -> tuple[relax.Call, list[relax.Call]] | None:
    """The convolution, and the casts and the steps by a vector of channels from it to `last`."""
    steps, call = list[relax.Call](), last
    while op_name(call) in (*_STEPS, "astype") and is_real(*call.args):
        steps.insert(0, call)
        x = next((x for x in call.args if keeps_shape(call, x)), None)
        if x is None or rewrite.graph.sole_user(x) is None:
            return None
        if op_name(call) in ("subtract", "divide") and not x.same_as(call.args[0]):
            return None
        call = current if x.same_as(rewrite.var) else rewrite.graph.value_of(x)
    if op_name(call) not in CONVOLUTIONS or not is_real(call, *call.args) or not logical_axes(call):
        return None
    by_channel = (by_filter(step, call) is not None for step in steps if op_name(step) != "astype")
    return (call, steps) if all(by_channel) else None
