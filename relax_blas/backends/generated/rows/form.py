"""What of a `Rows` is compiled into its kernel. src/kernels/rows/layout.h explains the terms."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ....descriptions.dtypes import itemsize
from ....descriptions.operands import Operand
from ....descriptions.rows import Branch, Rows
from ....descriptions.sizes import ONE, ZERO, Size
from .stages import stages_of

_WIDEST_ACCESS_BYTES = 16


class Slot(NamedTuple):
    dtype: str
    access: str
    nest: str


def inner_size(rows: Rows) -> Size:
    pairing = stages_of(rows.branches[0]).pairing
    return Size(pairing.width // 2) if pairing else rows.columns[1]


def slots(rows: Rows, branch: Branch) -> Iterator[tuple[Operand, Slot]]:
    stages = stages_of(branch)
    tables = stages.paired.operands if stages.paired else []
    for operand in stages.operands:
        outer, inner = operand.strides[-2:]
        if stages.pairing and any(operand is table for table in tables):
            nest, size = (
                ("Pairs", Size(2)) if stages.pairing.interleaved else ("Halves", inner_size(rows))
            )
            is_flat = outer == inner * size
        else:
            nest, is_flat = "Nested", rows.columns[0] == ONE or outer == inner * rows.columns[1]
        nest = "Flat" if is_flat else nest
        access = {ONE: "Adjacent", ZERO: "Repeated"}.get(inner, "Strided")
        yield operand, Slot(operand.dtype, "Strided" if nest == "Pairs" else access, nest)


def form(rows: Rows, branch: Branch) -> object:
    """Branches can share a launch if this is the same for each."""
    return [slot for _, slot in slots(rows, branch)], branch.expression.with_operands(bool)


def chunk_width(rows: Rows) -> tuple[int, bool]:
    """The widest chunk that may fit, and whether only a call's sizes tell if it does."""
    first = rows.branches[0]
    multiples = [rows.length]
    if pairing := stages_of(first).pairing:
        multiples.append(inner_size(rows) * Size(1 + pairing.interleaved))
    for branch in rows.branches:
        for operand, slot in slots(rows, branch):
            if slot.nest == "Nested":
                multiples.append(rows.columns[1])
            if slot.access == "Adjacent":
                multiples += [operand.offset, *operand.strides[: -2 if slot.nest == "Flat" else -1]]
            if slot.access == "Strided" and operand is branch.output:
                return 1, False
    width = _WIDEST_ACCESS_BYTES // itemsize(first.source.dtype)
    while not all(size.symbols or size.multiple_of(width) for size in multiples):
        width //= 2
    return width, not all(size.multiple_of(width) for size in multiples)
