"""`topk` and `argsort`: NaN is the greatest value, and equal values keep their order."""

import math
from typing import Any

from tvm import relax, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from ....descriptions.dtypes import FLOAT, itemsize
from ....ops.expressions import (
    as_index,
    dtype_of,
    has_shape,
    is_empty,
    is_integer,
    op_name,
    shape_of,
)
from ....ops.gathering import gather
from ...rules import Rewrite
from .kernels import PRIMITIVES, SCHEDULED, each_thread


@PRIMITIVES.on("topk", "argsort")
def _sorted(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    (x,), attrs, is_top = call.args, call.attrs, op_name(call) == "topk"
    if (
        not has_shape(x)
        or is_empty(shape_of(x))
        or not (dtype_of(x) in FLOAT or is_integer(dtype_of(x)))
    ):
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
                    wins = theirs > key[0] if descends else theirs < key[0]
                    is_before = tirx.any(wins, tirx.all(tirx.EQ(theirs, key[0]), other < own))
                    T.buffer_store(rank, rank[0] + is_before.astype("int32"), [0])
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
