"""Products of int8 and uint8 tensors with zero points, in int32."""

from tvm import relax
from tvm.relax import op

from .builder import Builder
from .queries import dtype_of, is_constant, shape_of


def centered(builder: Builder, codes: relax.Expr, zero: relax.Expr | None) -> relax.Expr:
    """`codes - zero` in int32: an operand of an integer matmul or convolution."""
    values = builder.cast(codes, "int32")
    if zero is None or (is_constant(zero) and not zero.value.numpy().any()):
        return values
    return builder.emit(values - builder.cast(zero, "int32"))


def int8_product(
    builder: Builder,
    a: relax.Expr,
    b: relax.Expr,
    a_zero: relax.Expr | None = None,
    b_zero: relax.Expr | None = None,
) -> relax.Expr:
    """`(a - a_zero) @ (b - b_zero)` as the plain int8 matmul that a GPU has.

    Zero points broadcast, and are the same along K. Each leaves a term for the GEMM's epilogue.
    """
    if a.ty.ndim == 1 or b.ty.ndim == 1:
        matrices = [
            op.expand_dims(x, axis) if x.ty.ndim == 1 else x for x, axis in ((a, 0), (b, 1))
        ]
        product = int8_product(builder, *map(builder.emit, matrices), a_zero, b_zero)  # type: ignore[call-arg]
        *batch, rows, columns = shape_of(product)
        kept = [size for size, x in ((rows, a), (columns, b)) if x.ty.ndim > 1]
        return builder.reshape(product, [*batch, *kept])
    (a, a_zero), (b, b_zero) = _signed(builder, a, a_zero), _signed(builder, b, b_zero)
    product = op.matmul(a, _k_major(builder, b), "int32")
    if a_zero is not None:
        product = product - a_zero * _column_sums(b)
    if b_zero is not None:
        rows = op.sum(op.astype(a, "int32"), -1, keepdims=True)
        if a_zero is not None:
            rows = rows - a_zero * builder.tensor(shape_of(a)[-1], "int32")
        product = product - rows * b_zero
    return builder.emit(product)


def _k_major(builder: Builder, b: relax.Expr) -> relax.Expr:
    """A constant is stored as [N, K], which is how the int8 tensor cores read it."""
    if not is_constant(b):
        return b
    return builder.transpose(relax.const(b.value.numpy().swapaxes(-1, -2).copy(), "int8"))


def _column_sums(b: relax.Expr) -> relax.Expr:
    if is_constant(b):
        return relax.const(b.value.numpy().sum(-2, "int32", keepdims=True), "int32")
    return op.sum(op.astype(b, "int32"), -2, keepdims=True)


def _signed(
    builder: Builder, x: relax.Expr, zero: relax.Expr | None
) -> tuple[relax.Expr, relax.Expr | None]:
    """The same differences from int8 codes, and an int32 zero point unless that is 0."""
    middle = 128 * (dtype_of(x) == "uint8")
    if middle and is_constant(x):
        x = relax.const((x.value.numpy() ^ 128).view("int8"), "int8")
    elif middle:
        x = builder.cast(builder.emit(op.astype(x, "int32") - relax.const(middle, "int32")), "int8")
    if zero is None or is_constant(zero):
        values = (relax.const(0) if zero is None else zero).value.numpy().astype("int32") - middle
        return x, relax.const(values, "int32") if values.any() else None
    return x, builder.emit(builder.cast(zero, "int32") - relax.const(middle, "int32"))
