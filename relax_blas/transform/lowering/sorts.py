"""`topk` and `argsort`: NaN is the greatest value, and equal values keep their order."""

import math
from functools import partial
from typing import Any

from tvm import relax

from ... import tir
from ...descriptions.dtypes import FLOAT
from ...ir.gathering import gather
from ...ir.queries import (
    as_index,
    dtype_of,
    has_shape,
    is_empty,
    is_integer,
    op_name,
    shape_of,
)
from ..rules import Rewrite, Rules

SORTS = Rules()


def is_sortable(x: relax.Expr) -> bool:
    is_number = dtype_of(x) in FLOAT or is_integer(dtype_of(x))
    return has_shape(x) and is_number and not is_empty(shape_of(x))


@SORTS.on("topk", "argsort")
def _sorted(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    (x,), attrs, is_top = call.args, call.attrs, op_name(call) == "topk"
    if not is_sortable(x):
        return None
    shape, axis = shape_of(x), int(attrs.axis) % x.ty.ndim
    count = int(attrs.k) if is_top and attrs.k > 0 else shape[axis]
    descends = bool(attrs.largest if is_top else attrs.descending)
    rows = rewrite.reshape(x, [math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])])
    if rewrite.target.kind.name in ("cuda", "rocm"):
        both = _on_gpu(rewrite, rows, count, descends, str(attrs.dtype))
    elif dtype_of(x) in FLOAT:
        both = _on_cpu(rewrite, rows, count, descends, str(attrs.dtype))
    else:
        return None
    values, places = (rewrite.reshape(y, [*shape[:axis], count, *shape[axis + 1 :]]) for y in both)
    results = {"both": relax.Tuple([values, places]), "values": values, "indices": places}
    return results[str(attrs.ret_type) if is_top else "indices"]


def _key(x: Any) -> Any:
    """An integer that orders as the float does. All NaNs are one, and so are both zeros."""
    if is_integer(dtype_of(x)):
        return x
    x = x if dtype_of(x) == "float64" else x.astype("float32")
    bits = tir.bits_of(x)
    infinity = tir.like(bits, 0x7FF << 52 if dtype_of(x) == "float64" else 0xFF << 23)
    size = bits & tir.limit(dtype_of(bits), highest=True)
    return tir.select(size > infinity, infinity + 1, tir.select(bits < 0, 0 - size, size))


def _count_before(theirs: Any, own: Any, is_earlier: Any, descends: bool) -> Any:
    """1 if the element with the key `theirs` is sorted before that with `own`, and otherwise 0."""
    wins = theirs > own if descends else theirs < own
    return tir.any_of(wins, tir.all_of(tir.equal(theirs, own), is_earlier)).astype("int32")


def top_by_ranks(x: tir.Tensor, attrs: Any) -> list[tir.Tensor]:
    """`topk` in plain loops, for a kernel that keeps a row in shared memory."""
    axis = int(attrs.axis) % len(x.shape)
    shape = [*x.shape[:axis], as_index(int(attrs.k)), *x.shape[axis + 1 :]]

    def at(tensor: tir.Tensor, index: Any, place: Any) -> Any:
        return tensor(*index[:axis], place, *index[axis + 1 :])

    def summed(name: str, shape: Any, term: Any) -> tir.Tensor:
        return tir.compute(
            name, shape, lambda *i: tir.reduce("sum", [x.shape[axis]], partial(term, i))
        )

    def is_before(i: Any, other: Any) -> Any:
        return _count_before(at(keys, i, other), keys(*i), other < i[axis], bool(attrs.largest))

    def place_if_ranked(i: Any, place: Any) -> Any:
        is_here = tir.equal(at(ranks, i, place), i[axis].astype("int32"))
        return is_here.astype("int32") * place.astype("int32")

    keys = tir.compute("keys", x.shape, lambda *i: _key(x(*i)))
    ranks = summed("ranks", x.shape, is_before)
    places = summed("places", shape, place_if_ranked)
    values = tir.compute("values", shape, lambda *i: at(x, i, places(*i).astype("int64")))
    indices = tir.compute("indices", shape, lambda *i: places(*i).astype(str(attrs.dtype)))
    results = {"both": [values, indices], "values": [values], "indices": [indices]}
    return results[str(attrs.ret_type)]


def _on_cpu(rewrite: Rewrite, x: relax.Expr, count: Any, descends: bool, dtype: str) -> list[Any]:
    keys = rewrite.compute("tir_key", shape_of(x), lambda index, x: _key(x(*index)), x)
    if isinstance(count, int):
        order = rewrite.emit(relax.op.topk(keys, count, 1, "indices", descends, dtype))
    else:
        order = rewrite.emit(relax.op.argsort(keys, 1, descends, dtype))
    values = gather(
        rewrite, x, order, shape_of(order), lambda i, at: [i[0], at(*i), i[2]], wrap=False
    )
    return [values, order]


def _on_gpu(rewrite: Rewrite, x: relax.Expr, count: Any, descends: bool, dtype: str) -> list[Any]:
    """A rank sort, for short rows: each thread counts the elements that sort before its own."""

    def body(source: tir.Buffer, values: tir.Buffer, places: tir.Buffer) -> None:
        outers, length, inners = source.shape
        with tir.each_thread(outers * length * inners) as number:
            line, inner = number // inners, number % inners
            outer, own = line // length, line % length
            mine = _key(source[outer, own, inner])
            key, rank = tir.local([1], dtype_of(mine)), tir.local([1], "int32")
            key[0], rank[0] = mine, 0
            with tir.serial(length) as other:
                theirs = _key(source[outer, other, inner])
                rank[0] += _count_before(theirs, key[0], other < own, descends)
            at = [outer, rank[0].astype("int64"), inner]
            with tir.when(at[1] < values.shape[1]):
                values[at], places[at] = source[outer, own, inner], own.astype(dtype)

    outers, _, inners = shape_of(x)
    outputs = [([outers, count, inners], each) for each in (dtype_of(x), dtype)]
    both = rewrite.launch("rank", body, [x], outputs)
    return [rewrite.blocks.emit(relax.TupleGetItem(both, index)) for index in (0, 1)]
