"""Drops the guards against routes that no expert has, which would split a layer's GEMMs."""

from tvm import relax

from ...descriptions.sizes import ONE
from ...ir.queries import dtype_of, is_integer, op_name
from ...matching.effects import RESHAPES
from ...matching.graph import Graph
from ...matching.integers import clamp_of, is_within, range_of
from ..patterns import before_upcast, keeps_shape
from ..rules import Rewrite, Rules
from .rows import keeps_rows

IDLE_GUARDS, COVERED_MASKS = Rules(), Rules()


def _instead(rewrite: Rewrite, x: relax.Expr) -> relax.Expr | None:
    """`x`, if the users of the call can read it instead."""
    graph = rewrite.graph
    last = max((graph.position[user] for user in graph.users[rewrite.var]), default=graph.here)
    fits = keeps_shape(rewrite.var, x) and not graph.is_overwritten(x, graph.here, last - 1)
    return x if fits else None


@IDLE_GUARDS.on("where")
def _idle_guard(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """A clamp of routes that are within its bound, or a mask of routes that cannot occur."""
    graph, (mask, x, y) = rewrite.graph, call.args
    if bounds := clamp_of(graph, call):
        return _instead(rewrite, x) if is_within(range_of(graph, x), bounds) else None
    while (view := graph.call(mask, *RESHAPES)) is not None:
        mask = view.args[0]
    test = graph.call(mask, "greater_equal")
    if test is None or not is_integer(dtype_of(test.args[0])):
        return None
    limit = graph.uniform(test.args[1])
    return _instead(rewrite, y) if limit and range_of(graph, test.args[0])[1] < limit[0] else None


@COVERED_MASKS.on("where")
def _covered_mask(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """Rows that a later mask overwrites need no mask before it."""
    graph, (mask, _, kept) = rewrite.graph, call.args
    shape = graph.shape(call) or ()
    is_by_row = len(shape) == 2 and graph.shape(mask) == (*shape[:1], ONE)
    return _instead(rewrite, kept) if is_by_row and _is_covered(graph, rewrite.var) else None


def _is_covered(graph: Graph, where: relax.Var) -> bool:
    mask, changed = graph.values[where].args[0], [where]
    for source in changed:
        if not graph.users[source]:  # The function's result.
            return False
        for var in graph.users[source]:
            # An integer could become a divisor.
            if not keeps_rows(graph, var, {source}) or is_integer(dtype_of(var)):
                return False
            value = graph.values[var]
            is_same_mask = op_name(value) == "where" and value.args[0].same_as(mask)
            is_overwritten = is_same_mask and var.ty.ndim == 2 and not value.args[1].same_as(source)
            if not is_overwritten and var not in set(changed):
                changed.append(var)
    return True


@IDLE_GUARDS.on("astype")
@COVERED_MASKS.on("astype")
def _round_trip(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """The casts to float32 and back around a `where` that is gone."""
    source = before_upcast(rewrite, call.args[0])
    is_idle = rewrite.graph.was_replaced(call.args[0]) and dtype_of(source) == dtype_of(call)
    return _instead(rewrite, source) if is_idle else None
