"""Convolutions of floats and of 8-bit integers, and pooling."""

import math
from dataclasses import dataclass
from typing import Any

from tvm import relax
from tvm.relax import op

from .... import tir
from ....ops.builder import Builder
from ....ops.expressions import dtype_of, shape_of
from ....ops.integer_products import integer_product
from ....ops.shapes import Dimension, is_single, simplify
from ...common.slicing import replaced
from ...errors import ModelError
from ..sizes import is_static
from .casts import saturated
from .registry import OnnxNode, converts, in_float32
from .slicing import padded

# The pads before and after each spatial axis.
Margins = list[tuple[Dimension, Dimension]]


@dataclass(frozen=True)
class _Window:
    """The geometry of a sliding window, with one entry for each spatial axis."""

    kernel: list[Dimension]
    strides: list[int]
    dilations: list[int]

    @staticmethod
    def of(node: OnnxNode, kernel: Any) -> "_Window":
        ones = [1] * len(kernel)
        strides, dilations = (list(node.attrs.get(key) or ones) for key in ("strides", "dilations"))
        return _Window(list(kernel), strides, dilations)

    @property
    def extents(self) -> list[Dimension]:
        """The lengths that the dilated kernel spans."""
        return [(n - 1) * gap + 1 for n, gap in zip(self.kernel, self.dilations, strict=True)]


def _auto_pad(node: OnnxNode) -> str:
    mode = node.attrs.get("auto_pad", b"").decode() or "NOTSET"
    if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ModelError(f"auto_pad={mode} is not supported")
    return mode


def _given_margins(node: OnnxNode) -> Margins:
    rank, pads = node.x.ty.ndim - 2, node.attrs.get("pads")
    if not pads or _auto_pad(node) != "NOTSET":
        return [(0, 0)] * rank
    return list(zip(pads[:rank], pads[rank:], strict=True))


def _halves(node: OnnxNode, total: Dimension) -> tuple[Dimension, Dimension]:
    """Splits the padding of an axis, which is 0 if `total` is negative, between its two ends."""
    total = simplify(tir.maximum(total, 0))
    less, more = simplify(total // 2), simplify(total - total // 2)
    return (less, more) if _auto_pad(node) == "SAME_UPPER" else (more, less)


def _margins(node: OnnxNode, window: _Window) -> Margins:
    """The padding of a convolution or a pool. The padded input must hold the window."""
    sizes, margins = shape_of(node.x)[2:], _given_margins(node)
    if _auto_pad(node).startswith("SAME"):
        axes = zip(sizes, window.extents, window.strides, strict=True)
        return [_halves(node, extent - 1 - (n - 1) % stride) for n, extent, stride in axes]
    for size, extent, pair in zip(sizes, window.extents, margins, strict=True):
        # With `ceil_mode` the last window may hang over the end.
        if not node.attrs.get("ceil_mode"):
            node.sizes.require(size >= extent - sum(pair), f"{size} >= {extent - sum(pair)}")
    return margins


def _flat(margins: Margins) -> list[Dimension]:
    """In ONNX's and Relax's order: all the pads before, then all those after."""
    return [pair[side] for side in (0, 1) for pair in margins]


def _per_channel(builder: Builder, vector: relax.Expr, rank: int) -> relax.Expr:
    return builder.reshape(vector, [1, math.prod(shape_of(vector)), *[1] * (rank - 2)])


def _with_bias(node: OnnxNode, result: relax.Expr, bias: relax.Expr | None) -> relax.Expr:
    if bias is None:
        return result
    bias = node.fitted(bias, shape_of(result)[1:2], "the bias")
    return node.builder.emit(op.add(result, _per_channel(node.builder, bias, result.ty.ndim)))


def _with_channels(node: OnnxNode, count: Dimension) -> relax.Expr:
    return node.fitted(node.x, replaced(shape_of(node.x), 1, count), "the input")


def _convolve(node: OnnxNode, x: relax.Expr, weight: relax.Expr) -> relax.Expr:
    window, groups = _Window.of(node, shape_of(weight)[2:]), node.attrs.get("group", 1)
    margins = _margins(node, window)
    if not is_static(_flat(margins)):  # Relax's convolutions take only static pads.
        x, margins = padded(node.builder, x, [(0, 0), (0, 0), *margins]), [(0, 0)] * len(margins)
    convolve = getattr(op.nn, f"conv{len(margins)}d")
    return node.builder.emit(
        convolve(x, weight, window.strides, _flat(margins), window.dilations, groups)
    )


@converts("Conv")
def _conv(node: OnnxNode) -> relax.Expr:
    weight, bias = node.inputs[1:3]
    x = _with_channels(node, shape_of(weight)[1] * node.attrs.get("group", 1))
    return _with_bias(node, _convolve(node, x, weight), bias)


@converts("ConvTranspose")
def _conv_transpose(node: OnnxNode) -> relax.Expr:
    weight, bias = node.inputs[1:3]
    x, window = _with_channels(node, shape_of(weight)[0]), _Window.of(node, shape_of(weight)[2:])
    rank, margins = len(window.kernel), _given_margins(node)
    extra = list(node.attrs.get("output_padding") or [0] * rank)
    axes = list(zip(shape_of(x)[2:], window.strides, window.extents, extra, strict=True))
    uncropped = [(size - 1) * stride + extent + more for size, stride, extent, more in axes]
    if wanted := list(node.attrs.get("output_shape", ()))[-rank:]:
        margins = [_halves(node, full - size) for full, size in zip(uncropped, wanted, strict=True)]
        # A result that is to be larger than the uncropped one is extended at its end.
        for i, size in enumerate(wanted):
            extra[i] = simplify(extra[i] + tir.maximum(size - uncropped[i], 0))
    elif _auto_pad(node).startswith("SAME"):
        margins = [_halves(node, extent + more - stride) for _, stride, extent, more in axes]

    def convolve(pads: list[int], extra: list[int]) -> relax.Expr:
        function = getattr(op.nn, f"conv{rank}d_transpose")
        options = window.dilations, node.attrs.get("group", 1)
        return node.builder.emit(function(x, weight, window.strides, pads, extra, *options))

    is_native = is_static([*_flat(margins), *extra]) and all(map(int.__lt__, extra, window.strides))
    if is_native:
        result = convolve(_flat(margins), extra)
    else:
        crops = [(-a, more - b) for (a, b), more in zip(margins, extra, strict=True)]
        full = convolve([0] * 2 * rank, [0] * rank)
        result = padded(node.builder, full, [(0, 0), (0, 0), *crops])
        if wanted:
            result = node.builder.reshape(result, [*shape_of(result)[:2], *wanted])
    return _with_bias(node, result, bias)


def _integer_convolution(
    node: OnnxNode, weight: relax.Expr, x_zero: relax.Expr | None, weight_zero: relax.Expr | None
) -> relax.Expr:
    """The exact int32 sums of (x - x_zero) * (weight - weight_zero). Padding adds nothing."""
    builder, groups = node.builder, node.attrs.get("group", 1)
    if not {node.dtype, dtype_of(weight)} <= {"int8", "uint8"}:
        raise ModelError("its operands must be int8 or uint8")
    filters, channels, *kernel = shape_of(weight)
    x, rank = _with_channels(node, channels * groups), weight.ty.ndim
    x_zero = None if x_zero is None else node.sizes.reshaped(x_zero, [])
    weight_zero = _for_filters(node, weight_zero, filters, "w_zero_point")
    window = _Window.of(node, kernel)
    margins = [(0, 0), (0, 0), *_margins(node, window)]
    rows = _im2col(
        builder, padded(builder, x, margins, fill=0 if x_zero is None else x_zero), window
    )
    *windows, length = shape_of(rows)
    if groups == 1:
        columns = builder.transpose(builder.reshape(weight, [filters, length]))
        sums = integer_product(builder, rows, columns, x_zero, weight_zero)
    else:  # The GEMMs of small groups would be too small.
        rows, weight = (builder.cast(each, "int32") for each in (rows, weight))
        if x_zero is not None:
            rows = builder.emit(rows - builder.cast(x_zero, "int32"))
        if weight_zero is not None:
            column = builder.reshape(weight_zero, [*shape_of(weight_zero), *[1] * (rank - 1)])
            weight = builder.emit(weight - builder.cast(column, "int32"))
        rows = builder.reshape(rows, [*windows, groups, 1, length // groups])
        weight = builder.reshape(weight, [groups, filters // groups, length // groups])
        sums = builder.reshape(builder.emit(op.sum(rows * weight, -1)), [*windows, filters])
    return builder.permute(sums, [0, -1, *range(1, rank - 1)])


def _for_filters(node: OnnxNode, x: Any, filters: Dimension, name: str) -> relax.Expr | None:
    """A scale or a zero point of the weight, as a vector of one element or of one per filter."""
    if x is None:
        return None
    return (
        node.sizes.reshaped(x, [1]) if is_single(shape_of(x)) else node.fitted(x, [filters], name)
    )


def _im2col(builder: Builder, x: relax.Expr, window: _Window) -> relax.Expr:
    """From [batch, channels, *pixels] to [batch, *windows, channels * kernel elements]."""
    (batch, channels, *sizes), rank = shape_of(x), len(window.kernel)
    axes = zip(sizes, window.extents, window.strides, strict=True)
    grid = [simplify((size - extent) // stride + 1) for size, extent, stride in axes]

    def element(index: list[Any], x: Any) -> Any:
        starts, channel, taps = index[1 : 1 + rank], index[1 + rank], index[2 + rank :]
        axes = zip(starts, window.strides, taps, window.dilations, strict=True)
        return x(index[0], channel, *(at * stride + tap * gap for at, stride, tap, gap in axes))

    patches = builder.compute("im2col", [batch, *grid, channels, *window.kernel], element, x)
    return builder.reshape(patches, [batch, *grid, channels * math.prod(window.kernel)])


@converts("ConvInteger")
def _conv_integer(node: OnnxNode) -> relax.Expr:
    return _integer_convolution(node, *node.inputs[1:4])


@converts("QLinearConv")
def _quantized_conv(node: OnnxNode) -> relax.Expr:
    builder = node.builder
    x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, bias = node.inputs[1:9]
    sums = _with_bias(node, _integer_convolution(node, weight, x_zero, weight_zero), bias)
    x_scale, scale, origin = (node.sizes.reshaped(x, []) for x in (x_scale, scale, zero))
    weight_scale = _for_filters(node, weight_scale, shape_of(weight)[0], "w_scale")
    # In this order, so that the factor is rounded as in onnxruntime.
    factor = _per_channel(builder, builder.emit(x_scale * weight_scale / scale), sums.ty.ndim)
    levels = op.round(builder.cast(sums, "float32") * factor)
    return saturated(builder, levels + builder.cast(origin, "float32"), dtype_of(zero))


@converts("MaxPool", "AveragePool", "LpPool")
def _pool(node: OnnxNode) -> relax.Expr:
    """TVM's `auto_pad` ignores dilations and rounds the wrong way, so it gets explicit pads."""
    pads = _flat(_margins(node, _Window.of(node, node.attrs["kernel_shape"])))
    if not is_static(pads):
        raise ModelError("auto_pad with strides needs static sizes; fix the axes with `sizes`")
    node.attrs.update(pads=pads, auto_pad=b"NOTSET")
    node.attrs.get("storage_order")  # It bears only on the indices, which are refused.
    return node.by_tvm(node.inputs) if node.name == "MaxPool" else in_float32(node)
