"""Axes that a tensor names at run time. The operand is reshaped so that they have fixed places."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tvm import relax

from .... import tir
from ....ir.queries import as_index, shape_of
from ....ir.shapes import Dimension, simplify
from ...common.slicing import replaced
from .registry import OnnxNode, checked_axis, in_range


def _read(
    node: OnnxNode, position: int, count: int, sizes: Callable[[list[Any], list[Any]], list[Any]]
) -> list[Dimension]:
    """Has each call read `sizes(is_named, own)`, given a flag and the size of each axis."""
    rank, axes = node.x.ty.ndim, node.vector(position)
    (length,) = shape_of(axes)

    def element(index: list[Any], axes: Any, own: list[Any]) -> Any:
        named = [(axes(i) + rank) % rank for i in range(length)]
        flags = [tir.any_of(*(tir.equal(x, axis) for x in named)) for axis in range(rank)]
        values = enumerate(sizes(flags, own))
        return tir.total(tir.select(tir.equal(index[0], i), x, 0) for i, x in values)

    valid, own = in_range(node.builder, axes, -rank, rank), list(map(as_index, shape_of(node.x)))
    return node.sizes.read(node.builder.compute("axis_sizes", [count], element, valid, own))


def _count(flags: list[Any]) -> Any:
    return tir.total([tir.const(0), *(flag.astype("int64") for flag in flags)])


def split_for_reduction(
    node: OnnxNode, position: int, keeps_axes: bool
) -> tuple[list[Dimension], list[Dimension]]:
    """A shape with a kept and a reduced size for each axis, one of them 1; and the result's."""
    rank = node.x.ty.ndim
    left = 0 if keeps_axes else rank - shape_of(node.vector(position))[0]

    def sizes(flags: list[Any], own: list[Any]) -> list[Any]:
        pairs = [
            (tir.select(x, 1, n), tir.select(x, n, 1)) for x, n in zip(flags, own, strict=True)
        ]
        places = [axis - _count(flags[:axis]) for axis in range(rank)]
        squeezed = (
            math.prod(tir.select(tir.equal(places[i], place), pairs[i][0], 1) for i in range(rank))
            for place in range(left)
        )
        return [*(size for pair in pairs for size in pair), *squeezed]

    # Reductions of one shape along the same axes have results of one shape.
    own = shape_of(node.x)
    key = split_for_reduction, hash(node.inputs[position]), left, tir.Key([*map(as_index, own)])
    if key not in node.emitted:
        node.emitted[key] = _read(node, position, 2 * rank + left, sizes), node.inputs[position]
    read = node.emitted[key][0]
    node.sizes.one_or.update(zip(read[: 2 * rank : 2], own, strict=True))
    return read[: 2 * rank], read[: 2 * rank : 2] if keeps_axes else read[2 * rank :]


class AroundAxis(NamedTuple):
    # The first input as [before, length, after].
    x: relax.Expr
    # The input's shape with another length along the axis.
    shape_with: Callable[[Dimension], list[Dimension]]


def around_axis(node: OnnxNode, position: int, default: int | None = None) -> AroundAxis:
    """The axis is in the input at `position`, or else in the attribute `axis`."""
    shape = shape_of(node.x)
    if (known := node.known(position, "axis", default)) is not None:
        axis = checked_axis(known[0], len(shape))
        parts = shape[:axis], [shape[axis]], shape[axis + 1 :]
        x = node.builder.reshape(node.x, [simplify(math.prod(part)) for part in parts])
        return AroundAxis(x, lambda length: replaced(shape, axis, length))

    def sizes(flags: list[Any], own: list[Any]) -> list[Any]:
        # 0 before the axis, 1 at it, and 2 after it.
        sides = [_count(flags[:i]) + _count(flags[: i + 1]) for i in range(len(own))]
        factors = [
            [tir.select(tir.equal(side, part), n, 1) for side, n in zip(sides, own, strict=True)]
            for part in range(3)
        ]
        return [*map(math.prod, factors), *(flag.astype("int64") for flag in flags)]

    before, length, after, *flags = _read(node, position, 3 + len(shape), sizes)

    def shape_with(other: Dimension) -> list[Dimension]:
        if other is length:
            return shape
        return [n + flag * (other - n) for n, flag in zip(shape, flags, strict=True)]

    return AroundAxis(node.builder.reshape(node.x, [before, length, after]), shape_with)
