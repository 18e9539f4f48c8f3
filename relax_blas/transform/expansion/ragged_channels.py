"""Widens channels that are last to a multiple of 8, for a convolution in half precision.

cuDNN would otherwise do that itself, with a copy each of the images, the filters and the result.
Here the slice that narrows the result sinks through the epilogue, and joins the next convolution's
padding in one fusion. They may not cancel: where an image is infinite, extra channels hold NaN.
"""

import math

from tvm import relax

from ...descriptions.dtypes import HALF
from ...ir.queries import dtype_of, has_shape, is_tensor, op_name, shape_of
from ...ir.shapes import Dimension, is_static, same_shape, same_size
from ..patterns import before_upcast, by_filter, is_real, operand
from ..rules import Rewrite
from .convolution import ALIGNMENT


def widened(
    rewrite: Rewrite, call: relax.Call, x: relax.Expr, weight: relax.Expr, channel_axis: int
) -> tuple[relax.Expr, relax.Expr]:
    """The operands of `call`, whose channels are last. Its result has them at `channel_axis`."""
    filters, *_, channels = shape_of(weight)
    # cuDNN has kernels of its own for the few channels of a stem.
    if same_size(shape_of(x)[-1], channels) and channels > ALIGNMENT // 2:
        x, weight = (rewrite.pad_to_multiple(each, -1, ALIGNMENT) for each in (x, weight))
    # cuDNN must fuse the rounding. The slice sinks past that only behind a permute, and only if
    # it cannot be broadcast.
    is_permuted = channel_axis != call.ty.ndim - 1
    may_sink = is_permuted and filters > 1 and _is_rounded_next(rewrite, call)
    if dtype_of(call) in HALF or may_sink:
        weight = rewrite.pad_to_multiple(weight, 0, ALIGNMENT)
    return x, weight


def _is_rounded_next(rewrite: Rewrite, conv: relax.Call) -> bool:
    """Whether at most a bias lies between the convolution and a cast to half precision."""
    var = rewrite.var
    if op_name(add := rewrite.graph.consumer(var)) == "add" and is_real(*add.args):
        if by_filter(add, conv) is None:
            return False
        var = rewrite.graph.sole_user(var)
    cast = rewrite.graph.consumer(var)
    return op_name(cast) == "astype" and dtype_of(cast) in HALF


def narrowed(rewrite: Rewrite, x: relax.Expr, channels: Dimension) -> relax.Expr:
    if same_size(shape_of(x)[-1], channels):
        return x
    last = x.ty.ndim - 1
    return rewrite.emit(relax.op.strided_slice(x, [last], [0], [channels], assume_inbound=True))


def elementwise(rewrite: Rewrite, call: relax.Call, operands: list[relax.Expr]) -> relax.Expr:
    """`call` on `operands`, and before their slices if that widens no more than a vector."""
    sources = [_wide_source(rewrite, x) for x in operands]
    sliced = next((x for x, y in zip(operands, sources, strict=True) if y is not None), None)
    others = (x for x, y in zip(operands, sources, strict=True) if y is None)
    are_small = all(_is_uniform(x) or _is_vector(x) for x in others)
    # A slice after an upcast would hide from the next convolution that its operand is half.
    is_upcast = op_name(call) == "astype" and dtype_of(call) not in HALF
    if sliced is None or not are_small or is_upcast or not is_real(call):
        return rewrite.emit(relax.Call(call.op, operands, call.attrs))
    wide = [
        y if y is not None else x if _is_uniform(x) else _widened_vector(rewrite, x)
        for x, y in zip(operands, sources, strict=True)
    ]
    result = rewrite.emit(relax.Call(call.op, wide, call.attrs))
    return narrowed(rewrite, result, shape_of(sliced)[-1])


def _widened_vector(rewrite: Rewrite, x: relax.Expr) -> relax.Expr:
    """Before its upcast, as cuDNN fuses only a bias of the images' dtype."""
    source = x
    while (inner := operand(rewrite, source, "reshape")) is not None:
        source = inner
    narrow = rewrite.reshape(before_upcast(rewrite, source), shape_of(x))
    return rewrite.cast(rewrite.pad_to_multiple(narrow, -1, ALIGNMENT), dtype_of(x))


def _is_uniform(x: relax.Expr) -> bool:
    """Along the channels."""
    return not is_tensor(x) or (has_shape(x) and same_size(math.prod(shape_of(x)[-1:]), 1))


def _is_vector(x: relax.Expr) -> bool:
    return is_real(x) and is_static(shape_of(x)) and math.prod(shape_of(x)[:-1]) == 1


def _wide_source(rewrite: Rewrite, x: relax.Expr) -> relax.Expr | None:
    """What `narrowed` has made `x` from."""
    call = rewrite.graph.call(x, "strided_slice")
    if call is None or len(call.args) != 4 or not is_real(x, call.args[0]):
        return None
    (wide, _, starts, _), (*pixels, channels) = call.args, shape_of(x)
    if not isinstance(channels, int) or channels < 2 or not isinstance(starts, relax.Tuple):
        return None
    is_from_zero = all(same_size(start, 0) for start in starts.fields)
    is_aligned = same_shape(shape_of(wide), [*pixels, channels + -channels % ALIGNMENT])
    return wide if is_from_zero and is_aligned and channels % ALIGNMENT else None
