"""Convolutions of floats and of 8-bit integers, and pooling."""

import math
from collections.abc import Sequence
from typing import Any

from tvm import relax
from tvm.relax import op

from .... import tir
from ....ir.builder import Builder
from ....ir.integer_products import centered
from ....ir.queries import shape_of
from ....ir.shapes import Dimension, is_single, is_static, simplify
from ...common.padding import Pads, padded
from ...common.slicing import replaced
from ...errors import ModelError
from .casts import requantized, require_8_bits
from .registry import OnnxNode, converts, in_float32


class _Geometry:
    """The geometry of a sliding window, with one entry for each spatial axis."""

    def __init__(self, node: OnnxNode, kernel: Sequence[Dimension]) -> None:
        self.kernel = list(kernel)
        self.strides = list(node.attrs.get("strides") or [1] * len(kernel))
        self.dilations = list(node.attrs.get("dilations") or [1] * len(kernel))
        # The lengths that the dilated kernel spans.
        self.extents = [(n - 1) * d + 1 for n, d in zip(kernel, self.dilations, strict=True)]


def _auto_pad(node: OnnxNode) -> str:
    return node.choice("auto_pad", "", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER") or "NOTSET"


def _given_pads(node: OnnxNode) -> Pads:
    rank, given = node.x.ty.ndim - 2, node.attrs.get("pads")
    if not given or _auto_pad(node) != "NOTSET":
        return [(0, 0)] * rank
    return list(zip(given[:rank], given[rank:], strict=True))


def _split_padding(node: OnnxNode, total: Dimension) -> tuple[Dimension, Dimension]:
    """Splits the padding of an axis, which is 0 if `total` is negative, between its two ends."""
    total = simplify(tir.maximum(total, 0))
    less, more = simplify(total // 2), simplify(total - total // 2)
    return (less, more) if _auto_pad(node) == "SAME_UPPER" else (more, less)


def _pads(node: OnnxNode, window: _Geometry) -> Pads:
    """The padding of a convolution or a pool. The padded input must hold the window."""
    sizes, pads = shape_of(node.x)[2:], _given_pads(node)
    if _auto_pad(node).startswith("SAME"):
        axes = zip(sizes, window.extents, window.strides, strict=True)
        return [_split_padding(node, extent - 1 - (n - 1) % stride) for n, extent, stride in axes]
    for size, extent, pair in zip(sizes, window.extents, pads, strict=True):
        # With `ceil_mode` the last window may hang over the end.
        if not node.attrs.get("ceil_mode"):
            node.sizes.require_at_least(size, extent - sum(pair))
    return pads


def _flat(pads: Pads) -> list[Dimension]:
    """The pads in ONNX's and Relax's order: the start of every axis, then the ends."""
    return [pair[side] for side in (0, 1) for pair in pads]


def _per_channel(builder: Builder, vector: relax.Expr, rank: int) -> relax.Expr:
    return builder.reshape(vector, [1, math.prod(shape_of(vector)), *[1] * (rank - 2)])


def _with_bias(node: OnnxNode, result: relax.Expr, bias: relax.Expr | None) -> relax.Expr:
    if bias is None:
        return result
    bias = node.fitted(bias, shape_of(result)[1:2], "the bias")
    return node.builder.emit(op.add(result, _per_channel(node.builder, bias, result.ty.ndim)))


def _with_channels(node: OnnxNode, count: Dimension) -> relax.Expr:
    return node.fitted(node.x, replaced(shape_of(node.x), 1, count), "the input")


@converts("Conv")
def _conv(node: OnnxNode) -> relax.Expr:
    (weight, bias), groups = node.inputs[1:3], node.attrs.get("group", 1)
    x = _with_channels(node, shape_of(weight)[1] * groups)
    window = _Geometry(node, shape_of(weight)[2:])
    pads = _pads(node, window)
    if not is_static(_flat(pads)):  # Relax's convolutions take only static pads.
        x, pads = padded(node.builder, x, [(0, 0), (0, 0), *pads]), [(0, 0)] * len(pads)
    convolve = getattr(op.nn, f"conv{len(pads)}d")
    result = convolve(x, weight, window.strides, _flat(pads), window.dilations, groups)
    return _with_bias(node, node.builder.emit(result), bias)


@converts("ConvTranspose")
def _conv_transpose(node: OnnxNode) -> relax.Expr:
    weight, bias = node.inputs[1:3]
    x, window = _with_channels(node, shape_of(weight)[0]), _Geometry(node, shape_of(weight)[2:])
    rank, pads = len(window.kernel), _given_pads(node)
    extra = list(node.attrs.get("output_padding") or [0] * rank)
    axes = list(zip(shape_of(x)[2:], window.strides, window.extents, extra, strict=True))
    uncropped = [(size - 1) * stride + extent + more for size, stride, extent, more in axes]
    if wanted := list(node.attrs.get("output_shape", ()))[-rank:]:
        pads = [
            _split_padding(node, full - size) for full, size in zip(uncropped, wanted, strict=True)
        ]
        # A result that is to be larger than the uncropped one is extended at its end.
        for i, size in enumerate(wanted):
            extra[i] = simplify(extra[i] + tir.maximum(size - uncropped[i], 0))
    elif _auto_pad(node).startswith("SAME"):
        pads = [_split_padding(node, extent + more - stride) for _, stride, extent, more in axes]

    def convolve(widths: list[int], extra: list[int]) -> relax.Expr:
        function = getattr(op.nn, f"conv{rank}d_transpose")
        options = window.dilations, node.attrs.get("group", 1)
        return node.builder.emit(function(x, weight, window.strides, widths, extra, *options))

    is_native = is_static([*_flat(pads), *extra]) and all(map(int.__lt__, extra, window.strides))
    if is_native:
        result = convolve(_flat(pads), extra)
    else:
        crops = [(-a, more - b) for (a, b), more in zip(pads, extra, strict=True)]
        full = convolve([0] * 2 * rank, [0] * rank)
        result = padded(node.builder, full, [(0, 0), (0, 0), *crops])
        if wanted:
            result = node.builder.reshape(result, [*shape_of(result)[:2], *wanted])
    return _with_bias(node, result, bias)


def _integer_convolution(
    node: OnnxNode, weight: relax.Expr, x_zero: relax.Expr | None, weight_zero: relax.Expr | None
) -> relax.Expr:
    """Convolves x - x_zero with weight - weight_zero in int32. The padding is x_zero."""
    builder, groups = node.builder, node.attrs.get("group", 1)
    require_8_bits(node.x, weight)
    filters, channels, *kernel = shape_of(weight)
    x, rank = _with_channels(node, channels * groups), weight.ty.ndim
    x_zero = None if x_zero is None else node.sizes.reshaped(x_zero, [])
    weight_zero = _per_filter(node, weight_zero, filters, "w_zero_point")
    if weight_zero is not None:
        weight_zero = node.sizes.reshaped(weight_zero, [*shape_of(weight_zero), *[1] * (rank - 1)])
    window = _Geometry(node, kernel)
    pads = _pads(node, window)
    if not is_static(_flat(pads)):
        x = padded(builder, x, [(0, 0), (0, 0), *pads], fill=0 if x_zero is None else x_zero)
        pads = [(0, 0)] * len(pads)
    operands = centered(builder, x, x_zero), centered(builder, weight, weight_zero)
    convolve = getattr(op.nn, f"conv{len(pads)}d")
    return builder.emit(convolve(*operands, window.strides, _flat(pads), window.dilations, groups))


def _per_filter(node: OnnxNode, x: Any, filters: Dimension, name: str) -> relax.Expr | None:
    """A scale or a zero point of the weight, as a vector of one element or of one per filter."""
    if x is None:
        return None
    if is_single(shape_of(x)):
        return node.sizes.reshaped(x, [1])
    return node.fitted(x, [filters], name)


@converts("ConvInteger")
def _conv_integer(node: OnnxNode) -> relax.Expr:
    return _integer_convolution(node, *node.inputs[1:4])


@converts("QLinearConv")
def _quantized_conv(node: OnnxNode) -> relax.Expr:
    builder = node.builder
    x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, bias = node.inputs[1:9]
    result = _with_bias(node, _integer_convolution(node, weight, x_zero, weight_zero), bias)
    x_scale, scale, zero = (node.sizes.reshaped(x, []) for x in (x_scale, scale, zero))
    weight_scale = _per_filter(node, weight_scale, shape_of(weight)[0], "w_scale")
    # In this order, so that the factor is rounded as in onnxruntime.
    factor = _per_channel(builder, builder.emit(x_scale * weight_scale / scale), result.ty.ndim)
    return requantized(builder, result, factor, zero)


@converts("MaxPool", "AveragePool", "LpPool")
def _pool(node: OnnxNode) -> relax.Expr:
    """TVM's `auto_pad` ignores dilations and rounds the wrong way, so it gets explicit pads."""
    pads = _flat(_pads(node, _Geometry(node, node.attrs["kernel_shape"])))
    if not is_static(pads):
        raise ModelError("auto_pad with strides needs static sizes; fix the axes with `sizes`")
    node.attrs.update(pads=pads, auto_pad=b"NOTSET")
    node.attrs.get("storage_order")  # It affects only the indices, which are refused.
    return node.by_tvm(node.inputs) if node.name == "MaxPool" else in_float32(node)
