"""Builds a match's `Signature`, numbering its arguments and symbols canonically."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tvm import relax

from ..descriptions.signature import Argument, Signature
from ..descriptions.sizes import Size, Symbol
from ..ir.queries import dtype_of
from .graph import Graph
from .view import Shape


def with_shape_argument(
    graph: Graph,
    inputs: list[relax.Expr],
    bindings: Iterable[relax.Var],
    sizes: Iterable[Size] = (),
) -> list[relax.Expr]:
    """`inputs`, then a shape with any variables of `bindings` or `sizes` that no axis gives."""
    bound = {size for x in inputs for size in argument_shape(graph, x)}
    found: dict[relax.Var, None] = {}

    def visit(size: Size) -> None:
        for index in size.symbols:
            if isinstance(atom := graph.atoms[index], tuple):
                visit(atom[1])
                visit(atom[2])
            elif Size(1, (index,)) not in bound:
                found[atom] = None

    for tensor in [*inputs, *sorted(bindings, key=graph.position.__getitem__)]:
        for size in graph.shape(tensor) or ():
            visit(size)
    for size in sizes:
        visit(size)
    return [*inputs, relax.ShapeExpr(list(found))] if found else inputs


def argument_kind(expr: relax.Expr) -> str:
    return "shape" if isinstance(expr.ty, relax.ShapeType) else dtype_of(expr)


def argument_shape(graph: Graph, expr: relax.Expr) -> Shape:
    shape = graph.sizes(expr.ty.values) if argument_kind(expr) == "shape" else graph.shape(expr)
    assert shape is not None
    return shape


class Numbering:
    """Renumbers a graph's symbols in order of use, so that equal layers get equal descriptions."""

    def __init__(self, graph: Graph, inputs: Sequence[relax.Expr]) -> None:
        self.position = {expr: index for index, expr in enumerate(inputs)}
        self._symbols: list[Symbol] = []
        self._graph, self._inputs, self._atoms = graph, inputs, graph.atoms
        self._renumbered: dict[int, int] = {}
        for position, expr in enumerate(inputs):
            for axis, size in enumerate(argument_shape(graph, expr)):
                index = size.symbols[0] if size.factor == 1 and len(size.symbols) == 1 else None
                if index is not None and not isinstance(atom := self._atoms[index], tuple):
                    if index not in self._renumbered:
                        most = graph.bounds.get(atom.name)
                        self._define(index, Symbol("axis", Size(position), Size(axis), most))

    def _define(self, index: int, symbol: Symbol) -> None:
        self._renumbered[index] = len(self._symbols)
        self._symbols.append(symbol)

    def size(self, size: Size) -> Size:
        if not size.symbols:
            return size
        for index in size.symbols:
            if index not in self._renumbered:
                if not isinstance(atom := self._atoms[index], tuple):
                    raise ValueError(f"no argument gives the size {atom.name}")
                self._define(index, Symbol(atom[0], self.size(atom[1]), self.size(atom[2])))
        return Size(size.factor, tuple(sorted(self._renumbered[i] for i in size.symbols)))

    def sizes(self, sizes: Shape) -> Shape:
        return tuple(map(self.size, sizes))

    def signature(self, outputs: Sequence[relax.Var]) -> Signature:
        """Call it last: it lists the symbols that have been used."""

        def arguments(tensors: Sequence[relax.Expr]) -> tuple[Argument, ...]:
            return tuple(
                Argument(argument_kind(x), self.sizes(argument_shape(self._graph, x)))
                for x in tensors
            )

        return Signature(arguments(self._inputs), arguments(outputs), tuple(self._symbols))
