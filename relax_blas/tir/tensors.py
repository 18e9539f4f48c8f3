"""Defines tensors element by element, and leaves their loops and threads to a scheduler.

A `Tensor` has a `shape` and a `dtype`, and `x(i, j)` is an element. `kernels.call` makes a kernel
of a function from tensors to tensors.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te

from .values import Value, any_of, const, intrinsic, is_one, select

Tensor = Any


def keeping_nan(name: str, a: Value, b: Value) -> Value:
    """The "maximum" or the "minimum"."""
    return select(any_of(a > b if name == "maximum" else a < b, intrinsic("isnan", a)), a, b)


def _extreme(name: str, identity: float) -> Any:
    return te.comm_reducer(lambda a, b: keeping_nan(name, a, b), lambda x: const(identity, x))


# "max" drops NaN and starts from the lowest finite number, which suits a softmax.
# "maximum" and "minimum" keep NaN and the infinities.
_REDUCERS = {
    "sum": te.sum,
    "max": te.max,
    "maximum": _extreme("maximum", -math.inf),
    "minimum": _extreme("minimum", math.inf),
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
