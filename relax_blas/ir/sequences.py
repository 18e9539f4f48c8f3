"""How a kernel finds its sequences: as the rows of a batch, or packed into one row."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .. import tir
from .queries import as_index

# Emits `body(i)` for each i below a count, on any threads.
Spread = Callable[[Any, Callable[[Any], None]], None]


def register(value: Any) -> Any:
    """Computes a value once."""
    cell = tir.private([1], tir.dtype_of(value))
    cell[0] = value
    return cell[0]


class Span(NamedTuple):
    """One sequence. Tokens are numbered through the whole batch."""

    first: Any
    length: Any
    # The row of its state.
    row: Any
    # The position of its first token. At 0 its state is not read.
    position: Any


class Sequences(NamedTuple):
    """A kernel's buffers. Entries out of range are clamped, so that it never leaves a buffer."""

    # [batch, length, ...]
    tokens: Any
    # [rows, ...], or None if every state starts as zeros.
    states: Any
    # With these the batch is 1. Sequence s has the tokens from starts[s] to before starts[s + 1],
    # and the state in rows[s]. `positions` has each token's place in its sequence.
    starts: Any = None
    rows: Any = None
    positions: Any = None

    @property
    def total(self) -> Any:
        return (self.tokens if self.rows is None else self.rows).shape[0]

    def _first(self, sequence: Any) -> Any:
        length = self.tokens.shape[1]
        if self.starts is None:
            return sequence * length
        return tir.clamp(self.starts[sequence].astype("int64"), 0, length)

    def span(self, sequence: Any) -> Span:
        first = self._first(sequence)
        if self.starts is None:
            position = tir.const(int(self.states is not None))
            return Span(first, self.tokens.shape[1], sequence, position)
        length = tir.maximum(self._first(sequence + 1) - first, 0)
        # An empty sequence keeps its state.
        position = tir.if_then_else(length > 0, self.positions[first].astype("int64"), 1)
        row = tir.clamp(self.rows[sequence].astype("int64"), 0, self.states.shape[0] - 1)
        return Span(*map(register, (first, length, row, tir.maximum(position, 0))))

    def first_chunk(self, sequence: Any, size: int) -> Any:
        """Numbers all chunks of `size` tokens, below tokens // size + sequences, with some gaps."""
        return self._first(sequence) // size + sequence

    def locate(self, chunk: Any, size: int) -> tuple[Span, Any]:
        """A chunk's sequence, and the tokens of it before the chunk. A gap has all, or more."""
        bounds = tir.private([2], "int64")
        bounds[0], bounds[1] = tir.const(0), as_index(self.total)
        with tir.while_true(bounds[0] + 1 < bounds[1]):
            middle = register((bounds[0] + bounds[1]) // 2)
            is_before = register(self.first_chunk(middle, size) <= chunk)
            bounds[0] = tir.select(is_before, middle, bounds[0])
            bounds[1] = tir.select(is_before, bounds[1], middle)
        span, done = self.span(bounds[0]), (chunk - self.first_chunk(bounds[0], size)) * size
        return span, register(tir.select(done < 0, span.length, done))
