"""Expands a convolution into im2col and a matmul, where im2col is cheap.

On the CPU that is only where it copies nothing. On a GPU it is where the windows do not overlap,
and even where they do in a stem: a 1D convolution, as of a speech model, or one of few channels.
"""

import math
from typing import Any

from tvm import relax

from ... import tir
from ...ir.convolution import im2col_matmul
from ...ir.queries import compute_dtype, dtype_of, is_empty, permutation, shape_of
from ...ir.shapes import Dimension, is_static, same_shape, same_size
from ..patterns import all_before_upcast, is_known, is_real
from ..rules import Rewrite
from .table import EXPANSIONS

# The most times that im2col may repeat the input, and the fewest output channels that repay it.
_MAX_COPIES, _MIN_FEATURES = 8, 32
# cuDNN has only slow kernels for fewer channels.
_ALIGNMENT = 8


def _arranged(rewrite: Rewrite, x: relax.Expr, layout: str, wanted: str) -> relax.Expr:
    return rewrite.permute(x, [layout.index(name) for name in wanted])


def _stored(rewrite: Rewrite, x: relax.Expr) -> tuple[relax.Expr, list[int]]:
    """`x` before any permute, and the order of that."""
    permute = rewrite.graph.call(x, "permute_dims")
    return (
        (x, list(range(x.ty.ndim))) if permute is None else (permute.args[0], permutation(permute))
    )


def _is_stored_as(rewrite: Rewrite, x: relax.Expr, layout: str, wanted: str) -> bool:
    order = _stored(rewrite, x)[1]
    return [order[layout.index(name)] for name in wanted] == sorted(order)


def operands_before_upcast(rewrite: Rewrite, x: relax.Expr, weight: relax.Expr) -> list[relax.Expr]:
    """Also where a permute has moved behind the cast."""
    stored = [_stored(rewrite, each) for each in (x, weight)]
    sources = all_before_upcast(rewrite, *(source for source, _ in stored))
    if sources[0].same_as(stored[0][0]):
        return all_before_upcast(rewrite, x, weight)
    return [rewrite.permute(y, order) for y, (_, order) in zip(sources, stored, strict=True)]


def _is_worth_copying(attrs: Any, window: list[Dimension], sizes: dict[str, Dimension]) -> bool:
    """Whether im2col pays for windows that overlap, or are padded or dilated."""
    if not is_static(list(sizes.values())):
        return False
    if len(window) == 1:
        return window[0] <= _MAX_COPIES * attrs.strides[0] and sizes["O"] >= _MIN_FEATURES
    return sizes["I"] < _ALIGNMENT and sizes["I"] * math.prod(window) <= 2 * sizes["O"]


def _aligned_rows(
    rewrite: Rewrite, x: relax.Expr, weight: relax.Expr, grid: list[Dimension], attrs: Any
) -> list[relax.Expr]:
    """im2col and the filters, as rows that zeros bring to the length that tensor cores need.

    `x` and `weight` have their channels last.
    """
    features, *inner = shape_of(weight)
    length, (source, order) = math.prod(inner), _stored(rewrite, x)

    def element(index: list[Any], source: Any) -> Any:
        (image, *pixel, k), at = index, dict[int, Any]()
        *taps, channel = tir.unflatten(k, inner)
        places = [
            pixel[i] * stride + taps[i] * attrs.dilation[i] - attrs.padding[i]
            for i, stride in enumerate(attrs.strides)
        ]
        at.update(zip(order, [image, *places, channel], strict=True))
        inside = tir.in_bounds([k, *places], [length, *(source.shape[i] for i in order[1:-1])])
        return tir.if_then_else(inside, source(*map(at.get, sorted(at))), 0)

    zeros = -length % _ALIGNMENT
    rows = rewrite.compute("im2col", [shape_of(x)[0], *grid, length + zeros], element, source)
    filters = rewrite.reshape(weight, [features, length])
    return [rows, rewrite.emit(relax.op.nn.pad(filters, [0, 0, 0, zeros])) if zeros else filters]


def _patches(
    rewrite: Rewrite, x: relax.Expr, grid: list[Dimension], window: list[int], attrs: Any
) -> relax.Expr:
    """From [batch, channels, *pixels] to [batch, channels, rows, window's rows, columns, ...]."""
    batch, channels, *pixels = shape_of(x)
    shape = [batch, channels, *(n for pair in zip(grid, window, strict=True) for n in pair)]
    covered = [count * size for count, size in zip(grid, window, strict=True)]
    is_dense = not any(attrs.padding) and 1 in (max(attrs.dilation), max(window))
    if is_dense and list(attrs.strides) == window and same_shape(covered, pixels):
        return rewrite.reshape(x, shape)

    def element(index: list[Any], x: Any) -> Any:
        places = [
            index[2 + 2 * i] * stride + index[3 + 2 * i] * attrs.dilation[i] - attrs.padding[i]
            for i, stride in enumerate(attrs.strides)
        ]
        if not any(attrs.padding):
            return x(*index[:2], *places)
        inside = tir.in_bounds(places, x.shape[2:])
        return tir.if_then_else(inside, x(*index[:2], *places), 0)

    return rewrite.compute("patches", shape, element, x)


def _product(rewrite: Rewrite, a: relax.Expr, b: relax.Expr, dtype: str) -> relax.Expr:
    """In float32 for half precision. Reports name it after the convolution."""
    matmul = im2col_matmul(a, b, compute_dtype(dtype))
    return rewrite.blocks.emit(matmul, f"{rewrite.var.name}_matmul")


@EXPANSIONS.on("nn.conv1d", "nn.conv2d", "nn.conv3d")
def _convolution(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    attrs, dtype = call.attrs, dtype_of(call)
    layouts = attrs.data_layout, attrs.kernel_layout, attrs.out_layout
    if attrs.groups != 1 or not all(map(str.isupper, layouts)):
        return None
    integers = is_known(call, *call.args) and dtype == "int32"
    if not (integers or is_real(call, *call.args)) or any(is_empty(shape_of(x)) for x in call.args):
        return None
    if is_empty(shape_of(call)):
        return rewrite.empty(shape_of(call), dtype)
    x, weight = call.args
    spatial, strides = "DHW"[-len(attrs.strides) :], list(attrs.strides)
    sizes = dict(zip(attrs.kernel_layout, shape_of(weight), strict=True))
    window = [sizes[name] for name in spatial]
    is_tiled = not any(attrs.padding) and all(
        isinstance(size, int) and (size == 1 or (size == stride and dilation == 1))
        for size, stride, dilation in zip(window, strides, attrs.dilation, strict=True)
    )
    if rewrite.target.kind.name == "llvm":
        # `cblas` convolves directly, which is faster than any copy of the windows.
        if not is_tiled or set(strides) != {1}:
            return None
    elif not is_tiled and not _is_worth_copying(attrs, window, sizes):
        return None
    if not same_size(sizes["I"], shape_of(x)[attrs.data_layout.index("C")]):
        return None

    x, weight = operands_before_upcast(rewrite, x, weight)
    first, last = "NC" + spatial, "N" + spatial + "C"
    pointwise = is_tiled and set(window) == {1}
    is_moved_last = attrs.data_layout == first and _is_stored_as(rewrite, x, first, last)
    is_on_gpu = rewrite.target.kind.name == "cuda" and not integers
    is_wide = not isinstance(sizes["I"], int) or sizes["I"] >= _ALIGNMENT
    if is_on_gpu and is_moved_last and is_wide and len(window) > 1 and not pointwise:
        return None  # cuDNN reads such windows in place.
    batch, features, *grid = (shape_of(call)[attrs.out_layout.index(name)] for name in first)
    inner = sizes["I"] * math.prod(window)
    is_ragged = not is_tiled or (isinstance(inner, int) and inner % _ALIGNMENT)
    if is_on_gpu and not is_wide and not pointwise and is_ragged:
        x = _arranged(rewrite, x, attrs.data_layout, last)
        weight = _arranged(rewrite, weight, attrs.kernel_layout, "O" + spatial + "I")
        rows, weight = _aligned_rows(rewrite, x, weight, grid, attrs)
        result = _product(rewrite, rows, rewrite.transpose(weight), dtype)
        return _arranged(rewrite, rewrite.cast(result, dtype), last, attrs.out_layout)
    # K is laid out in the weight's own order, so that the weight is not copied.
    summed = attrs.kernel_layout.replace("O", "")
    weight = _arranged(rewrite, weight, attrs.kernel_layout, "O" + summed)
    weight = rewrite.reshape(weight, [features, inner])
    if pointwise and _is_stored_as(rewrite, x, attrs.data_layout, first):
        x = _patches(rewrite, _arranged(rewrite, x, attrs.data_layout, first), grid, window, attrs)
        pixels = rewrite.reshape(x, [batch, inner, math.prod(grid)])
        result = _product(rewrite, weight, pixels, dtype)
        result, layout = rewrite.reshape(result, [batch, features, *grid]), first
    else:
        if pointwise and set(strides) == {1}:
            x = _arranged(rewrite, x, attrs.data_layout, last)
        elif pointwise and is_on_gpu:  # Windows of one pixel, for which pooling has a fast kernel.
            pool = getattr(relax.op.nn, f"max_pool{len(window)}d")
            x = _arranged(rewrite, x, attrs.data_layout, last)
            x = rewrite.emit(pool(x, window, strides, layout=last))
        else:
            x = _arranged(rewrite, x, attrs.data_layout, first)
            tiled = "NI" + "".join(name.lower() + name for name in spatial)
            x = _patches(rewrite, x, grid, window, attrs)
            x = _arranged(rewrite, x, tiled, "N" + spatial.lower() + summed)
        rows = rewrite.reshape(x, [batch, *grid, inner])
        result = _product(rewrite, rows, rewrite.transpose(weight), dtype)
        layout = last
    return _arranged(rewrite, rewrite.cast(result, dtype), layout, attrs.out_layout)
