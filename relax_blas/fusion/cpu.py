"""A CPU's loops for a fusion: tiles that its threads share, around a loop that LLVM vectorizes.

LLVM does not reorder a sum of floats, so a reduction has an array of accumulators. The innermost
loop runs along it: over a chunk of a row's columns, or over a tile of rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from .. import tir
from ..descriptions.dtypes import itemsize
from ..ir.shapes import ceil_div
from .frames import Fusion, Store, Tensor
from .grouping import Machine
from .indices import Node, as_dimension, volume
from .printing import Printer, is_running
from .splitting import sections

# The elements of a tile: of an elementwise fusion, of each side of a transposition, and the rows
# of a reduction whose columns are not contiguous.
_TILE, _SIDE, _ROWS = 4096, 16, 512
# A shorter run of columns does not repay adding up its accumulators.
_LEAST_RUN, _MOST_ACCUMULATORS = 32, 128
# A reduction with fewer tiles is split, if it has this many elements. The number of threads plays
# no part, so it does not change the result.
_LEAST_TILES, _LARGE = 8, 1 << 18
# In bytes: a cache line, the smallest tensor that L2 is unlikely to hold, and the longest row of
# which it holds several.
_LINE, _UNCACHED, _LONGEST_FETCHED = 64, 1 << 20, 1 << 17


def _is_along_columns(fusion: Fusion) -> bool:
    run = volume(fusion.largest.run(fusion.columns)).estimate()
    return not fusion.rows or (fusion.is_along_columns(_LEAST_RUN) and run >= _LEAST_RUN)


def _chunks(fusion: Fusion) -> int:
    rows = volume(fusion.rows)
    tiles = ceil_div(rows.estimate(), 1 if _is_along_columns(fusion) else _ROWS)
    length = volume(fusion.columns).estimate(_LARGE if rows.static else 256)
    is_idle = tiles < _LEAST_TILES and rows.estimate() * length >= _LARGE and length >= 256
    return 2 * _LEAST_TILES if is_idle and not fusion.find("scan") else 1


MACHINE = Machine(_chunks, mask_cost=10)


def print_kernel(
    fusion: Fusion, parameters: Mapping[Tensor, Any], scalars: tir.Scalars, part: Any, parts: Any
) -> None:
    """Emits the `part`th of so many `parts` of the work."""
    with tir.when(is_running(fusion)):
        printer = Printer(parameters, scalars, tir.on_stack, is_narrow=False)
        for section in sections(fusion.in_memory_order().coalesced(), 4, 1):
            _Loops(section, printer).print(part, parts)


def _extent(axis: Node) -> Any:
    return as_dimension(axis.extent)


def _range(axis: Node, number: Any, length: int) -> tuple[Any, Any]:
    """The start and the length of one of an axis's tiles. The last may be shorter."""
    if axis.extent.static and axis.extent.static <= length:
        return 0, _extent(axis)
    start, is_even = number * length, axis.extent.factor % length == 0
    return start, length if is_even else tir.minimum(length, _extent(axis) - start)


class _Loops:
    def __init__(self, fusion: Fusion, printer: Printer) -> None:
        self._fusion, self._printer = fusion, printer
        self._is_along_columns = bool(fusion.columns) and _is_along_columns(fusion)
        # The start and the length of the current tile along each axis that has an inner loop.
        self._ranges: dict[Node, tuple[Any, Any]] = {}
        self._lane: Any = tir.const(0)

    def _tile(self) -> dict[Node, int]:
        """The length of a tile along each of its axes, the innermost last."""
        fusion = self._fusion
        if fusion.columns:
            return {} if self._is_along_columns else {fusion.rows[-1]: _ROWS}
        runs, tile = fusion.transposition(), {}
        for run, room in [(x, _SIDE) for x in runs[::-1]] if runs else [(fusion.rows[::-1], _TILE)]:
            for axis in run:
                if room > 1:
                    tile[axis] = room
                    room //= axis.extent.estimate()
        return dict(reversed(tile.items()))

    def print(self, part: Any, parts: Any) -> None:
        fusion, printer, tile = self._fusion, self._printer, self._tile()
        counts = [ceil_div(_extent(x), tile.get(x, 1)) for x in fusion.rows]
        first, end = (tir.const(1) * math.prod(counts) * i // parts for i in (part, part + 1))
        with tir.serial(end - first) as i:
            place = map(printer.register, tir.unflatten(first + i, counts))
            outer = dict(zip(fusion.rows, place, strict=True))
            for axis, length in tile.items():
                self._ranges[axis] = _range(axis, outer.pop(axis), length)
            with printer.scope(outer):
                for reductions, stores in fusion.passes:
                    self._pass(reductions, stores, list(tile))
                with self._loops(list(tile), _roots([], fusion.row_stores)):
                    for store in fusion.row_stores:
                        printer.store(store)

    @contextmanager
    def _loops(self, axes: Sequence[Node], roots: Sequence[Node]) -> Iterator[None]:
        with ExitStack() as stack:
            for axis in axes:
                self._printer.hoist(roots)
                start, length = self._ranges.get(axis) or (0, _extent(axis))
                self._lane = stack.enter_context(tir.serial(length))
                stack.enter_context(self._printer.scope({axis: start + self._lane}))
            yield

    def _pass(self, reductions: list[Node], stores: list[Store], tile: list[Node]) -> None:
        printer, (*outer, inner) = self._printer, self._fusion.columns
        roots = _roots(reductions, stores)
        scans = [x for x in printer.missing(roots) if x.op == "scan"]
        lanes = min(_ROWS, tile[0].extent.static or _ROWS) if tile else 1
        if not tile and not scans:
            lanes = min(_MOST_ACCUMULATORS, 1 << max(3, inner.extent.estimate().bit_length() - 3))
            lanes = lanes if inner.extent.estimate() >= _LEAST_RUN else 1
        totals = {x: printer.allocate([lanes], x.dtype) for x in (*scans, *reductions)}
        for node, total in totals.items():
            with tir.serial(lanes) as i, printer.scope():
                total[i] = printer.value(node.args[1])

        def update(node: Node) -> tir.Value:
            total, lane = totals[node], self._lane if lanes > 1 else 0
            total[lane] = printer.combined(node.attribute, total[lane], printer.value(node.args[0]))
            return total[lane]

        with printer.scope(), ExitStack() as stack:
            # A scan's operands are not hoisted, since it must advance once for each element.
            hoisted = [] if scans else roots
            if tile or lanes == 1:
                stack.enter_context(self._loops([*outer, inner, *tile], hoisted))
            else:
                stack.enter_context(self._loops(outer, hoisted))
                chunk = stack.enter_context(tir.serial(ceil_div(_extent(inner), lanes)))
                stack.enter_context(printer.scope())
                self._ranges[inner] = _range(inner, chunk, lanes)
                self._prefetch(reductions, stores, lanes)
                stack.enter_context(self._loops([inner], hoisted))
            for node in scans:
                printer.hold(node, partial(printer.register, update(node)))
            for node in reductions:
                update(node)
            for store in stores:
                printer.store(store)
        self._ranges.pop(inner, None)
        for node in reductions:
            self._finish(node, totals[node], 1 if tile else lanes, tile)

    def _prefetch(self, reductions: list[Node], stores: list[Store], lanes: int) -> None:
        """Keeps the memory busy through all passes over a row, for the current chunk of columns.

        A pass fetches what the next one stores, and the last one what the next row loads.
        """
        fusion, printer, inner = self._fusion, self._printer, self._fusion.columns[-1]
        if len(fusion.passes) < 2 or not fusion.rows:
            return
        later = fusion.passes[fusion.passes.index((reductions, stores)) + 1 :]
        if later:
            wanted = [fusion.access(x.tensor, x.address) for x in later[0][1]]
        else:
            steps = ((x, x.address.stride(fusion.rows[-1])) for x in fusion.loads)
            wanted = [x._replace(address=x.address + step) for x, step in steps if step != 0]
        for access in wanted:
            size = itemsize(access.tensor.dtype)
            is_affine = all(x.op == "axis" for x in access.address.atoms)
            is_short = volume(fusion.columns).estimate() * size <= _LONGEST_FETCHED
            if is_affine and is_short and access.stride(inner) == 1 and access.bytes >= _UNCACHED:
                for lane in range(0, lanes, _LINE // size):
                    with printer.scope({inner: self._ranges[inner][0] + tir.const(lane)}):
                        tir.prefetch(printer.buffers[access.tensor], printer.index(access.address))

    def _finish(self, node: Node, total: tir.Buffer, lanes: int, tile: list[Node]) -> None:
        while (lanes := lanes // 2) > 0:
            with tir.serial(lanes) as i:
                total[i] = self._printer.combined(node.attribute, total[i], total[i + lanes])
        is_uniform = node.axes.isdisjoint(tile)
        self._printer.hold(node, lambda: total[0 if is_uniform else self._lane])


def _roots(reductions: Sequence[Node], stores: Sequence[Store]) -> list[Node]:
    return [x.args[0] for x in reductions] + [y for x in stores for y in x.nodes]
