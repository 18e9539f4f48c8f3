"""A GPU's transposes of images and weights, between channels-first and channels-last."""

import math
from functools import partial

from tvm import relax

from .... import tir
from ....descriptions.dtypes import itemsize
from ....ir.queries import as_index, dtype_of, is_constant, op_name, permutation, shape_of
from ....ir.shapes import Dimension, ceil_div
from ...rules import Rewrite
from .kernels import LAYERS, has_rows

_TILE, _TILE_ROWS = 64, 4
# The longest side that a thread holds whole, such as a window of 3 x 3 x 3.
_MOST_HELD = 27
# So many of a warp's patches lie side by side, so that it reads and writes whole sectors.
_ABREAST = 4


@LAYERS.on("permute_dims")
def _move_channels(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    (x,), rank = call.args, call.ty.ndim
    if rewrite.target.kind.name != "cuda" or rank < 4 or not has_rows(x) or is_constant(x):
        return None
    order, shape = permutation(call), shape_of(x)
    if order not in ([0, *range(2, rank), 1], [0, rank - 1, *range(1, rank - 1)]):
        return None
    rows, columns = math.prod(shape[1 : order[1]]), math.prod(shape[order[1] :])
    is_narrow = any(isinstance(size, int) and size < _TILE for size in (rows, columns))
    # TVM would make one kernel of the permute and of what computes its operand.
    if is_narrow and op_name(rewrite.graph.value_of(x)) not in (None, "call_dps_packed"):
        return None
    lanes = 16 // itemsize(dtype_of(x))
    patch = [_held(size, lanes) for size in (rows, columns)]

    if min(patch) > 1 and lanes in patch:
        body = partial(_in_registers, rows, columns, patch[0], patch[1])
        source = result = [shape[0], rows * columns // lanes, lanes]
    elif is_narrow:
        return None
    else:
        body = partial(_in_shared_memory)
        source, result = [shape[0], rows, columns], [shape[0], columns, rows]
    inputs, outputs = [rewrite.reshape(x, source)], [(result, dtype_of(x))]
    moved = rewrite.launch("move_channels", body, inputs, outputs, aligned=True)
    return rewrite.reshape(moved, shape_of(call))


def _held(size: Dimension, lanes: int) -> int:
    """The side of a thread's patch: 16 bytes, or the whole axis. 0 if neither will do."""
    if not isinstance(size, int):
        return 0
    return lanes if size % lanes == 0 else size if size <= _MOST_HELD else 0


def _in_registers(
    rows: int, columns: int, height: int, width: int, source: tir.Buffer, result: tir.Buffer
) -> None:
    """A thread transposes a patch in its registers. Both buffers are [images, vectors, lanes]."""
    lanes, across = int(source.shape[2]), columns // width
    abreast = math.gcd(across, _ABREAST)
    patches = [source.shape[0], *map(as_index, (across // abreast, rows // height, abreast))]
    with tir.each_thread(math.prod(patches)) as number:
        image, strip, down, place = tir.unflatten(number, patches)
        top, left = down * height, (strip * abreast + place) * width
        read, transposed = (tir.local([height * width], source.dtype) for _ in range(2))
        for first in range(0, height * width, lanes):
            vector = ((top + first // width) * columns + left + first % width) // lanes
            with tir.vectorized(lanes) as i:
                read[first + i] = source[image, vector, i]
        with tir.unrolled(height * width) as i:
            transposed[i] = read[i % height * width + i // height]
        for first in range(0, height * width, lanes):
            vector = ((left + first // height) * rows + top + first % height) // lanes
            with tir.vectorized(lanes) as i:
                result[image, vector, i] = transposed[first + i]


def _in_shared_memory(source: tir.Buffer, result: tir.Buffer) -> None:
    """A block transposes a tile in shared memory, so that its loads and stores both coalesce."""
    images, rows, columns = source.shape
    tiles = [images, ceil_div(rows, _TILE), ceil_div(columns, _TILE)]
    with tir.grid(math.prod(tiles), _TILE * _TILE_ROWS) as (block, thread):
        image, down, across = tir.unflatten(block, tiles)
        tile = tir.shared([_TILE, _TILE + 1], source.dtype)  # Padded against bank conflicts.
        for is_read in True, False:
            with tir.unrolled(_TILE // _TILE_ROWS) as step:
                lines = step * _TILE_ROWS + thread // _TILE, thread % _TILE
                i, j = lines if is_read else lines[::-1]
                row, column = down * _TILE + i, across * _TILE + j
                with tir.when(tir.all_of(block < math.prod(tiles), row < rows, column < columns)):
                    if is_read:
                        tile[i, j] = source[image, row, column]
                    else:
                        result[image, column, row] = tile[i, j]
            tir.sync_threads()
