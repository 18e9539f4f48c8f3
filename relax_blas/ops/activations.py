"""Quantizes activations to FP8 or int8 as a model runs."""

import numpy as np
from tvm import relax
from tvm.relax import Expr, op

from ..descriptions.dtypes import FP8, HALF, largest
from ..ir.casts import as_float32, encode_fp8
from ..ir.shapes import Dimension, ceil_div, is_single, reshaped, type_of

# The scale of a row of zeros, whose codes are then zeros and not NaN.
_LEAST_SCALE = float(np.finfo("float32").tiny)


def quantize(
    x: Expr, dtype: str = "float8_e4m3fn", per: str | int = "row", scale: Expr | None = None
) -> tuple[Expr, Expr]:
    """The codes of `x` [..., K] in FP8 or int8, and the float32 scales that multiply them.

    A scale is the largest magnitude over the largest code. There is one `per` "tensor", of shape
    []; or "row", [..., 1]; or for each so many columns, [..., K / per], rounded up. A given `scale`
    of one value takes the place of those, and codes beyond its range saturate.
    """
    given, shape = type_of(x, "x")
    if given not in (*HALF, "float32") or not shape:
        raise TypeError(f"x must be [..., K] in float16, bfloat16 or float32, not {given} {shape}")
    if (dtype := str(dtype)) not in (*FP8, "int8"):
        raise TypeError(f"dtype must be int8 or one of {', '.join(FP8)}, but is {dtype}")
    if per not in ("tensor", "row") and not (isinstance(per, int) and per > 0):
        raise ValueError(f'per must be "tensor", "row" or a number of columns, but is {per!r}')
    x, limit = as_float32(x, "x"), 127 if dtype == "int8" else largest(dtype)
    if scale is not None:
        if not is_single(own := type_of(scale, "scale")[1]):
            raise ValueError(f"scale must be one value, but has shape {own}")
        scale = reshaped(as_float32(scale, "scale"), [])
    elif per == "tensor":
        scale = _scales(op.max(op.abs(x)), limit)
    elif per == "row":
        scale = _scales(op.max(op.abs(x), -1, keepdims=True), limit)
    else:
        scale = _scales(op.max(op.abs(_in_blocks(x, shape, int(per))), -1), limit)
        return _codes(op.divide(x, spread_blocks(scale, shape, int(per))), dtype), scale
    return _codes(op.divide(x, scale), dtype), scale


def spread_blocks(scale: Expr, shape: list[Dimension], block: int) -> Expr:
    """The scale of each element, from one for each `block` columns."""
    repeated = op.repeat(scale, block, axis=len(shape) - 1)
    if isinstance(shape[-1], int) and shape[-1] % block == 0:
        return repeated
    return op.strided_slice(repeated, [len(shape) - 1], [0], [shape[-1]], assume_inbound=True)


def _in_blocks(x: Expr, shape: list[Dimension], block: int) -> Expr:
    *rows, k = shape
    count = ceil_div(k, block)
    if not isinstance(k, int) or k % block:
        x = op.concat([x, op.zeros([*rows, count * block - k], "float32")], -1)
    return reshaped(x, [*rows, count, block])


def _scales(magnitudes: Expr, limit: float) -> Expr:
    scales = op.divide(magnitudes, relax.const(limit, "float32"))
    return op.maximum(scales, relax.const(_LEAST_SCALE, "float32"))


def _codes(values: Expr, dtype: str) -> Expr:
    if dtype in FP8:
        return encode_fp8(values, dtype)
    return op.astype(op.clip(op.round(values), -128, 127), dtype)
