"""Scatters: an index out of range is an error, and a sum takes its terms in a fixed order."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tvm import relax

from .... import tir
from ....ir.gathering import is_index_check, valid_indices
from ....ir.queries import dtype_of, is_empty, is_integer, op_name, shape_of
from ....ir.shapes import same_size
from ....tir import Buffer
from ...rules import Rewrite
from ..gpu_sorts import count_while, sorted_on_gpu
from .kernels import rule

# Up to this length, of the result's axis or the updates', comparing all pairs beats a sort.
_MOST_COMPARED = 256


def _valid(rewrite: Rewrite, call: relax.Call) -> relax.Expr:
    """The call's indices, each of which is in range and counts from the start."""
    x, ids, _ = call.args
    if is_index_check(rewrite.graph.value_of(ids)):
        return ids
    if op_name(call) == "scatter_nd":
        sizes = shape_of(x)[: shape_of(ids)[-1]]
    else:
        sizes = [shape_of(x)[int(call.attrs.axis)]]
    return valid_indices(rewrite, ids, sizes, wrap=True)


@rule("scatter_elements")
def _scatter_add(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    dtype, axis = dtype_of(call), int(call.attrs.axis) % call.ty.ndim
    if call.attrs.reduction != "add" or not (dtype in ("float32", "float64") or is_integer(dtype)):
        return None
    if any(is_empty(shape_of(x)) for x in call.args):
        return call.args[0]
    (x, _, values), ids = call.args, _valid(rewrite, call)
    results = [(shape_of(x), dtype)]
    if rewrite.target.kind.name == "llvm":
        return rewrite.launch("added", partial(_added_in_order, axis), [x, ids, values], results)
    # A GPU's atomics would add floats in another order on each run.
    shape, lengths = shape_of(ids), (shape_of(each)[axis] for each in (x, ids))
    if any(isinstance(length, int) and length <= _MOST_COMPARED for length in lengths):
        return rewrite.kernel("added", partial(_by_comparing, axis), x, ids, values)
    lines = [math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])]
    keys = rewrite.reshape(rewrite.cast(ids, "int32"), lines)
    both = sorted_on_gpu(rewrite, keys, shape[axis], False, "int32")
    given = [x, *(rewrite.reshape(each, shape) for each in both), values]
    return rewrite.launch("added", partial(_by_searching, axis), given, results)


@rule("scatter_elements", "scatter_nd")
def _scatter(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    x, ids, values = call.args
    if is_empty(shape_of(ids)) or (valid := _valid(rewrite, call)).same_as(ids):
        return None
    return relax.Call(call.op, [x, valid, values], call.attrs)


def _added_in_order(axis: int, x: Buffer, ids: Buffer, values: Buffer, result: Buffer) -> None:
    with tir.serial(1):
        with tir.serial(math.prod(x.shape)) as number:
            index = tir.unflatten(number, x.shape)
            result[index] = x[index]
        with tir.serial(math.prod(ids.shape)) as number:
            at = tir.unflatten(number, ids.shape)
            result[[*at[:axis], ids[at], *at[axis + 1 :]]] += values[at]


def _has_updates(axis: int, index: Sequence[Any], x: Any, ids: Any) -> Any:
    """`ids` may be smaller than `x` along the other axes."""
    smaller = (
        i for i, pair in enumerate(zip(x.shape, ids.shape, strict=True)) if not same_size(*pair)
    )
    return tir.all_of(*(index[i] < ids.shape[i] for i in smaller if i != axis))


def _by_comparing(axis: int, x: tir.Tensor, ids: tir.Tensor, values: tir.Tensor) -> tir.Tensor:
    """Each element looks at every update along its axis, so this can be part of a fusion."""

    def term(index: Sequence[Any], j: Any) -> Any:
        at = [*index[:axis], j, *index[axis + 1 :]]
        own = tir.select(tir.equal(ids(*at), index[axis].astype("int64")), values(*at), 0)
        return tir.if_then_else(_has_updates(axis, index, x, ids), own, 0)

    def total(*index: Any) -> Any:
        return tir.reduce("sum", [ids.shape[axis]], partial(term, index))

    sums = tir.compute("sums", x.shape, total)
    return tir.compute("added", x.shape, lambda *index: x(*index) + sums(*index))


def _by_searching(axis: int, *buffers: Buffer) -> None:
    """Each element finds its own updates among the sorted indices."""
    x, ids, places, values, result = buffers
    with tir.each_thread(math.prod(x.shape)) as number:
        index, total = tir.unflatten(number, x.shape), tir.local([1], x.dtype)

        def at(j: Any) -> list[Any]:
            return [*index[:axis], j, *index[axis + 1 :]]

        def count_below(bound: Any) -> Any:
            length = ids.shape[axis]
            most = int(length) if tir.is_static(length) else None
            return count_while(lambda j: ids[at(j)].astype("int64") < bound, length, most)

        total[0] = x[index]
        with tir.when(_has_updates(axis, index, x, ids)):
            first, end = count_below(index[axis]), count_below(index[axis] + 1)
            with tir.serial(end - first) as j:
                total[0] += values[at(places[at(first + j)].astype("int64"))]
        result[index] = total[0]
