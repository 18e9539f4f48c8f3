"""Operators that create tensors or rearrange them in a way that their shapes decide."""

import math
from itertools import accumulate
from typing import Any

from tvm import relax

from .... import tir
from ....descriptions.dtypes import HALF, itemsize
from ....ir.fp8_codes import reinterpret
from ....ir.gathering import gather
from ....ir.queries import as_index, dtype_of, is_empty, shape_of
from ....ir.shapes import Dimension, ceil_div, is_static, same_shape, same_size
from ...common.padding import padded
from ...common.slicing import arange, concatenate, replaced, tile, window
from ...common.writes import Window
from ...errors import ModelError
from .registry import Site, lowers


@lowers(
    "alias", "clone", "detach", "lift_fresh_copy", "_to_copy", "prims.convert_element_type.default"
)
def _identity(site: Site, x: relax.Expr, *_placement: Any) -> relax.Expr:
    return x


@lowers("view", "_unsafe_view", "unsqueeze", "squeeze.dim", "squeeze.dims")
def _reshape(site: Site, x: relax.Expr, _shape: Any) -> relax.Expr:
    return site.reshape(x, site.shape)


@lowers("view.dtype")
def _reinterpret(site: Site, x: relax.Expr, _dtype: Any) -> relax.Expr:
    if itemsize(dtype_of(x)) != itemsize(site.dtype):
        raise ModelError("the two dtypes must be of one size")
    return site.emit(reinterpret(x, site.dtype))


@lowers("expand")
def _expand(site: Site, x: relax.Expr, *_shape: Any) -> relax.Expr:
    return site.broadcast(x, site.shape)


@lowers("copy")
def _copy(site: Site, _destination: relax.Expr, x: relax.Expr, _non_blocking: bool) -> relax.Expr:
    return site.broadcast(x, site.shape)


lowers("permute")(Site.permute)


@lowers("as_strided")
def _as_strided(
    site: Site, x: relax.Expr, _shape: Any, strides: list[Dimension], offset: Dimension | None
) -> Any:
    layout, shape = site.layout(), shape_of(x)
    start = 0 if offset is None else offset - layout.offset
    own, wanted = (
        [(n, step) for n, step in zip(sizes, steps, strict=True) if not same_size(n, 1)]
        for sizes, steps in ((shape, layout.strides), (site.shape, strides))
    )
    # torch's own decompositions only restate the strides of axes of size 1.
    if same_size(start, 0) and len(own) == len(wanted) and all(map(same_shape, own, wanted)):
        return site.reshape(x, site.shape)

    volume = 1
    for axis in reversed(layout.order):
        if not (same_size(shape[axis], 1) or same_size(layout.strides[axis], volume)):
            raise ModelError("the tensor has gaps, whose contents are not known")
        volume *= shape[axis]
    last = start + sum((n - 1) * step for n, step in wanted)
    if isinstance(last, int) and isinstance(volume, int) and (start < 0 or last >= volume):
        raise ModelError("it reads beyond the tensor")

    def locate(index: list[Any], bounds: list[Dimension]) -> list[Any]:
        first, *steps = bounds
        return [sum((i * step for i, step in zip(index, steps, strict=True)), as_index(first))]

    stored = site.reshape(site.permute(x, layout.order), [volume])
    return gather(site, stored, [start, *strides], site.shape, locate, wrap=False)


@lowers("diagonal")
def _diagonal(site: Site, x: relax.Expr, offset: int, first: int, second: int) -> relax.Expr:
    starts = {first % x.ty.ndim: max(-offset, 0), second % x.ty.ndim: max(offset, 0)}

    def element(index: list[Any], x: Any) -> Any:
        position = index[:-1]
        for axis in sorted(starts):
            position.insert(axis, index[-1] + starts[axis])
        return x(*position)

    return site.compute("diagonal", site.shape, element, x)


@lowers("unfold")
def _unfold(site: Site, x: relax.Expr, axis: int, _size: Dimension, step: Dimension) -> relax.Expr:
    if not x.ty.ndim:
        return site.broadcast(x, site.shape)

    def element(index: list[Any], x: Any, step: Dimension) -> Any:
        *outer, inner = index
        return x(*replaced(outer, axis, outer[axis] * step + inner))

    return site.compute("unfold", site.shape, element, x, step)


@lowers("col2im")
def _fold(site: Site, x: relax.Expr, _size: Any, *window: list[int]) -> relax.Expr:
    """Each pixel gathers from the windows that cover it, so the sum needs no atomics."""
    if not is_static([size for each in window for size in each]):
        raise ModelError("its window must be constant")
    kernel, dilation, padding, stride = window
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True)]
    images, covering = site.shape[-2:], [*map(ceil_div, spans, stride)]
    counts = [(images[i] + 2 * padding[i] - spans[i]) // stride[i] + 1 for i in range(2)]

    def term(index: list[Any], x: Any, counts: list[Any]) -> Any:
        *batch, row = index[:-4]
        column, inside = 0, []
        for i, (pixel, back) in enumerate(zip(index[-4:-2], index[-2:], strict=True)):
            place = (pixel + padding[i]) // stride[i] - back
            offset = (pixel + padding[i]) % stride[i] + back * stride[i]
            inside += [place >= 0, place < counts[i], offset < spans[i]]
            inside.append(tir.equal(offset % dilation[i], 0))
            row, column = row * kernel[i] + offset // dilation[i], column * counts[i] + place
        return tir.if_then_else(tir.all_of(*inside), x(*batch, row, column), 0)

    x = site.cast(x, "int32") if site.dtype == "bool" else site.upcast(x)
    terms = site.compute("col2im", [*site.shape, *covering], term, x, [*map(as_index, counts)])
    return site.emit(relax.op.sum(terms, [-2, -1]))


def _filled(site: Site, value: Any) -> relax.Expr:
    return site.broadcast(site.tensor(value, site.dtype), site.shape)


lowers("full", "full_like", "fill.Scalar")(lambda site, _, value, *_rest: _filled(site, value))
lowers("scalar_tensor")(lambda site, value, *_placement: _filled(site, value))
lowers("empty.memory_format", "empty_strided", "empty_permuted")(lambda site, *_: _filled(site, 0))


@lowers("arange.start_step")
def _arange(site: Site, start: Any, _end: Any, step: Any, *_placement: Any) -> relax.Expr:
    return arange(site, start, step, site.shape[0], site.dtype)


@lowers("cat")
def _concatenate(site: Site, tensors: list[relax.Expr], axis: int) -> relax.Expr:
    # torch lets an empty vector stand beside tensors of any rank.
    parts = [x for x in tensors if not any(same_size(size, 0) for size in shape_of(x))]
    if not parts:
        return _filled(site, 0)
    return concatenate(site, [site.cast(x, site.dtype) for x in parts], axis, site.shape)


def _position(index: Dimension | None, size: Dimension) -> Dimension:
    """Where a Python index points, which may count from the end or lie before the start."""
    if index is None:
        return 0
    if isinstance(index, int) and index >= 0:
        return index
    if isinstance(index, int) and isinstance(size, int):
        return max(index + size, 0)
    index = as_index(index)
    return tir.select(index < 0, tir.maximum(index + size, 0), index)


def _window(site: Site, x: relax.Expr, axis: int, start: Dimension, *rest: Dimension) -> relax.Expr:
    (length, step), start = rest, _position(start, shape_of(x)[axis])
    result = window(site, x, axis, start, length, step)
    if not result.same_as(x):
        site.writes.windows[result] = Window(x, axis, start, step)
    return result


@lowers("slice.Tensor")
def _slice(
    site: Site, x: relax.Expr, axis: int, start: Dimension, _end: Dimension, step: Dimension
) -> Any:
    return _window(site, x, axis, start, site.shape[axis], step)


@lowers("select.int")
def _select(site: Site, x: relax.Expr, axis: int, index: Dimension) -> relax.Expr:
    row = _window(site, x, axis, index, 1, 1)
    return site.reshape(row, site.shape)


@lowers("split_with_sizes")
def _split(site: Site, x: relax.Expr, lengths: list[Dimension], axis: int) -> list[relax.Expr]:
    starts = accumulate(lengths, initial=0)
    return [window(site, x, axis, next(starts), shape[axis], 1) for shape in site.shapes]


@lowers("slice_scatter")
def _overwrite_slice(
    site: Site,
    x: relax.Expr,
    part: relax.Expr,
    axis: int,
    start: Dimension,
    _end: Dimension,
    step: Dimension,
) -> relax.Expr:
    def element(index: list[Any], x: Any, part: Any, start: Dimension, step: Dimension) -> Any:
        offset = index[axis] - start
        inside = tir.all_of(offset >= 0, offset // step < part.shape[axis], offset % step < 1)
        return tir.if_then_else(inside, part(*replaced(index, axis, offset // step)), x(*index))

    start, part = _position(start, site.shape[axis]), site.cast(part, site.dtype)
    if same_shape(shape_of(part), site.shape):
        return part
    result = site.compute("slice_scatter", site.shape, element, x, part, start, step)
    return site.writes.note_window(result, Window(x, axis, start, step), part)


@lowers("select_scatter")
def _overwrite_row(site: Site, x: relax.Expr, row: relax.Expr, axis: int, index: Dimension) -> Any:
    part = site.reshape(row, replaced(site.shape, axis, 1))
    return _overwrite_slice(site, x, part, axis, index, None, 1)


@lowers("flip")
def _flip(site: Site, x: relax.Expr, axes: list[int]) -> relax.Expr:
    for axis in axes:
        x = site.emit(relax.op.flip(x, axis))
    return x


@lowers("repeat")
def _repeat(site: Site, x: relax.Expr, _counts: list[Dimension]) -> relax.Expr:
    return tile(site, x, site.shape)


@lowers("constant_pad_nd")
def _pad(site: Site, x: relax.Expr, padding: list[Dimension], value: float) -> relax.Expr:
    if all(same_size(width, 0) for width in padding):
        return x
    # The widths come in pairs, starting from the last axis.
    pairs = list(zip(padding[::2], padding[1::2], strict=True))
    pads = [(0, 0)] * (x.ty.ndim - len(pairs)) + pairs[::-1]
    widths = [width for pair in pads for width in pair]
    is_plain = value == 0 and is_static(widths) and min(widths) >= 0
    # Images keep Relax's `pad`, through which the layout pass can keep their channels last.
    if is_plain and x.ty.ndim > 3 and dtype_of(x) in (*HALF, "float32"):
        if math.copysign(1, value) > 0 and not is_empty(shape_of(x)):
            return site.emit(relax.op.nn.pad(x, widths))
    return padded(site, x, pads, fill=value, shape=site.shape)
