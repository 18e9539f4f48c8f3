"""What the finder of each kind gives to the planner."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from tvm import relax

from ..descriptions.signature import Description
from ..descriptions.sizes import Size
from .graph import Graph
from .signatures import with_shape_argument


@dataclass(frozen=True)
class Part:
    """An anchor of a match, such as one of its matmuls, as the report shows it."""

    var: relax.Var
    # For a matmul, (*batch, M, N, K) in the description's symbols.
    sizes: tuple[Size, ...]
    # Of the operands as they are read, and of the result as it is left.
    dtypes: tuple[str, ...]
    # The names of what is fused with it.
    fused: tuple[str, ...]
    # For a matmul inside the composite `var`, the name that reports give it.
    inner_name: str | None = None

    @property
    def name(self) -> str:
        return self.inner_name or self.var.name


@dataclass(frozen=True)
class Match:
    """A description and the piece of the graph that it stands for."""

    description: Description
    parts: tuple[Part, ...]
    inputs: tuple[relax.Expr, ...]
    outputs: tuple[relax.Var, ...]
    # The bindings that the call replaces: its anchors, and its fused prologue and epilogue.
    computed: tuple[relax.Var, ...]
    # Those, and the views, casts and constants that it reads through, which others may use too.
    bindings: frozenset[relax.Var]

    @property
    def place(self) -> relax.Var:
        """The binding whose place the call takes."""
        return self.outputs[0] if len(self.outputs) == 1 else self.parts[0].var


class Finder(ABC):
    """Offers the operations of one kind in a graph. Only the plan claims them."""

    kind: ClassVar[str]
    # The anchors: the Relax operators around which a match grows.
    operators: ClassVar[tuple[str, ...]]
    # What the names of its functions call the operation, if not by its kind.
    label: ClassVar[str | None] = None
    # Where an operator costs the same with either of two kinds, as a reshape does, the higher one
    # takes it. That shapes the descriptions, so a change would orphan tuning records.
    precedence: ClassVar[int] = 0

    def __init__(self, graph: Graph, parameters: Sequence[relax.Expr] | None = None) -> None:
        """`parameters` fixes the arguments and their order, for a function that already exists."""
        self.graph = graph
        self._parameters = parameters

    def anchors(self) -> list[relax.Var]:
        return self.graph.calls_of(*self.operators)

    def arguments(
        self, read: Iterable[relax.Expr], bindings: Iterable[relax.Var], sizes: Iterable[Size] = ()
    ) -> list[relax.Expr]:
        """Of a call that reads these tensors, absorbs these bindings and needs these sizes."""
        if self._parameters is not None:
            return list(dict.fromkeys([*self._parameters, *read]))
        return with_shape_argument(self.graph, list(dict.fromkeys(read)), bindings, sizes)

    @abstractmethod
    def alone(self, var: relax.Var) -> Iterator[list[Match]] | str:
        """The ways to offload one operator, or why it cannot be described.

        Each list has one reading of the operands, with ever fewer of the consumers. A later list
        leaves more of the operands' producers to TVM.
        """

    def is_better_in_a_fusion(self, match: Match, is_on_cpu: bool) -> bool:
        """Whether a fusion is faster, as where it saves a pass over memory by taking a neighbor."""
        return False

    def is_optional(self, var: relax.Var) -> bool:
        """Whether a fusion serves this anchor about as well, so that a refusal is not reported."""
        return False

    def together(self, var: relax.Var, accepts: Callable[[Description], bool]) -> Match | None:
        """One launch for this operator and later siblings, such as the projections Q, K and V."""
        return None
