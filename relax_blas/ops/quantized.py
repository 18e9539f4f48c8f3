"""Weights that are stored as 4- or 8-bit codes, with scales and zero points for blocks of them."""

from functools import cache

import numpy as np
from tvm import relax
from tvm.relax import Expr, op

from ..descriptions.dtypes import E2M1, FLOAT, FP8, NIBBLES
from ..ir.casts import as_float32
from ..ir.queries import compute_dtype
from ..ir.shapes import Dimension, ceil_div, is_single, leading, reshaped, same_shape, type_of

Block = int | tuple[int, int] | None


def dequantize_weight(
    codes: Expr,
    scale: Expr,
    zero_point: Expr | int | None = None,
    *,
    code: str | None = None,
    group_size: Block = None,
    tensor_scale: Expr | None = None,
    dtype: str = "bfloat16",
) -> Expr:
    """`(codes - zero_point) * scale * tensor_scale`, of shape [..., N, K], rounded to `dtype`.

    `codes` is int8, uint8 or FP8. With a `code` of "uint4", "int4" or "float4_e2m1fn" it is uint8
    of shape [..., N, K / 2], with each byte's low half first.

    `scale` and `zero_point` are one value, one for each matrix or row, or [..., N, K / group_size],
    rounded up. A `group_size` of (rows, columns) also groups along N. Without one, the groups
    divide K. `tensor_scale` is one value, or one for each matrix or row.
    """
    if str(dtype) not in FLOAT:
        raise TypeError(f"dtype must be one of {', '.join(FLOAT)}, but is {dtype}")
    values = _values(codes, code)
    shape = type_of(values, "codes")[1]
    if isinstance(zero_point, int):
        zero_point = relax.const(zero_point, "float32")
    if zero_point is not None:
        values = op.subtract(values, _spread(zero_point, shape, group_size, "zero_point"))
    values = op.multiply(values, _spread(scale, shape, group_size, "scale"))
    if tensor_scale is not None:
        values = op.multiply(values, _spread(tensor_scale, shape, None, "tensor_scale"))
    return values if str(dtype) == "float32" else op.astype(values, dtype)


def mm_quantized(
    a: Expr,
    codes: Expr,
    scale: Expr,
    zero_point: Expr | int | None = None,
    *,
    code: str | None = None,
    group_size: Block = None,
    tensor_scale: Expr | None = None,
) -> Expr:
    """`a @ dequantize_weight(...).T` for `a` of shape [..., K], in the dtype of `a`."""
    dtype, shape = type_of(a, "a")
    if dtype not in FLOAT:
        raise TypeError(f"a must be one of {', '.join(FLOAT)}, but is {dtype}")
    options = {"code": code, "group_size": group_size, "tensor_scale": tensor_scale}
    weight = dequantize_weight(codes, scale, zero_point, dtype=dtype, **options)  # type: ignore[arg-type]
    own = type_of(weight, "codes")[1]
    if len(own) != 2 or not same_shape(shape[-1:], own[-1:]):
        raise ValueError(f"a {shape} must be [..., K] and the weight {own} must be [N, K]")
    product = op.matmul(a, op.permute_dims(weight), compute_dtype(dtype))
    return product if dtype == compute_dtype(dtype) else op.astype(product, dtype)


def unpack_nibbles(packed: Expr, signed: bool = False) -> Expr:
    """The halves of each uint8 along the last axis, the low one first."""
    *outer, length = type_of(packed, "codes")[1]
    pairs = op.expand_dims(packed, -1)
    if signed:
        raised = op.left_shift(op.astype(pairs, "int8"), relax.const(np.array([4, 0], "int8")))
        halves = op.right_shift(raised, relax.const(4, "int8"))
    else:
        lowered = op.right_shift(pairs, relax.const(np.array([0, 4], "uint8")))
        halves = op.bitwise_and(lowered, relax.const(15, "uint8"))
    return reshaped(halves, [*outer, 2 * length])


def decode_fp4(nibbles: Expr) -> Expr:
    return op.take(_fp4_table(), op.astype(nibbles, "int32"), axis=0, mode="clip")


def fp4_values() -> np.ndarray:
    return np.arange(16, dtype=np.uint8).view(E2M1).astype(np.float32)


@cache
def _fp4_table() -> Expr:
    return relax.const(fp4_values())


def _values(codes: Expr, code: str | None) -> Expr:
    dtype, shape = type_of(codes, "codes")
    if len(shape) < 2:
        raise ValueError(f"codes must have shape [..., N, K], not {shape}")
    if code is None:
        if dtype not in ("int8", "uint8", *FP8):
            raise TypeError(f"codes must be int8, uint8 or FP8, but are {dtype}")
        return as_float32(codes, "codes")
    if code not in NIBBLES:
        raise ValueError(f"code must be one of {', '.join(NIBBLES)}, but is {code}")
    if dtype != "uint8":
        raise TypeError(f"{code} codes must be packed in uint8, but are {dtype}")
    nibbles = unpack_nibbles(codes, signed=code == "int4")
    return decode_fp4(nibbles) if code == E2M1 else op.astype(nibbles, "float32")


def _spread(parameter: Expr, shape: list[Dimension], block: Block, name: str) -> Expr:
    """In float32, to broadcast against a weight of this shape."""
    *batch, n, k = shape
    given, parameter = type_of(parameter, name)[1], as_float32(parameter, name)
    if is_single(given):
        return reshaped(parameter, [])
    if same_shape(given, [*batch, n]) or same_shape(given, [*batch, n, 1]):
        return reshaped(parameter, [*batch, n, 1])
    if batch and same_shape(given, batch):
        return reshaped(parameter, [*batch, 1, 1])
    if block is None and isinstance(k, int) and isinstance(given[-1], int) and given[-1]:
        block = k // given[-1] if k % given[-1] == 0 else None
    rows, columns = block if isinstance(block, tuple) else (1, block or 0)
    if min(rows, columns) < 1:
        raise ValueError(f"{name} {given} does not divide the weight {shape}: give a group_size")
    if not same_shape(given, wanted := [*batch, ceil_div(n, rows), ceil_div(k, columns)]):
        raise ValueError(f"{name} has shape {given}; for the weight {shape} it must be {wanted}")
    parameter = op.repeat(parameter, columns, axis=len(shape) - 1)
    parameter = op.repeat(parameter, rows, axis=len(shape) - 2) if rows > 1 else parameter
    is_whole = same_shape([n % rows, k % columns], [0, 0])
    return parameter if is_whole else leading(parameter, len(shape), n, k)
