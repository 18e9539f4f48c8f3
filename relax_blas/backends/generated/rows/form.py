"""The access patterns that are compiled into a row kernel. See src/kernels/rows/layout.h."""

from __future__ import annotations

from collections.abc import Iterator

from ....descriptions.dtypes import itemsize
from ....descriptions.operands import Operand
from ....descriptions.rows import Branch, Rows
from ....descriptions.sizes import ONE, ZERO, Size
from ..frame import Slot
from .stages import stages_of

_WIDEST_ACCESS_BYTES = 16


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
        access = {ONE: "Contiguous", ZERO: "Broadcast"}.get(inner, "Strided")
        yield operand, Slot(operand.dtype, "Strided" if nest == "Pairs" else access, nest)


def form(rows: Rows, branch: Branch) -> object:
    """Branches can share a launch if this is the same for each."""
    return [slot for _, slot in slots(rows, branch)], branch.expression.with_operands(bool)


def chunk_width(rows: Rows) -> tuple[int, bool]:
    """The widest vectorized access, and whether its alignment must be checked at run time."""
    first = rows.branches[0]
    multiples = [rows.length]
    if pairing := stages_of(first).pairing:
        multiples.append(inner_size(rows) * Size(1 + pairing.interleaved))
    for branch in rows.branches:
        for operand, slot in slots(rows, branch):
            if slot.nest == "Nested":
                multiples.append(rows.columns[1])
            if slot.access == "Contiguous":
                multiples += [operand.offset, *operand.strides[: -2 if slot.nest == "Flat" else -1]]
            if slot.access == "Strided" and operand is branch.output:
                return 1, False
    width = _WIDEST_ACCESS_BYTES // itemsize(first.source.dtype)
    while not all(size.symbols or size.multiple_of(width) for size in multiples):
        width //= 2
    return width, not all(size.multiple_of(width) for size in multiples)
