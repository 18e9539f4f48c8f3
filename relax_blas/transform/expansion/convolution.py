"""Expands a convolution into im2col and a matmul, where im2col is cheap.

On the CPU that is only where it copies nothing. On a GPU it is where the windows do not overlap,
and even where they do in a stem: a 1D convolution, as of a speech model, or one of few channels.
"""

import math
from typing import Any

from tvm import relax

from ... import tir
from ...ir.convolution import im2col_matmul, read_window
from ...ir.queries import compute_dtype, dtype_of, is_empty, permutation, shape_of
from ...ir.shapes import Dimension, inverse_order, is_static, same_shape, same_size
from ..patterns import all_before_upcast, is_known, is_real
from ..rules import Rewrite
from .table import EXPANSIONS

# The most times that im2col may repeat the input, and the fewest output channels that repay it.
_MAX_COPIES, _MIN_FEATURES = 8, 32
# cuDNN has only slow kernels for fewer channels.
ALIGNMENT = 8
# Fewer leave much of a GEMM's tiles empty.
_MIN_PIXELS = 256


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
    return sizes["I"] < ALIGNMENT and sizes["I"] * math.prod(window) <= 2 * sizes["O"]


def _suits_a_matmul_each(pixels: Dimension, channels: Dimension, is_on_gpu: bool) -> bool:
    """Whether an image whose channels are first is a good right operand, as it lies."""
    if not is_on_gpu or not is_static([pixels, channels]):
        return not same_size(pixels, 1)
    return pixels >= _MIN_PIXELS and pixels % ALIGNMENT == channels % ALIGNMENT == 0


def _aligned_rows(
    rewrite: Rewrite, x: relax.Expr, weight: relax.Expr, grid: list[Dimension], attrs: Any
) -> list[relax.Expr]:
    """im2col and the filters, as rows that zeros bring to the length that tensor cores need.

    `x` and `weight` have their channels last.
    """
    features, *inner = shape_of(weight)
    length = math.prod(inner)
    images = rewrite.permute(x, [0, len(inner), *range(1, len(inner))])

    def element(index: list[Any], images: Any) -> Any:
        image, *pixel, k = index
        *taps, channel = tir.unflatten(k, inner)
        return tir.if_then_else(
            k < length, read_window(images, [image, channel, *pixel], taps, attrs), 0
        )

    zeros = -length % ALIGNMENT
    rows = rewrite.compute("im2col", [shape_of(x)[0], *grid, length + zeros], element, images)
    filters = rewrite.reshape(weight, [features, length])
    return [rows, rewrite.pad_to_multiple(filters, -1, ALIGNMENT)]


def _patches(
    rewrite: Rewrite, x: relax.Expr, grid: list[Dimension], window: list[int], attrs: Any
) -> relax.Expr:
    """From [batch, channels, *pixels] to [batch, channels, rows, window's rows, columns, ...]."""
    batch, channels, *pixels = shape_of(x)
    shape = [batch, channels, *(n for pair in zip(grid, window, strict=True) for n in pair)]
    covered = [count * size for count, size in zip(grid, window, strict=True)]
    is_dense = not any(attrs.padding) and 1 in (max(attrs.dilation), max(window))
    is_abutting = list(attrs.strides) == window or same_shape(window, pixels)
    if is_dense and is_abutting and same_shape(covered, pixels):
        return rewrite.reshape(x, shape)

    def element(index: list[Any], x: Any) -> Any:
        return read_window(x, [*index[:2], *index[2::2]], index[3::2], attrs)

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
    (x, weight), spatial = call.args, "DHW"[-len(attrs.strides) :]
    first, last = "NC" + spatial, "N" + spatial + "C"
    batch, features, *grid = (shape_of(call)[attrs.out_layout.index(name)] for name in first)
    sizes = dict(zip(attrs.kernel_layout, shape_of(weight), strict=True))
    window = [sizes[name] for name in spatial]
    # A window as large as its image, as in VGG's head, is a linear layer whatever its stride.
    image = [shape_of(x)[attrs.data_layout.index(name)] for name in spatial]
    is_whole = rewrite.target.kind.name == "cuda" and same_shape(window, image)
    strides = window if is_whole else list(attrs.strides)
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
    pointwise = is_tiled and set(window) == {1}
    is_moved_last = attrs.data_layout == first and _is_stored_as(rewrite, x, first, last)
    is_on_gpu = rewrite.target.kind.name == "cuda" and not integers
    is_wide = not isinstance(sizes["I"], int) or sizes["I"] >= ALIGNMENT
    is_plain = pointwise or (is_tiled and is_whole)
    if is_on_gpu and is_moved_last and is_wide and len(window) > 1 and not is_plain:
        return None  # cuDNN reads such windows in place.
    inner = sizes["I"] * math.prod(window)
    is_ragged = not is_tiled or (isinstance(inner, int) and inner % ALIGNMENT)
    if is_on_gpu and not is_wide and not pointwise and is_ragged:
        x = _arranged(rewrite, x, attrs.data_layout, last)
        weight = _arranged(rewrite, weight, attrs.kernel_layout, "O" + spatial + "I")
        rows, weight = _aligned_rows(rewrite, x, weight, grid, attrs)
        result = _product(rewrite, rows, rewrite.transpose(weight), dtype)
        return _arranged(rewrite, rewrite.cast(result, dtype), last, attrs.out_layout)
    # K is laid out in the weight's own order, so that the weight is not copied.
    order = inverse_order(_stored(rewrite, weight)[1])
    summed = "".join(attrs.kernel_layout[axis] for axis in order).replace("O", "")
    weight = _arranged(rewrite, weight, attrs.kernel_layout, "O" + summed)
    weight = rewrite.reshape(weight, [features, inner])
    is_stored_first = pointwise and _is_stored_as(rewrite, x, attrs.data_layout, first)
    if is_stored_first and _suits_a_matmul_each(math.prod(grid), inner, is_on_gpu):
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
        # Flattening converts channels that are first. A view of them would be a batch again.
        leading = [batch * math.prod(grid)] if is_stored_first else [batch, *grid]
        rows = rewrite.reshape(x, [*leading, inner])
        result = _product(rewrite, rows, rewrite.transpose(weight), dtype)
        if is_stored_first:
            result = rewrite.reshape(result, [batch, *grid, features])
        layout = last
    return _arranged(rewrite, rewrite.cast(result, dtype), layout, attrs.out_layout)
