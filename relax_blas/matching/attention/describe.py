"""Chooses a reading of each tensor and a split into sequences and heads, and describes the call."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import relax

from ...descriptions.attention import Attention, Bound, Flag, Mask
from ...descriptions.operands import Operand
from ...descriptions.sizes import ONE, ZERO, Size, volume
from ..producers import Term
from ..signatures import Numbering
from ..view import Shape
from .conditions import Condition
from .outline import Outline
from .scores import ABSORBING, Addend

Readings = tuple[Term, ...]


@dataclass(frozen=True)
class Tensors:
    """The ways to read or write each tensor, the best first."""

    query: Readings
    key: Readings
    value: Readings
    output: Readings
    mask: Addend
    biases: Sequence[Addend]
    sinks: Readings

    @property
    def visible(self) -> Condition:
        return self.mask.visible or Condition()

    def all(self) -> Iterator[Readings]:
        yield from (self.query, self.key, self.value, self.output)
        yield from (bias.readings for bias in self.biases)
        yield from (readings for readings, _ in self.visible.flags)
        for limit in self.visible.limits:
            yield from filter(None, (limit.positions, limit.key_positions))
        yield from filter(None, [self.sinks])


@dataclass(frozen=True)
class AttentionLayout:
    sequences: Size
    heads: Size
    group: int

    def strides(self, term: Term, grouped: bool = False) -> Shape | None:
        group = Size(self.group if grouped else 1)
        heads = self.heads.divided_by(group)
        view = heads and term.view.reshape((self.sequences, heads, group, *term.view.shape[1:]))
        strides = view.strides() if view else None
        return (*strides[:2], *strides[3:]) if strides and strides[2] == ZERO else None

    def pick(self, tensors: Tensors, readings: Readings) -> Term | None:
        grouped = readings is tensors.key or readings is tensors.value
        return next((term for term in readings if self.strides(term, grouped)), None)

    def picks(self, tensors: Tensors) -> list[Term] | None:
        picked = [self.pick(tensors, readings) for readings in tensors.all()]
        return [term for term in picked if term] if all(picked) else None


def best_layout(found: Outline, tensors: Tensors) -> AttentionLayout | None:
    """The split into sequences, heads and KV groups that absorbs the most view operators."""
    count = volume(found.leading)
    nests = [term.view.axes[0] for readings in tensors.all() for term in readings]
    inner = [volume(run.size for run in nest[i:]) for nest in nests for i in range(1, len(nest))]
    repeats = [term.view.axes[0][-1] for term in tensors.key if term.view.axes[0]]
    groups = [run.size.static for run in repeats if run.stride == ZERO and run.size.static]
    best, most = None, -1
    for heads in dict.fromkeys([*found.leading[1:][-1:], *inner, ONE]):
        for group in dict.fromkeys([*(math.gcd(g, heads.factor) for g in groups), 1]):
            sequences = count.divided_by(heads)
            layout = AttentionLayout(sequences, heads, group) if sequences else None
            picks = layout and layout.picks(tensors)
            if picks and (absorbed := sum(len(term.bindings) for term in picks)) > most:
                best, most = layout, absorbed
    return best


def describe(
    found: Outline,
    tensors: Tensors,
    layout: AttentionLayout,
    numbering: Numbering,
    output: relax.Var,
) -> Attention:
    def chosen(readings: Readings) -> Term:
        term = layout.pick(tensors, readings)
        assert term
        return term

    def operand(readings: Readings) -> Operand:
        term = chosen(readings)
        strides = layout.strides(term, readings is tensors.key or readings is tensors.value)
        is_output = readings is tensors.output
        argument = len(numbering.position) if is_output else numbering.position[term.source]
        offset = numbering.size(term.view.offset)
        return Operand(argument, term.dtype, numbering.sizes(strides or ()), offset)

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
    query, key, value = map(chosen, (tensors.query, tensors.key, tensors.value))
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
        biases=tuple(operand(bias.readings) for bias in tensors.biases),
        mask=mask,
        rounding=found.scores.rounding if is_shifted else None,
        sinks=optional(tensors.sinks),
        zeroes_empty_rows=found.zeroes_empty_rows,
        zeroes_nan_rows=found.zeroes_nan_rows,
        signature=numbering.signature([output]),
    )
