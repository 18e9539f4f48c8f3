"""Scaled 8-bit matmuls: `a` is [M, K] and `b` is [N, K], with a leading B in the batched forms."""

from tvm import relax
from tvm.relax import Expr

from ..descriptions.dtypes import FP8, HALF
from ..ir.casts import as_float32, decode_fp8, encode_fp8
from ..ir.shapes import Dimension, ceil_div, is_single, leading, same_shape, type_of
from .mxfp8 import MX_BLOCK, matrix_scales

_BLOCK = 128
_OUTPUTS = (*HALF, "float32", *FP8)


def mm_fp8(
    a: Expr,
    b: Expr,
    a_scale: Expr,
    b_scale: Expr,
    out_dtype: str = "bfloat16",
    out_scale: Expr | None = None,
) -> Expr:
    """`(a * a_scale) @ (b * b_scale).T * out_scale`; an FP8 result saturates.

    A scale is one value; or one for each row ([M] or [M, 1]; [N], [N, 1] or [1, N]); or one for
    each block ([M, K / 128] and [N / 128, K / 128], rounded up).
    """
    return _scaled_product(a, b, a_scale, b_scale, out_dtype, out_scale, rank=2)


def bmm_fp8(
    a: Expr,
    b: Expr,
    a_scale: Expr,
    b_scale: Expr,
    out_dtype: str = "bfloat16",
    out_scale: Expr | None = None,
) -> Expr:
    """`mm_fp8` for each batch. A scale is one value, or has a leading axis of B or 1."""
    return _scaled_product(a, b, a_scale, b_scale, out_dtype, out_scale, rank=3)


def mm_int8(a: Expr, b: Expr, a_scale: Expr, b_scale: Expr, out_dtype: str = "bfloat16") -> Expr:
    """`mm_fp8` for int8 operands, which are summed exactly. It has no scales for blocks."""
    left, right = _shapes(a, b, 2, ("int8",))
    result = relax.op.astype(relax.op.matmul(a, relax.op.permute_dims(b), "int32"), "float32")
    for name, scale, shape in ("a_scale", a_scale, left), ("b_scale", b_scale, right):
        if (form := _scale_form(scale, shape, name, 1)) is None:
            raise ValueError(f"{name} must be one value, or one for each of {shape[0]} rows")
        form = form if name == "a_scale" else form[::-1]
        result = relax.op.multiply(result, relax.op.reshape(as_float32(scale, name), form))
    return _stored(result, out_dtype)


def mm_mxfp8(a: Expr, b: Expr, a_scale: Expr, b_scale: Expr, out_dtype: str = "bfloat16") -> Expr:
    """`a @ b.T` with a UE8M0 scale for each 32 along K, given flat in the 128x4 layout."""
    return _mx_product(a, b, a_scale, b_scale, out_dtype, rank=2)


def bmm_mxfp8(a: Expr, b: Expr, a_scale: Expr, b_scale: Expr, out_dtype: str = "bfloat16") -> Expr:
    """`mm_mxfp8` for each batch. Each matrix's scales are padded and swizzled on their own."""
    return _mx_product(a, b, a_scale, b_scale, out_dtype, rank=3)


def _shapes(
    a: Expr, b: Expr, rank: int, dtypes: tuple[str, ...] = FP8
) -> tuple[list[Dimension], list[Dimension]]:
    shapes = []
    for name, operand, rows in (("a", a, "M"), ("b", b, "N")):
        dtype, shape = type_of(operand, name)
        if dtype not in dtypes:
            raise TypeError(f"{name} must be {'FP8' if dtypes == FP8 else 'int8'}, but is {dtype}")
        if len(shape) != rank:
            raise ValueError(f"{name} must have shape [{'B, ' * (rank - 2)}{rows}, K], not {shape}")
        shapes.append(shape)
    left, right = shapes
    if not same_shape(left[-1:], right[-1:]):
        raise ValueError(f"a {left} and b {right} must both have K as their last axis")
    if not (same_shape(left[:-2], right[:-2]) or is_single(left[:-2]) or is_single(right[:-2])):
        raise ValueError(f"a {left} and b {right} have different batch sizes")
    return left, right


def _product(a: Expr, b: Expr, rank: int) -> Expr:
    return relax.op.matmul(a, relax.op.permute_dims(b, [*range(rank - 2), rank - 1, rank - 2]))


def _stored(x: Expr, dtype: str) -> Expr:
    if str(dtype) not in _OUTPUTS:
        raise TypeError(f"out_dtype must be one of {', '.join(_OUTPUTS)}, but is {dtype}")
    if str(dtype) in FP8:
        return encode_fp8(x, dtype)
    return x if str(dtype) == "float32" else relax.op.astype(x, dtype)


def _mx_product(a: Expr, b: Expr, a_scale: Expr, b_scale: Expr, dtype: str, rank: int) -> Expr:
    left, right = _shapes(a, b, rank)
    if not same_shape([size % MX_BLOCK for size in right[-2:]], [0, 0]):
        raise ValueError(f"MXFP8 needs N and K to be multiples of 32, but b has shape {right}")
    a = relax.op.multiply(decode_fp8(a), matrix_scales(a_scale, left, "a_scale"))
    b = relax.op.multiply(decode_fp8(b), matrix_scales(b_scale, right, "b_scale"))
    return _stored(_product(a, b, rank), dtype)


def _scaled_product(
    a: Expr, b: Expr, a_scale: Expr, b_scale: Expr, dtype: str, out_scale: Expr | None, rank: int
) -> Expr:
    left, right = _shapes(a, b, rank)
    batch = right[:-2] if is_single(left[:-2]) else left[:-2]
    left, right = [*batch, *left[-2:]], [*batch, *right[-2:]]
    a_form = _scale_form(a_scale, left, "a_scale", block_rows=1)
    b_form = _scale_form(b_scale, right, "b_scale", block_rows=_BLOCK)
    a_scale, b_scale = as_float32(a_scale, "a_scale"), as_float32(b_scale, "b_scale")
    a, b = decode_fp8(a), decode_fp8(b)
    if a_form and b_form:
        b_form = [*b_form[:-2], *b_form[:-3:-1]]
        factors = [relax.op.reshape(a_scale, a_form), relax.op.reshape(b_scale, b_form)]
    else:  # A GPU's block scaling takes both scales with the operands.
        a = relax.op.multiply(a, _spread(a_scale, a_form, left, block_rows=1))
        b = relax.op.multiply(b, _spread(b_scale, b_form, right, block_rows=_BLOCK))
        factors = []
    if out_scale is not None:
        if not is_single(shape := type_of(out_scale, "out_scale")[1]):
            raise ValueError(f"out_scale must be one value, but has shape {shape}")
        factors.append(relax.op.reshape(as_float32(out_scale, "out_scale"), [1]))
    result = _product(a, b, rank)
    for factor in factors:
        result = relax.op.multiply(result, factor)
    return _stored(result, dtype)


def _scale_form(
    scale: Expr, shape: list[Dimension], name: str, block_rows: int
) -> list[Dimension] | None:
    """The shape in which a scale broadcasts against its operand; None for block scales."""
    *batch, rows, k = shape
    given = type_of(scale, name)[1]
    if is_single(given):
        return [1]
    blocks = [ceil_div(rows, block_rows), ceil_div(k, _BLOCK)]
    lead, tail = given[: len(batch)], given[len(batch) :]
    if same_shape(lead, batch) or is_single(lead):
        if is_single(tail):
            return [*lead, 1, 1]
        if same_shape(tail, blocks) and not same_shape(tail, [rows, 1]):
            return None
        forms = [[rows], [rows, 1], *([[1, rows]] if name == "b_scale" else [])]
        if any(same_shape(tail, form) for form in forms):
            return [*lead, rows, 1]
    raise ValueError(
        f"{name} has shape {given}; expected one value, {[*batch, rows, 1]} for a scale per row, "
        f"or {[*batch, *blocks]} for one per {block_rows}x{_BLOCK} block"
    )


def _spread(
    scale: Expr, form: list[Dimension] | None, shape: list[Dimension], block_rows: int
) -> Expr:
    """A scale that broadcasts against an operand of this shape."""
    if form:
        return relax.op.reshape(scale, form)
    scale = relax.op.repeat(scale, _BLOCK, axis=-1)
    scale = relax.op.repeat(scale, block_rows, axis=-2) if block_rows > 1 else scale
    return leading(scale, len(shape), *shape[-2:])
