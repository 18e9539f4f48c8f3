"""A stable sort on a GPU: a bitonic network for each tile of a line, then merges of the tiles."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tvm import relax

from ... import tir
from ...descriptions.dtypes import itemsize
from ...descriptions.sizes import next_power_of_two
from ...ir.queries import dtype_of, is_integer, shape_of
from ..rules import Rewrite

_PLACE_BITS = 11
_LONGEST_TILE, _SYMBOLIC_TILE = 1 << _PLACE_BITS, 512
# A thread holds 8 elements, and so makes three steps of the network between two barriers.
_STEPS, _HELD = 3, 8
_SHARED_BYTES, _MOST_THREADS, _ENOUGH_BLOCKS = 1 << 15, 512, 256
# The runs that one merge joins. A symbolic length gets two merges, and then one of all the rest.
_FAN_IN, _SYMBOLIC_FAN_IN = 4, 16
# The low bits of a float32 that are zero if it was half precision.
_UNUSED_BITS = {"bfloat16": 16, "float16": 13}


def sort_key(x: Any) -> Any:
    """An integer that orders as the float does. All NaNs are one, and so are both zeros."""
    if is_integer(dtype_of(x)):
        return x
    unused = _UNUSED_BITS.get(dtype_of(x), 0)
    x = x if dtype_of(x) == "float64" else x.astype("float32")
    bits = tir.bits_of(x)
    infinity = tir.like(bits, (0x7FF << 52 if dtype_of(x) == "float64" else 0xFF << 23) >> unused)
    size = (bits & tir.limit(dtype_of(bits), highest=True)) >> unused
    return tir.select(size > infinity, infinity + 1, tir.select(bits < 0, 0 - size, size))


def sorted_on_gpu(
    rewrite: Rewrite, x: relax.Expr, count: Any, descends: bool, dtype: str
) -> list[relax.Expr]:
    """The first `count` values along the middle axis of three, and their places as `dtype`."""
    outers, length, inners = shape_of(x)
    tiles = _Tiles.of(x, descends)
    steps, run = [("sort", tiles.sort)], tiles.length
    while not (isinstance(length, int) and run >= length):
        fan_in = _FAN_IN if isinstance(length, int) else _SYMBOLIC_FAN_IN * (len(steps) < 3)
        steps.append(("merge", partial(_merge, run, fan_in, descends)))
        if not (run := run * fan_in):
            break
    given = [x]
    for step in steps:
        shape = [outers, count if step is steps[-1] else length, inners]
        both = rewrite.launch(*step, given, [(shape, dtype_of(x)), (shape, dtype)])
        given = [rewrite.blocks.emit(relax.TupleGetItem(both, i)) for i in (0, 1)]
    return given


@dataclass(frozen=True)
class _Tiles:
    """A block sorts `abreast` tiles of `length` elements, which are sorted as signed words.

    The words hold an element's key and then its place in the tile, so no two are equal.
    """

    length: int
    abreast: int
    words: tuple[str, ...]
    descends: bool
    # Whether neighboring lines, and not a line's elements, are neighbors in memory.
    is_strided: bool

    @staticmethod
    def of(x: relax.Expr, descends: bool) -> "_Tiles":
        (outers, length, inners), dtype = shape_of(x), dtype_of(x)
        words = {4: ("int64",), 8: ("int64", "int32")}.get(itemsize(dtype), ("int32",))
        tile = _SYMBOLIC_TILE
        if isinstance(length, int):
            tile = min(max(next_power_of_two(length), _HELD), _LONGEST_TILE)
        lines = math.prod(n if isinstance(n, int) else 64 for n in (outers, inners))
        most = _SHARED_BYTES // next_power_of_two(sum(map(itemsize, words))) // tile
        abreast = max(min(most, next_power_of_two(lines / _ENOUGH_BLOCKS)), 32 * _HELD // tile, 1)
        return _Tiles(tile, abreast, words, descends, not isinstance(inners, int) or inners > 1)

    def _split(self, number: Any, count: int) -> tuple[Any, Any]:
        """A tile of the block and one of its `count` items. Threads follow the order of memory."""
        if self.is_strided:
            return number % self.abreast, number // self.abreast
        return number // count, number % count

    def _slot(self, tile: Any, place: Any) -> Any:
        """A gap after every 8 places spreads the threads over the banks."""
        spaced = place + (place >> _STEPS)
        if self.is_strided:
            return spaced * self.abreast + tile
        return tile * (self.length + self.length // _HELD) + spaced

    def _encoded(self, x: Any, place: Any, exists: Any) -> list[Any]:
        key, word = sort_key(x), self.words[0]
        if dtype_of(key) == "uint64":
            key = tir.bits_of(key) ^ tir.limit("int64", highest=False)
        key = ~key.astype(word) if self.descends else key.astype(word)
        last = tir.limit(word, highest=True)
        if len(self.words) > 1:
            return [tir.select(exists, key, last), place]
        return [tir.select(exists, key * _LONGEST_TILE + place.astype(word), last)]

    def sort(self, source: tir.Buffer, values: tir.Buffer, places: tir.Buffer) -> None:
        outers, length, inners = source.shape
        size, across = self.length * self.abreast, (length + (self.length - 1)) // self.length
        threads = min(size // _HELD, _MOST_THREADS)
        blocks = (outers * across * inners + (self.abreast - 1)) // self.abreast
        with tir.grid(blocks, threads) as (block, thread):
            thread = thread.astype("int32")
            shared = [tir.shared([size + size // _HELD], word) for word in self.words]

            def each_element(visit: Callable[..., None]) -> None:
                with tir.serial(tir.const(size // threads, "int32")) as i:
                    tile, place = self._split(i * threads + thread, self.length)
                    number = block.astype("int64") * self.abreast + tile.astype("int64")
                    outer, part, inner = tir.unflatten(number, [outers, across, inners])
                    exists = number < outers * across * inners
                    visit(self._slot(tile, place), place, exists, outer, part * self.length, inner)

            def load(
                slot: Any, place: Any, exists: Any, outer: Any, start: Any, inner: Any
            ) -> None:
                at = start + place.astype("int64")
                exists, x = tir.all_of(exists, at < length), tir.local([1], source.dtype)
                with tir.when(exists):
                    x[0] = source[outer, at, inner]
                for memory, word in zip(shared, self._encoded(x[0], place, exists), strict=True):
                    memory[slot] = word

            def store(slot: Any, to: Any, exists: Any, outer: Any, start: Any, inner: Any) -> None:
                at = [outer, start + to.astype("int64"), inner]
                with tir.when(tir.all_of(exists, at[1] < values.shape[1])):
                    place = start + (shared[-1][slot] & (_LONGEST_TILE - 1)).astype("int64")
                    values[at], places[at] = source[outer, place, inner], place.astype(places.dtype)

            def advance(level: Any, lowest: Any) -> None:
                tir.sync_threads()
                with tir.serial(tir.const(size // _HELD // threads, "int32")) as i:
                    tile, group = self._split(i * threads + thread, self.length // _HELD)
                    self._steps(shared, tile, group, level, lowest)

            each_element(load)
            advance(_STEPS, 0)
            if levels := self.length.bit_length() - 1 - _STEPS:
                with tir.serial(tir.const(levels, "int32")) as done:
                    level = done + (_STEPS + 1)
                    # The last round may repeat steps, which then change nothing.
                    with tir.serial((level + (_STEPS - 1)) // _STEPS) as round_:
                        advance(level, tir.maximum(level - _STEPS * (round_ + 1), 0))
            tir.sync_threads()
            each_element(store)

    def _steps(self, shared: list[Any], tile: Any, group: Any, level: Any, lowest: Any) -> None:
        """Those steps of the merge into runs of 2^`level` whose strides are 4, 2 and 1 times
        2^`lowest`. A run that must descend is complemented while it is in registers.
        """
        first, flip = tir.local([1], "int32"), tir.local([1], "int32")
        one, held = tir.const(1, "int32"), [tir.local([_HELD], word) for word in self.words]
        first[0] = ((group >> lowest) << (lowest + _STEPS)) | (group & ((one << lowest) - 1))
        flip[0] = 0 - ((first[0] >> level) & 1)
        slots = [self._slot(tile, first[0] + (one << lowest) * i) for i in range(_HELD)]
        for own, memory in zip(held, shared, strict=True):
            for i, slot in enumerate(slots):
                own[i] = memory[slot] ^ flip[0].astype(own.dtype)
        # The first call also makes the runs of 2 and of 4.
        for size in (2, 4, 8) if isinstance(level, int) else (8,):
            for stride in (x for x in (4, 2, 1) if x < size):
                for i in (x for x in range(_HELD) if not x & stride):
                    _exchange(held, *((i + stride, i) if i & size else (i, i + stride)))
        for own, memory in zip(held, shared, strict=True):
            for i, slot in enumerate(slots):
                memory[slot] = own[i] ^ flip[0].astype(own.dtype)


def _exchange(held: list[tir.Buffer], low: int, high: int) -> None:
    """Leaves the lesser of two elements at `low`."""
    keys, *places = held
    if not places:
        lesser = tir.local([1], keys.dtype)
        lesser[0] = tir.minimum(keys[low], keys[high])
        keys[high] = tir.maximum(keys[low], keys[high])
        keys[low] = lesser[0]
        return
    is_tie = tir.all_of(tir.equal(keys[low], keys[high]), places[0][low] > places[0][high])
    with tir.when(tir.any_of(keys[low] > keys[high], is_tie)):
        for own in held:
            lesser = tir.local([1], own.dtype)
            lesser[0] = own[high]
            own[high] = own[low]
            own[low] = lesser[0]


def count_while(is_before: Callable[[Any], Any], length: Any, most: int | None = None) -> Any:
    """Emits a binary search, which counts those of `length` sorted elements that are before.

    `is_before` gets a position, and `most` bounds the length.
    """
    count, bits = tir.local([1], "int64"), most.bit_length() if most else 32
    count[0] = tir.const(0)
    with tir.serial(tir.const(bits)) as step:
        trial = count[0] + (tir.const(1) << (bits - 1 - step))
        with tir.when(trial <= length), tir.when(is_before(trial - 1)):
            count[0] = trial
    return count[0]


def precedes(theirs: Any, own: Any, is_earlier: Any, descends: bool) -> Any:
    """Whether the element with the key `theirs` is sorted before that with `own`."""
    wins = theirs > own if descends else theirs < own
    return tir.any_of(wins, tir.all_of(tir.equal(theirs, own), is_earlier))


def _merge(run: int, fan_in: int, descends: bool, *buffers: tir.Buffer) -> None:
    """Joins every `fan_in` sorted runs, or all if that is 0. A thread ranks its element in each."""
    source, origins, values, places = buffers
    with tir.each_thread(math.prod(source.shape)) as number:
        outer, own, inner = index = tir.unflatten(number, source.shape)
        length, mine = source.shape[1], sort_key(source[index])
        start = own // (run * fan_in) * (run * fan_in) if fan_in else tir.const(0)
        end = tir.minimum(start + run * fan_in, length) if fan_in else length
        key, rank = tir.local([1], dtype_of(mine)), tir.local([1], "int64")
        key[0], rank[0] = mine, start + own % run
        with tir.serial((end - start + (run - 1)) // run) as other:
            first = start + other * run

            def is_before(place: Any) -> Any:
                theirs = sort_key(source[outer, first + place, inner])
                return precedes(theirs, key[0], first < own, descends)

            with tir.when(tir.not_equal(first, own // run * run)):
                rank[0] += count_while(is_before, tir.minimum(end - first, run), run)
        with tir.when(rank[0] < values.shape[1]):
            at = [outer, rank[0], inner]
            values[at], places[at] = source[index], origins[index]
