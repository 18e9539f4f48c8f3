"""View operators (reshape, permute, slice, broadcast...), as changes to a strided `View`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tvm import relax

from .. import tir
from ..descriptions.sizes import ONE
from ..ir.queries import is_constant, op_name
from .effects import RESHAPES
from .view import Shape, View

if TYPE_CHECKING:
    from .graph import Graph

Change = Callable[[View], View | None]


class ViewOf(NamedTuple):
    """A tensor as a view of `source`. `bindings` compute it, and the tensor's own is last."""

    source: relax.Expr
    change: Change
    bindings: tuple[relax.Var, ...]


def view_of(graph: Graph, var: relax.Var) -> ViewOf | None:
    """How `var` is a view of another tensor, also where it is one of the parts of a `split`."""
    value = graph.producer(var)
    if not isinstance(value, relax.TupleGetItem):
        change = None if value is None else view_change(graph, value)
        return ViewOf(value.args[0], change, (var,)) if change else None  # type: ignore[union-attr]
    split, shape = graph.producer(value.tuple_value), graph.shape(var)
    if split is None or shape is None or op_name(split) != "split":
        return None
    axis, cuts = int(split.attrs.axis), split.attrs.indices_or_sections
    if value.index == 0:
        start: int | None = 0
    elif tir.is_static(cuts):  # All parts but the last have one length.
        length = _integer(split.ty.fields[0].shape.values[axis])
        start = length and length * value.index
    else:
        start = _integer(cuts[value.index - 1])
    if start is None or start < 0:
        return None
    return ViewOf(split.args[0], _windows([(axis, start, 1)], shape), (value.tuple_value, var))


def view_change(graph: Graph, value: relax.Expr) -> Change | None:
    """What a call does to the view of its first argument, if it is a view operator."""
    name, shape = op_name(value), graph.shape(value)
    if shape is None:
        return None
    if name in RESHAPES:
        return lambda view: view.reshape(shape)
    if name == "broadcast_to":
        return lambda view: view.broadcast(shape)
    if name == "permute_dims":
        axes = value.attrs.axes
        order = range(len(shape))[::-1] if axes is None else [int(axis) for axis in axes]
        return lambda view: view.permute(order)
    if name == "repeat" and value.attrs.axis is not None and value.attrs.repeats > 0:
        return lambda view: view.repeat(int(value.attrs.axis), int(value.attrs.repeats))
    if name == "strided_slice":
        return _slice(graph, value, shape)
    return _selection(graph, value, shape) if name == "take" else None


def _slice(graph: Graph, call: relax.Call, shape: Shape) -> Change | None:
    source, bounds = graph.shape(call.args[0]), call.args[1:]
    if source is None or not all(isinstance(bound, relax.Tuple) for bound in bounds):
        return None
    axes, starts, _, *rest = ([_integer(field) for field in bound.fields] for bound in bounds)
    windows = []
    for axis, start, step in zip(axes, starts, rest[0] if rest else [1] * len(axes), strict=True):
        if axis is None or start is None or step is None or step < 1:
            return None
        if start < 0:
            if (size := source[axis].static) is None:
                return None
            start = max(start + size, 0)
        windows.append((axis, start, step))
    return _windows(windows, shape)


def _selection(graph: Graph, call: relax.Call, shape: Shape) -> Change | None:
    """`take` of one constant index that is in range, where all its modes agree."""
    source, index = graph.shape(call.args[0]), _integer(call.args[1])
    if not source or index is None:
        return None
    axis = int(call.attrs.axis or 0)
    if not 0 <= index < (source[axis].static or 0):
        return None
    return lambda view: (row := view.window(axis, index, ONE)) and row.reshape(shape)


def _windows(windows: Sequence[tuple[int, int, int]], shape: Shape) -> Change:
    """Each window is an axis, a start and a step."""

    def change(whole: View) -> View | None:
        view: View | None = whole
        for axis, start, step in windows:
            view = view and view.window(axis, start, shape[axis], step)
        return view

    return change


def _integer(expr: relax.Expr) -> int | None:
    if is_constant(expr) and all(size == 1 for size in expr.value.shape):
        return int(expr.value.numpy().item())
    return tir.as_size(expr) if tir.is_static(expr) else None
