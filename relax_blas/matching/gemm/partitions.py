"""Reads a matmul whose result is split by columns as one product for each partition.

So a merged weight, such as `gate_up` or `qkv`, fuses as separate ones would. Each product reads its
own rows of the weight, and its own columns of what was applied before the split.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tvm import relax

from ...descriptions.expressions import Expr
from ...descriptions.sizes import ONE, ZERO, Size, volume
from ...ir.queries import op_name
from ..graph import Graph
from ..view import View
from ..view_operators import Change, view_of
from .consumers import Link
from .describe import FusedMatmul
from .operands import Blocks, Side, matrix_strides, read_blocks
from .reader import Readings


class _Columns(NamedTuple):
    start: int
    width: Size
    step: int


def partitions_of(graph: Graph, whole: FusedMatmul) -> list[FusedMatmul]:
    """A product for each partition, from left to right, if nothing else reads the whole result."""
    n = whole.site.frame[-1].static
    if not n or ZERO in whole.site.frame or not graph.is_internal(whole.end):
        return []
    readers: list[relax.Var] = []
    for user in graph.users[whole.end]:
        is_split = op_name(graph.values.get(user)) == "split" and graph.is_internal(user)
        readers += graph.users[user] if is_split else [user]
    found = [partition for reader in readers if (partition := _piece(graph, whole, reader))]
    if not 1 < len(found) == len(readers) or sum(c.width.factor for c, _ in found) > n:
        return []
    found.sort(key=lambda partition: partition[0].start)
    branches = [branch for columns, link in found if (branch := _sliced(whole, columns, link))]
    return branches if len(branches) == len(found) else []


def _piece(graph: Graph, whole: FusedMatmul, var: relax.Var) -> tuple[_Columns, Link] | None:
    """The columns of the result that `var` holds, if it is a slice along N and nothing more."""
    *rows, n = frame = whole.site.frame
    move, shape = view_of(graph, var), graph.shape(whole.end)
    view = move.change(View.contiguous(shape)) if move and shape else None
    width = view and volume(view.shape).divided_by(volume(rows))
    if not move or not view or not width or not width.static:
        return None
    framed, start = view.reshape((*rows, width)), view.offset.static
    strides = framed and framed.strides()
    step = 1 if width == ONE else strides[-1].static if strides else None
    if start is None or not step or start + (width.static - 1) * step >= n.factor:
        return None
    if framed != View.contiguous(frame).window(-1, start, width, step):
        return None
    return _Columns(start, width, step), Link(var, move.bindings)


def _sliced(whole: FusedMatmul, columns: _Columns, link: Link) -> FusedMatmul | None:
    def sliced(x: Expr[Readings]) -> Expr[Readings]:
        return x.with_operands(
            lambda terms: tuple(filter(None, (t.viewed(cut(-1)) for t in terms)))
        )

    def cut(axis: int) -> Change:
        return lambda view: view.window(axis, *columns)

    def cut_blocks(blocks: Blocks | None) -> Blocks | None:
        values = blocks and blocks.term.viewed(cut(-2))
        return read_blocks(values) if values else None

    weight = whole.b.term.viewed(cut(-2))
    strides = weight and weight.view.strides()
    if not weight or not strides or not matrix_strides(strides, columns.width, whole.site.k):
        return None
    blocks, zero, shift = map(cut_blocks, (whole.b.blocks, whole.b.zero, whole.b.shift))
    chain = [replace(each, function=sliced(each.function)) for each in whole.chain]
    branch = FusedMatmul(
        replace(whole.site, frame=(*whole.site.frame[:-1], columns.width)),
        replace(whole.a, scales=tuple(map(sliced, whole.a.scales))),
        Side(weight, blocks, tuple(map(sliced, whole.b.scales)), zero, shift),
        (*chain, link),
    )
    keeps_operands = all(branch.function.operands) and len(branch.b.all_blocks) == len(
        whole.b.all_blocks
    )
    return branch if keeps_operands else None
