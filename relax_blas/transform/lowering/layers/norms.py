"""Layer, RMS, group and instance norm, each as one kernel that computes in float32 or wider.

TVM's own refuse bfloat16 or float64, or take the variance as E[x^2] - E[x]^2, which cancels.
"""

import math
from typing import Any

from tvm import relax

from ....descriptions.expressions import load
from ....ir.queries import dtype_of, op_name, shape_of
from ...patterns import before_upcast, uniform_value
from ...rules import Rewrite
from .kernels import LAYERS, along_last_axes, has_rows, row_kernel


def _kernel(
    rewrite: Rewrite, call: relax.Call, x: relax.Expr, rank: int, weight: Any, bias: Any
) -> relax.Expr:
    """The call's norm over the last `rank` axes of `x`."""
    name = call.op.name.rpartition(".")[2]
    result = load(x).then(
        "rms_norm" if name == "rms_norm" else "layer_norm", value=call.attrs.epsilon
    )
    for op, operand in ("multiply", weight), ("add", bias):
        result = result if operand is None else result.then(op, load(operand))
    return row_kernel(rewrite, name, result.then("store", operand=dtype_of(call)), rank)


def _operands(rewrite: Rewrite, call: relax.Call) -> tuple[relax.Expr, Any, Any]:
    """The data, the weight and the bias. The last two are None where they have no effect."""
    x, weight, *bias = (before_upcast(rewrite, each) for each in call.args)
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

    def normalize(x: relax.Expr) -> relax.Expr:
        shape, split = shape_of(x), x.ty.ndim - len(pixels)
        rows = rewrite.reshape(x, [*shape[: split - 1], *grouped, math.prod(shape[split:])])
        return rewrite.reshape(_kernel(rewrite, call, rows, 2, weight, bias), shape)

    return along_last_axes(rewrite, x, [channel, *pixels], normalize)
