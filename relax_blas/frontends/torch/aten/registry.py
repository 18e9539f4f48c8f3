"""The table from ATen operators to the functions that lower them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tvm import relax

from ....ir.builder import Builder
from ....ir.shapes import Dimension
from ...common.writes import WriteLog


class Layout(NamedTuple):
    """Where torch keeps the elements of a tensor."""

    strides: list[Dimension]
    offset: Dimension
    # Its axes from outermost to innermost.
    order: list[int]


class Site(Builder):
    """A builder for one node, which knows the results that torch expects of it."""

    def __init__(
        self,
        blocks: relax.BlockBuilder,
        shapes: list[list[Dimension]],
        dtype: str,
        layout: Callable[[], Layout],
        writes: WriteLog,
    ) -> None:
        super().__init__(blocks)
        self.shapes = shapes
        self.shape = shapes[0]
        self.dtype = dtype
        # Of the first argument.
        self.layout = layout
        self.writes = writes


# Takes a Site, then the operator's arguments in the order of its schema, with defaults filled in.
# The translator casts the result to the node's dtype. An operator with several results returns a
# list, which may stop short of those that only a backward pass reads.
Lowering = Callable[..., Any]

LOWERINGS: dict[str, Lowering] = {}

# Operators that take half-precision operands in float32 just as well.
ARITHMETIC: set[str] = set()


def lowers(*names: str, arithmetic: bool = False) -> Callable[[Lowering], Lowering]:
    """Register a lowering under names such as `add.Tensor`, or `relu` for a default overload."""

    def register(lowering: Lowering) -> Lowering:
        for name in names:
            # The dots tell how much of namespace.operator.overload is given.
            full_name = [f"aten.{name}.default", f"aten.{name}", name][name.count(".")]
            LOWERINGS[full_name] = lowering
            if arithmetic:
                ARITHMETIC.add(full_name)
        return lowering

    return register
