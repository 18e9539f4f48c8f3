"""One attention as the finder sees it, whether a composite gave it or it was spelled out."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tvm import relax

from ...descriptions.dtypes import FLOAT, HALF
from ...descriptions.sizes import ONE, Size, volume
from ...ir.queries import dtype_of, op_name, permutation
from ..effects import RESHAPES
from ..graph import Graph
from ..producers import Term
from ..view import Shape, View
from .cursor import Bindings, Change, Cursor, Readings
from .scores import Scores


@dataclass(frozen=True)
class Outline:
    """Every `Term` has a view over (sequences and heads, rows, columns)."""

    # The softmax's axes before the queries'.
    leading: Shape
    queries: Size
    keys: Size
    scores: Scores
    # The composite, or the second matmul.
    result: relax.Var
    # What the match computes: the composite, or everything from the first matmul to the second.
    computed: Bindings
    # The query, the key and the value, unless their shapes do not fit the scores'.
    operands: tuple[Cursor, ...] = ()
    sinks: Readings = ()
    zeroes_empty_rows: bool = False
    zeroes_nan_rows: bool = False
    # The dtypes narrower than float32 that the probabilities have had.
    rounded_to: frozenset[str] = frozenset()

    @property
    def volume(self) -> Size:
        return volume((*self.leading, self.queries, self.keys))


def framing(found: Outline, shape: Shape, shared: Size | None, transposed: bool = False) -> Change:
    """The `to_frame` of the query or, if each head serves `shared` of its heads, of K or V."""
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
    """The readings of Q or K, those that fold a constant factor into the scale first.

    Each comes with the half-precision dtypes whose rounding it would skip.
    """
    at, deeper = cursor.before_views(), []
    skipped = frozenset({at.dtype} & set(HALF))
    if depth and at.name == "astype" and at.dtype in FLOAT:
        inner = scaled_terms(at.argument(0), depth - 1)
        deeper = [(term, rounded_to | skipped) for term, rounded_to in inner if term.constant != 1]
    elif depth and (scaled := at.scaling()):
        deeper = [
            (replace(term, constant=term.constant * scaled[1]), rounded_to | skipped)
            for term, rounded_to in scaled_terms(scaled[0], depth - 1)
        ]
    return deeper + [(term, frozenset()) for term in cursor.terms()]


def outputs(graph: Graph, found: Outline) -> list[Term]:
    """The variables that the kernel could write directly, from the one that absorbs the most."""
    var, shape = found.result, graph.shape(found.result) or ()
    frame = (volume(found.leading), found.queries, shape[-1])
    at = Cursor(graph, var, lambda view: view.reshape(frame))
    ends = []
    while True:
        if view := at.view():
            ends.append(Term(at.expr, at.dtype, view, bindings=at.path))
        if (user := graph.sole_user(at.expr)) is None or user in graph.claimed:
            break
        if (undo := _undoing(graph, at, user)) is None:
            break
        at = at.to(user, undo, (user,))
    return ends[::-1]


def _undoing(graph: Graph, at: Cursor, user: relax.Var) -> Change | None:
    """What turns a view of `user` into one of the tensor that it views or rounds."""
    value, shape = graph.values.get(user), at.shape or ()
    name = op_name(value)
    if value is None or graph.shape(user) is None:
        return None
    if name == "permute_dims":
        order = permutation(value)
        return lambda view: view.permute(sorted(range(len(order)), key=order.__getitem__))
    rounds = name == "astype" and at.dtype == "float32" and dtype_of(user) in HALF
    if rounds or name in RESHAPES or isinstance(value, relax.Var):
        return lambda view: view.reshape(shape)
    return None
