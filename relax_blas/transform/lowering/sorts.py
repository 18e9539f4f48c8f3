"""`topk` and `argsort`: NaN is the greatest value, and equal values keep their order."""

import math
from typing import Any

from tvm import relax, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from ...descriptions.dtypes import FLOAT, itemsize
from ...ops.expressions import (
    as_index,
    dtype_of,
    has_shape,
    is_empty,
    is_integer,
    op_name,
    shape_of,
)
from ...ops.gathering import gather
from ..rules import Rewrite, Rules
from .primitives.kernels import SCHEDULED, each_thread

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
    width = 8 * itemsize(dtype_of(x))
    bits, dtype = tirx.reinterpret(f"int{width}", x), f"int{width}"
    infinity = tirx.const(0x7FF << 52 if width == 64 else 0xFF << 23, dtype)
    size, zero = bits & tirx.const(2 ** (width - 1) - 1, dtype), tirx.const(0, dtype)
    return tirx.Select(size > infinity, infinity + 1, tirx.Select(bits < zero, zero - size, size))


def _count_before(theirs: Any, own: Any, is_earlier: Any, descends: bool) -> Any:
    """1 if the element with the key `theirs` is sorted before that with `own`, and otherwise 0."""
    wins = theirs > own if descends else theirs < own
    return tirx.any(wins, tirx.all(tirx.EQ(theirs, own), is_earlier)).astype("int32")


def top_by_ranks(x: te.Tensor, attrs: Any) -> list[te.Tensor]:
    """`topk` in plain loops, for a kernel that keeps a row in shared memory."""
    axis = int(attrs.axis) % len(x.shape)
    shape = [*x.shape[:axis], as_index(int(attrs.k)), *x.shape[axis + 1 :]]
    other, each = (te.reduce_axis((as_index(0), x.shape[axis]), name) for name in "jk")

    def at(tensor: te.Tensor, index: Any, place: Any) -> Any:
        return tensor(*index[:axis], place, *index[axis + 1 :])

    def rank(*i: Any) -> Any:
        before = _count_before(at(keys, i, other), keys(*i), other < i[axis], bool(attrs.largest))
        return te.sum(before, other)

    def place(*i: Any) -> Any:
        is_here = tirx.EQ(at(ranks, i, each), i[axis].astype("int32"))
        return te.sum(is_here.astype("int32") * each.var.astype("int32"), each)

    keys = te.compute(x.shape, lambda *i: _key(x(*i)), name="keys")
    ranks, name = te.compute(x.shape, rank, name="ranks"), str(attrs.ret_type)
    places = te.compute(shape, place, name="places")
    values = te.compute(shape, lambda *i: at(x, i, places(*i).astype("int64")), name="values")
    indices = te.compute(shape, lambda *i: places(*i).astype(str(attrs.dtype)), name="indices")
    return {"both": [values, indices], "values": [values], "indices": [indices]}[name]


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
    """One launch, made for short rows: each thread counts what comes before its own element."""

    def kernel(x: te.Tensor, count: Any) -> Any:
        outers, length, inners = x.shape

        def body(inputs: list[Any], outputs: list[Any]) -> Any:
            (source,), (values, places) = inputs, outputs
            with IRBuilder() as statements, each_thread(outers * length * inners) as number:
                outer, own = number // inners // length, number // inners % length
                inner = number % inners
                mine = _key(source[outer, own, inner])
                key, rank = T.alloc_local([1], dtype_of(mine)), T.alloc_local([1], "int32")
                T.buffer_store(key, mine, [0])
                T.buffer_store(rank, 0, [0])
                with T.serial(length) as other:
                    theirs = _key(source[outer, other, inner])
                    before = _count_before(theirs, key[0], other < own, descends)
                    T.buffer_store(rank, rank[0] + before, [0])
                at = [outer, rank[0].astype("int64"), inner]
                with T.If(at[1] < count), T.Then():
                    T.buffer_store(values, source[outer, own, inner], at)
                    T.buffer_store(places, own.astype(dtype), at)
            return statements.get()

        shape = [outers, count, inners]
        return te.extern([shape, shape], [x], body, dtype=[x.dtype, dtype], name="rank")

    both = rewrite.blocks.emit_te(
        kernel, x, as_index(count), primfunc_name_hint="rank", primfunc_attrs=SCHEDULED
    )
    return [rewrite.blocks.emit(relax.TupleGetItem(both, index)) for index in (0, 1)]
