"""Reads `matmul(a, take(weights, routes))` as one GEMM in which each row has its own expert.

The matmul's frame is (rows, 1, N). In a view of what `take` gives, the stride of the rows' axis is
that from expert to expert, times the mark `ROUTE`.
"""

from __future__ import annotations

from dataclasses import replace

from tvm import relax

from ...descriptions.sizes import ONE, ZERO, Size, volume
from ...ir.queries import dtype_of, op_name
from ..effects import RESHAPES
from ..graph import Graph
from ..producers import Routes, Term
from ..view import Run, Shape, View

ROUTE = Size(1, (-1,))


def routes_of(graph: Graph, call: relax.Expr | None) -> Routes | None:
    """The routes of a `take` of whole experts. It must wrap, so that every index is valid."""
    if call is None or op_name(call) != "take" or call.attrs.mode != "wrap":
        return None
    experts, rows = (graph.shape(x) for x in call.args)
    if not experts or not experts[0].static or rows is None or volume(rows) == ZERO:
        return None
    ids, bindings = call.args[1], list[relax.Var]()
    is_whole = call.attrs.axis is not None and int(call.attrs.axis) % len(experts) == 0
    if not is_whole or dtype_of(ids) not in ("int32", "int64"):
        return None
    while (move := graph.producer(ids)) is not None and op_name(move) in RESHAPES:
        if graph.shape(move.args[0]) is None:
            break
        ids, bindings = move.args[0], [*bindings, ids]
    return Routes(ids, volume(rows), experts[0].factor, tuple(bindings))


def routed(term: Term, routes: Routes) -> Term | None:
    """What `take` makes of a term whose first axis is the experts."""

    def change(view: View) -> View | None:
        if len(view.axes[0]) > 1:
            return None
        stride = view.axes[0][0].stride * ROUTE if view.axes[0] else ZERO
        axes = ((Run(routes.rows, stride),), *view.axes[1:])
        return View((routes.rows, *view.shape[1:]), axes, view.offset)

    if any(each.routes for each in (term, *term.parameters)):
        return None
    return (moved := term.viewed(change)) and replace(moved, routes=routes).through(
        *routes.bindings
    )


def is_routed_whole(weight: Term, frame: Shape) -> bool:
    """Whether each row of the frame has the weight of its own route, and of no other."""
    if not (routes := weight.routes) or frame[:-1] != (routes.rows, ONE):
        return False
    for term in (weight, *weight.parameters):
        first, *others = term.view.axes
        inner = [term.view.offset, *(run.stride for runs in others for run in runs)]
        if len(first) > 1 or any(size != ZERO and size.divided_by(ROUTE) for size in inner):
            return False
        # Only a parameter that every expert shares may be the same for all rows.
        may_be_shared = not term.routes or routes.experts == 1
        # A lone route's axis has no run in such a parameter, nor after a reshape.
        stride = first[0].stride if first else ZERO
        if not (may_be_shared if stride == ZERO else stride.divided_by(ROUTE)):
            return False
    return all(term.routes in (None, routes) for term in weight.parameters)


def without_repeats(a: Term) -> tuple[Term, int] | None:
    """`a` before each of its rows was repeated, and the number of repeats."""
    (rows, _, k), runs = a.view.shape, a.view.axes[0]
    if a.view.axes[-1] != (Run(k, ONE),):
        return None
    if not runs or runs[-1].stride != ZERO:
        return (a, 1) if len(runs) <= 1 else None
    if len(runs) > 2 or a.parameters or not runs[-1].size.static:
        return None
    distinct = Run(rows, runs[0].stride if len(runs) == 2 else k)
    view = replace(a.view, axes=((distinct,), *a.view.axes[1:]))
    return replace(a, view=view), runs[-1].size.factor


def by_expert(graph: Graph, term: Term, routes: Routes) -> Term:
    """An operand of the epilogue, read from before its `take` if that has the same routes."""
    call = graph.producer(term.source)
    if call is None or not (own := routes_of(graph, call)) or own != routes:
        return term
    stride = volume((graph.shape(call.args[0]) or ())[1:])
    if term.view.axes[0] != (Run(routes.rows, stride),) * (routes.rows != ONE):
        return term
    axes = ((Run(routes.rows, stride * ROUTE),), *term.view.axes[1:])
    moved = replace(term, source=call.args[0], view=replace(term.view, axes=axes))
    return moved.through(term.source, *own.bindings)


class RoutedAxes:
    """Turns strides over the frame into strides over (experts, rows, columns)."""

    def __init__(self, routes: Routes) -> None:
        self.batch, self.m = (Size(routes.experts),), routes.rows

    @staticmethod
    def merge(strides: Shape, has_m: bool = True) -> Shape:
        by_route = strides[0].divided_by(ROUTE)
        row = strides[1] if not has_m else ZERO if by_route else strides[0]
        return by_route or ZERO, row, strides[2]
