"""Scatters: an index out of range is an error, and a sum takes its terms in order."""

import math
from functools import partial

from tvm import relax

from .... import tir
from ....ir.gathering import is_index_check, valid_indices
from ....ir.queries import dtype_of, is_empty, is_integer, op_name, shape_of
from ....tir import Buffer
from ...rules import Rewrite
from .kernels import rule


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
    is_cpu = rewrite.target.kind.name == "llvm"
    body = partial(_in_order, axis, adds=True) if is_cpu else partial(_by_element, axis)
    x, _, values = call.args
    return rewrite.launch("added", body, [x, _valid(rewrite, call), values], [(shape_of(x), dtype)])


@rule("scatter_elements", "scatter_nd")
def _overwrite(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """For the CPU, where compiling TVM's own kernel prints a warning."""
    (x, _, values), dtype = call.args, dtype_of(call)
    if call.attrs.reduction != "update" or rewrite.target.kind.name != "llvm":
        return None
    if dtype.startswith(("bfloat", "float8")) or any(is_empty(shape_of(x)) for x in call.args):
        return None
    axis = None if op_name(call) == "scatter_nd" else int(call.attrs.axis) % call.ty.ndim
    arguments = [x, _valid(rewrite, call), values]
    return rewrite.launch("scatter", partial(_in_order, axis), arguments, [(shape_of(x), dtype)])


@rule("scatter_elements", "scatter_nd")
def _scatter(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    x, ids, values = call.args
    if is_empty(shape_of(ids)) or (valid := _valid(rewrite, call)).same_as(ids):
        return None
    return relax.Call(call.op, [x, valid, values], call.attrs)


def _in_order(
    axis: int | None, x: Buffer, ids: Buffer, values: Buffer, result: Buffer, adds: bool = False
) -> None:
    """Without an `axis`, the last axis of `ids` has an index for each of the first axes of `x`."""
    with tir.serial(1):
        with tir.serial(math.prod(x.shape)) as number:
            index = tir.unflatten(number, x.shape)
            result[index] = x[index]
        with tir.serial(math.prod(values.shape if axis is None else ids.shape)) as number:
            at = tir.unflatten(number, values.shape if axis is None else ids.shape)
            if axis is None:
                rank, depth = len(ids.shape) - 1, int(ids.shape[-1])
                place = [*(ids[[*at[:rank], k]] for k in range(depth)), *at[rank:]]
            else:
                place = [*at[:axis], ids[at], *at[axis + 1 :]]
            result[place] = result[place] + values[at] if adds else values[at]


def _by_element(axis: int, x: Buffer, ids: Buffer, values: Buffer, result: Buffer) -> None:
    """Without atomics: each of a GPU's threads searches a whole axis for its own terms."""
    with tir.each_thread(math.prod(x.shape)) as number:
        index, total = tir.unflatten(number, x.shape), tir.local([1], x.dtype)
        total[0] = x[index]
        with tir.serial(ids.shape[axis]) as j:
            at = [*index[:axis], j, *index[axis + 1 :]]
            exists = tir.all_of(*(i < n for i, n in zip(at, ids.shape, strict=True)))
            with tir.when(exists), tir.when(tir.equal(ids[at], index[axis].astype("int64"))):
                total[0] += values[at]
        result[index] = total[0]
