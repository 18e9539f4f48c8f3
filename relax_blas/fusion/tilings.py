"""How a GPU's threads divide a fusion's frame, so that large accesses are coalesced and wide."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..descriptions.dtypes import itemsize
from ..descriptions.sizes import next_power_of_two
from .frames import Fusion
from .grouping import Machine
from .indices import Index, Node, ceil_div, flattened, new_axis, unflattened, volume
from .rewriting import below

VECTOR_BYTES = 16
_THREADS, _MOST_THREADS = 128, 512
# The threads and the blocks that fill a large GPU.
_RESIDENT_THREADS, _RESIDENT_BLOCKS = 1 << 17, 512
# A thread's elements in a large kernel: elementwise, of a row, and in one step of a long row.
_ELEMENTS, _ROW_ELEMENTS, _STEP_ELEMENTS = 16, 16, 32
# The most elements of a tensor that a thread keeps in registers from one pass to the next.
_MOST_HELD = 40
# A shorter run of contiguous columns leaves too much of a cache line unread.
_LEAST_RUN = 16
# The last block of a smaller plane would leave too many threads idle.
_LEAST_PLANE = 2048
# A block reads this many elements in about the time of one more launch.
_MOST_PER_BLOCK = 1 << 15


class Side:
    """Some axes as one, divided among blocks or steps, repeats, threads and a vector's lanes."""

    def __init__(self, axes: Sequence[Node], vector: int, threads: int, repeats: int = 1) -> None:
        length, is_column = volume(axes), any(x.attribute.is_column for x in axes)
        extents = ceil_div(length, repeats * threads * vector), repeats, threads, vector
        # Each has one axis, or none if its extent is 1.
        parts = [[] if x == 1 else [new_axis(x, is_column)] for x in extents]
        self.outer, self.repeat, self.thread, self.lane = parts
        self.axes = [x for part in parts for x in part]
        self.threads, number = threads, flattened(self.axes)
        # The frame's axes in terms of these, and whether that point is inside the frame.
        self.place, self.is_live = unflattened(number, axes), below(number, length)

    @property
    def held(self) -> list[Node]:
        """The axes of a thread's registers."""
        return self.repeat + self.lane


@dataclass(frozen=True)
class Tiling:
    # In the order of `threadIdx.x`, the fastest last. Blocks divide all but `columns`.
    sides: list[Side]
    columns: Side

    @property
    def rows(self) -> list[Side]:
        return [x for x in self.sides if x is not self.columns]

    @property
    def threads(self) -> int:
        return math.prod(x.threads for x in self.sides)

    @property
    def blocks(self) -> Index:
        return volume(y for x in self.rows for y in x.outer)


def _power_of_two(wanted: float, least: int, most: int) -> int:
    """The first that is not below `wanted`, within bounds."""
    return max(least, min(most, next_power_of_two(wanted)))


def _vector(fusion: Fusion, axes: Sequence[Node]) -> int:
    """The lanes along some axes. A wider store would write each sector in two halves."""
    most = max(volume(x.address.axes).estimate() for x in fusion.accesses)
    large = [x.tensor for x in fusion.accesses if volume(x.address.axes).estimate() == most]
    stored = [itemsize(x.dtype) for x in large if x in fusion.outputs]
    width = max(stored, default=min(itemsize(x.dtype) for x in large))
    return math.gcd(volume(axes).factor, 8, VECTOR_BYTES // width)


def elementwise(fusion: Fusion) -> Tiling:
    # A small kernel is bound by latency, and so takes more threads with less work.
    each = _power_of_two(2 * volume(fusion.rows).estimate() / _RESIDENT_THREADS, 1, _ELEMENTS)
    if each >= 4 and (runs := fusion.transposition()):
        return _transposed(fusion, *runs)
    vector, inner = min(each, _vector(fusion, fusion.rows)), list(fusion.rows[-1:])
    while volume(inner).estimate() < _LEAST_PLANE and len(inner) < len(fusion.rows):
        inner = list(fusion.rows[-len(inner) - 1 :])
    planes, narrow = fusion.rows[: len(fusion.rows) - len(inner)], _vector(fusion, inner[-1:])
    is_dense = any(x.address == flattened(fusion.rows) for x in fusion.loads)
    if each >= 4 and narrow < 4 and volume(planes).estimate() >= 16 and not is_dense:
        # Each lane of a flat vector would need its own divisions, as in a pad to an odd width.
        # The same place in several planes shares them.
        sides = [Side(planes, 1, 1, min(each, 8) // narrow), Side(inner, narrow, _THREADS)]
        return Tiling(sides, Side([], 1, 1))
    return Tiling([Side(fusion.rows, vector, _THREADS, each // vector)], Side([], 1, 1))


def _transposed(
    fusion: Fusion, loaded: list[Node], stored: list[Node], shared: list[Node]
) -> Tiling:
    """A thread transposes a patch in its registers. A warp covers whole sectors on both sides."""
    unit = volume(shared).estimate()

    def side(run: list[Node], most_threads: int) -> Side:
        length = volume(run).estimate()
        vector = length if length * unit < 8 else _vector(fusion, run + shared)
        vector = math.gcd(volume(run).factor, max(1, vector // unit)) if shared else vector
        threads = _power_of_two(length / vector, 1, most_threads)
        repeats = _power_of_two(length / vector / threads, 1, 4 // (vector * unit))
        return Side(run[::-1], vector, threads, repeats)

    across = side(loaded, _THREADS // side(stored, 8).threads)
    along = side(stored, _THREADS // across.threads)
    others = [x for x in fusion.rows if x not in loaded + stored + shared]
    rest = Side(others, 1, _THREADS // across.threads // along.threads)
    return Tiling([rest, across, along, Side(shared, unit, 1)], Side([], 1, 1))


def reduction(fusion: Fusion, length: int) -> Tiling:
    """For rows of about this `length`."""
    tiled = _along_columns if fusion.is_along_columns(_LEAST_RUN) else _along_rows
    return tiled(fusion, volume(fusion.rows).estimate(16), length)


def _columns(fusion: Fusion, vector: int, threads: int, rows_held: int = 1) -> Side:
    """A row is held whole if it fits, so that later passes load nothing again."""
    repeats = math.ceil((volume(fusion.columns).static or 0) / (vector * threads))
    # A single pass holds nothing, and unrolling it turns a window's indices into constants.
    most = _MOST_HELD if len(fusion.passes) > 1 or threads > 1 else 2 * _MOST_HELD
    if not 0 < repeats * vector * rows_held <= most:
        step = _STEP_ELEMENTS // math.ceil(threads / _MOST_THREADS)
        repeats = max(2, min(8, step // (vector * rows_held)))
    return Side(fusion.columns, vector, threads, repeats)


def _along_columns(fusion: Fusion, rows: int, length: int) -> Tiling:
    """Neighboring threads share a row."""
    vector = _vector(fusion, fusion.columns)
    most = min(_ROW_ELEMENTS, 8 * vector)
    each = _power_of_two(rows * length / _RESIDENT_THREADS, vector, most)
    # They read whole sectors, unless the rows are so short that L1 serves them as well.
    least = _power_of_two(length / vector / 2, 1, 32 // vector) if length > 8 else 1
    threads = _power_of_two(length / each, least, _MOST_THREADS)
    if fusion.find("scan"):  # Its barriers and registers call for more blocks on an SM.
        threads = min(threads, _MOST_THREADS // 2)
    elif rows <= _RESIDENT_BLOCKS // 2 and length > 2 * _MOST_THREADS * _MOST_HELD:
        threads = 2 * _MOST_THREADS
    if threads > least and length == 3 * vector * threads // 2:  # Half as many leave none idle.
        threads //= 2
    columns = _columns(fusion, vector, threads)
    repeats = _power_of_two(each / length, 1, 4) if threads == 1 else 1
    return Tiling([Side(fusion.rows, 1, max(1, _THREADS // threads), repeats), columns], columns)


def _along_rows(fusion: Fusion, rows: int, length: int) -> Tiling:
    """Neighboring threads, and a vector's lanes, have neighboring rows."""
    # In a scan, threads that shared a row would exchange their totals at every step.
    most_threads = 1 if fusion.find("scan") else _power_of_two(length / 8, 1, 64)
    stride = max(1, fusion.largest.stride(fusion.rows[-1]))
    widest = _power_of_two(_vector(fusion, fusion.rows[-1:]) / stride, 1, 8)
    vector = _power_of_two(rows * most_threads / _RESIDENT_THREADS, 1, widest)
    threads = _power_of_two(_RESIDENT_THREADS * vector / rows, 1, most_threads)
    if len(fusion.passes) > 1 and not fusion.find("scan"):
        # More threads, or else narrower vectors, may let them hold the row.
        needed = _power_of_two(length * vector / _MOST_HELD, threads, 64)
        if length * min(vector, 2) <= _MOST_HELD:
            vector, threads = min(vector, 1 << (_MOST_HELD // length).bit_length() - 1), 1
        elif length * vector <= _MOST_HELD * needed:
            # So many threads would spend longer on exchanging their totals than on their elements.
            is_crowded = vector == 8 and needed >= max(16, 2 * threads)
            vector, threads = (4, needed // 2) if is_crowded else (vector, needed)
    abreast = _THREADS if threads == 1 else max(8, 2 * _THREADS // threads)
    columns = _columns(fusion, 1, threads, vector)
    return Tiling(
        [columns, Side(fusion.rows, vector, _power_of_two(rows / vector, 1, abreast))], columns
    )


def _chunks(fusion: Fusion) -> int:
    """Symbolic rows may be few, and splitting them when they are many costs little."""
    rows, columns = volume(fusion.rows), volume(fusion.columns)
    length = columns.estimate(1 << 20 if rows.static else 256)
    count = rows.estimate(1 if columns.static else 64)
    is_along_columns = fusion.is_along_columns(_LEAST_RUN)
    if fusion.find("scan") and not is_along_columns:
        is_idle = length > 256 and count < _RESIDENT_THREADS // 2
        return min(8 * _RESIDENT_THREADS // count, length // 16, 4096) if is_idle else 1
    abreast = 1 if is_along_columns else min(count, 64)
    blocks = math.ceil(count / abreast)
    if blocks >= _RESIDENT_BLOCKS // 4 or length * abreast <= _MOST_PER_BLOCK:
        return 1
    return min(_RESIDENT_BLOCKS // blocks, length * abreast // 4096)


MACHINE = Machine(_chunks, mask_cost=2)
