"""Records which tensors are others with some elements replaced, as an importer emits them.

Each is emitted as a new tensor, which is always right. `in_place` then uses the record.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import tvm_ffi
from tvm import relax

from ...ir.builder import Builder
from ...ir.queries import as_index, op_name, permutation, shape_of
from ...ir.shapes import Dimension, inverse_order, same_shape
from ...ir.writing import (
    Definitions,
    Reindexing,
    Write,
    copy_of,
    permuted,
    reindexing_of,
    write_in_place,
)
from .slicing import replaced


@dataclass(frozen=True, eq=False)
class Window:
    """The elements of `source` from `start` on and `step` apart along an axis."""

    source: relax.Expr
    axis: int
    start: Dimension
    step: Dimension

    def locate(self, index: list[Any], sizes: Any) -> list[Any]:
        return replaced(index, self.axis, sizes[0] + index[self.axis] * sizes[1])

    def is_like(self, other: "Window | None") -> bool:
        def key(window: Window) -> list[Any]:
            axis = window.axis % window.source.ty.ndim
            return [as_index(size) for size in (axis, window.start, window.step)]

        if other is None or not other.source.same_as(self.source):
            return False
        return bool(tvm_ffi.structural_equal(key(self), key(other)))


class _Entry(NamedTuple):
    write: Write
    window: Window | None


class WriteLog:
    def __init__(self, is_used: bool = True) -> None:
        """`is_used` says whether `in_place` will read the record."""
        self._is_used = is_used
        self._entries: dict[relax.Expr, _Entry] = {}
        self.windows: dict[relax.Expr, Window] = {}

    def __bool__(self) -> bool:
        return bool(self._entries)

    def emit(self, builder: Builder, write: Write) -> relax.Expr:
        """A copy of the target, with the write applied."""
        copy = copy_of(builder, write.target)
        return self.note(write_in_place(builder, [replace(write, target=copy)])[0], write)

    def emit_in_memory_order(self, builder: Builder, write: Write) -> relax.Expr:
        """The same, but a permuted target is copied as it lies, which the record cannot say."""
        is_free = not self._is_used and isinstance(write.target, relax.Var)
        view: Any = builder.blocks.lookup_binding(write.target) if is_free else None
        if op_name(view) != "permute_dims":
            return self.emit(builder, write)
        order = permutation(view)
        stored = replace(write, target=view.args[0], route=(*write.route, permuted(order)))
        if write.values.ty.ndim == len(order):  # Neighboring threads then store side by side.
            stored = replace(
                stored,
                values=builder.permute(write.values, inverse_order(order)),
                locate=lambda index, given: write.locate([index[axis] for axis in order], given),
            )
        return builder.permute(self.emit(builder, stored), order)

    def note(self, result: relax.Expr, write: Write) -> relax.Expr:
        self._entries[result] = _Entry(write, None)
        return result

    def note_window(self, result: relax.Expr, window: Window, part: relax.Expr) -> relax.Expr:
        """`result` is the window's source, with `part` in the window."""
        sizes = [window.start, window.step]
        write = Write(window.source, part, shape_of(result), sizes, window.locate)
        self._entries[result] = _Entry(write, window)
        return result

    def write_to(self, result: relax.Expr, definition: Definitions) -> Write | None:
        """The one write that makes `result` of another tensor of its shape.

        A write to a view reaches the importer as that view, the write, and the view's inverse.
        """
        if result in self._entries:
            write, window = self._entries[result]
            inner = self.write_to(write.values, definition) if window else None
            if window and inner and window.is_like(self.windows.get(inner.target)):
                step = Reindexing(window.locate, write.indices)
                return replace(inner, target=write.target, route=(*inner.route, step))
            return write
        undo = definition(result)
        if undo is None or not reindexing_of(undo):
            return None
        inner = self.write_to(undo.args[0], definition)
        move = definition(inner.target) if inner else None
        if inner and move is not None and (back := reindexing_of(move)) and _cancel(move, undo):
            return replace(inner, target=move.args[0], route=(*inner.route, back))
        return None


def _cancel(first: relax.Call, second: relax.Call) -> bool:
    if op_name(first) != op_name(second):
        return False
    if op_name(first) == "reshape":
        return same_shape(shape_of(first.args[0]), shape_of(second))
    index = axes = list(range(second.ty.ndim))
    for step in filter(None, map(reindexing_of, (second, first))):
        index = step.apply(index, step.sizes)
    return index == axes
