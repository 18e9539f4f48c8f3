"""The description of attention: softmax(scores(query @ key.T)) @ value, for each head.

A score is the dot product times `scale`. It is then capped, the biases are added, and the mask is
applied. All is computed in float32, except that the probabilities may be rounded to the values'
dtype before they are multiplied by them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from .dtypes import SHORT_NAMES, itemsize
from .expressions import Expr
from .operands import Operand
from .signature import Description, Precision
from .sizes import ZERO, Size

# So many stored tensors are worth adding in a kernel, and cuDNN takes no more.
MAX_STORED_BIASES = 2
# The largest head that a GPU's kernels take.
MAX_HEAD_DIM = 256


def head_multiple(dtype: str) -> int:
    """A GPU's kernels need heads of a multiple of 16 bytes."""
    return 16 // itemsize(dtype)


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


class BiasStrides(NamedTuple):
    """The strides of an operand in a bias, in their order there. It leaves out the last two parts
    unless attention has `splits`, and unless it is a gather's table."""

    # Over (sequence, head, query, key). On an axis that is split, over the index's remainder.
    inner: tuple[Size, ...]
    # Over the quotients of those four indices.
    outer: tuple[Size, ...]
    # Between the entries of a table.
    entry: Size

    @staticmethod
    def of(node: Expr[Operand]) -> BiasStrides:
        assert node.operand
        strides = node.operand.strides
        *frame, entry = strides if node.op == "gather" else (*strides, ZERO)
        return BiasStrides(tuple(frame[:4]), tuple(frame[4:]) or (ZERO,) * 4, entry)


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
    # Each is elementwise in its loads and gathers. A boolean is loaded as 0 or 1. A gather has an
    # index load of its own, which it clips to the length of its table, its `value`.
    biases: tuple[Expr[Operand], ...] = ()
    mask: Mask = _NO_MASK
    # The graph rounds the finished scores to this dtype, which decides what a huge bias does.
    rounding: str | None = None
    # Attention sinks: for each row, one more logit in the softmax's denominator, with no value.
    sinks: Operand | None = None
    # A row whose scores are all -inf is zero. Otherwise it is NaN, as a plain softmax makes it.
    zeroes_empty_rows: bool = False
    # A row whose softmax is NaN for any reason is zero.
    zeroes_nan_rows: bool = False
    # For each of (sequence, head, query, key), zero or a divisor of its size by which the biases
    # split its index in two, as a key is a row and a column of an image. See `BiasStrides`.
    splits: tuple[int, ...] = ()
    # For an output of 8 bits, its codes as a function of each result. Its operands have no axes.
    quantization: Expr[Operand] | None = None
    # The float32 operands of both matmuls may be rounded to TF32.
    tf32: bool = False

    @property
    def has_only_stored_biases(self) -> bool:
        return not self.splits and all(bias.op == "load" for bias in self.biases)

    def operands(self) -> Iterator[tuple[Operand, str]]:
        yield self.query, "the queries"
        yield self.key, "the keys"
        yield self.value, "the values"
        yield self.output, "the output"
        yield from ((operand, "a bias") for bias in self.biases for operand in bias.operands)
        yield from ((flag.operand, "a mask") for flag in self.mask.flags)
        for bound in self.mask.first + self.mask.last:
            yield from ((x, "the positions") for x in (bound.positions, bound.key_positions) if x)
        if self.sinks:
            yield self.sinks, "the sinks"
        if self.quantization:
            yield from ((x, "the output's scale") for x in self.quantization.operands)

    def features(self) -> set[str]:
        return {SHORT_NAMES[self.query.dtype]}

    def with_precision(self, precision: Precision) -> Attention:
        return replace(self, tf32=precision.tf32 and self.query.dtype == "float32")

    def __str__(self) -> str:
        sequences, heads = self.batch
        return f"attention {sequences}x{heads}x{self.m}x{self.keys}x{self.head_dim}"
