"""`Resize` in all its versions, and `Upsample`, which it replaced."""

import math
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op

from .... import tir
from ....ir.builder import Builder
from ....ir.queries import as_index, dtype_of, is_empty, is_float, is_tensor, op_name, shape_of
from ....ir.shapes import Dimension, is_static, same_size, simplify
from ...common.slicing import replaced, window
from ...errors import ModelError
from ..sizes import constant
from .casts import saturating_cast
from .registry import OnnxNode, as_sizes, checked_axis, converts
from .sampling import CROP, ResizedAxis, ResizeOptions, Sampler

# The coordinate transformations that Relax's `resize2d` has too.
_COMMON_TRANSFORMS = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
_TRANSFORMS = (*_COMMON_TRANSFORMS, "half_pixel_symmetric", "tf_half_pixel_for_nn", CROP)
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


@converts("Resize", "Upsample")
def _resize(node: OnnxNode) -> relax.Expr:
    builder, x, options = node.builder, node.x, _options(node)
    axes = _axes(node, options)
    shape = shape_of(x)
    for each in axes:
        shape[each.axis] = each.size
        if not isinstance(each.source, int) or each.source == 0:
            is_readable = tir.any_of(as_index(each.source) > 0, as_index(each.size) <= 0)
            node.sizes.require(is_readable, f"{each.source} > 0")
    if is_empty(shape):
        return builder.empty(shape, node.dtype)
    if options.mode != "nearest":
        x = builder.upcast(x) if is_float(node.dtype) else builder.cast(x, "float32")
    if _is_bilinear(x, axes, options):
        size = relax.ShapeExpr([as_index(each) for each in shape[2:]])
        x = builder.emit(
            op.image.resize2d(x, size, coordinate_transformation_mode=options.transform)
        )
    else:
        outside = []
        for each in axes:
            x, is_outside = _resize_axis(builder, x, each, options)
            outside += [] if is_outside is None else [is_outside]
        if outside:
            value = builder.tensor(options.outside_value, dtype_of(x))
            x = builder.emit(op.where(reduce(op.logical_or, outside), value, x))
    if dtype_of(x) != node.dtype and not is_float(node.dtype):
        return saturating_cast(builder, x, node.dtype)
    return builder.cast(x, node.dtype)


def _options(node: OnnxNode) -> ResizeOptions:
    mode = node.choice("mode", "nearest", "linear", "cubic")
    if node.opset < 11 or node.name == "Upsample":
        return ResizeOptions(mode, "asymmetric", None)
    return ResizeOptions(
        mode,
        node.choice("coordinate_transformation_mode", *_TRANSFORMS),
        node.choice("nearest_mode", *_ROUNDINGS),
        node.attrs.get("cubic_coeff_a", -0.75),
        bool(node.attrs.get("exclude_outside")),
        node.attrs.get("extrapolation_value", 0),
    )


def _axes(node: OnnxNode, options: ResizeOptions) -> list[ResizedAxis]:
    """The axes that change."""
    builder, shape = node.builder, shape_of(node.x)
    listed = [checked_axis(axis, len(shape)) for axis in node.attrs.get("axes", range(len(shape)))]
    # An empty tensor stands for an absent one.
    roi, scales, sizes = (
        None if x is None or is_empty(shape_of(x)) else x for x in node.inputs[1:4]
    )
    if options.rounding is None:  # Before opset 11 the scales are an attribute, or input 1.
        given = node.attrs.get("scales")
        roi, scales = None, roi if given is None else relax.const(np.float32(given))
    if (scales is None) == (sizes is None):
        raise ModelError("it needs either scales or sizes")
    sources, policy = [shape[axis] for axis in listed], node.attrs.get("keep_aspect_ratio_policy")
    if scales is not None:
        factors = _entries(node, node.fitted(scales, [len(listed)], "scales"))
        lengths = [_scaled(node, *pair) for pair in zip(sources, factors, strict=True)]
    else:
        factors = [None] * len(listed)
        lengths = _entries(node, node.fitted(sizes, [len(listed)], "sizes"))
    lengths = _as_dimensions(node, lengths)
    if sizes is not None and policy not in (None, b"stretch"):
        if not is_static([*sources, *lengths]):
            raise ModelError("keep_aspect_ratio_policy needs static sizes")
        ratios = np.array(lengths, "float32") / np.array(sources, "float32")
        ratio = {b"not_larger": ratios.min(), b"not_smaller": ratios.max()}[policy]
        factors = [float(ratio)] * len(listed)
        lengths = [math.floor(ratio * np.float32(source) + 0.5) for source in sources]

    regions: list[Any] = [None] * len(listed)
    if options.transform == CROP:
        roi = relax.const(np.repeat([0, 1], len(listed))) if roi is None else roi
        ends = _entries(node, node.fitted(builder.cast(roi, "float32"), [2 * len(listed)], "roi"))
        pairs = zip(ends, ends[len(listed) :], strict=False)
        regions = [
            None if _are(pair, 0, 1) and same_size(a, b) else pair
            for pair, a, b in zip(pairs, sources, lengths, strict=True)
        ]
    axes = map(ResizedAxis, listed, sources, lengths, factors, regions)
    return [each for each in axes if each.region is not None or each.factor != 1]


def _are(values: Any, *numbers: float) -> bool:
    return all(isinstance(x, float) and x == n for x, n in zip(values, numbers, strict=True))


def _entries(node: OnnxNode, x: relax.Expr) -> list[Any]:
    """The elements of a vector: numbers or symbolic sizes where known, and else scalar tensors.

    Exporters concatenate constants for the batch and the channels with the rest. Looking at the
    parts shows that those two axes do not change.
    """
    builder, value = node.builder, constant(x)
    if (value := node.sizes.value(x) if value is None else value) is not None:
        return value.tolist()
    definition = builder.blocks.lookup_binding(x)
    if op_name(definition) == "concat" and isinstance(definition.args[0], relax.Tuple):
        return [entry for part in definition.args[0].fields for entry in _entries(node, part)]
    return [builder.reshape(window(builder, x, 0, i, 1, 1), []) for i in range(*shape_of(x))]


def _scaled(node: OnnxNode, source: Dimension, scale: Any) -> Any:
    """floor(source * scale) with the product in float32, as a size or as a scalar tensor."""
    if isinstance(scale, float):
        if not scale > 0:
            raise ModelError(f"its scales must be positive, and one is {scale}")
        if isinstance(source, int):
            return int(np.float32(source) * np.float32(scale))
        if (ratio := Fraction(scale)).denominator <= 16:  # Such a product is not rounded.
            return simplify(source * ratio.numerator // ratio.denominator)
    factors = (node.builder.tensor(each, "float32") for each in (source, scale))
    return node.builder.cast(node.builder.emit(op.multiply(*factors)), "int64")


def _as_dimensions(node: OnnxNode, lengths: list[Any]) -> list[Dimension]:
    """The lengths as sizes. Those that are tensors are read together, so a GPU syncs once."""
    unknown = [x for x in lengths if is_tensor(x)]
    for length in (x for x in lengths if not is_tensor(x)):
        node.sizes.require_at_least(length, 0)
    if not unknown:
        return lengths
    read = iter(node.sizes.read(as_sizes(node, node.builder.emit(op.stack(unknown)))))
    return [next(read) if is_tensor(x) else x for x in lengths]


def _is_bilinear(x: relax.Expr, axes: list[ResizedAxis], options: ResizeOptions) -> bool:
    """Whether Relax's `resize2d` computes the same. The lowering pass has fast kernels for it."""
    if x.ty.ndim != 4 or options.mode != "linear" or options.transform not in _COMMON_TRANSFORMS:
        return False
    # With `align_corners`, TVM divides by zero for a result of one pixel.
    is_plain = all(each.axis >= 2 and each.is_scaled_by_sizes for each in axes)
    sizes = [*shape_of(x)[2:], *(each.size for each in axes)]
    return bool(axes) and is_plain and not any(same_size(size, 1) for size in sizes)


def _resize_axis(
    builder: Builder, x: relax.Expr, axis: ResizedAxis, options: ResizeOptions
) -> tuple[relax.Expr, relax.Expr | None]:
    """Resizes one axis. For `CROP` it also gives a mask of the results that lie outside `x`."""
    if options.mode == "nearest" and axis.factor and _repeats_pixels(options):
        return builder.emit(op.repeat(x, axis.factor, axis.axis)), None
    sampler = Sampler(builder, axis, options)
    shape = replaced([1] * x.ty.ndim, axis.axis, axis.size)

    def read(pixels: Any) -> relax.Expr:
        return builder.emit(op.take(x, sampler.indices(pixels), axis.axis, mode="clip"))

    is_outside = None
    if options.transform == CROP:
        is_outside = sampler.tensor(sampler.is_outside(sampler.at), "bool", shape)
    if options.mode == "nearest":
        return read(sampler.nearest()), is_outside
    terms = (read(i) * sampler.tensor(weight, dtype_of(x), shape) for i, weight in sampler.taps())
    return builder.emit(reduce(op.add, terms)), is_outside


def _repeats_pixels(options: ResizeOptions) -> bool:
    """Whether a nearest-neighbour enlargement by a whole factor repeats each pixel equally."""
    if options.transform == "asymmetric":
        return options.rounding in (None, "floor")
    return options.transform == "half_pixel" and str(options.rounding).startswith("round")
