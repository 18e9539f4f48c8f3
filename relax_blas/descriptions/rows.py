"""One pass over rows: a norm or a softmax, a rotary embedding or a quantization, or one of each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from .dtypes import SHORT_NAMES
from .expressions import NORMS, Expr
from .operands import Operand
from .signature import Description
from .sizes import Size, volume


@dataclass(frozen=True)
class Branch:
    """One tensor of rows. The strides of its operands run over (*rows, *columns).

    The expression starts with the load of the rows, and ends in the store of the output.
    """

    rows: tuple[Size, ...]
    expression: Expr[Operand]

    @property
    def source(self) -> Operand:
        return self.expression.operands[0]

    @property
    def output(self) -> Operand:
        return self.expression.operands[-1]

    def operands(self) -> Iterator[tuple[Operand, str]]:
        """Each operand with its role."""
        yield self.source, "the rows"
        for x in self.expression.nodes:
            if x.op == "store" and x.operand:
                role = "the scales" if x.find("row_max") else "the sum"
                yield x.operand, "the output" if x is self.expression else role
            for y in x.args:
                if y.op == "load" and y.operand:
                    yield y.operand, "a rotary table" if y.pairing else f"an operand of {x.op}"


@dataclass(frozen=True)
class Rows(Description):
    """`m` counts the rows of the first branch, and `batch` is empty.

    There are several branches where queries and keys share a launch.
    """

    kind = "rows"

    # A row is a nest of two axes, such as a group's channels and their pixels.
    columns: tuple[Size, Size]
    branches: tuple[Branch, ...]

    @property
    def norm(self) -> Expr[Operand] | None:
        """The first branch's norm or softmax. The other branches have the same operator."""
        return self.branches[0].expression.find(*NORMS)

    @property
    def length(self) -> Size:
        return volume(self.columns)

    def operands(self) -> Iterator[tuple[Operand, str]]:
        return (item for branch in self.branches for item in branch.operands())

    def features(self) -> set[str]:
        return {SHORT_NAMES.get(operand.dtype, operand.dtype) for operand, _ in self.operands()}

    def __str__(self) -> str:
        other = "rotary" if self.branches[0].expression.find("partner") else "quantize"
        return f"{self.norm.op if self.norm else other} {self.m}x{self.length}"
