"""Constants, casts and quantization."""

import ml_dtypes
import numpy as np
from tvm import relax
from tvm.relax import op

from ....descriptions.dtypes import FP8, itemsize, largest
from ....ir.builder import Builder
from ....ir.fp8_codes import reinterpret, saturate
from ....ir.queries import compute_dtype, dtype_of, is_float, shape_of
from ....ir.shapes import same_size
from ...common.slicing import replaced, window
from ...errors import ModelError
from ..protos import dtype_named
from ..sizes import constant
from .registry import OnnxNode, converts

_LITERALS = {
    "value_float": "float32",
    "value_floats": "float32",
    "value_int": "int64",
    "value_ints": "int64",
}


@converts("Constant")
def _constant(node: OnnxNode) -> relax.Expr:
    for key, dtype in _LITERALS.items():
        if key in node.attrs:
            return relax.const(np.array(node.attrs[key], dtype), dtype)
    if "value" not in node.attrs:
        raise ModelError("strings and sparse tensors are not supported")
    return node.by_tvm([])


@converts("Cast", "CastLike")
def _cast(node: OnnxNode) -> relax.Expr:
    dtype = dtype_named(node.attrs["to"]) if node.name == "Cast" else dtype_of(node.inputs[1])
    if dtype.startswith("float8") and dtype not in (*FP8, node.dtype):
        raise ModelError(f"a cast to {dtype} is not supported")
    saturates, value = node.attrs.get("saturate", 1) or dtype not in FP8, constant(node.x)
    if not saturates:
        return _overflowing_cast(node.builder, node.x, dtype)
    if value is None or dtype == node.dtype:
        return node.builder.cast(node.x, dtype)
    if is_float(node.dtype):
        value = value.astype("float64")
    with np.errstate(all="ignore"):
        if dtype in FP8:
            return relax.const(np.asarray(saturate(value.astype("float64"), dtype)), dtype)
        return relax.const(value.astype(dtype), dtype)


def _overflowing_cast(builder: Builder, x: relax.Expr, dtype: str) -> relax.Expr:
    """To FP8. What would round beyond the largest value becomes infinite, or else NaN."""
    x, top = builder.cast(x, "float32"), np.float32(largest(dtype))
    limit = top + np.float32(2 ** np.floor(np.log2(top)) * float(ml_dtypes.finfo(dtype).eps) / 2)
    # A tie rounds to the even code, which may be on either side.
    limit = limit if limit.astype(dtype) == top else np.nextafter(limit, np.float32(0))
    above, below = map(relax.const, np.array([np.inf, -np.inf]).astype(dtype).view("uint8"))
    codes = reinterpret(builder.cast(x, dtype), "uint8")
    codes = op.where(x < relax.const(-limit), below, op.where(x > relax.const(limit), above, codes))
    return reinterpret(builder.emit(codes), dtype)


@converts("BitCast")
def _bit_cast(node: OnnxNode) -> relax.Expr:
    dtype = dtype_named(node.attrs["to"])
    if itemsize(dtype) != itemsize(node.dtype):
        raise ModelError(f"{node.dtype} and {dtype} differ in width")
    x = node.builder.cast(node.x, "uint8") if node.dtype == "bool" else node.x
    bits = node.builder.emit(reinterpret(x, "uint8" if dtype == "bool" else dtype))
    return node.builder.cast(bits, dtype)


def _broadcastable(node: OnnxNode, parameter: relax.Expr, dtype: str) -> relax.Expr:
    """A scale or a zero point, reshaped or repeated so that it broadcasts against the input."""
    builder, shape, block = node.builder, shape_of(node.x), node.attrs.get("block_size", 0)
    parameter = builder.cast(parameter, dtype)
    if all(same_size(size, 1) for size in shape_of(parameter)):
        node.attrs.get("axis")  # It has no effect on a per-tensor parameter.
        return builder.reshape(parameter, [])
    # Quantizers leave the default axis of 1 on a bias, although a bias has only axis 0.
    axis = node.axis(1 if len(shape) > 1 else 0)
    if not block:
        return node.sizes.reshaped(parameter, replaced([1] * len(shape), axis, shape[axis]))
    blocks = replaced(shape, axis, (shape[axis] + block - 1) // block)
    parameter = node.fitted(parameter, blocks, f"a scale or zero point for blocks of {block}")
    return window(builder, builder.emit(op.repeat(parameter, block, axis)), axis, 0, shape[axis], 1)


def _zero_point(node: OnnxNode, dtype: str) -> relax.Expr | None:
    given, value = node.inputs[2], constant(node.inputs[2])
    is_zero = given is None or (value is not None and not value.astype("float32").any())
    return None if is_zero else _broadcastable(node, given, dtype)


@converts("DequantizeLinear")
def _dequantize(node: OnnxNode) -> relax.Expr:
    builder, code = node.builder, node.attrs.get("output_dtype")
    dtype = dtype_named(code) if code else dtype_of(node.inputs[1])
    values = builder.cast(node.x, "float32")
    if (zero_point := _zero_point(node, "float32")) is not None:
        values = values - zero_point
    scale = _broadcastable(node, node.inputs[1], "float32")
    return builder.cast(builder.emit(values * scale), dtype)


@converts("QuantizeLinear")
def _quantize(node: OnnxNode) -> relax.Expr:
    builder, (x, scale, zero_point) = node.builder, node.inputs[:3]
    code, precision = node.attrs.get("output_dtype"), node.attrs.get("precision")
    dtype = dtype_named(code) if code else "uint8" if zero_point is None else dtype_of(zero_point)
    divided_in = dtype_named(precision) if precision else dtype_of(scale)
    if not is_float(divided_in) or divided_in.startswith("float8"):
        raise ModelError(f"a division in {divided_in} is not supported")
    values = builder.emit(builder.cast(x, divided_in) / _broadcastable(node, scale, divided_in))
    values = builder.upcast(values) if dtype in FP8 else op.round(builder.upcast(values))
    if (zero_point := _zero_point(node, compute_dtype(divided_in))) is not None:
        values = values + zero_point
    if dtype not in FP8:
        node.attrs.get("saturate")  # It affects only FP8.
    return saturating_cast(builder, values, dtype)


def saturating_cast(builder: Builder, values: relax.Expr, dtype: str) -> relax.Expr:
    """Casts floats to `dtype`, after clipping them to its range."""
    if dtype not in FP8:
        values = op.clip(values, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return builder.cast(builder.emit(values), dtype)


def requantized(builder: Builder, x: relax.Expr, scale: relax.Expr, zero: relax.Expr) -> relax.Expr:
    """Scales the int32 accumulators `x`, and quantizes them to the dtype of the zero point."""
    values = op.round(builder.cast(x, "float32") * scale) + builder.cast(zero, "float32")
    return saturating_cast(builder, values, dtype_of(zero))


def require_8_bits(*operands: relax.Expr) -> None:
    if not set(map(dtype_of, operands)) <= {"int8", "uint8"}:
        raise ModelError("its operands must be int8 or uint8")


@converts("DynamicQuantizeLinear")
def _quantize_dynamically(node: OnnxNode) -> relax.Expr:
    """TVM's converter divides by zero when all of `x` is zero."""
    builder, x = node.builder, node.x
    zero, highest = relax.const(0, "float32"), relax.const(255, "float32")
    low = builder.emit(op.minimum(op.min(x), zero))
    span = builder.emit(op.maximum(op.max(x), zero) - low)
    scale = builder.emit(op.where(op.equal(span, zero), highest, span) / highest)
    zero_point = builder.emit(op.round(op.clip(-low / scale, 0, 255)))
    values = builder.emit(op.clip(op.round(x / scale) + zero_point, 0, 255))
    return relax.Tuple([builder.cast(values, "uint8"), scale, builder.cast(zero_point, "uint8")])
