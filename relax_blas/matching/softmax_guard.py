"""Recognizes the `where` with which `safe_softmax` zeroes fully masked rows."""

from tvm import relax

from ..ir.layers import fully_masked_rows
from ..ir.queries import op_name
from .graph import Graph


def guard_bindings(graph: Graph, guard: relax.Expr | None, softmax: relax.Var) -> list[relax.Var]:
    """The bindings of the condition of `guard`, or none if that is not the guard of `softmax`."""
    call = graph.values.get(softmax)
    if guard is None or call is None or (op_name(guard), op_name(call)) != ("where", "nn.softmax"):
        return []
    (condition, zero, kept), (scores,) = guard.args, call.args
    if not kept.same_as(softmax) or zero.ty.ndim or graph.uniform(zero) != (0, []):
        return []
    hole, rank = relax.Var("scores", scores.ty), scores.ty.ndim
    for axis in (call.attrs.axis % rank, call.attrs.axis % rank - rank):
        found = graph.unify(condition, fully_masked_rows(hole, axis), hole)
        if found and found[0].same_as(scores):
            return found[1]
    return []
