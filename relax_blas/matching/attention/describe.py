"""Chooses a reading of each tensor and a split into sequences and heads, and describes the call."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tvm import relax

from ...descriptions.attention import Attention, Bound, Flag, Mask
from ...descriptions.operands import Operand
from ...descriptions.sizes import ONE, ZERO, Size, volume
from ..producers import Term
from ..rows.drafts import Draft
from ..signatures import Numbering
from ..view import Shape, View
from .biases import Biases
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
    biases: Biases
    sinks: Readings
    # With it, `output` is its codes.
    quantization: Draft | None = None

    @property
    def visible(self) -> Condition:
        return self.mask.visible or Condition()

    def all(self) -> Iterator[Readings]:
        yield from (self.query, self.key, self.value, self.output, *self.biases.tensors)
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
    splits: tuple[int, ...]
    # Each tensor's best reading that has strides over these axes.
    picks: dict[Readings, Pick]

    @property
    def merit(self) -> tuple[int, bool]:
        return sum(len(pick.term.bindings) for pick in self.picks.values()), not self.splits


def best_layout(found: Outline, tensors: Tensors, may_split: bool) -> AttentionLayout | None:
    """The split into sequences, heads and KV groups that absorbs the most view operators."""
    count = volume(found.leading)
    nests = [term.view.axes[0] for readings in tensors.all() for term in readings]
    inner = [volume(run.size for run in nest[i:]) for nest in nests for i in range(1, len(nest))]
    repeats = [term.view.axes[0][-1] for term in tensors.key if term.view.axes[0]]
    groups = [run.size.static for run in repeats if run.stride == ZERO and run.size.static]
    layouts = (
        _layout(tensors, sequences, heads, group, may_split)
        for heads in dict.fromkeys([*found.leading[1:][-1:], *inner, ONE])
        if (sequences := count.divided_by(heads))
        for group in dict.fromkeys([*(math.gcd(g, heads.factor) for g in groups), 1])
    )
    return max(filter(None, layouts), key=lambda layout: layout.merit, default=None)


def _layout(
    tensors: Tensors, sequences: Size, heads: Size, group: int, may_split: bool
) -> AttentionLayout | None:
    biases, picks = tensors.biases.tensors, {}
    splits = _splits(biases, sequences, heads) if may_split else ()

    def strides_of(readings: Readings, view: View) -> Shape | None:
        if splits and readings in biases:
            return _split_strides(view, sequences, heads, splits)
        shared = Size(group if readings in (tensors.key, tensors.value) else 1)
        return _strides(view, sequences, heads, shared)

    for readings in tensors.all():
        strided = (Pick(x, strides) for x in readings if (strides := strides_of(readings, x.view)))
        if not (pick := next(strided, None)):
            return None
        picks[readings] = pick
    return AttentionLayout(sequences, heads, group, splits, picks)


def _splits(biases: list[Readings], sequences: Size, heads: Size) -> tuple[int, ...]:
    """Those that the best readings of the biases need. Where two differ, the first has its way."""
    splits = [0] * 4
    for best, *_ in biases:
        view = best.view.reshape((sequences, heads, *best.view.shape[1:]))
        for axis, runs in enumerate(view.axes[:4] if view else ()):
            if len(runs) == 2 and not splits[axis]:
                splits[axis] = runs[1].size.static or 0
    return tuple(splits) if any(splits) else ()


def _split_strides(
    view: View, sequences: Size, heads: Size, splits: tuple[int, ...]
) -> Shape | None:
    """In the order of `BiasStrides`."""
    shape: list[Size] = []
    for size, split in zip((sequences, heads, *view.shape[1:3]), splits, strict=True):
        if not (outer := size.divided_by(Size(split)) if split else ONE):
            return None
        shape += [outer, Size(split) if split else size]
    parts = view.reshape((*shape, *view.shape[3:]))
    strides = parts.strides() if parts else None
    return (*strides[1:8:2], *strides[:8:2], *strides[8:]) if strides else None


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

    def scalar(term: Term) -> Operand:
        offset = numbering.size(term.view.offset)
        return Operand(numbering.position[term.source], term.dtype, (), offset)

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
    is_shifted = bool(tensors.biases.terms) or (mask.fill or ABSORBING) > ABSORBING
    query, key, value = (layout.picks[x].term for x in (tensors.query, tensors.key, tensors.value))
    after = tensors.quantization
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
        biases=tuple(term.with_operands(operand) for term in tensors.biases.terms),
        mask=mask,
        rounding=found.scores.rounding if is_shifted else None,
        sinks=optional(tensors.sinks),
        zeroes_empty_rows=found.zeroes_empty_rows,
        zeroes_nan_rows=found.zeroes_nan_rows,
        splits=layout.splits,
        quantization=after.function.with_operands(scalar) if after else None,
        signature=numbering.signature([output]),
    )
