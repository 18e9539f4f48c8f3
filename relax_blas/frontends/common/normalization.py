"""Softmax and the norms, in forms that TVM computes rightly with or without our passes."""

from tvm import relax
from tvm.relax import op

from ...ir import layers
from ...ir.builder import Builder
from ...ir.queries import dtype_of, shape_of


def softmax(
    builder: Builder, x: relax.Expr, dtype: str, axis: int = -1, *, zero_masked_rows: bool = False
) -> relax.Expr:
    if not zero_masked_rows:
        return layers.softmax(builder, x, dtype, axis)
    rows = builder.reshape(builder.upcast(builder.cast(x, dtype)), shape_of(x) or [1])
    result = layers.safe_softmax(builder, rows, axis)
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
    """Layer norm over the last `rank` axes or, without `centre`, RMS norm."""
    if dtype_of(x) != "float64":
        return layers.normalize(builder, x, rank, weight, bias, epsilon, centre=centre)
    # TVM's layer norm refuses float64, and its RMS norm rounds it to float32.
    axes = list(range(-rank, 0))
    if centre:
        spread = op.variance(x, axes, keepdims=True)
        x = builder.emit(op.subtract(x, op.mean(x, axes, keepdims=True)))
    else:
        spread = op.mean(op.square(x), axes, keepdims=True)
    x = builder.emit(op.multiply(x, op.rsqrt(op.add(spread, relax.const(epsilon, "float64")))))
    x = x if weight is None else builder.scale(x, weight)
    return x if bias is None else builder.emit(op.add(x, builder.cast(bias, "float64")))
