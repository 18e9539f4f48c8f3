"""Sums at positions held in a tensor."""

import math
from collections.abc import Sequence
from typing import Any

from tvm import relax
from tvm.relax import op

from ....ir.gathering import valid_indices
from ....ir.queries import is_empty, shape_of, sum_dtype
from ....ir.shapes import Dimension, is_static
from ....ir.writing import Write
from ....tir import read_broadcast
from ...common.slicing import replaced, window
from .registry import Site, lowers

# So few updates along an axis, of a tensor so large, are compared only with one another.
_FEW_UPDATES, _LARGE = 16, 1 << 16


def is_sparse(shape: Sequence[Dimension], axis: int, updates: Dimension) -> bool:
    if not is_static([*shape, updates]):
        return False
    return updates <= min(_FEW_UPDATES, shape[axis] // 2) and math.prod(shape) >= _LARGE


@lowers("scatter_add")
def _scatter_add(site: Site, x: relax.Expr, axis: int, ids: relax.Expr, values: relax.Expr) -> Any:
    ids, values = (site.reshape(y, shape_of(y) or [1]) for y in (ids, values))
    for each, size in enumerate([] if is_empty(shape_of(ids)) else shape_of(ids)):
        values = window(site, values, each, 0, size, 1)
    return _added(site, x, axis, ids, values)


@lowers("index_add")
def _index_add(site: Site, x: Any, axis: int, ids: Any, values: Any, alpha: float) -> relax.Expr:
    shape = shape_of(values) or [1]
    ids = site.reshape(ids, replaced([1] * len(shape), axis, shape[axis]))
    scaled = values if alpha == 1 else site.scale(site.upcast(values), alpha)
    return _added(site, x, axis, ids, site.reshape(scaled, shape))


def _added(site: Site, x: relax.Expr, axis: int, ids: relax.Expr, values: relax.Expr) -> relax.Expr:
    """`ids` broadcasts to `values`."""
    if is_empty(shape_of(ids)) or is_empty(shape_of(values)):
        return x
    x = site.reshape(x, shape_of(x) or [1])
    if is_sparse(shape_of(x), axis, shape_of(ids)[axis]):

        def locate(index: list[Any], given: list[Any]) -> list[Any]:
            return replaced(index, axis, read_broadcast(given[0], index))

        write = Write(x, values, shape_of(x), [ids], locate, adds_along=axis % x.ty.ndim)
        return site.writes.emit(site, write)

    ids, dtype = site.broadcast(ids, shape_of(values)), sum_dtype(site.dtype)
    ids = valid_indices(site, ids, [shape_of(x)[axis]], wrap=False)
    sums = op.scatter_elements(site.cast(x, dtype), ids, site.cast(values, dtype), axis, "add")
    return site.reshape(site.emit(sums), site.shape)
