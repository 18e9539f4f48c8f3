"""Defines tensors element by element, and leaves their loops and threads to a scheduler.

A `Tensor` has a `shape` and a `dtype`, and `x(i, j)` is an element. `kernels.call` makes a kernel
of a function from tensors to tensors.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, topi

from .values import Value, any_of, const, intrinsic, is_one, select

Tensor = Any


def _keeping_nan(largest: bool) -> Any:
    def combine(a: Value, b: Value) -> Value:
        return select(any_of(a > b if largest else a < b, intrinsic("isnan", a)), a, b)

    return te.comm_reducer(combine, lambda dtype: const(-math.inf if largest else math.inf, dtype))


# "max" drops NaN and starts from the lowest finite number, but TVM's GPU scheduler knows it.
# "maximum" and "minimum" keep NaN and the infinities.
_REDUCERS = {
    "sum": te.sum,
    "max": te.max,
    "maximum": _keeping_nan(largest=True),
    "minimum": _keeping_nan(largest=False),
}


def compute(name: str, shape: Sequence[Any], element: Callable[..., Value]) -> Tensor:
    return te.compute(shape, lambda *index: element(*index), name=name)


def read_broadcast(x: Tensor, index: Sequence[Any]) -> Value:
    """Reads `x` at an index of the larger shape that it broadcasts to."""
    own = index[len(index) - len(x.shape) :]
    return x(*(0 if is_one(size) else i for size, i in zip(x.shape, own, strict=True)))


def reduce(reducer: str, extents: Sequence[Any], term: Callable[..., Value]) -> Value:
    """Reduces `term(*k)` over all `k` below `extents`. It must be a tensor's whole element."""
    axes = [te.reduce_axis((0, extent), f"k{i}") for i, extent in enumerate(extents)]
    return _REDUCERS[reducer](term(*(axis.var for axis in axes)), axis=axes) if axes else term()


def reduce_axes(
    name: str, reducer: str, x: Tensor, axes: Sequence[int], term: Callable[..., Value]
) -> Tensor:
    """Reduces `term(index, row)` over sorted `axes` of `x`. `row` is the index without them."""

    def element(*row: Value) -> Value:
        def term_at(*inner: Value) -> Value:
            index = list(row)
            for axis, k in zip(axes, inner, strict=True):
                index.insert(axis, k)
            return term(index, row)

        return reduce(reducer, [x.shape[axis] for axis in axes], term_at)

    return compute(name, [n for axis, n in enumerate(x.shape) if axis not in axes], element)


def stock_reduction(name: str, x: Tensor, axes: Any, keepdims: bool) -> Tensor:
    """TVM's own "prod", "argmax" or "argmin"."""
    return getattr(topi, name)(x, axes, keepdims)
