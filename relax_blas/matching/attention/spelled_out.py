"""Recognizes attention that is written as a softmax between two matmuls."""

from __future__ import annotations

from dataclasses import replace

from tvm import relax

from ...descriptions.dtypes import FLOAT, HALF
from ...descriptions.sizes import ONE, volume
from ...ir.queries import dtype_of, op_name
from ..effects import RESHAPES
from ..graph import Graph
from ..softmax_guard import guard_bindings
from ..view import Shape, View
from .cursor import Bindings, Cursor
from .outline import Outline, framing
from .scores import read_scores


def read_spelled_out(graph: Graph, softmax: relax.Var) -> Outline | None:
    call, shape = graph.values[softmax], graph.shape(softmax)
    if not shape or len(shape) < 2 or call.attrs.axis % len(shape) != len(shape) - 1:
        return None
    x, casts = _uncast(graph, call.args[0])
    joined = graph.producer(x)
    has_sinks = op_name(joined) == "concat" and _appends_one_column(graph, joined, len(shape))
    source = joined.args[0].fields[0] if joined is not None and has_sinks else call.args[0]
    if not (own := _unflattened_shape(graph, source)):
        return None
    frame = (volume(own[:-2]), *own[-2:])
    if not (scores := read_scores(Cursor(graph, source, lambda view: view.reshape(frame)))):
        return None
    if (graph.shape(scores.matmul) or ())[-1:] != own[-1:]:
        return None
    computed = (*scores.chain, *(x, *casts) * has_sinks, softmax)
    found = Outline(own[:-2], own[-2], own[-1], scores, softmax, computed)
    if joined is not None and has_sinks:
        column = Cursor(graph, joined.args[0].fields[1], lambda view: _spread(view, frame))
        found = replace(found, sinks=column.float_terms)
        if not found.sinks:
            return None
    return _to_second_matmul(graph, found, softmax)


def _unflattened_shape(graph: Graph, scores: relax.Expr) -> Shape | None:
    """Before opset 13, ONNX's softmax makes one matrix of all the heads."""
    shape, value = graph.shape(scores), graph.producer(scores)
    if shape and len(shape) == 2 and value is not None and op_name(value) in RESHAPES:
        whole = graph.shape(value.args[0]) or ()
        return whole if len(whole) > 2 and whole[-1] == shape[-1] else shape
    return shape


def _spread(column: View, frame: Shape) -> View | None:
    framed = column.reshape((*frame[:2], ONE))
    return framed and framed.broadcast(frame)


def _uncast(graph: Graph, x: relax.Expr) -> tuple[relax.Expr, Bindings]:
    value = graph.producer(x)
    if value is None or op_name(value) != "astype" or dtype_of(value.args[0]) not in FLOAT:
        return x, ()
    source, bindings = _uncast(graph, value.args[0])
    return source, (*bindings, x)


def _appends_one_column(graph: Graph, call: relax.Call, rank: int) -> bool:
    parts, axis = call.args[0], call.attrs.axis
    if not isinstance(parts, relax.Tuple) or len(parts.fields) != 2 or axis is None:
        return False
    return int(axis) % rank == rank - 1 and (graph.shape(parts.fields[1]) or ())[-1:] == (ONE,)


def _to_second_matmul(graph: Graph, found: Outline, var: relax.Var) -> Outline | None:
    shape = graph.shape(var)
    if not shape or dtype_of(var) not in FLOAT:
        return None
    found = replace(found, rounded_to=found.rounded_to | ({dtype_of(var)} & set(HALF)))
    for user in graph.users[var]:
        value, after = graph.producer(user), graph.shape(user)
        if value is None or not after:
            continue
        name, step = op_name(value), replace(found, computed=(*found.computed, user))
        if name == "matmul":
            is_whole = shape[-1] == found.keys and after[:-1] == shape[:-1] and len(shape) > 1
            if value.args[0].same_as(var) and is_whole and volume(shape) == found.volume:
                return replace(step, result=user, operands=_operands(graph, step, user))
            continue
        if name == "where":
            following = _guarded(graph, step, user, var)
        elif name == "strided_slice":
            is_whole = bool(found.sinks) and after == (*found.leading, found.queries, found.keys)
            following = step if is_whole and _starts_at_zero(graph, user) else None
        else:
            following = step if name == "astype" or graph.keeps_order(user) else None
        if following and (result := _to_second_matmul(graph, following, user)):
            return result
    return None


def _starts_at_zero(graph: Graph, var: relax.Var) -> bool:
    at = Cursor(graph, var, lambda view: view)
    source = graph.values[var].args[0]
    whole = View.contiguous(graph.shape(source) or ())
    views = [term.view for term in at.terms() if term.source.same_as(source)]
    wanted = whole.window(len(whole.shape) - 1, 0, (at.shape or ())[-1])
    return wanted in views


def _guarded(graph: Graph, found: Outline, guard: relax.Var, var: relax.Var) -> Outline | None:
    """Extends the outline over `guard`, if that zeroes the NaN rows of the probabilities `var`."""
    call = graph.values[guard]
    if test := guard_bindings(graph, call, var):
        is_of_scores = graph.values[var].args[0].same_as(found.scores.chain[-1])
        guarded = replace(found, computed=(*found.computed, *test), zeroes_empty_rows=True)
        return guarded if is_of_scores else None
    # Exporters to ONNX write `where(isnan(p), 0, p)` instead.
    condition, zero, kept = call.args
    constant, isnan = graph.uniform(zero), graph.producer(condition)
    if isnan is None or op_name(isnan) != "isnan" or not constant or constant[0] != 0:
        return None
    tested, casts = _uncast(graph, isnan.args[0])
    if not kept.same_as(var) or graph.shape(guard) != graph.shape(var):
        return None
    if not tested.same_as(_uncast(graph, var)[0]):
        return None
    return replace(
        found,
        computed=(*found.computed, *casts, condition),
        scores=replace(found.scores, bindings=(*found.scores.bindings, *constant[1])),
        zeroes_empty_rows=True,
        zeroes_nan_rows=True,
    )


def _operands(graph: Graph, found: Outline, second: relax.Var) -> tuple[Cursor, ...]:
    first = found.scores.matmul
    (query, key), value = graph.values[first].args, graph.values[second].args[1]
    cursors: list[Cursor] = []
    for expr, matmul in ((query, first), (key, first), (value, second)):
        shape, product = graph.shape(expr), graph.shape(matmul)
        if not shape or not product or len(shape) < 2:
            return ()
        # The rows of several heads may be stacked, so that they share their keys.
        if (stacked := product[-2].divided_by(found.queries)) is None:
            return ()
        shared = None if not cursors else stacked
        change = framing(found, (*product[:-2], *shape[-2:]), shared, len(cursors) == 1)
        cursors.append(Cursor(graph, expr, change))
    return tuple(cursors)
