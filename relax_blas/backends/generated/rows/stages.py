"""Cuts a branch's expression into the elementwise stages that the row kernel runs.

The kernel holds a row in registers. It needs other columns at two points only: for the norm, and
then for the partner column of a rotary embedding or the largest magnitude of a quantization.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ....descriptions.expressions import HELD, INPUT, NORMS, Expr, Pairing
from ....descriptions.operands import Operand
from ....descriptions.rows import Branch


class Quantization(NamedTuple):
    """One with dynamic scales."""

    # Where what it reads is also stored.
    kept: Operand | None
    # The codes, as a function of that and of its largest magnitude. Its stores are the scales.
    codes: Expr[Operand]
    # The columns that share a scale, or 0 for the whole row.
    block: int


class Stages(NamedTuple):
    # What the norm reads, and where that is also stored.
    before: Expr[Operand]
    kept: Operand | None
    # A function of the norm's result.
    after: Expr[Operand]
    # A function of that and of its partner, for the columns that are paired.
    paired: Expr[Operand] | None
    pairing: Pairing | None
    quantization: Quantization | None
    output: Operand

    @property
    def expressions(self) -> list[Expr[Operand]]:
        codes = self.quantization and self.quantization.codes
        return [self.before, self.after, *filter(None, [codes, self.paired])]

    def operands_of(self, op: str) -> list[Operand]:
        nodes = (x for each in self.expressions for x in each.nodes)
        return [x.operand for x in nodes if x.op == op and x.operand]

    @property
    def operands(self) -> list[Operand]:
        """In the order of the kernel's slots."""
        kept = filter(None, [self.kept, self.quantization and self.quantization.kept])
        return [*self.operands_of("load"), *kept, *self.operands_of("store"), self.output]


def _with_inputs(x: Expr[Operand], first: Expr[Operand], second: Expr[Operand]) -> Expr[Operand]:
    return x.rewritten(
        lambda y, args: HELD if y is second else INPUT if y is first else replace(y, args=args)
    )


def _before_store(x: Expr[Operand]) -> tuple[Expr[Operand], Operand | None]:
    return (x.args[0], x.operand) if x.op == "store" else (x, None)


def stages_of(branch: Branch) -> Stages:
    """Any other form of expression leaves a stage with an operator that is not elementwise."""
    x, paired, pairing, quantization = branch.expression.args[0], None, None, None
    if partner := x.find("partner"):
        own, pairing = partner.args[0], partner.pairing
        if x.op == "select" and x.args[0].op == "is_paired" and x.args[2] is own:
            x = x.args[1]
        paired, x = _with_inputs(x, own, partner), own
    elif (peak := x.find("row_max")) and peak.args[0].op == "abs":
        own = peak.args[0].args[0]
        codes, (x, kept) = _with_inputs(x, own, peak), _before_store(own)
        quantization = Quantization(kept, codes, int(peak.value or 0))
    cut = x.find(*NORMS) or x.nodes[0]
    before, kept = _before_store(cut.args[0] if cut.args else cut)
    after = x.replacing(lambda y: y is cut, INPUT)
    return Stages(before, kept, after, paired, pairing, quantization, branch.output)
