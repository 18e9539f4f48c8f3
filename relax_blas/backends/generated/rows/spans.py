"""Restates rows that interleave, as a group norm's do when the channels are last, as spans.

src/kernels/rows/interleaved.cuh says what a span is.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ....descriptions.dtypes import itemsize
from ....descriptions.operands import Operand
from ....descriptions.rows import Branch, Rows
from ....descriptions.sizes import ONE, Size
from .form import chunk_width

_THREADS = 256
_SECTOR_BYTES, _LINE_BYTES = 32, 128


class Spans(NamedTuple):
    rows: Rows
    # The channels of a group, or 0 for rows that are as they were.
    members: int


def as_spans(rows: Rows) -> Spans:
    branch, *others = rows.branches
    is_layer_norm = rows.norm and rows.norm.op == "layer_norm"
    if others or branch.expression.find("partner") or not is_layer_norm or not branch.rows:
        return Spans(rows, 0)
    pixels, members = rows.columns[::-1] if rows.columns[0] == ONE else rows.columns
    groups = branch.rows[-1].static
    if pixels == ONE or not (groups and members.static) or branch.source.strides[-3] != members:
        return Spans(rows, 0)
    strides = (operand.strides for operand in branch.expression.operands)
    if members != ONE and any(group != member * members for *_, group, _, member in strides):
        return Spans(rows, 0)

    def waste(count: int) -> tuple[bool, int]:
        size = count * members.factor * itemsize(branch.source.dtype)
        return size % _SECTOR_BYTES > 0, (size - _LINE_BYTES) * (1 if size > _LINE_BYTES else -99)

    for count in sorted((n for n in range(1, _THREADS + 1) if groups % n == 0), key=waste):
        spans = _regrouped(rows, pixels, members, count)
        (width, may_be_unaligned), channels = chunk_width(spans), count * members.factor
        if not may_be_unaligned and channels % width == 0 and channels <= _THREADS * width:
            return Spans(spans, members.factor)
    return Spans(rows, 0)


def _regrouped(rows: Rows, pixels: Size, members: Size, count: int) -> Rows:
    """With `count` groups in a row."""

    def moved(operand: Operand) -> Operand:
        *images, group, outer, inner = operand.strides
        columns = (inner, group) if members == ONE else (outer, inner)
        return replace(operand, strides=(*images, group * Size(count), *columns))

    (branch,) = rows.branches
    sizes = (*branch.rows[:-1], Size(branch.rows[-1].factor // count))
    branch = Branch(sizes, branch.expression.with_operands(moved))
    return replace(rows, columns=(pixels, members * Size(count)), branches=(branch,))
