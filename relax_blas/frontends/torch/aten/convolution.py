"""Convolution and pooling."""

import math
from typing import Any

from tvm import relax
from tvm.relax import op

from ....ir.queries import is_float, shape_of
from ....ir.shapes import is_static
from ...errors import ModelError
from .registry import Site, lowers


def _per_axis(values: list[int], rank: int) -> list[int]:
    return list(values) * (rank if len(values) == 1 else 1)


@lowers("convolution")
def _convolution(
    site: Site,
    x: relax.Expr,
    weight: relax.Expr,
    bias: relax.Expr | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> relax.Expr:
    rank = weight.ty.ndim - 2
    stride, padding, dilation = (_per_axis(each, rank) for each in (stride, padding, dilation))
    options = {"strides": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        # TVM takes less than a stride. Each whole one is a pixel of zeros at the images' end.
        ends = list(map(divmod, _per_axis(output_padding, rank), stride))
        options["output_padding"] = [rest for _, rest in ends]
        if any(widths := [0] * 4 + [width for whole, _ in ends for width in (0, whole)]):
            x = site.emit(op.nn.pad(site.upcast(x), widths))
    convolve = getattr(op.nn, f"conv{rank}d_transpose" if transposed else f"conv{rank}d")
    result = site.emit(convolve(site.upcast(x), site.upcast(weight), **options))
    if bias is None:
        return result
    return site.emit(op.add(result, site.reshape(site.upcast(bias), [site.shape[1], *[1] * rank])))


def _pool(
    site: Site, kind: str, rank: int, x: Any, window: Any, stride: Any, padding: Any, **rest: Any
) -> relax.Expr:
    shape = shape_of(x)
    batched = site.reshape(site.upcast(x), [math.prod(shape[: -rank - 1]), *shape[-rank - 1 :]])
    sizes = (_per_axis(each, rank) for each in (window, stride or window, padding))
    result = site.emit(getattr(op.nn, f"{kind}_pool{rank}d")(batched, *sizes, **rest))
    return site.reshape(result, [*shape[:-rank], *shape_of(result)[-rank:]])


def _window_sums(
    site: Site, rank: int, ceil_mode: bool, x: Any, window: Any, stride: Any, padding: Any
) -> relax.Expr:
    """From the averages of whole windows, for which the end is padded as far as they reach."""
    window, stride, before = (_per_axis(each, rank) for each in (window, stride or window, padding))
    after = before
    if ceil_mode:
        axes = zip(site.shape[-rank:], shape_of(x)[-rank:], window, stride, before, strict=True)
        after = [
            (count - 1) * step + size - length - pad for count, length, size, step, pad in axes
        ]
        if not is_static(after):
            raise ModelError("divisor_override with ceil_mode needs static sizes")
        after = [max(pad, 0) for pad in after]
    # Integers are scaled first, so that their average has no remainder.
    first, last = (1, math.prod(window)) if is_float(site.dtype) else (math.prod(window), 1)
    x = site.scale(x, first)
    averages = _pool(site, "avg", rank, x, window, stride, before + after, count_include_pad=True)
    return site.scale(averages, last)


def _register_pools(rank: int) -> None:
    @lowers(f"max_pool{rank}d_with_indices")
    def _maximum(site: Site, *arguments: Any) -> Any:
        *windows, dilation, ceil_mode = arguments
        rest = {"dilation": _per_axis(dilation, rank), "ceil_mode": ceil_mode}
        return [_pool(site, "max", rank, *windows, **rest)]

    @lowers(f"avg_pool{rank}d")
    def _average(site: Site, *arguments: Any) -> relax.Expr:
        *windows, ceil_mode, count_padding, divisor = arguments
        if divisor is not None:
            sums = _window_sums(site, rank, ceil_mode, *windows)
            if is_float(site.dtype):
                return site.scale(sums, 1 / divisor)
            return site.emit(op.divide(sums, site.tensor(divisor, site.dtype)))
        rest = {"ceil_mode": ceil_mode, "count_include_pad": count_padding}
        return _pool(site, "avg", rank, *windows, **rest)


_register_pools(2)
_register_pools(3)
