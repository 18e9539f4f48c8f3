"""MXFP8 quantization and the 128x4 layout of its scales, for numpy arrays and Relax expressions.

In that layout each matrix of scales is padded to 128 rows and 4 columns and cut into such tiles.
Tiles are row-major; within one, a scale lies at 16 * (row % 32) + 4 * (row // 32) + column.
"""

import math
from typing import Any, TypeVar

import numpy as np
from tvm import relax

from ..descriptions.dtypes import E8M0, OCP_FP8, largest
from ..ir import fp8_codes
from ..ir.casts import as_float32
from ..ir.shapes import Dimension, ceil_div, differ, leading, same_shape, same_size, type_of

MX_BLOCK = 32
Tensor = TypeVar("Tensor", np.ndarray, Any)


def quantize_mxfp8(
    x: Tensor, dtype: str = "float8_e4m3fn", swizzled: bool = True
) -> tuple[Tensor, Tensor]:
    """FP8 values and uint8 scales for `x` of shape [..., rows, K].

    Each block of 32 along K gets the smallest power of two with which it does not saturate. The
    scales are flat for each matrix, or without `swizzled` have shape [..., rows, K / 32].
    """
    shape: list[Dimension] = _shape(x, "x")
    if dtype not in OCP_FP8:
        raise TypeError(f"dtype must be {' or '.join(OCP_FP8)}, but is {dtype}")
    if len(shape) < 2 or not same_size(shape[-1] % MX_BLOCK, 0):
        raise ValueError(f"x must have shape [..., rows, K] with K a multiple of 32, not {shape}")
    blocked = [*shape[:-1], shape[-1] // MX_BLOCK, MX_BLOCK]
    # Taken from a magnitude's bits, this rounds log2(magnitude / limit) up to a biased exponent.
    offset = int(np.float32(largest(dtype)).view(np.int32)) - (128 << 23) + 1
    if isinstance(x, np.ndarray):
        blocks = x.astype(np.float32).reshape(blocked)
        magnitude = (blocks.view(np.int32) & 0x7FFFFFFF).max(axis=-1, keepdims=True)
        exponents = np.maximum((magnitude - offset) >> 23, 0)
        values = fp8_codes.saturate(np.ldexp(blocks, 127 - exponents), dtype).reshape(shape)
        scales = exponents.astype(np.uint8).reshape(blocked[:-1])
    else:
        op, constant = relax.op, relax.const
        blocks = op.reshape(as_float32(x, "x"), blocked)
        bits = op.bitwise_and(fp8_codes.reinterpret(blocks, "int32"), constant(0x7FFFFFFF))
        excess = op.subtract(op.max(bits, axis=-1, keepdims=True), constant(offset))
        exponents = op.maximum(op.right_shift(excess, constant(23)), constant(0))
        inverse = fp8_codes.lookup(op.subtract(constant(254), exponents), E8M0)
        values = fp8_codes.encode(op.reshape(op.multiply(blocks, inverse), shape), dtype)
        scales = op.reshape(op.astype(exponents, "uint8"), blocked[:-1])
    return values, swizzle_scales(scales) if swizzled else scales


def swizzle_scales(scales: Tensor) -> Tensor:
    """Linear scales [..., rows, K / 32] in the 128x4 layout, as uint8, flat for each matrix."""
    shape = _shape(scales, "scales")
    if len(shape) < 2:
        raise ValueError(f"linear scales have shape [..., rows, K / 32], not {shape}")
    *batch, rows, columns = shape
    row_tiles, column_tiles = ceil_div(rows, 128), ceil_div(columns, 4)
    scales = _as_bytes(scales)
    for axis, size in ((-2, row_tiles * 128), (-1, column_tiles * 4)):
        scales = _padded(scales, shape, axis, size)
        shape[axis] = size
    tiles = _exchanged(scales, [*batch, row_tiles, 4, 32, column_tiles, 4])
    return _reshaped(tiles, [*batch, row_tiles * column_tiles * 512])


def unswizzle_scales(scales: Tensor, rows: Dimension, columns: Dimension) -> Tensor:
    """The inverse of `swizzle_scales`, as uint8 of shape [..., rows, columns]."""
    *batch, size = _shape(scales, "scales") or [1]
    row_tiles, column_tiles = ceil_div(rows, 128), ceil_div(columns, 4)
    expected = row_tiles * column_tiles * 512
    if differ(size, expected):
        raise ValueError(
            f"swizzled scales for {rows} x {columns} blocks have {expected} elements in each "
            f"matrix, not {size}; swizzle_scales converts linear ones"
        )
    tiles = _exchanged(_as_bytes(scales), [*batch, row_tiles, column_tiles, 32, 4, 4])
    padded = _reshaped(tiles, [*batch, row_tiles * 128, column_tiles * 4])
    if isinstance(padded, np.ndarray):
        return np.ascontiguousarray(padded[..., :rows, :columns])
    return leading(padded, len(batch) + 2, rows, columns)


def matrix_scales(scales: relax.Expr, shape: list[Dimension], name: str) -> relax.Expr:
    """The float32 scale of each element of a matrix of this shape, from swizzled scales."""
    *batch, rows, k = shape
    given = type_of(scales, name)[1]
    flat = ceil_div(rows, 128) * ceil_div(k // MX_BLOCK, 4) * 512
    # Linear and swizzled scales can have equal sizes, so only the shape tells them apart.
    is_flat = len(given) == 1 or (bool(batch) and same_shape(given[:-1], batch))
    if not is_flat or differ(math.prod(given), math.prod(batch) * flat):
        raise ValueError(
            f"{name} must be in the 128x4 layout, flat with shape {[*batch, flat]}, but has shape "
            f"{given}. Convert linear scales with relax_blas.ops.swizzle_scales; flatten those "
            "that are already swizzled."
        )
    scales = relax.op.reshape(_as_bytes(scales), [*batch, flat])
    linear = unswizzle_scales(scales, rows, k // MX_BLOCK)
    return relax.op.repeat(fp8_codes.lookup(linear, E8M0), MX_BLOCK, axis=-1)


def _shape(x: Tensor, name: str) -> list[Dimension]:
    return list(x.shape) if isinstance(x, np.ndarray) else type_of(x, name)[1]


def _as_bytes(scales: Tensor) -> Tensor:
    dtype = str(scales.dtype) if isinstance(scales, np.ndarray) else type_of(scales, "scales")[0]
    if dtype not in ("uint8", E8M0):
        raise TypeError(f"MXFP8 scales must be uint8 or {E8M0}, but are {dtype}")
    if isinstance(scales, np.ndarray):
        return scales.view(np.uint8)
    return scales if dtype == "uint8" else fp8_codes.reinterpret(scales, "uint8")


def _reshaped(x: Tensor, shape: list[Dimension]) -> Tensor:
    return x.reshape(shape) if isinstance(x, np.ndarray) else relax.op.reshape(x, shape)


def _exchanged(x: Tensor, shape: list[Dimension]) -> Tensor:
    """`x` in `shape`, with the quarter of a tile's rows and the tile's column swapped."""
    order = list(range(len(shape)))
    order[-4], order[-2] = order[-2], order[-4]
    tiles = _reshaped(x, shape)
    return (
        tiles.transpose(order) if isinstance(x, np.ndarray) else relax.op.permute_dims(tiles, order)
    )


def _padded(x: Tensor, shape: list[Dimension], axis: int, size: Dimension) -> Tensor:
    if same_size(shape[axis], size):
        return x
    extra = list(shape)
    extra[axis] = size - shape[axis]
    if isinstance(x, np.ndarray):
        return np.concatenate([x, np.zeros(extra, np.uint8)], axis)
    return relax.op.concat([x, relax.op.zeros(extra, "uint8")], axis)
