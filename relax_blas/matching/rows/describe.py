"""Assembles drafts into a `Rows`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tvm import relax

from ...descriptions.expressions import load
from ...descriptions.operands import Operand
from ...descriptions.rows import Branch, Rows
from ...descriptions.sizes import ONE, ZERO, Size, volume
from ...ir.queries import dtype_of
from ..graph import Graph
from ..producers import Term
from ..signatures import Numbering
from ..view import Shape, View
from .drafts import Draft


class _Axis(NamedTuple):
    """Adjacent axes of a draft, merged into one that has the stride of the `innermost`."""

    size: Size
    innermost: int | None


def describe(graph: Graph, drafts: Sequence[Draft], inputs: Sequence[relax.Expr]) -> Rows | None:
    """`inputs` are the call's arguments. None if the rows are not alike, or too deeply nested."""
    columns = list(map(_column_axes, drafts))
    kinds = {
        (draft.norm and (draft.norm.op, draft.norm.value), tuple(axis.size for axis in axes))
        for draft, axes in zip(drafts, columns, strict=True)
    }
    if len(kinds) > 1 or len(columns[0]) > 2:
        return None
    outputs = [var for draft in drafts for var in draft.outputs]
    numbering = Numbering(graph, inputs)
    places = {var: len(inputs) + index for index, var in enumerate(outputs)}
    branches = tuple(
        _branch(draft, axes, numbering, places) for draft, axes in zip(drafts, columns, strict=True)
    )
    outer, inner = (numbering.size(axis.size) for axis in columns[0])
    return Rows(
        batch=(),
        m=volume(branches[0].rows),
        columns=(outer, inner),
        branches=branches,
        signature=numbering.signature(outputs),
    )


def _branch(
    draft: Draft, columns: list[_Axis], numbering: Numbering, places: dict[relax.Var, int]
) -> Branch:
    rows = _row_axes(draft)
    sizes = numbering.sizes(tuple(axis.size for axis in rows))
    tables = {id(x.operand) for x in draft.function.nodes if x.pairing}

    def operand(term: Term) -> Operand:
        strides = _strides(term.view)
        picked = [ZERO if axis is None else strides[axis] for _, axis in rows + columns]
        picked[-2:] = strides[-2:] if id(term) in tables else picked[-2:]
        argument = places[term.source] if term.source in places else numbering.position[term.source]
        offset = term.view.offset
        return Operand(argument, term.dtype, numbering.sizes(tuple(picked)), numbering.size(offset))

    output = Term(draft.end, dtype_of(draft.end), View.contiguous(draft.source.view.shape))
    expression = draft.function.of(load(draft.source)).then("store", operand=output)
    return Branch(sizes, expression.with_operands(operand))


def _strides(view: View) -> Shape:
    strides = view.strides()
    assert strides is not None
    return strides


def _row_axes(draft: Draft) -> list[_Axis]:
    """The axes that count rows, in the source's memory order, so that it is read sequentially."""
    frame, strides = draft.source.view.shape, _strides(draft.source.view)
    order = sorted(
        (axis for axis in range(len(frame)) if axis not in draft.column_axes),
        key=lambda axis: (-len(strides[axis].symbols), -strides[axis].factor),
    )
    return _merged(frame, order, [View.contiguous(frame), *(t.view for t in draft.terms())])


def _column_axes(draft: Draft) -> list[_Axis]:
    frame = draft.source.view.shape
    views = [x.operand.view for x in draft.function.nodes if x.operand and not x.pairing]
    axes = _merged(frame, draft.column_axes, [draft.source.view, *views])
    return [_Axis(ONE, None)] * (2 - len(axes)) + axes


def _merged(frame: Shape, order: Sequence[int], views: Sequence[View]) -> list[_Axis]:
    """Merges neighbours in `order` where every view allows."""
    merged: list[_Axis] = []
    every = list(map(_strides, views))
    for axis in (axis for axis in order if frame[axis] != ONE):
        size, outer = merged[-1] if merged else (ONE, None)
        if outer is not None and all(each[outer] == each[axis] * frame[axis] for each in every):
            merged[-1] = _Axis(size * frame[axis], axis)
        else:
            merged.append(_Axis(frame[axis], axis))
    return merged
