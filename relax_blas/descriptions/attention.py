"""The description of attention: softmax(scores(query @ key.T)) @ value, for each head.

A score is the dot product times `scale`. It is then capped, the biases are added, and the mask is
applied. All is computed in float32, except that the probabilities may be rounded to the values'
dtype before they are multiplied by them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from .dtypes import SHORT_NAMES
from .operands import Operand
from .signature import Description
from .sizes import Size

MAX_BIASES = 2


@dataclass(frozen=True)
class Bound:
    """The first or the last position that a query attends to: its own plus the sum of `offset`.

    The position of a query is its index, unless the integers of `positions` give it; so too for
    keys and `key_positions`. Without either, the bound is a diagonal of the scores, as in a causal
    mask or a sliding window.
    """

    offset: tuple[Size, ...] = ()
    positions: Operand | None = None
    key_positions: Operand | None = None


@dataclass(frozen=True)
class Flag:
    """A boolean mask. True means attend or, if it `hides`, mask out."""

    operand: Operand
    hides: bool = False


@dataclass(frozen=True)
class Mask:
    """A query attends to the keys that are within every bound, and that no flag masks out."""

    first: tuple[Bound, ...] = ()
    last: tuple[Bound, ...] = ()
    flags: tuple[Flag, ...] = ()
    # A finite number that is added to a masked-out score, or that `replaces` it. Without it such a
    # key is ignored, and the keys after every query's last bound may hold NaN.
    fill: float | None = None
    replaces: bool = False

    def __bool__(self) -> bool:
        return bool(self.first or self.last or self.flags)


_NO_MASK = Mask()


@dataclass(frozen=True)
class Attention(Description):
    """`batch` is (sequences, heads), and `m` counts the queries.

    The strides of `query`, `key`, `value` and `output` run over (sequence, head, position,
    head_dim), and those of every other operand over (sequence, head, query, key). An axis of size
    one has a stride of zero. `key` and `value` have one head for each `group` consecutive heads of
    `query` (GQA). The three have one dtype.
    """

    kind = "attention"

    keys: Size
    group: int
    head_dim: int
    value_head_dim: int
    query: Operand
    key: Operand
    value: Operand
    output: Operand
    scale: float
    # The soft cap: a score s becomes cap * tanh(s / cap).
    cap: float | None = None
    biases: tuple[Operand, ...] = ()
    mask: Mask = _NO_MASK
    # The graph rounds the finished scores to this dtype, which decides what a huge bias does.
    rounding: str | None = None
    # Attention sinks: for each row, one more logit in the softmax's denominator, with no value.
    sinks: Operand | None = None
    # A row whose scores are all -inf is zero. Otherwise it is NaN, as a plain softmax makes it.
    zeroes_empty_rows: bool = False
    # A row whose softmax is NaN for any reason is zero.
    zeroes_nan_rows: bool = False

    def operands(self) -> Iterator[tuple[Operand, str]]:
        yield self.query, "the queries"
        yield self.key, "the keys"
        yield self.value, "the values"
        yield self.output, "the output"
        yield from ((bias, "a bias") for bias in self.biases)
        yield from ((flag.operand, "a mask") for flag in self.mask.flags)
        for bound in self.mask.first + self.mask.last:
            yield from ((x, "the positions") for x in (bound.positions, bound.key_positions) if x)
        if self.sinks:
            yield self.sinks, "the sinks"

    def features(self) -> set[str]:
        return {SHORT_NAMES[self.query.dtype]}

    def __str__(self) -> str:
        sequences, heads = self.batch
        return f"attention {sequences}x{heads}x{self.m}x{self.keys}x{self.head_dim}"
