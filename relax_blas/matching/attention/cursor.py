"""A tensor on the way from attention back to its inputs, with the path that led to it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from tvm import relax

from ...descriptions.dtypes import FLOAT, is_exact_upcast
from ...ir.queries import dtype_of, op_name
from ..graph import Graph
from ..producers import Term, trace
from ..view import Shape, View
from ..view_operators import Change

Bindings = tuple[relax.Var, ...]
# The ways to read or write one tensor, the best first.
Readings = tuple[Term, ...]


@dataclass(frozen=True, eq=False)
class Cursor:
    """A tensor, and how attention indexes it.

    `to_frame` turns a view of the tensor into one with three axes: all the sequences and heads,
    then the rows and the columns of a matrix. `path` holds the bindings that were walked through.
    """

    graph: Graph
    expr: relax.Expr
    to_frame: Change
    path: Bindings = ()

    @property
    def call(self) -> relax.Call:
        return self.graph.producer(self.expr)

    @property
    def name(self) -> str | None:
        return op_name(self.call) if self.shape is not None else None

    @property
    def dtype(self) -> str:
        return dtype_of(self.expr)

    @property
    def shape(self) -> Shape | None:
        return self.graph.shape(self.expr)

    def restarted(self) -> Cursor:
        return replace(self, path=())

    def to(self, source: relax.Expr, change: Change, bindings: Bindings) -> Cursor:
        def to_frame(view: View) -> View | None:
            changed = change(view)
            return changed and self.to_frame(changed)

        return Cursor(self.graph, source, to_frame, self.path + bindings)

    def argument(self, index: int) -> Cursor:
        """An operand of an elementwise call."""
        shape = self.shape or ()
        return self.to(self.call.args[index], lambda view: view.broadcast(shape), (self.expr,))

    def before_views(self) -> Cursor:
        return self.to(*self.graph.before_views(self.expr))

    def before_upcast(self) -> Cursor | None:
        """The narrower float tensor, if this is a view of its exact upcast."""
        at = self.before_views()
        source = at.argument(0) if at.name == "astype" else None
        is_exact = source and source.dtype in FLOAT and is_exact_upcast(source.dtype, at.dtype)
        return source if is_exact else None

    def view(self) -> View | None:
        return None if self.shape is None else self.to_frame(View.contiguous(self.shape))

    def terms(self) -> list[Term]:
        """The tensor's readings as views of earlier ones, from the one that absorbs the most."""
        plain = (term for term in trace(self.graph, self.expr) if not term.is_scaled)
        return [framed.through(*self.path) for t in plain if (framed := t.viewed(self.to_frame))]

    @cached_property
    def float_terms(self) -> Readings:
        return tuple(term for term in self.terms() if term.dtype in FLOAT)

    def uniform(self) -> tuple[float, Bindings] | None:
        """The value that every element has, with the bindings that say so."""
        found = self.graph.uniform(self.expr)
        return (found[0], (*self.path, *found[1])) if found else None

    def scaling(self) -> tuple[Cursor, float] | None:
        """What this is a constant multiple of, and that constant."""
        for index in {"multiply": (0, 1), "divide": (0,)}.get(self.name or "", ()):
            scalar, rest = self.graph.scalar(self.call.args[1 - index]), self.argument(index)
            if scalar and scalar[0] and rest.shape == self.shape:
                factor = scalar[0] if self.name == "multiply" else 1 / scalar[0]
                return replace(rest, path=(*rest.path, *scalar[1])), factor
        return None
