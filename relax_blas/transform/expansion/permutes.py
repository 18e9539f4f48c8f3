"""Sinks the permute that ends an expansion through the operators that follow it.

It then no longer separates a matmul or a convolution from its epilogue, and may cancel with its
inverse.
"""

import math
from operator import attrgetter

from tvm import relax

from ...descriptions.activations import ACTIVATIONS
from ...ir.convolution import CONVOLUTIONS
from ...ir.queries import dtype_of, has_shape, is_tensor, op_name, permutation, shape_of
from ...ir.shapes import inverse_order, same_shape, same_size
from ...tir.scalars import FROM_LIBM
from ..patterns import before_upcast, keeps_shape, reduced_axes
from ..rules import Rewrite
from . import ragged_channels
from .table import EXPANSIONS

_STEPS = (
    *("astype", "clip", "add", "subtract", "multiply", "divide", "maximum", "minimum", "where"),
    *("sigmoid", "tanh", "erf", "exp", "negative", "greater", "less", "nn.leakyrelu"),
    *("abs", "log", "sqrt", "rsqrt", "power", "equal", "isnan", "round", "nn.softplus"),
    *("logical_and", "logical_or", "logical_not", "floor", "ceil", "sign", "sin", "cos"),
    *FROM_LIBM,
    *(f"nn.{name}" for name in ACTIVATIONS),
)
_POOLS = [f"nn.{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_avg") for rank in (1, 2, 3)]
_OPTIONS = (
    *("pool_size", "strides", "padding", "dilation"),
    *("ceil_mode", "count_include_pad", "output_size"),
    *("method", "coordinate_transformation_mode", "rounding_method"),
    *("cubic_alpha", "cubic_exclude", "extrapolation_value", "out_dtype"),
)


def _from_last(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def from_channels_last(rewrite: Rewrite, images: relax.Expr) -> relax.Expr:
    return rewrite.permute(images, _from_last(images.ty.ndim))


def images_before(rewrite: Rewrite, x: relax.Expr) -> relax.Expr | None:
    """The same with the channels last, if `x` is their trailing permute."""
    return _source(rewrite, x, _from_last(x.ty.ndim)) if x.ty.ndim > 2 else None


def _trailing_permute(rewrite: Rewrite, x: relax.Expr) -> relax.Call | None:
    """Also a model's own from images whose channels are last, where convolutions have those."""
    if (permute := rewrite.graph.call(x, "permute_dims")) is None:
        return None
    rank = permute.args[0].ty.ndim
    is_from_last = rank > 3 and permutation(permute) == _from_last(rank)
    is_own = is_from_last and rewrite.target.kind.name in ("cuda", "llvm")
    return permute if is_own or rewrite.graph.was_replaced(x) else None


@EXPANSIONS.on("permute_dims")
def _merge(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    if _trailing_permute(rewrite, call.args[0]) is None:
        return None
    return rewrite.permute(call.args[0], permutation(call))


@EXPANSIONS.on("permute_dims")
def _cancel_across_a_reshape(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """As where `flatten(2).transpose(1, 2)` makes tokens of images whose channels are last."""
    flat = rewrite.graph.call(call.args[0], "reshape")
    permute = None if flat is None else _trailing_permute(rewrite, flat.args[0])
    if permute is None or not has_shape(permute) or not has_shape(call):
        return None
    # The axes of the source that each axis of the reshape joins.
    left, joined = list(zip(permutation(permute), shape_of(permute), strict=True)), []
    for size in shape_of(call.args[0]):
        products = (math.prod(n for _, n in left[:count]) for count in range(len(left) + 1))
        count = next((i for i, product in enumerate(products) if same_size(product, size)), None)
        if count is None:
            return None
        joined.append([axis for axis, n in left[:count] if not same_size(n, 1)])
        del left[:count]
    order = [axis for own in permutation(call) for axis in joined[own]]
    return rewrite.reshape(permute.args[0], shape_of(call)) if order == sorted(order) else None


@EXPANSIONS.on("reshape")
def _images_of_tokens(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """`transpose(1, 2).reshape(...)` makes images of tokens, and their channels are last."""
    swap = rewrite.graph.call(call.args[0], "permute_dims")
    if swap is None or not has_shape(swap) or not has_shape(call) or call.ty.ndim < 4:
        return None
    batch, channels, *pixels = shape_of(call)
    if permutation(swap) != [0, 2, 1] or not same_shape(shape_of(swap)[:2], [batch, channels]):
        return None
    if not _feeds_convolution(rewrite, rewrite.var):
        return None
    return from_channels_last(rewrite, rewrite.reshape(swap.args[0], [batch, *pixels, channels]))


def _feeds_convolution(rewrite: Rewrite, var: relax.Var, depth: int = 8) -> bool:
    """Directly, or through operators that a permute sinks through."""
    users = [(x, op_name(rewrite.graph.values.get(x))) for x in rewrite.graph.users[var]]
    further = (x for x, name in users if depth and name in (*_STEPS, *_POOLS, "strided_slice"))
    return any(name in CONVOLUTIONS for _, name in users) or any(
        _feeds_convolution(rewrite, x, depth - 1) for x in further
    )


def _source(rewrite: Rewrite, x: relax.Expr, order: list[int]) -> relax.Expr | None:
    permute = _trailing_permute(rewrite, x)
    return permute.args[0] if permute is not None and permutation(permute) == order else None


@EXPANSIONS.on(*_STEPS)
def _sink(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    for x in call.args:
        if (permute := _trailing_permute(rewrite, x)) is None or not keeps_shape(call, x):
            continue
        order = permutation(permute)
        others = [
            y for y in call.args if not _is_small(y, order) and _source(rewrite, y, order) is None
        ]
        # One of them must be converted anyway, and the next convolution wants the channels last.
        is_residual = order == _from_last(len(order)) and all(keeps_shape(call, y) for y in others)
        if others and not (is_residual and _feeds_convolution(rewrite, rewrite.var)):
            continue
        users = {op_name(rewrite.graph.values.get(x)) for x in rewrite.graph.users[rewrite.var]}
        if op_name(call) == "astype" and dtype_of(call) == "float32" and users == {"reshape"}:
            return None  # The permute would end there, and move twice the bytes.
        narrow = before_upcast(rewrite, permute.args[0])
        if op_name(call) == "astype" and dtype_of(narrow) == dtype_of(call):
            return rewrite.permute(narrow, order)
        operands = [_before(rewrite, each, order) for each in call.args]
        return rewrite.permute(ragged_channels.elementwise(rewrite, call, operands), order)
    return None


def _is_small(x: relax.Expr, order: list[int]) -> bool:
    """Whether the permute leaves its elements in their order, as those of a vector."""
    if not has_shape(x):
        return not is_tensor(x)
    shape = [*[1] * len(order), *shape_of(x)][-len(order) :]
    varying = [axis for axis, size in zip(order, shape, strict=True) if not same_size(size, 1)]
    return varying == sorted(varying)


def _before(rewrite: Rewrite, x: relax.Expr, order: list[int]) -> relax.Expr:
    """What broadcasts to the permuted tensor, shaped for the tensor before that."""
    if (source := _source(rewrite, x, order)) is not None:
        return source
    if not is_tensor(x) or x.ty.ndim == 0:
        return x
    if not _is_small(x, order):
        return rewrite.permute(x, inverse_order(order))
    shape = [*[1] * len(order), *shape_of(x)][-len(order) :]
    return rewrite.reshape(x, [shape[axis] for axis in inverse_order(order)])


@EXPANSIONS.on(*_POOLS, "image.resize2d", "repeat", "mean", "sum")
def _sink_by_axes(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    if (permute := _trailing_permute(rewrite, call.args[0])) is None:
        return None
    x, order, attrs, name = permute.args[0], permutation(permute), call.attrs, str(op_name(call))
    if name in ("mean", "sum"):
        axes = [order[axis] for axis in reduced_axes(call)]
        result = rewrite.emit(getattr(relax.op, name)(x, sorted(axes), attrs.keepdims))
        kept = order if attrs.keepdims else [axis for axis in order if axis not in axes]
        return rewrite.permute(result, list(map(sorted(kept).index, kept)))
    if name == "repeat":
        if attrs.axis is None:
            return None
        narrow = before_upcast(rewrite, x)
        repeated = rewrite.emit(relax.op.repeat(narrow, attrs.repeats, order[int(attrs.axis)]))
        return rewrite.permute(rewrite.cast(repeated, dtype_of(x)), order)
    if attrs.layout != getattr(attrs, "out_layout", attrs.layout) or not attrs.layout.isupper():
        return None
    layout = "".join(attrs.layout[axis] for axis in inverse_order(order))
    if name == "image.resize2d":
        if layout not in ("NCHW", "NHWC") or "crop" in attrs.coordinate_transformation_mode:
            return None
    options = {key: getattr(attrs, key) for key in _OPTIONS if hasattr(attrs, key)}
    result = attrgetter(name)(relax.op)(x, *call.args[1:], **options, layout=layout)
    return rewrite.permute(rewrite.emit(result), order)


@EXPANSIONS.on("strided_slice")
def _sink_through_slice(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    x, axes, *bounds = call.args
    if (images := images_before(rewrite, x)) is None or not isinstance(axes, relax.Tuple):
        return None
    order = _from_last(images.ty.ndim)
    moved = [order[int(axis.value)] for axis in axes.fields]
    sliced = relax.op.strided_slice(
        images, moved, *bounds, assume_inbound=call.attrs.assume_inbound
    )
    return from_channels_last(rewrite, rewrite.emit(sliced))


@EXPANSIONS.on("nn.pad")
def _sink_through_padding(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    permute = _trailing_permute(rewrite, call.args[0])
    if permute is None or call.attrs.pad_mode != "constant":
        return None
    order, attrs = permutation(permute), call.attrs
    ends = [2 * axis + end for axis in inverse_order(order) for end in (0, 1)]
    widths = [attrs.pad_width[end] for end in ends]
    padded = relax.op.nn.pad(permute.args[0], widths, attrs.pad_mode, attrs.pad_value)
    return rewrite.permute(rewrite.emit(padded), order)


@EXPANSIONS.on("nn.group_norm", "nn.instance_norm")
def _sink_through_groups(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    if (images := images_before(rewrite, call.args[0])) is None:
        return None
    attrs, rank, channels = call.attrs, images.ty.ndim, shape_of(images)[-1]
    axes = [int(axis) % rank for axis in (attrs.channel_axis, *attrs.axes)]
    groups = getattr(attrs, "num_groups", channels)
    if axes != [*range(1, rank)] or not isinstance(groups, int):
        return None
    options = [*range(1, rank - 1)], attrs.epsilon, attrs.center, attrs.scale
    result = relax.op.nn.group_norm(images, *call.args[1:], groups, -1, *options)
    return from_channels_last(rewrite, rewrite.emit(result))


@EXPANSIONS.on("concat")
def _sink_through_concat(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    parts = rewrite.graph.value_of(call.args[0])
    if not isinstance(parts, relax.Tuple) or call.attrs.axis is None:
        return None
    if (first := _trailing_permute(rewrite, parts.fields[0])) is None:
        return None
    order = permutation(first)
    sources = [_source(rewrite, part, order) for part in parts.fields]
    if any(source is None for source in sources):
        return None
    return rewrite.permute(rewrite.emit(relax.op.concat(sources, order[call.attrs.axis])), order)
