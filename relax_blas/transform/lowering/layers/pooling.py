"""Pooling. TVM's maximum drops NaN and -inf, and its average sums in the data's dtype."""

import math
from functools import partial, reduce
from typing import Any

from tvm import relax

from .... import tir
from ....ir.queries import as_index, compute_dtype, dtype_of, op_name, shape_of
from ....tir import cpu_math
from ...patterns import before_upcast
from ...rules import Rewrite
from .kernels import LAYERS, has_rows

_UNROLLED_ON_CPU = 32
# One thread adds up a window, so its error grows with the window's size.
_LARGE_WINDOW = 256


def _pools(kind: str) -> list[str]:
    return [f"nn.{kind}_pool{rank}d" for rank in (1, 2, 3)]


def _spatial_axes(call: relax.Call) -> list[int] | None:
    """In the order of the attributes. None for a call that TVM does not compile either."""
    layout = call.attrs.layout
    if not has_rows(call, call.args[0]) or layout != call.attrs.out_layout or not layout.isupper():
        return None
    return [layout.index(name) for name in "DHW"[-int(call.op.name[-2]) :]]


@LAYERS.on(*_pools("max"))
def _maximum_by_axes(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """On the CPU, a padded copy and then a pass along each axis, with no branch in its loop."""
    if (axes := _spatial_axes(call)) is None or rewrite.target.kind.name != "llvm":
        return None
    attrs, wide, shape = call.attrs, compute_dtype(dtype_of(call)), shape_of(call)
    if max(attrs.pool_size) > _UNROLLED_ON_CPU:
        return None
    windows = zip(attrs.pool_size, attrs.strides, attrs.dilation, strict=True)
    spans = dict(zip(axes, windows, strict=True))
    margins = dict(zip(axes, attrs.padding, strict=False))

    def padded(index: list[Any], x: tir.Tensor, _shape: list[Any]) -> Any:
        source = [at - margins.get(axis, 0) for axis, at in enumerate(index)]
        inside = tir.in_bounds([source[a] for a in axes], [x.shape[a] for a in axes])
        return tir.if_then_else(inside, x(*source).astype(wide), -math.inf)

    def along(axis: int, index: list[Any], x: tir.Tensor, _shape: list[Any]) -> Any:
        size, stride, gap = spans[axis]
        places = (index[axis] * stride + tap * gap for tap in range(size))
        return reduce(cpu_math.maximum, (x(*index[:axis], at, *index[axis + 1 :]) for at in places))

    sizes = [as_index(size) for size in shape]
    for axis, (size, stride, gap) in spans.items():
        sizes[axis] = (sizes[axis] - 1) * stride + (size - 1) * gap + 1
    x = rewrite.compute("padded", sizes, padded, before_upcast(rewrite, call.args[0]), sizes)
    for axis in sorted(axes):
        sizes[axis] = as_index(shape[axis])
        x = rewrite.compute("max_pool", sizes, partial(along, axis), x, sizes)
    return rewrite.cast(x, dtype_of(call))


@LAYERS.on(*_pools("max"))
def _maximum(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    if (axes := _spatial_axes(call)) is None:
        return None
    attrs, wide = call.attrs, compute_dtype(dtype_of(call))

    def kernel(x: tir.Tensor, shape: list[Any]) -> tir.Tensor:
        def term(index: Any, *tap: Any) -> Any:
            source = list(index)
            for i, axis in enumerate(axes):
                start = index[axis] * attrs.strides[i] - attrs.padding[i]
                source[axis] = start + tap[i] * attrs.dilation[i]
            inside = tir.in_bounds([source[a] for a in axes], [x.shape[a] for a in axes])
            return tir.if_then_else(inside, x(*source).astype(wide), -math.inf)

        return tir.compute(
            "max_pool", shape, lambda *i: tir.reduce("maximum", attrs.pool_size, partial(term, i))
        )

    x, shape = before_upcast(rewrite, call.args[0]), [as_index(size) for size in shape_of(call)]
    result = rewrite.kernel("max_pool", kernel, x, shape)
    return rewrite.cast(result, dtype_of(call))


@LAYERS.on(*_pools("avg"), *_pools("adaptive_avg"))
def _average(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    if (axes := _spatial_axes(call)) is None:
        return None
    (x,), dtype = call.args, dtype_of(call)
    before, after = (math.prod(shape_of(each)[axis] for axis in axes) for each in (x, call))
    if "adaptive" not in (op_name(call) or ""):
        window = math.prod(call.attrs.pool_size)
    elif isinstance(after, int) and after == 1:
        return rewrite.cast(rewrite.emit(relax.op.mean(rewrite.upcast(x), axes, True)), dtype)
    else:
        window = before // after
    summed = (
        compute_dtype(dtype) if isinstance(window, int) and window <= _LARGE_WINDOW else "float64"
    )
    if summed == dtype:
        return None
    pooled = rewrite.emit(relax.Call(call.op, [rewrite.cast(x, summed)], call.attrs))
    return rewrite.cast(pooled, dtype)
