"""Shapes that may be symbolic, of expressions that may not have been emitted yet."""

import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import tvm
from tvm import relax

from .. import tir

# An int, or a symbolic size.
Dimension = Any


def type_of(x: relax.Expr, name: str) -> tuple[str, list[Dimension]]:
    if not isinstance(x, relax.Expr):
        raise TypeError(f"{name} must be a Relax expression, but is a {type(x).__name__}")
    builder = relax.BlockBuilder()
    builder._begin_binding_block()
    inferred = builder.normalize(x).ty
    builder._end_block()
    if not isinstance(inferred, relax.TensorType) or not isinstance(
        inferred.shape, relax.ShapeExpr
    ):
        raise ValueError(f"{name} must be a tensor of known shape, but is {inferred}")
    return str(inferred.dtype), list(map(tir.as_size, inferred.shape.values))


def is_static(sizes: Iterable[Dimension]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def equals(size: Dimension, value: int) -> bool:
    """Whether a size is static and has this value. `==` on a symbolic one builds an expression."""
    return isinstance(size, int) and size == value


def same_size(a: Dimension, b: Dimension) -> bool:
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    analyzer = tvm.sym.Analyzer()
    return bool(
        analyzer.can_prove_equal(relax.prim_value(a, "int64"), relax.prim_value(b, "int64"))
    )


def simplify(size: Any) -> Dimension:
    """Simplify a size, or a condition on sizes to 0 or 1, given that no axis is negative."""
    if isinstance(size, int):
        return size
    analyzer = tvm.sym.Analyzer()
    for axis in tir.symbols_in(size):
        analyzer.update(axis, tvm.sym.ConstIntBound(0, 2**31 - 1))
    return tir.as_size(analyzer.simplify(size))


def same_shape(a: Sequence[Dimension], b: Sequence[Dimension]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def differ(left: Dimension, right: Dimension) -> bool:
    """Whether two sizes are known, and not equal."""
    return isinstance(left, Integral) and isinstance(right, Integral) and left != right


def is_single(shape: Sequence[Dimension]) -> bool:
    return same_size(math.prod(shape), 1)


def ceil_div(size: Dimension, divisor: int) -> Dimension:
    return (size + (divisor - 1)) // divisor if divisor > 1 else size


def reshaped(x: relax.Expr, shape: Sequence[Dimension]) -> relax.Expr:
    """A ShapeExpr is taken literally, whereas in a list 0 means "as in the input"."""
    return relax.op.reshape(x, relax.ShapeExpr([relax.prim_value(n, "int64") for n in shape]))


def leading(x: relax.Expr, rank: int, rows: Dimension, columns: Dimension) -> relax.Expr:
    """The first `rows` and `columns` of the last two axes."""
    axes = [rank - 2, rank - 1]
    return relax.op.strided_slice(x, axes, [0, 0], [rows, columns], assume_inbound=True)


def inverse_order(order: Sequence[int]) -> list[int]:
    """The permutation that undoes `order`."""
    return [order.index(axis) for axis in range(len(order))]
