"""Layer, RMS, group and instance norm, each as one kernel that computes in float32 or wider.

TVM's own refuse bfloat16 or float64, or take the variance as E[x^2] - E[x]^2, which cancels.
"""

import math
from typing import Any

from tvm import relax

from .... import tir
from ....descriptions.dtypes import HALF
from ....ops.builder import read_broadcast
from ....ops.expressions import as_index, dtype_of, op_name, shape_of, widened
from ....ops.shapes import is_single
from ...patterns import uniform_value, unwidened
from ...rules import Rewrite
from .rows import along_last_axes, has_rows, reduce_rows, sum_dtype
from .table import LAYERS


def _kernel(
    rewrite: Rewrite, call: relax.Call, x: relax.Expr, rank: int, weight: Any, bias: Any
) -> relax.Expr:
    """The call's norm over the last `rank` axes of `x`."""
    name, dtype = call.op.name.rpartition(".")[2], dtype_of(call)
    centre, wide, summed = name != "rms_norm", widened(dtype), sum_dtype(rewrite, x, rank)
    # Shifting a row by its first element keeps a large mean from costing the variance its digits.
    shifts = centre and dtype_of(x) not in HALF and not is_single(shape_of(x)[-rank:])

    def kernel(x: tir.Tensor, weight: tir.Tensor | None, bias: tir.Tensor | None) -> tir.Tensor:
        count = math.prod(x.shape[-rank:], start=as_index(1)).astype(summed)

        def load(row: Any, column: Any) -> Any:
            value = x(*row, *column).astype(wide)
            return value - x(*row, *[0] * rank) if shifts else value

        def total(name: str, term: Any) -> tir.Tensor:
            return reduce_rows(name, "sum", x, rank, lambda row, k: term(row, k).astype(summed))

        sums = total("total", load) if centre else None

        def deviation(row: Any, column: Any) -> Any:
            value = load(row, column)
            return value if sums is None else value - (sums(*row) / count).astype(wide)

        squares = total("squares", lambda row, k: deviation(row, k) * deviation(row, k))

        def element(*index: Any) -> Any:
            row, column = index[:-rank], index[-rank:]
            variance = (squares(*row) / count).astype(wide)
            factor = tir.intrinsic("rsqrt", variance + tir.const(call.attrs.epsilon, wide))
            value = deviation(row, column) * factor
            if weight is not None:
                value *= read_broadcast(weight, index).astype(wide)
            if bias is not None:
                value += read_broadcast(bias, index).astype(wide)
            return value.astype(dtype)

        return tir.compute(name, x.shape, element)

    return rewrite.kernel(name, kernel, x, weight, bias)


def _operands(rewrite: Rewrite, call: relax.Call) -> tuple[relax.Expr, Any, Any]:
    """The data, the weight and the bias. The last two are None where they have no effect."""
    x, weight, *bias = (unwidened(rewrite, each) for each in call.args)
    is_rms = op_name(call) == "nn.rms_norm"
    scales = (is_rms or call.attrs.scale) and uniform_value(rewrite, weight) != 1
    return x, weight if scales else None, bias[0] if not is_rms and call.attrs.center else None


@LAYERS.on("nn.layer_norm", "nn.rms_norm")
def lower_norm(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    if not has_rows(*call.args) or not (axes := call.attrs.axes):
        return None
    x, weight, bias = _operands(rewrite, call)
    return along_last_axes(
        rewrite, x, axes, lambda rows: _kernel(rewrite, call, rows, len(axes), weight, bias)
    )


@LAYERS.on("nn.group_norm", "nn.instance_norm")
def _per_group(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    if not has_rows(*call.args):
        return None
    x, *parameters = _operands(rewrite, call)
    channel, *pixels = (int(a) % x.ty.ndim for a in (call.attrs.channel_axis, *call.attrs.axes))
    if channel in pixels:
        return None
    channels = shape_of(x)[channel]
    groups = call.attrs.num_groups if op_name(call) == "nn.group_norm" else channels
    grouped = [groups, 1 if groups is channels else channels // groups]
    weight, bias = (p if p is None else rewrite.reshape(p, [*grouped, 1]) for p in parameters)

    def normalise(x: relax.Expr) -> relax.Expr:
        shape, split = shape_of(x), x.ty.ndim - len(pixels)
        rows = rewrite.reshape(x, [*shape[: split - 1], *grouped, math.prod(shape[split:])])
        return rewrite.reshape(_kernel(rewrite, call, rows, 2, weight, bias), shape)

    return along_last_axes(rewrite, x, [channel, *pixels], normalise)
