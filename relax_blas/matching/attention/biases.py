"""Reads biases as expressions of smaller tensors, where that spares storing one like the scores.

An operator is taken only if its result differs for every score and nothing else needs it. A tensor
that is broadcast, or that several layers share, is computed once and loaded.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import relax

from ... import tir
from ...descriptions.dtypes import HALF
from ...descriptions.expressions import Expr, constant, load, node
from ...descriptions.sizes import ONE, ZERO
from ...ir.queries import dtype_of, is_constant, op_name
from ..producers import Term, trace
from ..view import Run, Shape, View
from .cursor import Bindings, Cursor, Readings

_FLOATS = (*HALF, "float32")
_ARITHMETIC = ("add", "subtract", "multiply", "divide")
# A kernel keeps two addresses in registers for each tensor, and repeats each node for every score.
MAX_TENSORS, _MAX_OPERATORS = 8, 24
# The CPU holds an index in a float32.
_MAX_TABLE_LENGTH = 2**24


@dataclass(frozen=True)
class Biases:
    """The view of a gather's table has a fourth axis, which its indices run along."""

    terms: tuple[Expr[Readings], ...]
    # The operators that the terms replace, and the views and constants that they look through.
    computed: Bindings = ()
    bindings: Bindings = ()

    @property
    def tensors(self) -> list[Readings]:
        return [readings for term in self.terms for readings in term.operands]


def stored_biases(cursors: Sequence[Cursor]) -> Biases:
    return Biases(tuple(load(_along_keys(cursor.float_terms)) for cursor in cursors))


def computed_biases(cursors: Sequence[Cursor], chain: Bindings) -> Biases:
    """Each as an expression if that pays, else as it is stored. The match computes `chain`."""
    found = Biases(())
    for index, cursor in enumerate(cursors):
        own, room = stored_biases([cursor]), MAX_TENSORS - len(cursors[index + 1 :])
        try:
            computed = _Reader(chain).biases(cursor)
            own = computed if len(found.tensors + computed.tensors) <= room else own
        except _BetterStored:
            pass
        found = Biases(
            found.terms + own.terms, found.computed + own.computed, found.bindings + own.bindings
        )
    return found


class _BetterStored(Exception):
    """Some tensor as large as the scores is stored anyway, by a kernel that can do the rest."""


class _Reader:
    def __init__(self, chain: Bindings) -> None:
        self._chain = set(chain)
        self._computed: list[relax.Var] = []
        self._bindings: list[relax.Var] = []
        self._operators = 0

    def biases(self, cursor: Cursor) -> Biases:
        terms = tuple(self._terms(cursor))
        sources = [readings[0].source for term in terms for readings in term.operands]
        # TVM folds what depends only on constants when it compiles.
        if not self._computed or all(map(is_constant, sources)):
            raise _BetterStored
        if not all(term.operands for term in terms):
            raise _BetterStored
        return Biases(terms, tuple(self._computed), tuple(self._bindings))

    def _terms(self, cursor: Cursor) -> list[Expr[Readings]]:
        """The addends of a sum, which a kernel adds to the scores in turn without rounding."""
        at = self._operator(cursor)
        if not at or at.name != "add" or any(at.argument(i).uniform() for i in (0, 1)):
            return [self._value(cursor)]
        self._take(at)
        return self._terms(at.argument(0)) + self._terms(at.argument(1))

    def _operator(self, cursor: Cursor) -> Cursor | None:
        """The call behind any views and upcasts, if it is this attention's alone and full-sized."""
        while narrower := cursor.before_upcast():
            cursor = narrower
        at = cursor.before_views()
        if at.call is None or not (view := at.view()) or _is_broadcast(view):
            return None
        own = (var for var in (*at.path, at.expr) if var not in self._chain)
        return at if all(at.graph.sole_user(var) is not None for var in own) else None

    def _take(self, at: Cursor) -> None:
        self._operators += 1
        if at.dtype not in _FLOATS or self._operators > _MAX_OPERATORS:
            raise _BetterStored
        self._computed += [*at.path, at.expr]

    def _value(self, cursor: Cursor) -> Expr[Readings]:
        if (uniform := cursor.uniform()) and math.isfinite(uniform[0]):
            self._bindings += uniform[1]
            return constant(uniform[0])
        if not (at := self._operator(cursor)):
            return load(_loaded(cursor, _FLOATS))
        self._take(at)
        if at.name in ("take", "gather_elements"):
            return self._gather(at)
        if at.name == "where":
            return self._select(at)
        result = self._arithmetic(at)
        return result.then("cast", dtype=at.dtype) if at.dtype in HALF else result

    def _arithmetic(self, at: Cursor) -> Expr[Readings]:
        if at.name == "astype" and at.argument(0).dtype in _FLOATS:
            return self._value(at.argument(0))
        if at.name == "negative":
            return self._value(at.argument(0)).then("multiply", constant(-1))
        if at.name not in _ARITHMETIC:
            raise _BetterStored
        left, right = (self._value(at.argument(index)) for index in (0, 1))
        # A division costs a dozen instructions for each score. This one is within an ulp of it.
        if at.name == "divide" and right.op == "constant" and 1e-30 < abs(right.value or 0) < 1e30:
            return left.then("multiply", constant(1 / (right.value or 1)))
        return left.then(at.name, right)

    def _select(self, at: Cursor) -> Expr[Readings]:
        if self._operator(condition := at.argument(0)):
            raise _BetterStored
        is_true = node("less", constant(0), load(_loaded(condition, ("bool",))))
        return node("select", is_true, self._value(at.argument(1)), self._value(at.argument(2)))

    def _gather(self, at: Cursor) -> Expr[Readings]:
        """Only of indices that are clipped to the table, as a kernel cannot refuse one."""
        (table, ids), shape = at.call.args, at.shape or ()
        source, own = at.graph.shape(table), at.graph.shape(ids)
        if not source or own is None:
            raise _BetterStored
        axis = int(at.call.attrs.axis or 0) % len(source)
        # The result's axes from `axis` to `end` stand where the table has `axis`.
        end = axis + 1 + len(shape) - len(source)
        if at.name == "take":
            own = (*[ONE] * axis, *own, *[ONE] * (len(shape) - end))
        indices = at.to(ids, lambda x: (y := x.reshape(own)) and y.broadcast(shape), (at.expr,))
        clip, length = indices.before_views(), source[axis].static or 0
        if not is_table_index(clip.call, length) or self._operator(clip):
            raise _BetterStored
        others = (*source[:axis], *source[axis + 1 :]) == (*shape[:axis], *shape[end:])
        entries = (x for x in trace(at.graph, table) if x.dtype in _FLOATS and not x.is_scaled)
        tables = tuple(filter(None, (_as_table(x, at, axis, shape[axis:end]) for x in entries)))
        if not others or not tables:
            raise _BetterStored
        index: Expr[Readings] = node("load_index", operand=_loaded(clip.argument(0), ("int32",)))
        return index.then("gather", operand=tables, value=float(length))


def is_table_index(call: relax.Expr | None, length: int) -> bool:
    """Whether it clips int32 indices to a table of this length, as the kernels do."""
    if call is None or op_name(call) != "clip" or dtype_of(call) != "int32":
        return False
    bounds = [tir.as_size(x) if tir.is_static(x) else None for x in call.args[1:]]
    return bounds == [0, length - 1] and 0 < length <= _MAX_TABLE_LENGTH


def _as_table(term: Term, gather: Cursor, axis: int, spread: Shape) -> Term | None:
    """In the frame, with `axis` last and in its place the axes `spread`, along which it repeats."""
    view, repeats = term.view, [() if x == ONE else (Run(x, ZERO),) for x in spread]
    shape = (*view.shape[:axis], *spread, *view.shape[axis + 1 :])
    axes = (*view.axes[:axis], *repeats, *view.axes[axis + 1 :])
    if not (framed := gather.to_frame(View(shape, axes, view.offset))):
        return None
    entries = (*framed.shape, view.shape[axis])
    whole = View(entries, (*framed.axes, view.axes[axis]), framed.offset)
    return replace(term, view=whole).through(*gather.path, gather.expr)


def _is_broadcast(view: View) -> bool:
    return any(run.stride == ZERO for axis in view.axes for run in axis)


def _loaded(cursor: Cursor, dtypes: tuple[str, ...]) -> Readings:
    """Without the readings that would store a broadcast."""
    if not (terms := tuple(term for term in cursor.terms() if term.dtype in dtypes)):
        raise _BetterStored
    return _along_keys(tuple(term for term in terms if _is_broadcast(term.view)) or terms)


def _along_keys(terms: Readings) -> Readings:
    """Prefers readings that are contiguous along the keys, even at the cost of a copy."""
    dense = [t for t in terms if all(run.stride in (ZERO, ONE) for run in t.view.axes[-1])]
    return tuple(dense) or terms
