"""Softmax and the norms as Relax operators, in float32 between casts for half precision."""

import math

from tvm import relax
from tvm.relax import op

from .builder import Builder
from .queries import as_index, compute_dtype, dtype_of, shape_of
from .shapes import same_shape


def fully_masked_rows(x: relax.Expr, axis: int) -> relax.Expr:
    """Which rows along `axis` are -inf throughout. Their softmax is NaN."""
    masked = op.astype(op.equal(x, relax.const(-math.inf, dtype_of(x))), "int32")
    return op.astype(op.min(masked, axis, keepdims=True), "bool")


def safe_softmax(builder: Builder, x: relax.Expr, axis: int, name: str = "") -> relax.Expr:
    """A softmax in the dtype of `x` that gives zeros for a fully masked row."""
    is_masked = builder.emit(fully_masked_rows(x, axis))
    weights = builder.blocks.emit(op.nn.softmax(x, axis), name)
    return builder.emit(op.where(is_masked, relax.const(0, dtype_of(x)), weights))


def softmax(
    builder: Builder, x: relax.Expr, dtype: str, axis: int = -1, *, log: bool = False
) -> relax.Expr:
    rows = builder.reshape(builder.cast(x, compute_dtype(dtype)), shape_of(x) or [1])
    result = builder.emit((op.nn.log_softmax if log else op.nn.softmax)(rows, axis))
    return builder.cast(builder.reshape(result, shape_of(x)), dtype)


def normalize(
    builder: Builder,
    x: relax.Expr,
    rank: int,
    weight: relax.Expr | None,
    bias: relax.Expr | None,
    epsilon: float,
    *,
    centre: bool,
) -> relax.Expr:
    """Layer norm over the last `rank` axes or, without `centre`, RMS norm.

    The weight and the bias may have any shape that broadcasts to that of `x`.
    """
    dtype, row, axes = dtype_of(x), shape_of(x)[-rank:], list(range(-rank, 0))
    wide, sizes = compute_dtype(dtype), relax.ShapeExpr([as_index(size) for size in row])
    weight, bias = (p if p is None else builder.cast(p, wide) for p in (weight, bias))
    scale = weight is not None and same_shape(shape_of(weight), row)
    shift = centre and bias is not None and same_shape(shape_of(bias), row)
    shift = shift and (scale or weight is None)
    gamma = weight if scale else op.ones(sizes, wide)
    if centre:
        beta = bias if shift else op.zeros(sizes, wide)
        norm = op.nn.layer_norm(builder.upcast(x), gamma, beta, axes, epsilon, shift, scale)
    else:
        norm = op.nn.rms_norm(builder.upcast(x), gamma, axes, epsilon)
    result = builder.emit(norm)
    if weight is not None and not scale:
        result = builder.emit(op.multiply(result, weight))
    if bias is not None and not shift:
        result = builder.emit(op.add(result, bias))
    return builder.cast(result, dtype)
