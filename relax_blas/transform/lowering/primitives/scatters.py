"""Scatters: an index out of range is an error, and a sum takes its terms in order."""

import math
from functools import partial
from typing import Any

from tvm import relax, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from ....ops.expressions import dtype_of, is_empty, is_integer, op_name, shape_of
from ....ops.gathering import VALID_INDICES, valid_indices
from ....ops.shapes import unflattened
from ...rules import Rewrite
from .checks import checked
from .kernels import SCHEDULED, each_thread, rule


def _valid(rewrite: Rewrite, call: relax.Call) -> relax.Expr:
    """The call's indices, each of which is in range and counts from the start."""
    x, ids, _ = call.args
    kernel = rewrite.graph.call(ids, "call_tir")
    if kernel is not None and kernel.args[0].name_hint.startswith(VALID_INDICES):
        return ids
    if op_name(call) == "scatter_nd":
        sizes = shape_of(x)[: shape_of(ids)[-1]]
    else:
        sizes = [shape_of(x)[int(call.attrs.axis)]]
    return checked(rewrite, valid_indices(rewrite, ids, sizes, wrap=True))


@rule("scatter_elements")
def _scatter_add(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    dtype, axis = dtype_of(call), int(call.attrs.axis) % call.ty.ndim
    if call.attrs.reduction != "add" or not (dtype in ("float32", "float64") or is_integer(dtype)):
        return None
    if any(is_empty(shape_of(x)) for x in call.args):
        return call.args[0]
    body = partial(_by_term if rewrite.target.kind.name == "llvm" else _by_element, axis)

    def kernel(*tensors: te.Tensor) -> te.Tensor:
        return te.extern(tensors[0].shape, list(tensors), body, dtype=dtype, name="added")

    options = {"primfunc_name_hint": "added", "primfunc_attrs": SCHEDULED}
    x, _, values = call.args
    return rewrite.blocks.emit_te(kernel, x, _valid(rewrite, call), values, **options)


@rule("scatter_elements", "scatter_nd")
def _scatter(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    x, ids, values = call.args
    if is_empty(shape_of(ids)) or (valid := _valid(rewrite, call)).same_as(ids):
        return None
    return relax.Call(call.op, [x, valid, values], call.attrs)


def _by_term(axis: int, inputs: list[Any], outputs: list[Any]) -> Any:
    (x, ids, values), (result,) = inputs, outputs
    with IRBuilder() as statements, T.serial(1):
        with T.serial(math.prod(x.shape)) as number:
            T.buffer_store(
                result, x[tuple(unflattened(number, x.shape))], unflattened(number, x.shape)
            )
        with T.serial(math.prod(ids.shape)) as number:
            at = tuple(unflattened(number, ids.shape))
            index = (*at[:axis], ids[at], *at[axis + 1 :])
            T.buffer_store(result, result[index] + values[at], index)
    return statements.get()


def _by_element(axis: int, inputs: list[Any], outputs: list[Any]) -> Any:
    """Each of a GPU's threads looks through a whole axis for its own terms."""
    (x, ids, values), (result,) = inputs, outputs
    with IRBuilder() as statements, each_thread(math.prod(x.shape)) as number:
        index, total = tuple(unflattened(number, x.shape)), T.alloc_local([1], str(x.dtype))
        T.buffer_store(total, x[index], [0])
        with T.serial(ids.shape[axis]) as j:
            at = (*index[:axis], j, *index[axis + 1 :])
            exists = tirx.all(*(i < n for i, n in zip(at, ids.shape, strict=True)))
            is_own = tirx.EQ(ids[at], index[axis].astype("int64"))
            with T.If(exists), T.Then(), T.If(is_own), T.Then():
                T.buffer_store(total, total[0] + values[at], [0])
        T.buffer_store(result, total[0], index)
    return statements.get()
