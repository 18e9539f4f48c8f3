"""Walks from a softmax to the two matmuls around it, and on to their operands and the output."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tvm import relax

from ...descriptions.dtypes import FLOAT, HALF
from ...descriptions.sizes import ONE, Size, volume
from ...ops.expressions import dtype_of, op_name
from ...ops.layers import hidden_rows
from ..effects import RESHAPES
from ..graph import Graph
from ..producers import Term
from ..view import Shape, View
from .cursor import Bindings, Change, Cursor
from .scores import Scores, read_scores


@dataclass(frozen=True)
class Outline:
    """Every `Term` has a view over (sequences and heads, rows, columns)."""

    # The softmax's axes before the queries'.
    leading: Shape
    queries: Size
    keys: Size
    scores: Scores
    second_matmul: relax.Var
    # From the first matmul to the second, and what serves only those.
    computed: Bindings
    # Constants that were looked through.
    bindings: Bindings
    sinks: tuple[Term, ...] = ()
    zeroes_empty_rows: bool = False
    zeroes_nan_rows: bool = False
    # The dtypes narrower than float32 that the probabilities have had.
    narrow: frozenset[str] = frozenset()

    @property
    def volume(self) -> Size:
        return volume((*self.leading, self.queries, self.keys))


def outline(graph: Graph, softmax: relax.Var) -> Outline | None:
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
    found = Outline(own[:-2], own[-2], own[-1], scores, softmax, computed, scores.bindings)
    if joined is not None and has_sinks:
        column = Cursor(graph, joined.args[0].fields[1], lambda view: _spread(view, frame))
        found = replace(found, sinks=column.float_terms())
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
    found = replace(found, narrow=found.narrow | ({dtype_of(var)} & set(HALF)))
    for user in graph.users[var]:
        value, after = graph.producer(user), graph.shape(user)
        if value is None or not after:
            continue
        name, step = op_name(value), replace(found, computed=(*found.computed, user))
        if name == "matmul":
            is_whole = shape[-1] == found.keys and after[:-1] == shape[:-1] and len(shape) > 1
            if value.args[0].same_as(var) and is_whole and volume(shape) == found.volume:
                return replace(step, second_matmul=user)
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
    """With the zeros that `guard` puts in place of the probabilities `var` where those are NaN."""
    condition, zero, kept = graph.values[guard].args
    constant = graph.uniform(zero)
    if not kept.same_as(var) or not constant or constant[0] != 0:
        return None
    if graph.shape(guard) != graph.shape(var):
        return None
    found = replace(found, bindings=(*found.bindings, *constant[1]), zeroes_empty_rows=True)
    softmax, between = _uncast(graph, var)
    test = graph.producer(condition)
    if test is not None and op_name(test) == "isnan":
        tested, casts = _uncast(graph, test.args[0])
        computed = (*found.computed, *casts, condition)
        return (
            replace(found, computed=computed, zeroes_nan_rows=True)
            if tested.same_as(softmax)
            else None
        )
    call = graph.values[softmax]
    if between or op_name(call) != "nn.softmax" or not call.args[0].same_as(found.scores.chain[-1]):
        return None
    hole = relax.Var("scores", call.args[0].ty)
    for axis in (-1, hole.ty.ndim - 1):
        rows = graph.unify(condition, hidden_rows(hole, axis), hole)
        if rows and rows[0].same_as(call.args[0]):
            return replace(found, computed=(*found.computed, *rows[1]))
    return None


def operand_cursors(graph: Graph, found: Outline) -> list[Cursor] | None:
    """The queries, the keys and the values."""
    first, second = found.scores.matmul, found.second_matmul
    (query, key), value = graph.values[first].args, graph.values[second].args[1]
    cursors: list[Cursor] = []
    for expr, matmul in ((query, first), (key, first), (value, second)):
        shape, product = graph.shape(expr), graph.shape(matmul)
        if not shape or not product or len(shape) < 2:
            return None
        # The rows of several heads may be stacked, so that they share their keys.
        if (stacked := product[-2].divided_by(found.queries)) is None:
            return None
        shared = None if not cursors else stacked
        change = _framing(found, (*product[:-2], *shape[-2:]), shared, len(cursors) == 1)
        cursors.append(Cursor(graph, expr, change))
    return cursors


def _framing(found: Outline, shape: Shape, shared: Size | None, transposed: bool) -> Change:
    count, rank = volume(found.leading), len(shape)

    def change(view: View) -> View | None:
        if not (whole := view.broadcast(shape)):
            return None
        if shared is None:
            return whole.reshape((count, found.queries, shape[-1]))
        whole = whole.permute([*range(rank - 2), -1, -2]) if transposed else whole
        matrix = whole.shape[-2:]
        single = whole.reshape((*shape[:-2], ONE, *matrix))
        copies = single and single.broadcast((*shape[:-2], shared, *matrix))
        return copies and copies.reshape((count, *matrix))

    return change


def scaled_terms(cursor: Cursor, depth: int = 8) -> list[tuple[Term, frozenset[str]]]:
    """Its readings, first those before a constant factor, each with the roundings that it skips."""
    at, deeper = cursor.before_views(), []
    skipped = frozenset({at.dtype} & set(HALF))
    if depth and at.name == "astype" and at.dtype in FLOAT:
        inner = scaled_terms(at.argument(0), depth - 1)
        deeper = [(term, narrow | skipped) for term, narrow in inner if term.constant != 1]
    elif depth and (scaled := at.scaling()):
        deeper = [
            (replace(term, constant=term.constant * scaled[1]), narrow | skipped)
            for term, narrow in scaled_terms(scaled[0], depth - 1)
        ]
    return deeper + [(term, frozenset()) for term in cursor.terms()]


def outputs(graph: Graph, found: Outline) -> list[Term]:
    """The variables at which the call may end, the last first, each with the bindings to it."""
    var, shape = found.second_matmul, graph.shape(found.second_matmul) or ()
    frame = (volume(found.leading), found.queries, shape[-1])
    at = Cursor(graph, var, lambda view: view.reshape(frame))
    ends = []
    while True:
        if view := at.view():
            ends.append(Term(at.expr, at.dtype, view, bindings=at.path))
        users = graph.users[at.expr]
        if len(users) != 1 or not graph.is_internal(at.expr) or users[0] in graph.claimed:
            break
        if (undo := _undoing(graph, at, users[0])) is None:
            break
        at = at.to(users[0], undo, (users[0],))
    return ends[::-1]


def _undoing(graph: Graph, at: Cursor, user: relax.Var) -> Change | None:
    """What turns a view of `user` into one of the tensor that it moves or rounds."""
    value, shape = graph.values.get(user), at.shape or ()
    name = op_name(value)
    if value is None or graph.shape(user) is None:
        return None
    if name == "permute_dims":
        order = [int(axis) % len(shape) for axis in value.attrs.axes or range(len(shape))[::-1]]
        return lambda view: view.permute(sorted(range(len(order)), key=order.__getitem__))
    rounds = name == "astype" and at.dtype == "float32" and dtype_of(user) in HALF
    if rounds or name in RESHAPES or isinstance(value, relax.Var):
        return lambda view: view.reshape(shape)
    return None
