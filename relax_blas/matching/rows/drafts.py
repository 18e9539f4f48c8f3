"""A branch of a `Rows` while its operands are still tensors of the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tvm import relax

from ...descriptions.dtypes import HALF, widens
from ...descriptions.sizes import ONE, ZERO
from ...ops.expressions import dtype_of, op_name
from ..graph import Graph
from ..producers import Term, trace
from ..view import Shape, View
from ..view_operators import view_of

READ_DTYPES = (*HALF, "float32")


class DraftStep(NamedTuple):
    op: str
    term: Term | None = None
    constant: float | None = None
    # What computes the constant.
    bindings: tuple[relax.Var, ...] = ()


class DraftRotation(NamedTuple):
    width: int
    interleaved: bool
    signs: tuple[int, int]
    cos: Term
    sin: Term


@dataclass(frozen=True, eq=False)
class Draft:
    """Every term has the shape of `source`, whose last `rank` axes are a row.

    A rotation's tables have their own two axes for a row.
    """

    anchor: relax.Var
    source: Term
    rank: int
    end: relax.Var
    computed: tuple[relax.Var, ...]
    reduction: str | None = None
    epsilon: float = 0.0
    before: tuple[DraftStep, ...] = ()
    rounding: str | None = None
    kept: relax.Var | None = None
    after: tuple[DraftStep, ...] = ()
    rotation: DraftRotation | None = None
    # Other bindings that it stands for, which others may use too.
    shared: tuple[relax.Var, ...] = ()
    # Arguments of its operators that do not count, such as the bias of a norm without one.
    unread: tuple[relax.Expr, ...] = ()
    # Whether the last axis but one counts rows all the same, as groups within a pixel do.
    interleaved: bool = False

    @property
    def column_axes(self) -> list[int]:
        *outer, last = range(len(self.source.view.shape))[-self.rank :]
        return [*outer[: -1 if self.interleaved else None], last]

    @property
    def outputs(self) -> list[relax.Var]:
        return [self.end] if self.kept is None else [self.kept, self.end]

    def terms(self) -> Iterator[Term]:
        yield self.source
        yield from (step.term for step in self.before + self.after if step.term)
        if self.rotation:
            yield from (self.rotation.cos, self.rotation.sin)

    def bindings(self) -> set[relax.Var]:
        steps = (step.bindings for step in self.before + self.after)
        return {*self.computed, *self.shared}.union(*steps, *(t.bindings for t in self.terms()))


def is_closed(graph: Graph, inner: Sequence[relax.Var], region: set[relax.Var]) -> bool:
    """Whether nothing outside `region` needs any of `inner`."""
    return all(graph.is_internal(var) and region.issuperset(graph.users[var]) for var in inner)


def readings(graph: Graph, expr: relax.Expr) -> list[Term]:
    """The ways to read a tensor as it is stored, deepest first."""
    *deeper, own = trace(graph, expr)
    return [*(t for t in deeper if not t.is_scaled and t.dtype in READ_DTYPES), own]


def best_reading(terms: Sequence[Term], change: Callable[[View], View | None]) -> Term | None:
    """The deepest that has strides after `change`, if possible with a row in one piece."""
    changed = (term.viewed(change) for term in terms)
    strided = [(t, strides) for t in changed if t and (strides := t.view.strides())]
    adjacent = (term for term, strides in strided if strides[-1] in (ZERO, ONE))
    return next(adjacent, strided[0][0] if strided else None)


def moved_like(graph: Graph, term: Term, model: Term) -> Term | None:
    """`term`, which has the shape of `model`'s source, after the moves that lead to `model`."""
    moved: Term | None = term
    for var in model.bindings:
        if moved and (move := view_of(graph, var)):
            moved = moved.viewed(move.change)
    return moved


def step_with(
    graph: Graph, op: str, operand: relax.Expr, place: Callable[[View], View | None], result: str
) -> DraftStep | None:
    """`place` puts the operand into the rows' shape. The last result has the dtype `result`."""
    if constant := graph.scalar(operand):
        return DraftStep(op, None, constant[0], tuple(constant[1]))
    if graph.shape(operand) is None:
        return None
    terms = readings(graph, operand)
    if shifted := _shifted(graph, terms[0], result):
        inner, amount, bindings = shifted
        if term := best_reading(inner, place):
            return DraftStep(op, term, amount, bindings)
    term = best_reading(terms, place)
    return DraftStep(op, term) if term else None


def _shifted(
    graph: Graph, term: Term, result: str
) -> tuple[list[Term], float, tuple[relax.Var, ...]] | None:
    """For `weight + 1`: the readings of the weight, the constant, and the bindings."""
    bindings, call = [term.source], graph.producer(term.source)
    if call is not None and op_name(call) == "astype" and widens(result, term.dtype):
        bindings.append(call.args[0])
        call = graph.producer(call.args[0])
    if call is None or op_name(call) != "add" or dtype_of(call) not in READ_DTYPES:
        return None
    for weight, amount in (call.args, call.args[::-1]):
        if (constant := graph.scalar(amount)) and graph.shape(weight) == graph.shape(call):
            moved = (moved_like(graph, inner, term) for inner in readings(graph, weight))
            return list(filter(None, moved)), constant[0], (*bindings, *constant[1], *term.bindings)
    return None


def placing(shape: Shape, frame: Shape) -> Callable[[View], View | None]:
    """For an operand of an elementwise operator whose result has `shape`."""
    return lambda view: (spread := view.broadcast(shape)) and spread.reshape(frame)


def with_views(draft: Draft, change: Callable[[Term], Term | None]) -> Draft | None:
    """The same computation on rows that have been moved. It must have no steps before."""
    source = change(draft.source)
    after = tuple(step._replace(term=step.term and change(step.term)) for step in draft.after)
    changed = [source, *(new.term for new, old in zip(after, draft.after, strict=True) if old.term)]
    if source is None or not all(term and term.view.strides() for term in changed):
        return None
    return replace(draft, source=source, after=after)
