"""A GPU's kernels that move the channels of images or of a weight to the end, and back."""

import math
from functools import partial
from typing import Any

from tvm import relax, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from ....descriptions.dtypes import itemsize
from ....ops.expressions import as_index, dtype_of, is_constant, op_name, shape_of
from ....ops.shapes import Dimension, ceil_div, unflattened
from ...patterns import permutation
from ...rules import Rewrite
from ..primitives.kernels import SCHEDULED, each_thread, vector_kernel
from .rows import has_rows
from .table import LAYERS

_TILE, _TILE_ROWS = 64, 4
# The longest side that a thread holds whole, such as a window of 3 x 3 x 3.
_MOST_HELD = 27
# A warp's patches lie so many side by side, so that it reads and writes whole sectors.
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
    options = {"primfunc_name_hint": "move_channels", "primfunc_attrs": SCHEDULED}
    lanes = 16 // itemsize(dtype_of(x))
    patch = [_held(size, lanes) for size in (rows, columns)]

    def by_patches(x: te.Tensor) -> te.Tensor:
        return vector_kernel(x.shape, x, x.dtype, partial(_by_patches, rows, columns, *patch))

    def by_squares(x: te.Tensor) -> te.Tensor:
        return vector_kernel([x.shape[0], x.shape[2], x.shape[1]], x, x.dtype, _by_squares)

    if min(patch) > 1 and lanes in patch:
        units = rewrite.reshape(x, [shape[0], rows * columns // lanes, lanes])
        moved = rewrite.blocks.emit_te(by_patches, units, **options)
    elif is_narrow:
        return None
    else:
        moved = rewrite.blocks.emit_te(
            by_squares, rewrite.reshape(x, [shape[0], rows, columns]), **options
        )
    return rewrite.reshape(moved, shape_of(call))


def _held(size: Dimension, lanes: int) -> int:
    """How much of a side a thread takes: 16 bytes, or all of it. 0 if neither will do."""
    if not isinstance(size, int):
        return 0
    return lanes if size % lanes == 0 else size if size <= _MOST_HELD else 0


def _by_patches(rows: int, columns: int, height: int, width: int, source: Any, result: Any) -> Any:
    """A thread turns a patch round in its registers. Both buffers are [images, units, lanes]."""
    lanes, across = int(source.shape[2]), columns // width
    abreast = math.gcd(across, _ABREAST)
    patches = [source.shape[0], *map(as_index, (across // abreast, rows // height, abreast))]
    with IRBuilder() as statements, each_thread(math.prod(patches)) as number:
        image, strip, down, place = unflattened(number, patches)
        top, left = down * height, (strip * abreast + place) * width
        read, turned = (T.alloc_local([height * width], str(source.dtype)) for _ in range(2))
        for first in range(0, height * width, lanes):
            unit = ((top + first // width) * columns + left + first % width) // lanes
            with T.vectorized(as_index(lanes)) as i:
                T.buffer_store(read, source[image, unit, i], [first + i])
        with T.unroll(as_index(height * width)) as i:
            T.buffer_store(turned, read[i % height * width + i // height], [i])
        for first in range(0, height * width, lanes):
            unit = ((left + first // height) * rows + top + first % height) // lanes
            with T.vectorized(as_index(lanes)) as i:
                T.buffer_store(result, turned[first + i], [image, unit, i])
    return statements.get()


def _by_squares(source: Any, result: Any) -> Any:
    """A block turns a square round in shared memory, to read and to write whole lines."""
    images, rows, columns = source.shape
    tiles = [images, ceil_div(rows, _TILE), ceil_div(columns, _TILE)]
    with (
        IRBuilder() as statements,
        T.thread_binding(tirx.max(math.prod(tiles), 1), thread="blockIdx.x") as block,
        T.thread_binding(as_index(_TILE * _TILE_ROWS), thread="threadIdx.x") as thread,
    ):
        image, down, across = unflattened(block, tiles)
        tile = T.alloc_shared([_TILE, _TILE + 1], str(source.dtype))
        for is_read in True, False:
            with T.unroll(as_index(_TILE // _TILE_ROWS)) as step:
                lines = step * _TILE_ROWS + thread // _TILE, thread % _TILE
                i, j = lines if is_read else lines[::-1]
                row, column = down * _TILE + i, across * _TILE + j
                with (
                    T.If(tirx.all(block < math.prod(tiles), row < rows, column < columns)),
                    T.Then(),
                ):
                    if is_read:
                        T.buffer_store(tile, source[image, row, column], [i, j])
                    else:
                        T.buffer_store(result, tile[i, j], [image, column, row])
            T.evaluate(T.tvm_storage_sync("shared"))
    return statements.get()
