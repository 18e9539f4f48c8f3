"""Operators that read or write a tensor at positions held in another tensor."""

import math
from typing import Any

from tvm import relax

from .... import tir
from ....ir.gathering import Locate, gather
from ....ir.queries import as_index, dtype_of, is_empty, op_name, shape_of
from ....ir.shapes import equals, is_single, same_size
from ....ir.writing import Write
from ....tir import read_broadcast
from ...common.slicing import replaced, window
from ...errors import ModelError
from .registry import Site, lowers


@lowers("embedding")
def _embedding(site: Site, table: relax.Expr, ids: relax.Expr, *_for_gradients: Any) -> Any:
    return gather(site, table, ids, site.shape, lambda i, ids: [ids(*i[:-1]), i[-1]], wrap=False)


def _at_least_1d(site: Site, x: relax.Expr) -> relax.Expr:
    return site.reshape(x, shape_of(x) or [1])


@lowers("index_select")
def _index_select(site: Site, x: relax.Expr, axis: int, ids: relax.Expr) -> relax.Expr:
    def locate(index: list[Any], ids: Any) -> list[Any]:
        return replaced(index, axis, read_broadcast(ids, [index[axis]]))

    result = gather(site, _at_least_1d(site, x), ids, site.shape or [1], locate, wrap=False)
    return site.reshape(result, site.shape)


@lowers("gather")
def _gather_elements(site: Site, x: relax.Expr, axis: int, ids: relax.Expr, _sparse: bool) -> Any:
    x, ids = _at_least_1d(site, x), _at_least_1d(site, ids)
    result = gather(
        site, x, ids, shape_of(ids), lambda i, ids: replaced(i, axis, ids(*i)), wrap=False
    )
    return site.reshape(result, site.shape)


def _is_mask(ids: relax.Expr | None) -> bool:
    return ids is not None and dtype_of(ids) in ("bool", "uint8")


def _indexed(x: relax.Expr, indices: list[relax.Expr | None]) -> tuple[Any, Locate, list[Any]]:
    """Python's indexing by tensors: those tensors, where it reads, and the shape that it gives."""
    given = {axis: ids for axis, ids in enumerate(indices) if ids is not None}
    if any(map(_is_mask, indices)):
        raise ModelError("indexing with a mask is not supported")
    rank = max(ids.ty.ndim for ids in given.values())
    # The indices' axes replace the indexed ones if those are adjacent, and otherwise come first.
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0

    def locate(index: list[Any], tensors: list[Any]) -> list[Any]:
        position = index[:first] + index[first + rank :]
        for axis, ids in zip(given, tensors, strict=True):
            position.insert(axis, read_broadcast(ids, index[first : first + rank]))
        return position

    shape = [size for axis, size in enumerate(shape_of(x)) if axis not in given]
    padded = ([1] * (rank - ids.ty.ndim) + shape_of(ids) for ids in given.values())
    shape[first:first] = [
        next((size for size in sizes if not same_size(size, 1)), 1)
        for sizes in zip(*padded, strict=True)
    ]
    return list(given.values()), locate, shape


@lowers("index.Tensor", "_unsafe_index.Tensor")
def _index(site: Site, x: relax.Expr, indices: list[relax.Expr | None]) -> relax.Expr:
    tensors, locate, _ = _indexed(x, indices)
    return gather(site, x, tensors, site.shape, locate, wrap=True)


@lowers("index_put", "_unsafe_index_put")
def _index_put(
    site: Site, x: relax.Expr, indices: list[relax.Expr | None], values: relax.Expr, adds: bool
) -> relax.Expr:
    if adds:
        raise ModelError("adding to the elements at some indices is not supported")
    values, mask = site.cast(values, site.dtype), indices[0]
    if len(indices) == 1 and mask is not None and _is_mask(mask) and is_single(shape_of(values)):
        mask = site.reshape(mask, [*shape_of(mask), *[1] * (x.ty.ndim - mask.ty.ndim)])
        return site.emit(relax.op.where(site.cast(mask, "bool"), site.reshape(values, []), x))
    tensors, locate, shape = _indexed(x, indices)
    # torch lets the values have further axes of size one in front.
    values = site.reshape(values, shape_of(values)[max(values.ty.ndim - len(shape), 0) :])
    write = Write(x, site.broadcast(values, shape), site.shape, tensors, locate, wrap=True)
    return site.writes.emit_in_memory_order(site, write)


@lowers("masked_scatter")
def _masked_scatter(site: Site, x: relax.Expr, mask: relax.Expr, source: relax.Expr) -> relax.Expr:
    """The elements of `source` in turn, wherever the mask is set."""
    if is_empty(shape_of(source)):
        raise ModelError("the source is empty")
    # A multimodal model marks whole rows, and it is enough to count those.
    spread = site.blocks.lookup_binding(mask) if isinstance(mask, relax.Var) else None
    mask = spread.args[0] if spread is not None and op_name(spread) == "broadcast_to" else mask
    *outer, last = site.shape or [1]
    rows, width = ([*outer, 1], last) if is_single(shape_of(mask)[-1:]) else ([*outer, last], 1)
    flags = site.cast(site.broadcast(mask, rows), "int64")
    counts = site.emit(relax.op.cumsum(site.reshape(flags, [math.prod(rows)]), 0, "int64"))
    # An element that is not set reads the source's first, which exists.
    ranks = site.emit(site.reshape(counts, rows) * flags)

    def locate(index: list[Any], given: list[Any]) -> list[Any]:
        rank = read_broadcast(given[0], index)
        column = 0 if equals(width, 1) else index[-1]
        return [tir.select(rank > 0, (rank - 1) * given[1] + column, 0)]

    flat = site.reshape(source, [math.prod(shape_of(source))])
    values = gather(site, flat, [ranks, as_index(width)], [*outer, last], locate, wrap=False)
    return site.reshape(site.emit(relax.op.where(mask, values, x)), site.shape)


def _scattered(
    site: Site, x: relax.Expr, values: relax.Expr, ids: relax.Expr, locate: Locate
) -> relax.Expr:
    x, values = _at_least_1d(site, x), _at_least_1d(site, values)
    write = Write(x, values, shape_of(x), [_at_least_1d(site, ids)], locate)
    return site.reshape(site.writes.emit(site, write), site.shape)


@lowers("index_copy")
def _index_copy(site: Site, x: relax.Expr, axis: int, ids: relax.Expr, values: Any) -> relax.Expr:
    return _scattered(site, x, values, ids, lambda i, ids: replaced(i, axis, ids[0](i[axis])))


@lowers("scatter.src", "scatter.value")
def _scatter(site: Site, x: relax.Expr, axis: int, ids: relax.Expr, values: Any) -> relax.Expr:
    values = site.tensor(values, site.dtype)
    if values.ty.ndim == ids.ty.ndim:
        for each, size in enumerate(shape_of(ids)):
            values = window(site, values, each, 0, size, 1)
    elif values.ty.ndim:
        values = site.reshape(window(site, values, 0, 0, 1, 1), [])
    values = site.broadcast(values, shape_of(ids))
    return _scattered(site, x, values, ids, lambda i, ids: replaced(i, axis, ids[0](*i)))
