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
    permutation,
    shape_of,
)
from ..patterns import before_upcast
from ..rules import Rewrite, Rules
from .gpu_sorts import precedes, sort_key, sorted_on_gpu

SORTS = Rules()


def is_sortable(x: relax.Expr) -> bool:
    is_number = dtype_of(x) in FLOAT or is_integer(dtype_of(x))
    return has_shape(x) and is_number and not is_empty(shape_of(x))


@SORTS.on("topk", "argsort")
def _sorted(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    (x,), attrs, is_top = call.args, call.attrs, op_name(call) == "topk"
    if not is_sortable(x):
        return None
    is_gpu, order = rewrite.target.kind.name in ("cuda", "rocm"), list(range(x.ty.ndim))
    if is_gpu:  # Its kernel reads any axis in place, and has shorter keys for half precision.
        x = before_upcast(rewrite, x)
        if (permute := rewrite.graph.call(x, "permute_dims")) is not None:
            x, order = before_upcast(rewrite, permute.args[0]), permutation(permute)
    shape, axis = shape_of(x), order[int(attrs.axis)]
    count = int(attrs.k) if is_top and attrs.k > 0 else shape[axis]
    descends = bool(attrs.largest if is_top else attrs.descending)
    lines = [math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])]
    if not is_gpu and dtype_of(x) not in FLOAT:
        return None
    sort = sorted_on_gpu if is_gpu else _on_cpu
    both = sort(rewrite, rewrite.reshape(x, lines), count, descends, str(attrs.dtype))
    kept = [*shape[:axis], count, *shape[axis + 1 :]]
    values, places = (rewrite.permute(rewrite.reshape(y, kept), order) for y in both)
    values = rewrite.cast(values, dtype_of(call.args[0]))
    results = {"both": relax.Tuple([values, places]), "values": values, "indices": places}
    return results[str(attrs.ret_type) if is_top else "indices"]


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
        theirs, descends = at(keys, i, other), bool(attrs.largest)
        return precedes(theirs, keys(*i), other < i[axis], descends).astype("int32")

    def place_if_ranked(i: Any, place: Any) -> Any:
        is_here = tir.equal(at(ranks, i, place), i[axis].astype("int32"))
        return is_here.astype("int32") * place.astype("int32")

    keys = tir.compute("keys", x.shape, lambda *i: sort_key(x(*i)))
    ranks = summed("ranks", x.shape, is_before)
    places = summed("places", shape, place_if_ranked)
    values = tir.compute("values", shape, lambda *i: at(x, i, places(*i).astype("int64")))
    indices = tir.compute("indices", shape, lambda *i: places(*i).astype(str(attrs.dtype)))
    results = {"both": [values, indices], "values": [values], "indices": [indices]}
    return results[str(attrs.ret_type)]


def _on_cpu(rewrite: Rewrite, x: relax.Expr, count: Any, descends: bool, dtype: str) -> list[Any]:
    keys = rewrite.compute("tir_key", shape_of(x), lambda index, x: sort_key(x(*index)), x)
    if isinstance(count, int):
        order = rewrite.emit(relax.op.topk(keys, count, 1, "indices", descends, dtype))
    else:
        order = rewrite.emit(relax.op.argsort(keys, 1, descends, dtype))
    values = gather(
        rewrite, x, order, shape_of(order), lambda i, at: [i[0], at(*i), i[2]], wrap=False
    )
    return [values, order]
