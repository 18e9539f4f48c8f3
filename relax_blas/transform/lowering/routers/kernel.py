"""Writes the one kernel of a region."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from ....ops.expressions import as_index, shape_of
from ....ops.shapes import Dimension, ceil_div, unflattened
from ..primitives.kernels import SCHEDULED
from .stages import Loop, Split, Stage, is_register, split, substituted

_MOST_THREADS = 256


@dataclass(eq=False)
class Slot:
    """A row's part of a tensor, in shared memory."""

    dtype: str
    width: int


# A stage, and the slot of each of its buffers that is not a tensor from outside.
Step = tuple[Stage, dict[tirx.Var, Slot]]


def emit_kernel(
    blocks: relax.BlockBuilder,
    rows: Dimension,
    steps: Sequence[Step],
    outputs: Sequence[tuple[relax.Expr, Slot]],
) -> relax.Expr:
    """A tuple with a tensor of the type of each of `outputs`, or that one tensor."""
    read = [x for stage, slots in steps for own, x in stage.arguments.items() if own not in slots]
    inputs = list(dict.fromkeys(read))
    sizes = [as_index(rows), *(size for stage, _ in steps for size in stage.sizes.values())]
    symbols = list({var: None for x in sizes for var in tirx.analysis.undefined_vars(x)})

    def kernel(tensors: list[te.Tensor], shapes: list[Any], values: list[Any]) -> Any:
        def body(given: list[Any], results: list[Any]) -> Any:
            writer = _Writer(
                rows, dict(zip(inputs, given, strict=True)), dict(zip(symbols, values, strict=True))
            )
            return writer.write(steps, list(zip(results, (x for _, x in outputs), strict=True)))

        dtypes = [slot.dtype for _, slot in outputs]
        return te.extern(shapes, tensors, body, dtype=dtypes, name="router")

    shapes = [[as_index(size) for size in shape_of(x)] for x, _ in outputs]
    options = {"primfunc_name_hint": "router", "primfunc_attrs": SCHEDULED}
    return blocks.call_te(kernel, inputs, shapes, symbols, **options)


class _Writer:
    def __init__(
        self, rows: Dimension, inputs: dict[relax.Expr, Any], symbols: dict[tirx.Var, Any]
    ) -> None:
        self._rows, self._inputs, self._symbols = rows, inputs, symbols

    def write(self, steps: Sequence[Step], outputs: Sequence[tuple[Any, Slot]]) -> tirx.Stmt:
        slots = list({slot: None for _, own in steps for slot in own.values()})
        self._threads = min(_MOST_THREADS, 32 * ceil_div(max(x.width for x in slots), 32))
        rows = substituted(as_index(self._rows), self._symbols)
        with (
            IRBuilder() as statements,
            T.thread_binding(tirx.max(rows, 1), thread="blockIdx.x") as self._row,
            T.thread_binding(as_index(self._threads), thread="threadIdx.x") as self._thread,
        ):
            self._shared = {slot: T.alloc_shared([slot.width], slot.dtype) for slot in slots}
            for stage, own in steps:
                for loop in stage.loops:
                    T.add_to_parent(self._loop(stage, own, loop, rows))
                    T.evaluate(T.tvm_storage_sync("shared"))
            for result, slot in outputs:
                place = tirx.Var("place", "int64")
                index = unflattened(self._row * slot.width + place, list(result.shape))
                store = tirx.BufferStore(result, self._shared[slot][place], index)
                T.add_to_parent(self._shared_out(store, place, slot.width, rows))
        return statements.get()

    def _shared_out(self, body: tirx.Stmt, place: tirx.Var, width: int, rows: Any) -> tirx.Stmt:
        """The threads take turns at the values of `place`."""
        turn = tirx.Var("turn", "int64")
        guarded = tirx.IfThenElse(tirx.all(place < width, self._row < rows), body, None)
        body = substituted(guarded, {place: turn * self._threads + self._thread})
        turns = as_index(ceil_div(width, self._threads))
        return tirx.For(turn, as_index(0), turns, tirx.ForKind.SERIAL, body)

    def _split(self, stage: Stage, shape: Sequence[Any]) -> Split:
        found = split(stage.shape(shape), self._rows)
        assert found
        return found

    def _loop(self, stage: Stage, slots: dict[tirx.Var, Slot], loop: Loop, rows: Any) -> tirx.Stmt:
        own, place = self._split(stage, loop.extents), tirx.Var("place", "int64")
        repeat, *inner = unflattened(place, [own.repeats, *own.rest])

        def located(buffer: tirx.Var, indices: Sequence[Any]) -> tuple[Any, list[Any]]:
            if is_register(buffer):
                return buffer, list(indices)
            if buffer not in slots:
                return self._inputs[stage.arguments[buffer]], list(indices)
            theirs = self._split(stage, buffer.shape)
            offset = repeat if theirs.repeats > 1 else as_index(0)
            for index, size in zip(indices[theirs.axes :], theirs.rest, strict=True):
                offset = offset * size + index.astype("int64")
            return self._shared[slots[buffer]], [offset]

        def load(x: Any) -> Any:
            return tirx.BufferLoad(*located(x.source, x.indices))

        def store(x: tirx.BufferStore) -> tirx.Stmt:
            buffer, indices = located(x.buffer, x.indices)
            return tirx.BufferStore(buffer, x.value, indices)

        accesses = [(tvm.ir.expr.TensorLoad, load), (tirx.BufferStore, store)]
        sizes = {var: substituted(size, self._symbols) for var, size in stage.sizes.items()}
        extents = [substituted(size, sizes) for size in loop.extents[: own.axes]]
        leading = unflattened(self._row * own.repeats + repeat, extents)
        values = sizes | dict(zip(loop.axes, [*leading, *inner], strict=True))
        body = substituted(tvm_ffi.structural_map(loop.body, accesses), values)
        return self._shared_out(body, place, own.width, rows)
