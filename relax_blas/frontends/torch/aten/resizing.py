"""`F.interpolate`, for which torch would gather each corner of every element from the source."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch._decomp import decompositions as spelled
from tvm import relax
from tvm.relax import op

from .... import tir
from ....descriptions.dtypes import FLOAT
from ....ir.queries import as_index, compute_dtype, dtype_of, op_name, shape_of
from ....ir.resampling import cubic_weights, resampled
from ....ir.shapes import inverse_order, is_static, same_size
from ...errors import ModelError
from .registry import Site, lowers

aten = torch.ops.aten

_MODES = {
    aten.upsample_nearest2d.vec: "nearest",
    aten.upsample_linear1d.vec: "linear",
    aten.upsample_bilinear2d.vec: "bilinear",
    aten.upsample_trilinear3d.vec: "trilinear",
    aten.upsample_bicubic2d.vec: "bicubic",
}


@torch.library.custom_op("relax_blas::interpolate", mutates_args=())
def interpolate(
    x: torch.Tensor,
    sizes: Sequence[int] | None,
    factors: Sequence[float] | None,
    mode: str,
    corners: bool | None,
) -> torch.Tensor:
    """This runs only where a graph is left to torch."""
    return F.interpolate(x, sizes, factors, mode, corners)


@interpolate.register_fake
def _by_indexing(x: torch.Tensor, sizes: Any, factors: Any, mode: str, corners: Any) -> Any:
    """Torch's own decomposition. During an export, `F.interpolate` would recurse into ours."""
    if mode == "nearest":
        return spelled._upsample_nearest_vec(x, sizes, factors)
    spell = spelled.upsample_bicubic2d_vec if mode == "bicubic" else spelled._upsample_linear_vec
    return spell(x, sizes, bool(corners), factors)


def is_translated(x: torch.Tensor, sizes: Any, factors: Any, mode: str) -> bool:
    """Whether `interpolate` has a lowering for these arguments."""
    if mode == "nearest":
        return x.ndim == 4 and _whole_factors(x.shape, sizes, factors) is not None
    return mode in _MODES.values() and x.is_floating_point()


def resizing_decompositions() -> dict[Any, Callable[..., Any]]:
    def decompose(mode: str, x: torch.Tensor, sizes: Any, *options: Any) -> Any:
        corners, factors = (None, *options)[-2:]
        function = interpolate if is_translated(x, sizes, factors, mode) else _by_indexing
        return function(x, sizes, factors, mode, corners)

    return {operator: partial(decompose, mode) for operator, mode in _MODES.items()}


def _whole_factors(shape: Sequence[Any], sizes: Any, factors: Any) -> list[int] | None:
    """By how much the last two axes are enlarged, if by constant integers."""
    if sizes is not None:
        if not all(isinstance(size, int) and size for size in (*sizes, *shape[-2:])):
            return None
        factors = [size / own for size, own in zip(sizes, shape[-2:], strict=True)]
    is_whole = all(isinstance(x, int | float) and x in (1, 2, 3, 4, 8) for x in factors)
    return list(map(int, factors)) if is_whole else None


@lowers("relax_blas.interpolate.default")
def _interpolate(
    site: Site, x: relax.Expr, sizes: Any, factors: Any, mode: str, corners: bool
) -> relax.Expr:
    counts = _whole_factors(shape_of(x), sizes, factors) if x.ty.ndim == 4 else None
    enlarges = is_static(shape_of(x)[2:]) and counts and min(counts) > 1
    # Images whose channels are last in memory are resized in that layout.
    order = list(range(x.ty.ndim))
    if isinstance(x, relax.Var) and op_name(site.blocks.lookup_binding(x)) == "permute_dims":
        order = [0, *order[2:], 1] if site.layout().order[-1] == 1 else order
    x, axes = site.permute(x, order), inverse_order(order)[2:]

    if mode == "nearest":
        if counts is None:
            raise ModelError("the factors must be whole")
        for axis, count in zip(axes, counts, strict=True):
            x = site.emit(op.repeat(x, count, axis))
    elif mode == "bilinear" and enlarges and site.dtype != "float64":
        # Only then does TVM's operator agree with torch's.
        size = relax.ShapeExpr([as_index(each) for each in site.shape[2:]])
        options = {"coordinate_transformation_mode": "align_corners" if corners else "half_pixel"}
        layout = "".join("NCHW"[axis] for axis in order)
        x = site.emit(op.image.resize2d(site.upcast(x), size, layout=layout, **options))
    else:
        shape, is_cubic = [site.shape[axis] for axis in order], mode == "bicubic"
        by_axis = {
            axis: partial(_neighbours, compute_dtype(site.dtype), is_cubic, corners, factor)
            for axis, factor in zip(axes, factors or [None] * len(axes), strict=True)
            if factor not in (None, 1) or not same_size(shape[axis], shape_of(x)[axis])
        }
        x = resampled(site, site.upcast(x), shape, 4 if is_cubic else 2, by_axis)
    return site.permute(site.cast(x, site.dtype), inverse_order(order))


def _antialiased(
    is_cubic: bool, site: Site, x: relax.Expr, sizes: Any, corners: bool, *factors: Any
) -> relax.Expr:
    if not is_static([*shape_of(x)[2:], *sizes]) or site.dtype not in FLOAT:
        raise ModelError("antialiasing needs floats, and constant heights and widths")
    x = site.upcast(x)
    for axis, size, factor in zip((2, 3), sizes, (*factors, None, None), strict=False):
        shape = shape_of(x)
        if corners:
            scale = (shape[axis] - 1) / (size - 1) if size > 1 else 0
        else:
            scale = 1 / factor if factor else shape[axis] / size
        # torch's own kernel leaves an axis alone whose length stays.
        if size != shape[axis]:
            count = 2 * math.ceil((1 + is_cubic) * max(scale, 1)) + 1
            window = partial(_window, dtype_of(x), is_cubic, scale, count)
            x = resampled(site, x, [*shape[:axis], size, *shape[axis + 1 :]], count, {axis: window})
    return site.cast(x, site.dtype)


lowers("aten._upsample_bilinear2d_aa.default")(partial(_antialiased, False))
lowers("aten._upsample_bicubic2d_aa.default")(partial(_antialiased, True))


def _window(
    dtype: str, is_cubic: bool, scale: float, count: int, at: Any, length: Any, _: Any
) -> tuple[Any, list[Any]]:
    """The filter is stretched where the image shrinks, and its weights inside it sum to one."""
    number, stretch = partial(tir.const, dtype=dtype), max(scale, 1)
    center = (at.astype(dtype) + number(0.5)) * number(scale)
    first = tir.maximum(tir.intrinsic("floor", center - number((1 + is_cubic) * stretch - 0.5)), 0)

    def weight(place: Any) -> Any:
        distance = tir.intrinsic("abs", (place - center + number(0.5)) * number(1 / stretch))
        if is_cubic:
            far = cubic_weights(tir.minimum(distance - 1, 1), number, -0.5)[0]
            own = tir.select(distance < 1, cubic_weights(distance, number, -0.5)[1], far)
        else:
            own = tir.maximum(1 - distance, 0)
        return tir.select(place < length.astype(dtype), own, 0)

    weights = [weight(first + number(tap)) for tap in range(count)]
    total = tir.total(weights)
    return first.astype("int64"), [each / total for each in weights]


def _neighbours(
    dtype: str, is_cubic: bool, corners: bool, factor: float | None, at: Any, *lengths: Any
) -> tuple[Any, list[Any]]:
    """Source coordinates are computed in `dtype`, so that they round as torch's do."""
    number = partial(tir.const, dtype=dtype)
    # TVM crashes if it can bound a float that is divided by a symbol. `abs` hides the bounds.
    at, source, result = (
        tir.intrinsic("abs", as_index(each).astype(dtype)) for each in (at, *lengths)
    )
    if corners:
        place = at * ((source - 1) / tir.maximum(result - 1, 1))
    else:
        place = (at + number(0.5)) * (number(1 / factor) if factor else source / result)
        place = place - number(0.5) if is_cubic else tir.maximum(place - number(0.5), 0)
    first = tir.intrinsic("floor", place)
    fraction = place - first
    if is_cubic:
        return first.astype("int64") - 1, cubic_weights(fraction, number, -0.75)
    return first.astype("int64"), [1 - fraction, fraction]
