"""Chooses a reading of each tensor and a split into sequences and heads, and describes the call."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvm import relax

from ...descriptions.attention import Attention, Bound, Flag, Mask
from ...descriptions.operands import Operand
from ...descriptions.sizes import ONE, ZERO, Size, volume
from ..producers import Term
from ..signatures import Numbering
from ..view import Shape, View
from .conditions import Condition
from .cursor import Readings
from .outline import Outline
from .scores import ABSORBING, Addend


@dataclass(frozen=True)
class Tensors:
    query: Readings
    key: Readings
    value: Readings
    output: Readings
    mask: Addend
    biases: Sequence[Readings]
    sinks: Readings

    @property
    def visible(self) -> Condition:
        return self.mask.visible or Condition()

    def all(self) -> Iterator[Readings]:
        yield from (self.query, self.key, self.value, self.output, *self.biases)
        yield from (readings for readings, _ in self.visible.flags)
        for limit in self.visible.limits:
            yield from filter(None, (limit.positions, limit.key_positions))
        yield from filter(None, [self.sinks])


class Pick(NamedTuple):
    term: Term
    strides: Shape


@dataclass(frozen=True)
class AttentionLayout:
    sequences: Size
    heads: Size
    group: int
    # Each tensor's best reading that has strides over these axes.
    picks: dict[Readings, Pick]

    @property
    def absorbed(self) -> int:
        return sum(len(pick.term.bindings) for pick in self.picks.values())


def best_layout(found: Outline, tensors: Tensors) -> AttentionLayout | None:
    """The split into sequences, heads and KV groups that absorbs the most view operators."""
    count = volume(found.leading)
    nests = [term.view.axes[0] for readings in tensors.all() for term in readings]
    inner = [volume(run.size for run in nest[i:]) for nest in nests for i in range(1, len(nest))]
    repeats = [term.view.axes[0][-1] for term in tensors.key if term.view.axes[0]]
    groups = [run.size.static for run in repeats if run.stride == ZERO and run.size.static]
    layouts = (
        _layout(tensors, sequences, heads, group)
        for heads in dict.fromkeys([*found.leading[1:][-1:], *inner, ONE])
        if (sequences := count.divided_by(heads))
        for group in dict.fromkeys([*(math.gcd(g, heads.factor) for g in groups), 1])
    )
    return max(filter(None, layouts), key=lambda layout: layout.absorbed, default=None)


def _layout(tensors: Tensors, sequences: Size, heads: Size, group: int) -> AttentionLayout | None:
    picks = {}
    for readings in tensors.all():
        shared = Size(group if readings in (tensors.key, tensors.value) else 1)
        strided = ((x, _strides(x.view, sequences, heads, shared)) for x in readings)
        if not (pick := next((Pick(term, strides) for term, strides in strided if strides), None)):
            return None
        picks[readings] = pick
    return AttentionLayout(sequences, heads, group, picks)


def _strides(view: View, sequences: Size, heads: Size, shared: Size) -> Shape | None:
    """Of a tensor that has one head for every `shared` heads of the query."""
    own = heads.divided_by(shared)
    split = own and view.reshape((sequences, own, shared, *view.shape[1:]))
    strides = split and split.strides()
    return (*strides[:2], *strides[3:]) if strides and strides[2] == ZERO else None


def describe(
    found: Outline,
    tensors: Tensors,
    layout: AttentionLayout,
    numbering: Numbering,
    output: relax.Var,
) -> Attention:
    def operand(readings: Readings) -> Operand:
        term, strides = layout.picks[readings]
        is_output = readings is tensors.output
        argument = len(numbering.position) if is_output else numbering.position[term.source]
        offset = numbering.size(term.view.offset)
        return Operand(argument, term.dtype, numbering.sizes(strides), offset)

    def optional(readings: Readings) -> Operand | None:
        return operand(readings) if readings else None

    def bounds(is_last: bool) -> tuple[Bound, ...]:
        return tuple(
            Bound(numbering.sizes(x.offset), optional(x.positions), optional(x.key_positions))
            for x in tensors.visible.limits
            if x.is_last == is_last
        )

    flags = tuple(Flag(operand(readings), hides) for readings, hides in tensors.visible.flags)
    mask = Mask(bounds(False), bounds(True), flags)
    if mask and math.isfinite(fill := tensors.mask.fill):
        mask = Mask(mask.first, mask.last, flags, fill, tensors.mask.replaces)
    is_shifted = bool(tensors.biases) or (mask.fill or ABSORBING) > ABSORBING
    query, key, value = (layout.picks[x].term for x in (tensors.query, tensors.key, tensors.value))
    return Attention(
        batch=numbering.sizes((layout.sequences, layout.heads)),
        m=numbering.size(found.queries),
        keys=numbering.size(found.keys),
        group=layout.group,
        head_dim=query.view.shape[-1].factor,
        value_head_dim=value.view.shape[-1].factor,
        query=operand(tensors.query),
        key=operand(tensors.key),
        value=operand(tensors.value),
        output=operand(tensors.output),
        scale=found.scores.scale * query.constant * key.constant,
        cap=found.scores.cap,
        biases=tuple(map(operand, tensors.biases)),
        mask=mask,
        rounding=found.scores.rounding if is_shifted else None,
        sinks=optional(tensors.sinks),
        zeroes_empty_rows=found.zeroes_empty_rows,
        zeroes_nan_rows=found.zeroes_nan_rows,
        signature=numbering.signature([output]),
    )
