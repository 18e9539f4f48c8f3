"""A match for one tensor of rows, while its operands are still tensors of the Relax graph.

The finder grows it outward from a norm, a softmax, a rotary embedding or a quantization, and
rows/describe.py turns it into a `Branch`. The functions here choose how each operand is read.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm import relax

from ...descriptions.dtypes import HALF, is_exact_upcast
from ...descriptions.expressions import NORMS, Expr, constant, load
from ...descriptions.sizes import ONE, ZERO
from ...ir.queries import dtype_of, op_name
from ..graph import Graph
from ..producers import Term, trace
from ..view import Shape, View
from ..view_operators import view_of

READ_DTYPES = (*HALF, "float32")


@dataclass(frozen=True, eq=False)
class Draft:
    """`function` maps the rows of `source`, which are its last `rank` axes, to the value of `end`.

    Every operand is viewed in the shape of `source`. Only a rotary table has two axes of its own
    in place of a row.
    """

    # The operator at which the match started.
    anchor: relax.Var
    source: Term
    rank: int
    function: Expr[Term]
    end: relax.Var
    # The bindings that nothing else needs once the match is offloaded.
    computed: tuple[relax.Var, ...]
    # Further bindings that it absorbs, such as views and constants, which may have other users.
    shared: tuple[relax.Var, ...] = ()
    # Arguments that its operators take and ignore, such as the bias of a norm without `center`.
    unread: tuple[relax.Expr, ...] = ()
    # Whether the last axis but one counts rows too, as the groups of a channels-last group norm do.
    interleaved: bool = False

    @property
    def norm(self) -> Expr[Term] | None:
        return self.function.find(*NORMS)

    @property
    def column_axes(self) -> list[int]:
        *outer, last = range(len(self.source.view.shape))[-self.rank :]
        return [*outer[: -1 if self.interleaved else None], last]

    @property
    def outputs(self) -> list[relax.Var]:
        stored = (x.operand for x in self.function.nodes if x.op == "store")
        return [*(term.source for term in stored if term), self.end]

    def terms(self) -> list[Term]:
        """What it reads."""
        loaded = (x.operand for x in self.function.nodes if x.op == "load")
        return [self.source, *filter(None, loaded)]

    def bindings(self) -> set[relax.Var]:
        return {*self.computed, *self.shared}.union(*(term.bindings for term in self.terms()))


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


def in_one_piece(frame: Shape, rank: int, view: View) -> View | None:
    """The view in the shape `frame`, if its last `rank` axes are then contiguous."""
    framed = view.reshape(frame)
    return framed if framed and framed.axes[-rank:] == View.contiguous(frame).axes[-rank:] else None


def moved_like(graph: Graph, term: Term, model: Term) -> Term | None:
    """`term`, which has the shape of `model`'s source, after the views that lead to `model`."""
    moved: Term | None = term
    for var in model.bindings:
        if moved and (move := view_of(graph, var)):
            moved = moved.viewed(move.change)
    return moved


def read_operand(
    graph: Graph, operand: relax.Expr, place: Callable[[View], View | None], result: str
) -> tuple[Expr[Term], tuple[relax.Var, ...]] | None:
    """An operand as a constant, a load or their sum, and the bindings that the constant absorbs.

    `place` views it in the shape of the rows. `result` is the dtype of the match's output.
    """
    if scalar := graph.scalar(operand):
        return constant(scalar[0]), tuple(scalar[1])
    if graph.shape(operand) is None:
        return None
    terms = readings(graph, operand)
    if shifted := _shifted(graph, terms[0], result):
        inner, amount, bindings = shifted
        if term := best_reading(inner, place):
            return load(term).then("add", constant(amount)), bindings
    term = best_reading(terms, place)
    return (load(term), ()) if term else None


def _shifted(
    graph: Graph, term: Term, result: str
) -> tuple[list[Term], float, tuple[relax.Var, ...]] | None:
    """For `weight + 1`: the readings of the weight, the constant, and the bindings."""
    bindings, call = [term.source], graph.producer(term.source)
    if call is not None and op_name(call) == "astype" and is_exact_upcast(result, term.dtype):
        bindings.append(call.args[0])
        call = graph.producer(call.args[0])
    if call is None or op_name(call) != "add" or dtype_of(call) not in READ_DTYPES:
        return None
    for weight, amount in (call.args, call.args[::-1]):
        if (scalar := graph.scalar(amount)) and graph.shape(weight) == graph.shape(call):
            moved = (moved_like(graph, inner, term) for inner in readings(graph, weight))
            return list(filter(None, moved)), scalar[0], (*bindings, *scalar[1], *term.bindings)
    return None


def placing(shape: Shape, frame: Shape) -> Callable[[View], View | None]:
    """For an operand of an elementwise operator whose result has `shape`."""
    return lambda view: (spread := view.broadcast(shape)) and spread.reshape(frame)


def with_views(draft: Draft, change: Callable[[Term], Term | None]) -> Draft | None:
    """The same computation with `change` applied to each operand, if all stay strided."""
    changed = {id(term): change(term) for term in draft.terms()}
    if not all(term and term.view.strides() for term in changed.values()):
        return None
    function = draft.function.with_operands(lambda term: changed[id(term)] or term)
    return replace(draft, source=changed[id(draft.source)] or draft.source, function=function)
