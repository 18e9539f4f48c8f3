"""Concrete values for a graph's symbolic sizes, at which it can be timed."""

from __future__ import annotations

from tvm import relax

from ..descriptions.sizes import SIZE_OPERATORS, Size
from ..matching.graph import Graph
from ..matching.match import Match
from ..matching.signatures import argument_kind, argument_shape

_TYPICAL_BATCH, _TYPICAL_SIZE = 4, 512


class TrialSizes:
    def __init__(self, graph: Graph, values: dict[relax.Var, int]) -> None:
        self._graph, self._values = graph, values

    @staticmethod
    def with_m(graph: Graph, match: Match, m: int) -> TrialSizes:
        """Values that make the match's M about `m`."""
        description, values = match.description, {}
        in_batch = {index for size in description.batch for index in size.symbols}
        for index, symbol in enumerate(description.signature.symbols):
            if symbol.op == "axis":
                size = argument_shape(graph, match.inputs[symbol.left.factor])[symbol.right.factor]
                value = _TYPICAL_BATCH if index in in_batch else _TYPICAL_SIZE
                if index in description.m.symbols:  # The last of M's symbols carries all of it.
                    is_last = index == description.m.symbols[-1]
                    value = max(1, m // description.m.factor) if is_last else 1
                values[graph.atoms[size.symbols[0]]] = value
        return TrialSizes(graph, values)

    def value(self, size: Size) -> int:
        result = size.factor
        for atom in map(self._graph.atoms.__getitem__, size.symbols):
            if isinstance(atom, tuple):
                result *= SIZE_OPERATORS[atom[0]](self.value(atom[1]), self.value(atom[2]))
            else:
                result *= self._values.get(atom, _TYPICAL_SIZE)
        return result

    def spec(self, expr: relax.Expr) -> tuple[str, list[int]]:
        """The dtype, or "shape", and the shape of an argument."""
        return argument_kind(expr), [self.value(size) for size in argument_shape(self._graph, expr)]

    def symbols(self, match: Match) -> list[int]:
        """The values of a match's `Signature.symbols`."""
        values: list[int] = []
        for symbol in match.description.signature.symbols:
            left, right = symbol.left.value(values), symbol.right.value(values)
            if symbol.op == "axis":
                values.append(self.spec(match.inputs[left])[1][right])
            else:
                values.append(SIZE_OPERATORS[symbol.op](left, right))
        return values
