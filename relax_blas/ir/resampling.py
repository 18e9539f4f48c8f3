"""Interpolates along one axis. Taking the axes in turn shares the work between neighbours."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvm import relax

from .. import tir
from .builder import Builder
from .queries import as_index, dtype_of, shape_of
from .shapes import Dimension

# Maps an output position, the input's length and the output's to the first of the consecutive
# input positions that it reads, and the weight of each. Positions are clamped to the input.
Neighbours = Callable[[Any, Any, Any], tuple[Any, list[Any]]]


def cubic_weights(fraction: Any, number: Callable[[float], Any], a: float) -> list[Any]:
    """Keys' cubic weights of the four pixels around a point that is `fraction` past the second.

    `number` makes a constant of the type of `fraction`, which may be numpy's, TIR's or Relax's.
    """

    def near(distance: Any) -> Any:
        return (number(a + 2) * distance - number(a + 3)) * distance * distance + number(1)

    def far(distance: Any) -> Any:
        quadratic = (number(a) * distance - number(5 * a)) * distance + number(8 * a)
        return quadratic * distance - number(4 * a)

    one, two = number(1), number(2)
    return [far(one + fraction), near(fraction), near(one - fraction), far(two - fraction)]


def resampled(
    builder: Builder,
    x: relax.Expr,
    shape: Sequence[Dimension],
    count: int,
    by_axis: Mapping[int, Neighbours],
) -> relax.Expr:
    """`x` with this `shape`. Along each axis an element has `count` neighbours."""

    # An inner axis is read element by element, so it is taken while the tensor is smallest.
    def order(axis: int) -> tuple[bool, int]:
        growth = shape[axis] - shape_of(x)[axis]
        shrinks = isinstance(growth, int) and growth < 0
        return not shrinks, axis if shrinks else -axis

    for axis in sorted(by_axis, key=order):
        x = _along(builder, x, axis, shape[axis], count, by_axis[axis])
    return x


def _along(
    builder: Builder, x: relax.Expr, axis: int, size: Dimension, count: int, neighbours: Neighbours
) -> relax.Expr:
    shape = shape_of(x)
    lengths, shape[axis] = [as_index(shape[axis]), as_index(size)], size

    def place(index: list[Any], lengths: list[Any]) -> Any:
        first, _ = neighbours(index[1], *lengths)
        return tir.clamp(first + index[0], 0, lengths[0] - 1)

    def weight(index: list[Any], lengths: list[Any]) -> Any:
        *others, chosen = neighbours(index[1], *lengths)[1]
        for i, other in enumerate(others):
            chosen = tir.select(index[0].equal(i), other, chosen)
        return chosen.astype(dtype_of(x))

    def element(index: list[Any], x: Any, places: Any, weights: Any) -> Any:
        before, at, after = index[:axis], index[axis], index[axis + 1 :]
        terms = (x(*before, places(i, at), *after) * weights(i, at) for i in range(count))
        return tir.total(terms)

    tables = [builder.compute(f.__name__, [count, size], f, lengths) for f in (place, weight)]
    return builder.compute("resample", shape, element, x, *tables)
