"""Divides a fusion: its columns among more threads, or its frame where its branches change."""

from __future__ import annotations

from collections import defaultdict
from itertools import pairwise

from .frames import Fusion, Store, Tensor
from .indices import Index, Node, as_index, ceil_div, flattened, make, new_axis, unflattened, volume
from .rewriting import below, cut_of, load, nonnegative, select, substituted

# A chunk is a multiple of this, so that each starts at a whole vector.
_ALIGNMENT = 8


def _chunks(length: Index, wanted: int) -> tuple[Node, Node]:
    """An axis of about `wanted` chunks, and the axis within one. They divide evenly if they can."""
    for count in sorted(
        range(max(2, wanted * 2 // 3), wanted * 3 // 2), key=lambda x: abs(x - wanted)
    ):
        if length.static and length.static % (count * _ALIGNMENT) == 0:
            return new_axis(count), new_axis(length.static // count, True)
    chunk = ceil_div(length, wanted * _ALIGNMENT) * _ALIGNMENT
    return new_axis(ceil_div(length, chunk.static) if chunk.static else wanted), new_axis(
        chunk, True
    )


def split_columns(stage: Fusion, wanted: int) -> list[Fusion]:
    """A reduction as those of its chunks and then of their results, always in the same order.

    A scan takes a third stage, which scans each chunk from the total of those before it.
    """
    (store,), (whole,) = stage.stores, stage.find("reduce", "scan")
    (term, identity), length = whole.args[:2], volume(stage.columns)
    chunk, within = _chunks(length, wanted)
    rows, column = (*stage.rows, chunk), flattened([chunk, within])
    place, exists = unflattened(column, stage.columns), below(column, length)
    term = select(exists, substituted(term, place, exists), identity)

    def along(op: str, *args: Node | Index) -> Node:
        return make(op, args[0], identity, *args[1:], dtype=whole.dtype, attribute=whole.attribute)

    def ending_in(total: Node) -> Fusion:
        return stage.mapped(None, lambda x: total if x is whole else x)

    totals = Tensor(whole.dtype, volume(rows))
    first = Fusion(rows, (within,), (Store(totals, flattened(rows), along("reduce", term)),))
    across = new_axis(chunk.extent, True)
    address = flattened([*stage.rows, across])
    if whole.op == "reduce":
        stores = ending_in(along("reduce", load(totals, address))).stores
        return [first.refined(), Fusion(stage.rows, (across,), stores)]

    carries, is_later = Tensor(whole.dtype, totals.volume), nonnegative(as_index(across) - 1)
    before = select(is_later, load(totals, address - 1, is_later), identity)
    stores = (Store(carries, address, along("scan", before, as_index(across))),)
    scanned = along("scan", term, as_index(within))
    total = make(whole.attribute, load(carries, flattened(rows)), scanned, dtype=whole.dtype)
    last = Store(
        store.tensor,
        stage.mapped(place).stores[0].address,
        ending_in(total).stores[0].value,
        exists,
    )
    return [
        first.refined(),
        Fusion(stage.rows, (across,), stores),
        Fusion(rows, (within,), (last,)),
    ]


def sections(fusion: Fusion, least: int, least_innermost: int) -> list[Fusion]:
    """An elementwise fusion in parts with fewer branches, as one for each input of a `concat`.

    It cuts the axis that the most conditions compare with a number, if there are `least` of them.
    """
    cuts: dict[Node, set[int]] = defaultdict(set)
    for axis, at, _ in filter(None, map(cut_of, fusion.find("nonnegative"))):
        if axis in fusion.rows:
            cuts[axis].add(at)
    enough = [
        x for x in cuts if len(cuts[x]) >= (least_innermost if x is fusion.rows[-1] else least)
    ]
    if fusion.columns or not enough:
        return [fusion]
    axis, found = max(enough, key=lambda x: len(cuts[x])), []
    for start, end in pairwise([0, *sorted(cuts[axis]), axis.extent.static or 0]):
        part = new_axis(end - start)
        rows = tuple(part if x is axis else x for x in fusion.rows)
        found.append(Fusion(rows, (), fusion.mapped({axis: as_index(part) + start}).stores))
    return found
