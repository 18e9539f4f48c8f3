"""Pooling."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from tvm import relax
from tvm.relax import op

from .... import tir
from ....ir.queries import is_float, shape_of
from ....ir.reductions import extreme
from ....ir.shapes import is_single, is_static
from ...common.padding import padded
from ...errors import ModelError
from .convolution import per_axis
from .registry import Site, lowers


class _Windows(NamedTuple):
    """For each axis. `padding` is before the image, and `far_padding` after it."""

    sizes: list[int]
    strides: list[int]
    dilation: list[int]
    padding: list[int]
    far_padding: list[int]
    ceil_mode: bool

    @staticmethod
    def of(rank: int, size: Any, stride: Any, pad: Any, dilation: Any, ceil: bool) -> "_Windows":
        sizes, strides, gaps, pads = (
            per_axis(x, rank) for x in (size, stride or size, dilation, pad)
        )
        return _Windows(sizes, strides, gaps, pads, pads, ceil)

    def without_ceil_mode(self) -> "_Windows":
        """The same windows, by more padding. None starts after the image's end."""
        axes = zip(self.sizes, self.strides, self.dilation, self.padding, strict=True)
        far = [min(pad + stride - 1, (size - 1) * gap) for size, stride, gap, pad in axes]
        return self._replace(far_padding=far, ceil_mode=False) if self.ceil_mode else self


def _pool(
    site: Site, kind: str, x: relax.Expr, windows: _Windows, counts_padding: bool = False
) -> relax.Expr:
    rank, shape = len(windows.sizes), shape_of(x)
    x = site.reshape(site.upcast(x), [math.prod(shape[: -rank - 1]), *shape[-rank - 1 :]])
    # TVM's passes fail on the condition that it puts into a symbolic size for `ceil_mode`.
    if windows.ceil_mode and not is_static(shape[-rank:]):
        own, windows = windows.padding, windows.without_ceil_mode()
        if counts_padding and any(own):  # Only this part of the padding counts.
            x = padded(site, x, [(0, 0), (0, 0), *zip(own, own, strict=True)])
            far = [*map(operator.sub, windows.far_padding, own)]
            windows = windows._replace(padding=[0] * rank, far_padding=far)
        counts_padding = False
    sizes, strides, dilation, before, after, ceil_mode = windows
    pool = getattr(op.nn, f"{kind}_pool{rank}d")
    result = site.emit(pool(x, sizes, strides, before + after, dilation, ceil_mode, counts_padding))
    return site.reshape(result, [*shape[:-rank], *shape_of(result)[-rank:]])


def _window_sums(site: Site, x: relax.Expr, windows: _Windows) -> relax.Expr:
    """From the averages of whole windows."""
    # Integers are scaled first, so that their average has no remainder.
    count = math.prod(windows.sizes)
    first, last = (1, count) if is_float(site.dtype) else (count, 1)
    averages = _pool(site, "avg", site.scale(x, first), windows.without_ceil_mode(), True)
    return site.scale(averages, last)


def _adaptive_pool(site: Site, kind: str, x: relax.Expr, counts: list[Any]) -> relax.Expr:
    rank = len(counts)
    if kind == "max" and is_single(counts):
        return site.reshape(
            extreme(site, site.upcast(x), [*range(x.ty.ndim)][-rank:], True), site.shape
        )
    sizes = shape_of(x)[-rank:]
    if not is_static([*sizes, *counts]):
        raise ModelError("the sizes that it pools must be static")
    if any(map(operator.mod, sizes, counts)):
        return _ragged_pool(site, kind, x, list(zip(sizes, counts, strict=True)))
    window = [*map(operator.floordiv, sizes, counts)]
    return _pool(site, kind, x, _Windows.of(rank, window, window, [0], [1], False))


def _ragged_pool(site: Site, kind: str, x: relax.Expr, axes: list[tuple[int, int]]) -> relax.Expr:
    """Windows that differ in size. `axes` has the input's size and the output's for each."""
    if not is_float(site.dtype):
        raise ModelError("windows that differ in size need floats")
    reducer, identity = ("sum", 0) if kind == "avg" else ("maximum", -math.inf)

    def span(at: Any, size: int, count: int) -> tuple[Any, Any]:
        """A window's start and length."""
        return at * size // count, ((at + 1) * size + (count - 1)) // count - at * size // count

    def spans(index: Sequence[Any]) -> list[tuple[Any, Any]]:
        return [span(at, *axis) for at, axis in zip(index[-len(axes) :], axes, strict=True)]

    def term(x: tir.Tensor, index: Sequence[Any], *taps: Any) -> Any:
        own = list(zip(taps, spans(index), strict=True))
        value = x(*index[: -len(axes)], *(start + tap for tap, (start, _) in own))
        return tir.if_then_else(tir.all_of(*(tap < n for tap, (_, n) in own)), value, identity)

    def pooled(x: tir.Tensor) -> tir.Tensor:
        shape = [*x.shape[: -len(axes)], *(count for _, count in axes)]
        longest = [max(span(at, size, count)[1] for at in range(count)) for size, count in axes]
        totals = tir.compute(
            "totals", shape, lambda *i: tir.reduce(reducer, longest, partial(term, x, i))
        )

        def mean(*index: Any) -> Any:
            area: Any = math.prod(length for _, length in spans(index))
            return totals(*index) / area.astype(x.dtype)

        return totals if kind == "max" else tir.compute("means", shape, mean)

    return site.kernel("adaptive_pool", pooled, site.upcast(x))


def _register_pools(rank: int) -> None:
    lowers(f"_adaptive_avg_pool{rank}d")(lambda site, *args: _adaptive_pool(site, "avg", *args))
    lowers(f"adaptive_max_pool{rank}d")(lambda site, *args: [_adaptive_pool(site, "max", *args)])

    @lowers(f"max_pool{rank}d_with_indices")
    def _maximum(site: Site, x: relax.Expr, *options: Any) -> Any:
        return [_pool(site, "max", x, _Windows.of(rank, *options))]

    @lowers(f"avg_pool{rank}d")
    def _average(site: Site, x: relax.Expr, *options: Any) -> relax.Expr:
        size, stride, padding, ceil_mode, counts_padding, divisor = options
        windows = _Windows.of(rank, size, stride, padding, [1], ceil_mode)
        if divisor is None:
            return _pool(site, "avg", x, windows, counts_padding)
        sums = _window_sums(site, x, windows)
        if is_float(site.dtype):
            return site.scale(sums, 1 / divisor)
        return site.emit(op.divide(sums, site.tensor(divisor, site.dtype)))


_register_pools(2)
_register_pools(3)
