"""Gathers, in which an index out of range is an error and is never read."""

from typing import Any

from tvm import relax

from ....ir.gathering import Locate, gather
from ....ir.queries import has_shape, is_tensor, shape_of
from ....tir import read_broadcast
from ...rules import Rewrite
from .kernels import rule


def _gathered(
    rewrite: Rewrite, call: relax.Call, x: relax.Expr, indices: Any, locate: Locate
) -> relax.Expr | None:
    return gather(rewrite, x, indices, shape_of(call), locate, wrap=True)


@rule("take")
def _take(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    x, ids = call.args
    # The other modes say what an index out of range means.
    if call.attrs.mode != "fast":
        return None
    ids = ids if is_tensor(ids) else rewrite.tensor(getattr(ids, "value", ids), "int64")
    first = int(call.attrs.axis or 0) % x.ty.ndim
    last = first + ids.ty.ndim
    return _gathered(
        rewrite, call, x, ids, lambda i, ids: [*i[:first], ids(*i[first:last]), *i[last:]]
    )


@rule("gather_elements")
def _gather_elements(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    x, ids = call.args
    axis = int(call.attrs.axis) % x.ty.ndim
    return _gathered(rewrite, call, x, ids, lambda i, ids: [*i[:axis], ids(*i), *i[axis + 1 :]])


@rule("gather_nd")
def _gather_nd(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    x, ids = call.args
    batch, rank, depth = int(call.attrs.batch_dims), ids.ty.ndim - 1, shape_of(ids)[-1]

    def locate(i: list[Any], ids: Any) -> list[Any]:
        return [*i[:batch], *(ids(*i[:rank], k) for k in range(depth)), *i[rank:]]

    return _gathered(rewrite, call, x, ids, locate)


@rule("index_tensor")
def _index_tensor(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    x, given = call.args
    count = len(given.ty.fields)
    indices = [rewrite.blocks.emit(relax.TupleGetItem(given, k)) for k in range(count)]
    if not all(map(has_shape, indices)):
        return None
    rank = max(ids.ty.ndim for ids in indices)

    def locate(i: list[Any], indices: list[Any]) -> list[Any]:
        return [*(read_broadcast(ids, i[:rank]) for ids in indices), *i[rank:]]

    return _gathered(rewrite, call, x, indices, locate)
