"""Restates a group norm with the channels last as slabs, for src/kernels/rows/group_norm.cuh."""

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


class Slabs(NamedTuple):
    rows: Rows
    # The channels of a group, or 0 if `rows` is no such norm and is unchanged.
    group_size: int


def as_slabs(rows: Rows) -> Slabs:
    branch, *others = rows.branches
    is_layer_norm = rows.norm and rows.norm.op == "layer_norm"
    if (
        others
        or branch.expression.find("partner", "row_max")
        or not is_layer_norm
        or not branch.rows
    ):
        return Slabs(rows, 0)
    pixels, group_size = rows.columns[::-1] if rows.columns[0] == ONE else rows.columns
    groups = branch.rows[-1].static
    is_channels_last = pixels != ONE and branch.source.strides[-3] == group_size
    if not (is_channels_last and groups and group_size.static):
        return Slabs(rows, 0)
    strides = (operand.strides for operand in branch.expression.operands)
    if group_size != ONE and any(group != inner * group_size for *_, group, _, inner in strides):
        return Slabs(rows, 0)

    def waste(count: int) -> tuple[bool, int]:
        size = count * group_size.factor * itemsize(branch.source.dtype)
        return size % _SECTOR_BYTES > 0, (size - _LINE_BYTES) * (1 if size > _LINE_BYTES else -99)

    for count in sorted((n for n in range(1, _THREADS + 1) if groups % n == 0), key=waste):
        slabs = _regrouped(rows, pixels, group_size, count)
        (width, may_be_unaligned), channels = chunk_width(slabs), count * group_size.factor
        if not may_be_unaligned and channels % width == 0 and channels <= _THREADS * width:
            return Slabs(slabs, group_size.factor)
    return Slabs(rows, 0)


def _regrouped(rows: Rows, pixels: Size, group_size: Size, count: int) -> Rows:
    """With `count` groups in each slab."""

    def moved(operand: Operand) -> Operand:
        *images, group, outer, inner = operand.strides
        columns = (inner, group) if group_size == ONE else (outer, inner)
        return replace(operand, strides=(*images, group * Size(count), *columns))

    (branch,) = rows.branches
    sizes = (*branch.rows[:-1], Size(branch.rows[-1].factor // count))
    branch = Branch(sizes, branch.expression.with_operands(moved))
    return replace(rows, columns=(pixels, group_size * Size(count)), branches=(branch,))
