"""A GPU's kernel for a fusion, given its tiling.

A thread first issues all its loads, as vectors where they are contiguous and aligned, and then
computes. Threads combine their totals in a fixed order, with no atomics, so every run gives the
same bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from .. import tir
from ..descriptions.dtypes import itemsize
from . import tilings
from .frames import Fusion, Store, Tensor
from .indices import Index, Node, as_dimension, flattened, volume
from .printing import Printer, is_running, memory_dtype, register_dtype
from .rewriting import TRUE, all_of, as_node, constant, load, masking, nonnegative, select
from .splitting import sections
from .tilings import VECTOR_BYTES, Tiling

_WARP = 32
# A symbolic row gets a kernel for up to this length, and one for longer rows.
_SHORT_ROW = 1024
# With more steps than this, a float32 sum would drift.
_MOST_STEPS = 64
# With fewer branches along an axis, masked loads are cheaper than sections of their own.
_MANY_CUTS = 4


def print_kernel(fusion: Fusion, parameters: Mapping[Tensor, Any], scalars: tir.Scalars) -> None:
    def launch(parts: list[tuple[Fusion, Tiling]], *conditions: tir.Value) -> None:
        """Each part has its own range of blocks."""
        counts = [as_dimension(tiling.blocks) for _, tiling in parts]
        grid = tir.grid(sum(counts), parts[0][1].threads)
        with tir.when(tir.all_of(is_running(fusion), *conditions)), grid as (block, thread):
            printer = Printer(parameters, scalars, tir.local, is_narrow=True)
            for i, part in enumerate(parts):
                own = block - sum(counts[:i])
                is_own = tir.in_bounds([own], [counts[i]]) if len(parts) > 1 else tir.all_of()
                with tir.when(is_own):
                    _Threads(*part, printer, thread.astype("int32")).print(own.astype("int32"))

    fusion = fusion.in_memory_order().coalesced()
    length = as_dimension(volume(fusion.columns))
    if not fusion.columns:
        launch([(x, tilings.elementwise(x)) for x in sections(fusion, _MANY_CUTS, _MANY_CUTS)])
    elif isinstance(length, int):
        launch([(fusion, tilings.reduction(fusion, length))])
    else:
        launch([(fusion, tilings.reduction(fusion, _SHORT_ROW // 8))], length <= _SHORT_ROW)
        launch([(fusion, tilings.reduction(fusion, _SHORT_ROW * 8))], length > _SHORT_ROW)


class _Registers(NamedTuple):
    """An array with an element for each value of some of a thread's axes."""

    printer: Printer
    axes: list[Node]
    array: tir.Buffer

    def get(self) -> tir.Value:
        return self.array[self.printer.index(flattened(self.axes))]

    def set(self, value: tir.Value) -> None:
        at = self.printer.index(flattened(self.axes))
        self.array[at] = self.printer.converted(value, self.array.dtype)


class _Staging(NamedTuple):
    """Registers for an access, which moves vectors of `width` along their last axes, `lanes`."""

    values: _Registers
    lanes: list[Node]
    width: int


class _Threads:
    def __init__(self, fusion: Fusion, tiling: Tiling, printer: Printer, thread: tir.Value) -> None:
        self._tiling, self._printer, self._columns = tiling, printer, tiling.columns
        self._held = [y for x in (*tiling.rows, tiling.columns) for y in x.held]
        self._thread = thread
        place = {axis: at for side in tiling.sides for axis, at in side.place.items()}
        self._read_inside = fusion.read_inside()
        self._fusion = fusion.mapped(place, self._masked)

    def _masked(self, x: Node) -> Node | Index:
        """A mask that cuts through a vector becomes a select, if the whole vector may be read."""
        when_live = masking(self._is_live)
        if x.op == "load" and x.attribute in self._read_inside:
            address, mask = x.args
            lanes = (y for side in self._tiling.sides for y in side.lane)
            if any(y in mask.axes and address.stride(y) == 1 for y in lanes):
                whole = as_node(when_live(load(x.attribute, address)))
                return select(mask, whole, constant(0, x.dtype))
        return when_live(x)

    def _is_live(self, x: Node | Index) -> Node:
        """Whether the last tile has not run past an axis along which `x` varies."""
        return all_of(*(y.is_live for y in self._tiling.sides if not x.axes.isdisjoint(y.axes)))

    def print(self, block: tir.Value) -> None:
        printer, tiling, thread = self._printer, self._tiling, self._thread
        place: dict[Node, tir.Value] = {}
        threads = [y for x in tiling.sides for y in x.thread]
        for number, axes in (block, [y for x in tiling.rows for y in x.outer]), (thread, threads):
            # A grid has fewer than 2^31 blocks.
            extents = [tir.const(0) + as_dimension(x.extent) for x in axes]
            values = tir.unflatten(number, [x.astype("int32") for x in extents])
            place |= zip(axes, map(printer.register, values), strict=True)
        with printer.scope(place):
            for reductions, stores in self._fusion.passes:
                self._pass(reductions, stores)
            is_first = nonnegative(flattened(self._columns.thread) * -1)
            stores = self._fusion.row_stores
            self._prepare((y for x in stores for y in x.nodes), {})
            self._store([x._replace(mask=all_of(x.mask, is_first)) for x in stores])

    @contextmanager
    def _each(self, axes: Iterable[Node], roots: Sequence[Node] = ()) -> Iterator[None]:
        """Unrolled loops, out of which it hoists what it can of `roots`."""
        with ExitStack() as stack:
            for axis in axes:
                self._printer.hoist(roots)
                counter = stack.enter_context(tir.unrolled(axis.extent.estimate()))
                stack.enter_context(self._printer.scope({axis: counter}))
            with self._printer.scope():
                yield

    def _held_by(self, *values: Node | Index) -> list[Node]:
        return [x for x in self._held if any(x in value.axes for value in values)]

    def _registers(self, axes: list[Node], dtype: str, start: Node | None = None) -> _Registers:
        made = _Registers(self._printer, axes, tir.local([volume(axes).estimate()], dtype))
        if start:
            with self._each(axes):
                made.set(self._printer.value(start))
        return made

    def _combine(self, node: Node, total: _Registers, value: tir.Value) -> None:
        value = self._printer.converted(value, total.array.dtype)
        total.set(self._printer.combined(node.attribute, total.get(), value))

    def _term(self, node: Node) -> Node:
        return select(self._columns.is_live, *node.args[:2])

    def _pass(self, reductions: list[Node], stores: list[Store]) -> None:
        printer, steps = self._printer, self._columns.outer
        roots = [*map(self._term, reductions), *(y for x in stores for y in x.nodes)]
        scans = [x for x in printer.missing(roots) if x.op == "scan"]
        is_long = (volume(steps).static or math.inf) > _MOST_STEPS
        totals = {}
        for node in *scans, *reductions:
            drifts = is_long and (node.attribute, node.dtype) == ("add", "float32")
            rows = [x for x in self._held_by(node) if not x.attribute.is_column]
            totals[node] = self._registers(rows, "float64" if drifts else node.dtype, node.args[1])
        if not scans:  # These loads are the same in every step.
            loads = (x for x in printer.missing(roots) if x.op == "load")
            self._prepare((x for x in loads if x.axes.isdisjoint(steps)), {})
            if steps:
                printer.hoist(roots)
        with ExitStack() as stack:
            for axis in steps:
                step = stack.enter_context(tir.serial(as_dimension(axis.extent)))
                stack.enter_context(printer.scope({axis: step}))
            self._prepare(roots, totals)
            own = {x: self._registers(totals[x].axes, x.dtype, x.args[1]) for x in reductions}
            for held in dict.fromkeys(tuple(x.axes) for x in own.values()):
                terms = {x: self._term(x) for x in reductions if tuple(own[x].axes) == held}
                with self._each([*held, *self._columns.held], list(terms.values())):
                    for node, term in terms.items():
                        self._combine(node, own[node], printer.value(term))
            for node in reductions:
                with self._each(own[node].axes):
                    self._combine(node, totals[node], own[node].get())
            self._store(stores)
        for node in reductions:
            self._across_threads(node, totals[node])
            printer.hold(node, _reading(totals[node], node.dtype))

    def _prepare(self, roots: Iterable[Node], carries: Mapping[Node, _Registers]) -> None:
        """Puts the loads and the scans that `roots` need into registers, and makes their checks."""
        for node in self._printer.missing(roots):
            if node.op == "check":
                with self._each(self._held_by(node)):
                    self._printer.value(node)
                self._printer.hold(node, tir.all_of)
            elif node.op in ("load", "scan"):
                values = self._scan(node, carries[node]) if node in carries else self._load(node)
                self._printer.hold(node, _reading(values, register_dtype(node.dtype)))

    def _load(self, node: Node) -> _Registers:
        staging = self._staging(node.attribute, *node.args)
        values = staging.values
        if node.args[1] is not TRUE:
            with self._each(values.axes):
                values.set(tir.const(0))
        self._copy(staging, node.attribute, *node.args, is_store=False)
        return values

    def _store(self, stores: Sequence[Store]) -> None:
        masks = [all_of(x.mask, self._is_live(x.address)) for x in stores]
        staged = [self._staging(x.tensor, x.address, y) for x, y in zip(stores, masks, strict=True)]
        if stores:
            with self._each(self._held_by(*(x.address for x in stores)), [x.value for x in stores]):
                for store, own in zip(stores, staged, strict=True):
                    own.values.set(self._printer.value(store.value))
        for store, mask, own in zip(stores, masks, staged, strict=True):
            self._copy(own, store.tensor, store.address, mask, is_store=True)

    def _staging(self, tensor: Tensor, address: Index, mask: Node) -> _Staging:
        """A vector may span several short axes, as the pixels and the colours of an image."""
        axes, most = self._held_by(address, mask), VECTOR_BYTES // itemsize(tensor.dtype)
        lanes: list[Node] = []
        while volume(lanes).factor % most:
            strided = (x for x in axes if address.stride(x) == volume(lanes) and x not in mask.axes)
            affine = (x for x in strided if x not in (address - flattened([x, *lanes])).axes)
            if (outer := next(affine, None)) is None:
                break
            lanes.insert(0, outer)
        width = math.gcd((address - flattened(lanes)).factor, volume(lanes).factor, most)
        axes = [*(x for x in axes if x not in lanes), *lanes]
        values = self._registers(axes, memory_dtype(tensor.dtype))
        return _Staging(values, lanes if width > 1 else [], width)

    def _copy(
        self, staging: _Staging, tensor: Tensor, address: Index, mask: Node, *, is_store: bool
    ) -> None:
        printer, memory = self._printer, self._printer.buffers[tensor]
        values, lanes, width = staging
        outer = [x for x in values.axes if x not in lanes]
        # TVM makes a vector access only of an index that it can see to be a multiple of the width.
        starts = [(x - flattened(lanes)).split(width)[0] for x in (flattened(values.axes), address)]
        with self._each(outer, [mask, *address.atoms]), printer.where(mask):
            own, theirs = map(printer.index, starts)
            for chunk in range(volume(lanes).estimate() // width):
                with tir.vectorized(width) as i:
                    at, there = ((x + chunk) * width + i for x in (own, theirs))
                    if is_store:
                        memory[there] = values.array[at]
                    else:
                        values.array[at] = memory[there]

    def _scan(self, node: Node, carry: _Registers) -> _Registers:
        """A thread scans its vectors, then adds the totals of earlier threads and steps."""
        printer, columns, identity = self._printer, self._columns, node.args[1]
        values = self._registers([*carry.axes, *columns.held], node.dtype)
        totals, before = (
            self._registers([*carry.axes, *columns.repeat], node.dtype, identity) for _ in "ab"
        )
        with self._each(values.axes, [self._term(node)]):
            self._combine(node, totals, printer.value(self._term(node)))
            values.set(totals.get())
        self._across_threads(node, totals, before)
        with self._each(totals.axes):
            self._combine(node, before, carry.get())
            self._combine(node, carry, totals.get())
            with self._each(columns.lane):
                self._combine(node, values, before.get())
        return values

    def _across_threads(
        self, node: Node, totals: _Registers, before: _Registers | None = None
    ) -> None:
        """Gives each of a row's threads the total of all, and in `before` that of the earlier ones.

        A butterfly within a CUDA warp, and shared memory beyond it.
        """
        sides, count, thread = self._tiling.sides, self._columns.threads, self._thread
        stride = (
            math.prod(x.threads for x in sides[sides.index(self._columns) + 1 :])
            if count > 1
            else 1
        )
        within = max(1, min(count, _WARP // stride)) if self._printer.scalars.kind == "cuda" else 1

        def take(other: tir.Value, is_earlier: tir.Value) -> None:
            other = self._printer.register(other)
            if before:
                with tir.when(is_earlier):
                    self._combine(node, before, other)
            self._combine(node, totals, other)

        for bit in range(within.bit_length() - 1):
            with self._each(totals.axes):
                take(tir.shuffled(totals.get(), stride << bit), (thread & (stride << bit)) > 0)
        if within == count:
            return
        groups, own = count // within, thread // stride % count // within
        rows = self._tiling.threads // count
        row = thread % stride + thread // (stride * count) * stride
        shared = tir.shared([volume(totals.axes).estimate() * groups * rows], totals.array.dtype)

        def slot(group: tir.Value) -> tir.Value:
            return (self._printer.index(flattened(totals.axes)) * groups + group) * rows + row

        tir.sync_threads()
        with tir.when(tir.equal(thread // stride % within, 0)), self._each(totals.axes):
            shared[slot(own)] = totals.get()
        tir.sync_threads()
        with self._each(totals.axes):
            totals.set(self._printer.value(node.args[1]))
            with tir.serial(tir.const(groups, "int32")) as group:
                take(shared[slot(group)], group < own)


def _reading(values: _Registers, dtype: str) -> Callable[[], tir.Value]:
    return lambda: values.printer.converted(values.get(), dtype)
