"""Reads the kernel that a binding calls, and says whether its rows are independent."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from .... import tir
from ....ir.queries import is_tensor, op_name, shape_of
from ....ir.shapes import Dimension, same_size, simplify
from ...legalizing import legalized
from ..checks import raising
from ..sorts import is_sortable, top_by_ranks

# The most elements of a tensor in one row, and the most steps that a loop may take for a row.
_WIDEST, _MOST_STEPS = 2048, 1 << 18
_LONGEST_TOP = 512


def is_short_top(call: relax.Expr | None) -> bool:
    if call is None or op_name(call) != "topk" or not is_sortable(call.args[0]):
        return False
    length = shape_of(call.args[0])[int(call.attrs.axis)]
    return isinstance(length, int) and 0 < call.attrs.k <= length <= _LONGEST_TOP


@dataclass(frozen=True)
class RowSplit:
    """A shape as [rows * repeats, *rest]. Its first `axes` axes make up the first of those."""

    axes: int
    repeats: int
    rest: tuple[int, ...]

    @property
    def width(self) -> int:
        return self.repeats * math.prod(self.rest)


def split(shape: Sequence[Dimension], rows: Dimension) -> RowSplit | None:
    sizes = [simplify(size) for size in shape]
    for axes in range(len(sizes) + 1):
        leading, rest = math.prod(sizes[:axes]), tuple(sizes[axes:])
        if not all(isinstance(size, int) for size in rest):
            continue
        repeats = simplify(leading // rows) if isinstance(rows, int) else _factor(leading, rows)
        if isinstance(repeats, int) and same_size(leading, rows * repeats):
            found = RowSplit(axes, repeats, rest)
            return found if 0 < found.width <= _WIDEST else None
    return None


def _factor(size: Dimension, rows: Any) -> Dimension | None:
    def with_ones(x: Any) -> Dimension:
        return simplify(tir.substitute(x, dict.fromkeys(tir.symbols_in(x), 1)))

    return None if isinstance(size, int) else with_ones(size) // (with_ones(rows) or 1)


@dataclass(frozen=True)
class Callee:
    """A kernel's loops, and what one call gives its variables."""

    loops: list[tir.ParallelLoop]
    # The arguments by buffer. The other buffers are `results`, or are temporary.
    arguments: dict[tir.Variable, relax.Expr]
    results: list[tir.Variable]
    # The binding's sizes, by the kernel's own variables.
    sizes: dict[tir.Variable, Any]

    def shape(self, own: Sequence[Any]) -> list[Dimension]:
        return [simplify(tir.substitute(size, self.sizes)) for size in own]

    def buffers(self) -> list[tir.Variable]:
        return list({x.buffer: None for loop in self.loops for x in tir.accesses(loop.body)})

    def is_by_rows(self, rows: Dimension, shared: set[relax.Expr]) -> bool:
        """Whether a row touches only its own part of what it writes and of the `shared` tensors."""
        for loop in self.loops:
            own = split(self.shape(loop.extents), rows)
            if own is None or own.width * loop.steps > _MOST_STEPS:
                return False
            leading = self.shape(loop.extents)[: own.axes]
            for buffer, indices, is_store in tir.accesses(loop.body):
                if buffer in self.arguments and self.arguments[buffer] not in shared:
                    if is_store:
                        return False
                    continue
                shape = self.shape(buffer.shape)
                if (theirs := split(shape, rows)) is None:
                    return False
                if not tir.same_position(indices, loop.axes, shape[: theirs.axes], leading):
                    return False
        return True


def callee_of(mod: tvm.IRModule, call: relax.Expr, target_kind: str) -> Callee | None:
    """None unless the call is a kernel of plain loops."""
    if not (found := legalized(mod, call, _legalize_topk if is_short_top(call) else None)):
        return None
    kernel = raising(*found, target_kind)
    loops = [nest.as_parallel() for nest in tir.nests_of(kernel) or ()]
    if not loops or not all(loops) or not (bound := tir.bind_call(kernel, found[1])):
        return None
    arguments = {own: x for own, x in bound.arguments.items() if is_tensor(x)}
    return Callee(list(filter(None, loops)), arguments, list(bound.results), bound.sizes)


def _legalize_topk(blocks: relax.BlockBuilder, call: relax.Call) -> relax.Call:
    return tir.call(blocks, "topk", top_by_ranks, call.args[0], call.attrs)
