"""Cuts a branch's expression into the elementwise stages that the row kernel runs.

The kernel holds a row in registers. It needs other columns at two points only: for the norm, and
for the partner column of a rotary embedding.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ....descriptions.expressions import HELD, INPUT, NORMS, Expr, Pairing
from ....descriptions.operands import Operand
from ....descriptions.rows import Branch


class Stages(NamedTuple):
    # What the norm reads, and where that is also stored.
    before: Expr[Operand]
    kept: Operand | None
    # A function of the norm's result.
    after: Expr[Operand]
    # A function of that and of its partner, for the columns that are paired.
    paired: Expr[Operand] | None
    pairing: Pairing | None
    output: Operand

    @property
    def expressions(self) -> list[Expr[Operand]]:
        return [self.before, self.after, *filter(None, [self.paired])]

    @property
    def operands(self) -> list[Operand]:
        """In the order of the kernel's slots."""
        loaded = [operand for each in self.expressions for operand in each.operands]
        return [*loaded, *filter(None, [self.kept]), self.output]


def stages_of(branch: Branch) -> Stages:
    """Any other form of expression leaves a stage with an operator that is not elementwise."""
    x, paired, pairing = branch.expression.args[0], None, None
    if partner := x.find("partner"):
        own, pairing = partner.args[0], partner.pairing
        if x.op == "select" and x.args[0].op == "is_paired" and x.args[2] is own:
            x = x.args[1]
        paired = x.rewritten(
            lambda y, args: HELD if y is partner else INPUT if y is own else replace(y, args=args)
        )
        x = own
    cut = x.find(*NORMS) or x.nodes[0]
    before, kept = cut.args[0] if cut.args else cut, None
    if before.op == "store":
        before, kept = before.args[0], before.operand
    after = x.replacing(lambda y: y is cut, INPUT)
    return Stages(before, kept, after, paired, pairing, branch.output)
