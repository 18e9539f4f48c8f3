"""A GPU's vectorized kernels for channels-last (NHWC) images.

TVM would give each thread one element, and reach a third of the memory's bandwidth.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tvm import relax

from .... import tir
from ....descriptions.dtypes import HALF, itemsize
from ....ir.queries import dtype_of, op_name, shape_of
from ....ir.shapes import ceil_div
from ....tir import Scalars
from ...patterns import before_upcast, reduced_axes
from ...rules import Rewrite
from .kernels import LAYERS, has_rows, result_dtype

_LARGEST_WINDOW = 27
# In a sum over pixels, a block has so many 16-byte vectors of channels, and splits the pixels
# among so many threads for each. With more pixels than the last, float32 sums would drift.
_VECTORS, _SPLITS, _MOST_PIXELS = 4, 32, 1 << 14


class Tap(NamedTuple):
    """An input pixel that an output pixel reads. Its load is clamped to the image."""

    place: list[Any]
    is_valid: Any = tir.const(True, "bool")
    weight: Any = 1

    def clamped(self, shape: Sequence[Any]) -> list[Any]:
        return [tir.clamp(i, 0, n - 1) for i, n in zip(self.place, shape, strict=False)]


# The taps of an output pixel, given its position and the shapes of the input and the output.
Taps = Callable[[list[Any], Sequence[Any], Sequence[Any]], list[Tap]]


def vector_images(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """The operand before any upcast, if its last axis is whole vectors of 16 bytes."""
    if rewrite.target.kind.name != "cuda" or not has_rows(call, call.args[0]):
        return None
    x = before_upcast(rewrite, call.args[0])
    channels = shape_of(x)[-1] if x.ty.ndim > 2 else None
    is_whole = isinstance(channels, int) and channels * itemsize(dtype_of(x)) % 16 == 0
    return x if is_whole and dtype_of(x) in (*HALF, "float32") else None


def windows(
    rewrite: Rewrite,
    call: relax.Call,
    x: relax.Expr,
    dtype: str,
    taps: Taps,
    start: float,
    combine: Callable[[Any, Any], Any],
    factor: float = 1,
) -> relax.Expr:
    """Combines the taps of each pixel in float32. A thread takes 16 bytes of channels."""
    lanes = 16 // itemsize(dtype_of(x))

    def body(source: tir.Buffer, result: tir.Buffer) -> None:
        vectors = [*result.shape[:-1], result.shape[-1] // lanes]
        with tir.each_thread(math.prod(vectors)) as number:
            *pixel, vector = tir.unflatten(number, vectors)
            read = taps(pixel, source.shape, result.shape)
            # Every load is issued before the first use, so none may be under a branch.
            loaded = [tir.local([lanes], source.dtype) for _ in read]
            totals, narrow = tir.local([lanes], "float32"), tir.local([lanes], dtype)
            for values, tap in zip(loaded, read, strict=True):
                with tir.vectorized(lanes) as i:
                    values[i] = source[[*tap.clamped(source.shape), vector * lanes + i]]
            with tir.unrolled(lanes) as i:
                totals[i] = tir.const(start, "float32")
                for values, tap in zip(loaded, read, strict=True):
                    value = values[i].astype("float32") * tap.weight
                    totals[i] = combine(totals[i], tir.select(tap.is_valid, value, start))
                narrow[i] = (totals[i] * tir.const(factor, "float32")).astype(dtype)
            with tir.vectorized(lanes) as i:
                result[[*pixel, vector * lanes + i]] = narrow[i]

    name = str(op_name(call)).rpartition(".")[2]
    result = rewrite.launch(name, body, [x], [(shape_of(call), dtype)], aligned=True)
    return rewrite.cast(result, dtype_of(call))


@LAYERS.on(*(f"nn.{kind}_pool{rank}d" for kind in ("max", "avg") for rank in (1, 2, 3)))
def _pool(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    attrs, rank = call.attrs, len(call.attrs.pool_size)
    count = math.prod(map(int, attrs.pool_size))
    if not attrs.layout == attrs.out_layout == f"N{'DHW'[-rank:]}C" or count > _LARGEST_WINDOW:
        return None
    if (x := vector_images(rewrite, call)) is None:
        return None

    def taps(pixel: list[Any], shape: Sequence[Any], _result: Sequence[Any]) -> list[Tap]:
        found = []
        for tap in itertools.product(*map(range, attrs.pool_size)):
            axes = zip(pixel[1:], tap, attrs.strides, attrs.dilation, attrs.padding, strict=False)
            place = [at * step + (i * gap - before) for at, i, step, gap, before in axes]
            found.append(Tap([pixel[0], *place], tir.in_bounds(place, shape[1:-1])))
        return found

    if "max" in str(op_name(call)):
        larger = partial(Scalars("cuda").extreme, "maximum")
        return windows(rewrite, call, x, dtype_of(x), taps, -math.inf, larger)
    if attrs.ceil_mode or (any(attrs.padding) and not attrs.count_include_pad):
        return None
    dtype = averaged_dtype(rewrite, call, x)
    return windows(rewrite, call, x, dtype, taps, 0, operator.add, 1 / count)


def averaged_dtype(rewrite: Rewrite, call: relax.Call, x: relax.Expr) -> str:
    """The dtype of `x`, if the call's result is only cast back to that. Otherwise the call's."""
    return dtype_of(x) if result_dtype(rewrite) == dtype_of(x) else dtype_of(call)


@LAYERS.on("mean", "sum")
def _sum_of_pixels(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    x = vector_images(rewrite, call)
    if x is None or x.ty.ndim < 4 or reduced_axes(call) != [*range(1, x.ty.ndim - 1)]:
        return None
    images, *pixels, channels = shape_of(x)
    count, lanes = math.prod(pixels), 16 // itemsize(dtype_of(x))
    if not isinstance(count, int) or count > _MOST_PIXELS or channels % (_VECTORS * lanes):
        return None

    def body(source: tir.Buffer, result: tir.Buffer) -> None:
        groups, width = channels // (_VECTORS * lanes), _VECTORS * lanes
        with tir.grid(source.shape[0] * groups, _VECTORS * _SPLITS) as (block, thread):
            image, first, own = block // groups, block % groups * width, thread % _VECTORS * lanes
            values, sums = (tir.local([lanes], each) for each in (source.dtype, "float32"))
            partials = tir.shared([_SPLITS, width], "float32")
            with tir.unrolled(lanes) as i:
                sums[i] = tir.const(0, "float32")
            with tir.serial(ceil_div(count, _SPLITS)) as step:
                pixel = step * _SPLITS + thread // _VECTORS
                with tir.when(tir.all_of(pixel < count, image < source.shape[0])):
                    with tir.vectorized(lanes) as i:
                        values[i] = source[image, pixel, first + own + i]
                    with tir.unrolled(lanes) as i:
                        sums[i] += values[i].astype("float32")
            with tir.unrolled(lanes) as i:
                partials[thread // _VECTORS, own + i] = sums[i]
            tir.sync_threads()
            with tir.when(tir.all_of(thread < width, image < source.shape[0])):
                result[image, first + thread] = tir.total(
                    partials[i, thread] for i in range(_SPLITS)
                )

    flat, output = rewrite.reshape(x, [images, count, channels]), ([images, channels], "float32")
    sums = rewrite.launch("sum_of_pixels", body, [flat], [output], aligned=True)
    if op_name(call) == "mean":
        sums = rewrite.emit(sums / relax.const(count, "float32"))
    return rewrite.reshape(rewrite.cast(sums, dtype_of(call)), shape_of(call))


@LAYERS.on("astype")
def _undo_upcast(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """The kernels above end in an upcast. With this downcast, that would be a mere copy."""
    narrow = before_upcast(rewrite, call.args[0])
    graph = rewrite.graph
    is_ours = graph.was_replaced(call.args[0]) and graph.call(narrow, "call_tir") is not None
    return narrow if is_ours and dtype_of(narrow) == dtype_of(call) else None
