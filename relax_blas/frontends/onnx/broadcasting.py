"""Gives one name to the dynamic axes of a node's operands that must be equal.

Exporters often name each input's axes anew. Relax cannot tell which of two such axes to broadcast,
and TVM then either cannot compile the operator or assumes that they are equal. Here neither is
broadcast, and a call checks that they are equal.
"""

from collections import defaultdict
from typing import Any

from ...ir.queries import has_shape, shape_of
from ...ir.shapes import Dimension, is_static, same_size
from .sizes import SizeTracker

_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "Sum", "Mean", "Where", "PRelu"),
    *("And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
    *("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"),
    *("com.microsoft.BiasGelu", "com.microsoft.FastGelu"),
}
# The positions of the two matrices among a matmul's inputs.
_MATMULS = {
    **dict.fromkeys(("MatMul", "MatMulInteger", "com.microsoft.MatMulInteger16"), (0, 1)),
    "QLinearMatMul": (0, 3),
}

Shape = list[Dimension]
# Axes, as (shape, index) pairs, that must all have the same size.
EqualAxes = list[tuple[Shape, int]]


def with_equal_sizes(name: str, inputs: list[Any], attrs: Any, sizes: SizeTracker) -> list[Any]:
    shapes = [shape_of(x) for x in inputs if has_shape(x)]
    if all(map(is_static, shapes)):
        return inputs
    if name in _ELEMENTWISE and sizes.one_or:
        inputs = [sizes.expanded(x, shapes) if has_shape(x) else x for x in inputs]
        shapes = [shape_of(x) for x in inputs if has_shape(x)]
    for group in filter(None, _groups(name, shapes, attrs)):
        own = [shape[axis] for shape, axis in group]
        agreed = next((size for size in own if isinstance(size, int)), own[0])
        for shape, axis in group:
            if not isinstance(shape[axis], int):
                shape[axis] = agreed
    changed = iter(shapes)
    return [sizes.resized(x, next(changed)) if has_shape(x) else x for x in inputs]


def _groups(name: str, shapes: list[Shape], attrs: Any) -> list[EqualAxes]:
    if name in _ELEMENTWISE:
        return _broadcast(shapes)
    if name in _MATMULS:
        return _matmul(*(shapes[position] for position in _MATMULS[name]))
    if name in ("BatchNormalization", "InstanceNormalization"):
        return [[(shapes[0], 1), *((shape, 0) for shape in shapes[1:])]]
    if name == "Concat":
        axes = set(range(len(shapes[0]))) - {attrs.get("axis", 1) % len(shapes[0])}
        return [[(shape, axis) for shape in shapes] for axis in sorted(axes)]
    if name in ("Scatter", "ScatterElements"):
        return [[(shapes[1], axis), (shapes[2], axis)] for axis in range(len(shapes[1]))]
    if name == "Gemm":
        (a, b, *addend), m, n = shapes, attrs.get("transA", 0), 1 - attrs.get("transB", 0)
        rows, columns = (_not_broadcast(addend, axis) for axis in (-2, -1))
        return [[(a, 1 - m), (b, 1 - n)], [(a, m), *rows], [(b, n), *columns]]
    return _einsum(attrs["equation"].decode(), shapes) if name == "Einsum" else []


def _not_broadcast(shapes: list[Shape], axis: int) -> EqualAxes:
    """This axis, counted from the end, in each shape that has it and does not broadcast it."""
    return [(x, axis) for x in shapes if -axis <= len(x) and not same_size(x[axis], 1)]


def _broadcast(shapes: list[Shape], end: int = 0) -> list[EqualAxes]:
    return [_not_broadcast(shapes, axis) for axis in range(-max(map(len, shapes)), end)]


def _matmul(a: Shape, b: Shape) -> list[EqualAxes]:
    return [*_broadcast([a, b], -2), [(a, -1), (b, -min(2, len(b)))]]


def _einsum(equation: str, shapes: list[Shape]) -> list[EqualAxes]:
    groups: dict[Any, EqualAxes] = defaultdict(list)
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    for term, shape in zip(terms, shapes, strict=True):
        before, _, after = term.partition("...")
        # The axes of an ellipsis are labelled by their distance from its end.
        labels = [*before, *range(len(before) + len(after) - len(shape), 0), *after]
        for axis, label in enumerate(labels):
            groups[label] += [] if same_size(shape[axis], 1) else [(shape, axis)]
    return list(groups.values())
