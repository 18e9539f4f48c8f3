"""A GPU's kernels for images whose channels are last.

TVM would give each thread one element, which takes three times as long as the memory.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from tvm import relax, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from ....descriptions.dtypes import HALF, itemsize
from ....ops.expressions import as_index, dtype_of, op_name, shape_of
from ....ops.shapes import ceil_div, unflattened
from ...patterns import reduced_axes, unwidened
from ...rules import Rewrite
from ..primitives.kernels import SCHEDULED, each_thread, vector_kernel
from ..primitives.scalars import Scalars
from .rows import has_rows, result_dtype
from .table import LAYERS

_LARGEST_WINDOW = 27
# A block sums so many units of channels, with so many threads for each. Those take in turn up
# to so many pixels, beyond which a sum in float32 would drift.
_UNITS, _SHARERS, _MOST_PIXELS = 4, 32, 1 << 14


class Tap(NamedTuple):
    """A pixel that an output pixel reads. One outside the image reads the nearest inside."""

    place: list[Any]
    counts: Any = tirx.const(True, "bool")
    weight: Any = 1

    def inside(self, shape: Sequence[Any]) -> list[Any]:
        return [tirx.max(tirx.min(i, n - 1), 0) for i, n in zip(self.place, shape, strict=False)]


# From the place of an output pixel, and the shapes of the source and of the result.
Taps = Callable[[list[Any], Sequence[Any], Sequence[Any]], list[Tap]]


def vector_images(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """The operand before any widening, if its last axis is whole units of 16 bytes."""
    if rewrite.target.kind.name != "cuda" or not has_rows(call, call.args[0]):
        return None
    x = unwidened(rewrite, call.args[0])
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

    def body(source: Any, result: Any) -> Any:
        units = [*result.shape[:-1], result.shape[-1] // lanes]
        with IRBuilder() as statements, each_thread(math.prod(units)) as number:
            *pixel, unit = unflattened(number, units)
            read = taps(pixel, source.shape, result.shape)
            # All are loaded before one is used, and so none can be left out.
            loaded = [T.alloc_local([lanes], dtype_of(x)) for _ in read]
            totals, narrow = T.alloc_local([lanes], "float32"), T.alloc_local([lanes], dtype)
            for values, tap in zip(loaded, read, strict=True):
                inside = tap.inside(source.shape)
                with T.vectorized(as_index(lanes)) as i:
                    T.buffer_store(values, source[(*inside, unit * lanes + i)], [i])
            with T.unroll(lanes) as i:
                T.buffer_store(totals, tirx.const(start, "float32"), [i])
                for values, tap in zip(loaded, read, strict=True):
                    value = values[i].astype("float32") * tap.weight
                    value = tirx.Select(tap.counts, value, tirx.const(start, "float32"))
                    T.buffer_store(totals, combine(totals[i], value), [i])
                T.buffer_store(
                    narrow, (totals[i] * tirx.const(factor, "float32")).astype(dtype), [i]
                )
            with T.vectorized(as_index(lanes)) as i:
                T.buffer_store(result, narrow[i], [*pixel, unit * lanes + i])
        return statements.get()

    result = rewrite.blocks.emit_te(
        lambda x, shape: vector_kernel(shape, x, dtype, body),
        x,
        [as_index(size) for size in shape_of(call)],
        primfunc_name_hint=str(op_name(call)).rpartition(".")[2],
        primfunc_attrs=SCHEDULED,
    )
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
            inside = (tirx.all(at >= 0, at < n) for at, n in zip(place, shape[1:], strict=False))
            found.append(Tap([pixel[0], *place], tirx.all(*inside)))
        return found

    if "max" in str(op_name(call)):
        larger = Scalars("cuda").extreme
        return windows(
            rewrite, call, x, dtype_of(x), taps, -math.inf, lambda *y: larger("maximum", *y)
        )
    if attrs.ceil_mode or (any(attrs.padding) and not attrs.count_include_pad):
        return None
    return windows(rewrite, call, x, averaged_dtype(rewrite, call, x), taps, 0, tirx.Add, 1 / count)


def averaged_dtype(rewrite: Rewrite, call: relax.Call, x: relax.Expr) -> str:
    """That of the narrow operand, if the result is only cast back to it."""
    return dtype_of(x) if result_dtype(rewrite) == dtype_of(x) else dtype_of(call)


@LAYERS.on("mean", "sum")
def _sum_of_pixels(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    if (
        (x := vector_images(rewrite, call)) is None
        or x.ty.ndim < 4
        or reduced_axes(call) != [*range(1, x.ty.ndim - 1)]
    ):
        return None
    images, *pixels, channels = shape_of(x)
    count, lanes = math.prod(pixels), 16 // itemsize(dtype_of(x))
    if not isinstance(count, int) or count > _MOST_PIXELS or channels % (_UNITS * lanes):
        return None

    def body(source: Any, result: Any) -> Any:
        groups, width = channels // (_UNITS * lanes), _UNITS * lanes
        with (
            IRBuilder() as statements,
            T.thread_binding(tirx.max(source.shape[0] * groups, 1), thread="blockIdx.x") as block,
            T.thread_binding(as_index(_UNITS * _SHARERS), thread="threadIdx.x") as thread,
        ):
            image, first, own = block // groups, block % groups * width, thread % _UNITS * lanes
            values, sums = (T.alloc_local([lanes], each) for each in (dtype_of(x), "float32"))
            parts = T.alloc_shared([_SHARERS, width], "float32")
            with T.unroll(lanes) as i:
                T.buffer_store(sums, tirx.const(0, "float32"), [i])
            with T.serial(as_index(ceil_div(count, _SHARERS))) as turn:
                pixel = turn * _SHARERS + thread // _UNITS
                with T.If(tirx.all(pixel < count, image < source.shape[0])), T.Then():
                    with T.vectorized(as_index(lanes)) as i:
                        T.buffer_store(values, source[image, pixel, first + own + i], [i])
                    with T.unroll(lanes) as i:
                        T.buffer_store(sums, sums[i] + values[i].astype("float32"), [i])
            with T.unroll(lanes) as i:
                T.buffer_store(parts, sums[i], [thread // _UNITS, own + i])
            T.evaluate(T.tvm_storage_sync("shared"))
            with T.If(tirx.all(thread < width, image < source.shape[0])), T.Then():
                total = reduce(tirx.Add, (parts[i, thread] for i in range(_SHARERS)))
                T.buffer_store(result, total, [image, first + thread])
        return statements.get()

    def kernel(x: te.Tensor) -> te.Tensor:
        return vector_kernel([x.shape[0], channels], x, "float32", body)

    options = {"primfunc_name_hint": "sum_of_pixels", "primfunc_attrs": SCHEDULED}
    sums = rewrite.blocks.emit_te(kernel, rewrite.reshape(x, [images, count, channels]), **options)
    if op_name(call) == "mean":
        sums = rewrite.emit(sums / relax.const(count, "float32"))
    return rewrite.reshape(rewrite.cast(sums, dtype_of(call)), shape_of(call))


@LAYERS.on("astype")
def _back_to_narrow(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """These kernels leave a widening, which with this cast would be a copy."""
    narrow = unwidened(rewrite, call.args[0])
    is_ours = (
        rewrite.graph.was_replaced(call.args[0])
        and rewrite.graph.call(narrow, "call_tir") is not None
    )
    return narrow if is_ours and dtype_of(narrow) == dtype_of(call) else None
