"""Fuses a region's kernels: a block has one row, and keeps its intermediates in shared memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm import relax

from .... import tir
from ....ir.queries import as_index, shape_of
from ....ir.shapes import Dimension, ceil_div
from .callees import Callee, RowSplit, split

_MOST_THREADS = 256


@dataclass(eq=False)
class Slot:
    """A row's part of a tensor, in shared memory."""

    dtype: str
    width: int


# A callee, and the slot of each of its buffers that is not in global memory.
PlacedCall = tuple[Callee, dict[tir.Variable, Slot]]


def emit_kernel(
    blocks: relax.BlockBuilder,
    rows: Dimension,
    calls: Sequence[PlacedCall],
    outputs: Sequence[tuple[relax.Expr, Slot]],
) -> relax.Expr:
    """A tuple with a tensor of the type of each of `outputs`, or that one tensor."""
    read = [x for callee, slots in calls for own, x in callee.arguments.items() if own not in slots]
    inputs = list(dict.fromkeys(read))
    symbols = tir.symbols_in(rows, *(size for callee, _ in calls for size in callee.sizes.values()))

    def body(*parameters: Any) -> None:
        *buffers, values = parameters
        given = dict(zip(inputs, buffers, strict=False))
        results = zip(buffers[len(inputs) :], (slot for _, slot in outputs), strict=True)
        _Writer(rows, given, dict(zip(symbols, values, strict=True))).write(calls, list(results))

    types = [(shape_of(x), slot.dtype) for x, slot in outputs]
    return tir.call_scheduled(blocks, "router", body, inputs, types, symbols)


class _Writer:
    def __init__(
        self,
        rows: Dimension,
        inputs: dict[relax.Expr, tir.Buffer],
        symbols: dict[tir.Variable, Any],
    ) -> None:
        self._rows, self._inputs, self._symbols = rows, inputs, symbols
        self._row_count = tir.substitute(as_index(rows), symbols)

    def write(
        self, calls: Sequence[PlacedCall], outputs: Sequence[tuple[tir.Buffer, Slot]]
    ) -> None:
        slots = list({slot: None for _, own in calls for slot in own.values()})
        self._threads = min(_MOST_THREADS, 32 * ceil_div(max(x.width for x in slots), 32))
        with tir.grid(self._row_count, self._threads) as (self._row, self._thread):
            self._shared = {slot: tir.shared([slot.width], slot.dtype) for slot in slots}
            for callee, own in calls:
                for loop in callee.loops:
                    self._loop(callee, own, loop)
                    tir.sync_threads()
            for result, slot in outputs:
                with self._each_column(slot.width) as column:
                    index = tir.unflatten(self._row * slot.width + column, result.shape)
                    result[index] = self._shared[slot][column]

    @contextmanager
    def _each_column(self, width: int) -> Iterator[tir.Value]:
        """A block-stride loop."""
        with tir.serial(ceil_div(width, self._threads)) as step:
            column = step * self._threads + self._thread
            with tir.when(tir.all_of(column < width, self._row < self._row_count)):
                yield column

    def _split(self, callee: Callee, shape: Sequence[Any]) -> RowSplit:
        found = split(callee.shape(shape), self._rows)
        assert found
        return found

    def _loop(
        self, callee: Callee, slots: dict[tir.Variable, Slot], loop: tir.ParallelLoop
    ) -> None:
        own = self._split(callee, loop.extents)

        def locate(buffer: tir.Variable, indices: Sequence[Any]) -> Any:
            if tir.is_register(buffer):
                return None
            if buffer not in slots:
                return self._inputs[callee.arguments[buffer]].variable, indices
            theirs = self._split(callee, buffer.shape)
            offset = repeat if theirs.repeats > 1 else as_index(0)
            for index, size in zip(indices[theirs.axes :], theirs.rest, strict=True):
                offset = offset * size + index.astype("int64")
            return self._shared[slots[buffer]].variable, [offset]

        sizes = {var: tir.substitute(size, self._symbols) for var, size in callee.sizes.items()}
        extents = [tir.substitute(size, sizes) for size in loop.extents[: own.axes]]
        with self._each_column(own.width) as column:
            repeat, *inner = tir.unflatten(column, [own.repeats, *own.rest])
            leading = tir.unflatten(self._row * own.repeats + repeat, extents)
            values = sizes | dict(zip(loop.axes, [*leading, *inner], strict=True))
            tir.emit(tir.substitute(tir.redirect(loop.body, locate), values))
