"""Groups stages into kernels: it inlines the elementwise ones, and merges those that remain.

A stage is inlined if computing it again for each reader costs less than storing it. Two kernels
merge if each element of one is read only where the other computes it, or by the same row.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .. import tir
from .frames import Fusion, Store, Tensor
from .indices import Index, Node, flattened, unflattened, volume
from .rewriting import DIVISIONS, TRUE, Rewritten, substituted, unflattened_where
from .splitting import split_columns

# Below this many elements a kernel's time is its launch, so recomputing is free.
_SMALL = 1 << 15
# Above this many, a kernel's accesses to memory cost more than a second launch.
_LARGE = 1 << 20
# The most instructions to repeat for an element that is broadcast, or that has several readers.
_BROADCAST_COST, _SHARED_COST = 8, 40
# These bound the registers, the parameters and the compiler's time.
_MOST_INLINED, _MOST_NODES, _MOST_TENSORS = 400, 1200, 64
# So many of the latest kernels are tried for one that shares no result with a stage.
_NEIGHBORS = 8


class Machine(NamedTuple):
    """What grouping must know of a schedule."""

    # Into how many chunks to split the columns of a stage.
    chunks: Callable[[Fusion], int]
    # The instructions that a masked load is worth.
    mask_cost: int


@dataclass(eq=False)
class Group:
    """A stage or a kernel. It runs at `position`, and never before `earliest`."""

    fusion: Fusion
    position: float
    earliest: float
    # What it was made from, for the report.
    sources: dict[Any, None]
    # A constant that is cheap to compute from its index. No kernel ever stores it.
    is_formula: bool = False


def grouped(
    stages: Sequence[Group],
    made_at: Mapping[Tensor, float],
    needed_at: Mapping[Tensor, float],
    machine: Machine,
) -> list[Group]:
    """The kernels for `stages`, given where other bindings make tensors and first need them."""
    kept = _without_unread(
        _inlined(_without_unread(stages, needed_at), needed_at, machine), needed_at
    )
    kernels = _Merger([y for x in kept for y in _split(x, machine)], made_at, needed_at).merged()
    read = {x for kernel in kernels for x in kernel.fusion.inputs}.union(needed_at)
    for kernel in kernels:
        stores = tuple(x for x in kernel.fusion.stores if x.tensor in read)
        kernel.fusion = replace(kernel.fusion, stores=stores)
    return sorted(kernels, key=lambda x: x.position)


def _without_unread(stages: Sequence[Group], needed: Iterable[Tensor]) -> list[Group]:
    read, kept = set(needed), []
    for stage in reversed(stages):
        if not read.isdisjoint(stage.fusion.outputs):
            read.update(stage.fusion.inputs)
            kept.append(stage)
    return kept[::-1]


def _cost(node: Node, machine: Machine) -> int:
    """Roughly its instructions."""
    if node.op == "load":
        return 2 if node.args[1] is TRUE else machine.mask_cost
    if node.op in (
        "axis",
        "size",
        "symbol",
        "constant",
        "index",
        "bounded",
        "checked",
        "cast",
        "reinterpret",
    ):
        return 0
    is_slow = node.op in DIVISIONS or (node.op == "call" and not tir.is_instruction(node.attribute))
    return 10 if is_slow else 1


def _inlined(stages: list[Group], needed: Mapping[Tensor, float], machine: Machine) -> list[Group]:
    # The iterations of each load of a tensor.
    reads: dict[Tensor, list[int]] = defaultdict(list)
    for fusion in (stage.fusion for stage in stages):
        for access in fusion.loads:
            reads[access.tensor].append(volume(fusion.axes).estimate())
    inlinable: dict[Tensor, Group] = {}

    def inline(x: Node) -> Node:
        if x.op != "load" or x.attribute not in inlinable:
            return x
        producer, (address, mask) = inlinable[x.attribute].fusion, x.args
        place = unflattened_where(mask, address, producer.rows)
        return substituted(producer.stores[0].value, place, mask)

    def is_worth_inlining(fusion: Fusion) -> bool:
        (store,) = fusion.stores
        counts, own = reads[store.tensor], store.tensor.volume.estimate()
        if fusion.columns or not counts or len(fusion.nodes) > _MOST_INLINED:
            return False
        if store.tensor in needed:  # It is stored anyway, so only a broadcast reads less.
            return store.value.op == "load" and fusion.loads[-1].bytes < store.tensor.bytes
        cost = sum(_cost(x, machine) for x in fusion.nodes)
        if max(counts) <= _SMALL:
            return len(counts) == 1 or len(fusion.nodes) * len(counts) <= _MOST_INLINED
        if max(counts) > 2 * own and cost > _BROADCAST_COST:
            return False
        if max(counts) >= max(_LARGE, 4 * own) and fusion.transposition():
            return False  # Every reading would repeat its strided loads.
        read = sum(x.bytes for x in fusion.loads)
        return (
            sum(counts) <= own
            or len(counts) == 1
            or (cost <= _SHARED_COST and read <= 2 * store.tensor.bytes)
        )

    result = []
    for stage in stages:
        if producers := [inlinable[x] for x in stage.fusion.inputs if x in inlinable]:
            sources = {x: None for each in (*producers, stage) for x in each.sources}
            fusion = stage.fusion.mapped(None, inline).refined()
            if any(x.is_formula for x in producers) or not _spoils_stores(fusion, stage.fusion):
                stage = replace(stage, fusion=fusion, sources=sources)
        if stage.is_formula or is_worth_inlining(stage.fusion):
            inlinable[stage.fusion.outputs[0]] = stage
        result.append(stage)
    return result


def _spoils_stores(joined: Fusion, alone: Fusion) -> bool:
    """A transposition of its own costs less than a reduction's stores of single elements."""
    is_large = volume(alone.axes).estimate(16) > _LARGE
    return is_large and joined.scatters_stores() and not alone.scatters_stores()


def _split(stage: Group, machine: Machine) -> list[Group]:
    fusion = stage.fusion.in_memory_order()
    if not fusion.columns or (chunks := machine.chunks(fusion)) < 2:
        return [stage]
    parts = split_columns(fusion, chunks)
    return [
        replace(stage, fusion=part, position=stage.position - 0.01 * (len(parts) - 1 - i))
        for i, part in enumerate(parts)
    ]


class _Merger:
    """Positions stay a valid order, so a merge needs only a place between inputs and readers."""

    def __init__(
        self,
        groups: list[Group],
        made_at: Mapping[Tensor, float],
        needed_at: Mapping[Tensor, float],
    ) -> None:
        self._groups, self._made_at, self._needed_at = groups, made_at, needed_at
        self._producer = {x: group for group in groups for x in group.fusion.outputs}
        self._order = {x: i for i, x in enumerate(self._producer)}
        self._readers: dict[Tensor, dict[Group, None]] = defaultdict(dict)
        for group in groups:
            for tensor in group.fusion.inputs:
                self._readers[tensor][group] = None

    def merged(self) -> list[Group]:
        done: list[Group] = []
        for group in self._groups:
            producers = [self._producer[x] for x in group.fusion.inputs if x in self._producer]
            producers.sort(key=lambda x: -x.position)
            for other in dict.fromkeys([*producers, *done[: -_NEIGHBORS - 1 : -1]]):
                if self._absorb(group, other):
                    done.remove(other)
            done.append(group)
        return done

    def _made(self, tensor: Tensor) -> float:
        producer = self._producer.get(tensor)
        return producer.position if producer else self._made_at.get(tensor, -1)

    def _absorb(self, group: Group, other: Group) -> bool:
        both, pair = (group, other), (group.fusion, other.fusion)
        inputs, outputs = [x for y in pair for x in y.inputs], [x for y in pair for x in y.outputs]
        if (
            sum(len(x.nodes) for x in pair) > _MOST_NODES
            or len({*inputs, *outputs}) > _MOST_TENSORS
        ):
            return False
        earliest = max(group.earliest, other.earliest)
        start = max([earliest, *(self._made(x) for x in set(inputs).difference(outputs))])
        readers = [y.position for x in outputs for y in self._readers[x] if y not in both]
        end = min([*readers, *(self._needed_at.get(x, math.inf) for x in outputs)])
        if start >= end or (fusion := _merged(other.fusion, group.fusion, self._order)) is None:
            return False
        for tensor in inputs:
            self._readers[tensor].pop(other, None)
            self._readers[tensor][group] = None
        self._producer |= dict.fromkeys(outputs, group)
        group.fusion, group.earliest, group.sources = (
            fusion,
            earliest,
            other.sources | group.sources,
        )
        group.position = group.position if start < group.position < end else (start + end) / 2
        return True


def _merged(first: Fusion, second: Fusion, order: Mapping[Tensor, int]) -> Fusion | None:
    """One fusion with the stores of both in `order`, if that saves a pass or a small launch."""
    base, other = (second, first) if second.columns and not first.columns else (first, second)
    for place in _placements(base, other):
        if not _fits(base, other, place):
            continue
        placed = other.mapped(place)
        result = _forwarded(Fusion(base.rows, base.columns, base.stores + placed.stores), order)
        if result is None or any(x.args[2] != flattened(base.columns) for x in result.find("scan")):
            continue
        shared = {x for x in placed.loads if 4 * x.bytes >= other.largest.bytes}.intersection(
            base.loads
        )
        is_linked = len(result.inputs) < len({*first.inputs, *second.inputs})
        if is_linked or shared or volume(base.axes).estimate(16) <= _SMALL:
            if not _spoils_stores(result := result.refined(), base):
                return result
    return None


def _tiling(address: Index, tensor: Tensor) -> list[Node] | None:
    """The axes, outermost first, over which an address visits each element of a tensor once."""
    if any(x.op != "axis" for x in address.atoms):
        return None
    axes = sorted(address.atoms, key=lambda x: -address.stride(x).estimate())
    return axes if address == flattened(axes) and volume(axes) == tensor.volume else None


def _placements(base: Fusion, other: Fusion) -> Iterator[dict[Node, Index]]:
    """Values in `base`'s frame for the axes of `other`, which visit each of its points once."""
    for theirs in sorted(other.accesses, key=lambda x: -x.bytes):
        for ours in (x for x in base.accesses if x.tensor is theirs.tensor):
            inner, outer = (_tiling(x.address, x.tensor) for x in (theirs, ours))
            if inner is None or outer is None:
                continue
            rest = [x for x in other.axes if x not in inner]
            for frame in base.axes, base.rows:
                left = [x for x in frame if x not in outer]
                if set(outer) <= set(frame) and volume(left) == volume(rest):
                    yield unflattened(ours.address, inner) | unflattened(flattened(left), rest)
                    break
    for frame in base.axes, base.rows:
        if volume(frame) == volume(other.axes):
            yield unflattened(flattened(frame), other.axes)
            break


def _fits(base: Fusion, other: Fusion, place: Mapping[Node, Index]) -> bool:
    """Whether the rows and the columns of a reduction stay rows and columns."""
    if not other.columns:
        return True
    return volume(other.columns) == volume(base.columns) and all(
        place[axis].axes <= set(own)
        for theirs, own in ((other.rows, base.rows), (other.columns, base.columns))
        for axis in theirs
    )


def _forwarded(fusion: Fusion, order: Mapping[Tensor, int]) -> Fusion | None:
    """Replaces each load of its own results by the value stored. None if one is not at hand."""
    done: dict[Tensor, Store] = {}

    def forward(x: Node) -> Node:
        store = done.get(x.attribute) if x.op == "load" else None
        return store.value if store and store.address == x.args[0] and store.mask is TRUE else x

    for store in sorted(fusion.stores, key=lambda x: order[x.tensor]):
        value = Rewritten([store.value], None, forward).node(store.value) if done else store.value
        done[store.tensor] = store._replace(value=value)
    result = replace(fusion, stores=tuple(done.values()))
    return result if done.keys().isdisjoint(result.inputs) else None
