"""Matmuls with quantized operands."""

import math

from tvm import relax

from ....descriptions.dtypes import E2M1
from ....ir.gathering import gather
from ....ir.integer_products import centered
from ....ir.queries import dtype_of, is_float, shape_of
from ....ir.shapes import ceil_div, is_single
from ....ops.quantized import decode_fp4, dequantize_weight, unpack_nibbles
from ...common.slicing import window
from ...errors import ModelError
from ..nibbles import DOMAIN, UNPACK
from .casts import requantized, require_8_bits
from .registry import OnnxNode, converts


@converts(f"{DOMAIN}.{UNPACK}")
def _unpack(node: OnnxNode) -> relax.Expr:
    builder, code, shape = node.builder, node.attrs["code"].decode(), node.attrs.get("shape", [])
    nibbles = builder.emit(unpack_nibbles(node.x, signed=code == "int4"))
    nibbles = builder.reshape(window(builder, nibbles, 1, 0, math.prod(shape), 1), list(shape))
    return builder.emit(decode_fp4(nibbles)) if code == E2M1 else nibbles


@converts("com.microsoft.MatMulNBits")
def _matmul_n_bits(node: OnnxNode) -> relax.Expr:
    builder, attrs, (a, codes, scale, zero, groups, bias) = (
        node.builder,
        node.attrs,
        node.inputs[:6],
    )
    n, k, bits, block = attrs["N"], attrs["K"], attrs.get("bits", 4), attrs["block_size"]
    attrs.get("accuracy_level")  # It permits a lower precision, and never asks for one.
    if bits not in (4, 8):
        raise ModelError(f"bits={bits} is not supported")
    blocks = ceil_div(k, block)

    def by_row(x: relax.Expr, columns: int, name: str) -> relax.Expr:
        if math.prod(shape_of(x)) != n * columns:
            raise ModelError(f"{name} has the shape {shape_of(x)}, but must have {[n, columns]}")
        return builder.reshape(x, [n, columns])

    def unpacked(x: relax.Expr, count: int) -> relax.Expr:
        return window(builder, builder.emit(unpack_nibbles(x)) if bits == 4 else x, 1, 0, count, 1)

    codes, scale = by_row(codes, blocks * block * bits // 8, "B"), by_row(scale, blocks, "scales")
    if zero is None:
        zero = 2 ** (bits - 1)
    elif is_float(dtype_of(zero)):
        zero = by_row(zero, blocks, "zero_points")
    else:
        zero = unpacked(by_row(zero, ceil_div(blocks * bits, 8), "zero_points"), blocks)
    if groups is not None:  # `g_idx` gives the group of each column, as with GPTQ's act-order.
        scale, zero = (
            x
            if isinstance(x, int)
            else gather(builder, x, groups, [n, k], lambda i, at: [i[0], at(i[1])], wrap=False)
            for x in (scale, zero)
        )
    size = block if groups is None else 1
    weight = dequantize_weight(unpacked(codes, k), scale, zero, group_size=size, dtype=node.dtype)
    a = node.fitted(a, [*shape_of(a)[:-1], k], "A")
    product = builder.matmul(a, builder.transpose(builder.emit(weight)), bias)
    return builder.cast(product, node.dtype)


def _per_axis(node: OnnxNode, parameter: relax.Expr | None, is_left: bool) -> relax.Expr | None:
    """Shapes a vector of scales or zero points to broadcast by A's rows, or by B's columns."""
    if parameter is None or parameter.ty.ndim != 1:
        return parameter
    (size,) = shape = shape_of(parameter)
    return node.builder.reshape(parameter, [] if is_single(shape) else [size, 1][: 1 + is_left])


def _integer_matmul(node: OnnxNode, *operands: relax.Expr | None) -> relax.Expr:
    a, b, a_zero, b_zero = operands
    require_8_bits(a, b)
    zeros = _per_axis(node, a_zero, True), _per_axis(node, b_zero, False)
    left, right = (centered(node.builder, *pair) for pair in zip((a, b), zeros, strict=True))
    return node.builder.emit(relax.op.matmul(left, right, "int32"))


@converts("MatMulInteger")
def _matmul_integer(node: OnnxNode) -> relax.Expr:
    return _integer_matmul(node, *node.inputs[:4])


@converts("QLinearMatMul")
def _quantized_matmul(node: OnnxNode) -> relax.Expr:
    builder, (a, a_scale, a_zero, b, b_scale, b_zero, scale, zero) = node.builder, node.inputs
    scales = zip((a_scale, b_scale, scale), (True, False, True), strict=True)
    left, right, result = (builder.cast(_per_axis(node, *x), "float32") for x in scales)
    accumulators = _integer_matmul(node, a, b, a_zero, b_zero)
    return requantized(builder, accumulators, left * right / result, _per_axis(node, zero, True))
