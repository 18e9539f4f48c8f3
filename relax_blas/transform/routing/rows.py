"""Recognizes the operations that gather rows, scatter them, or compute each one by itself."""

from collections.abc import Callable, Set
from functools import partial
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import relax

from ...ir.builder import ERROR_ATTRIBUTE, Builder
from ...ir.gathering import gather
from ...ir.queries import dtype_of, has_shape, is_integer, op_name, shape_of, values_read
from ...ir.shapes import Dimension, same_shape
from ...ir.writing import Write, write_in_place
from ...matching.graph import Graph
from ...matching.view import View
from ...matching.view_operators import view_change

_ELEMENTWISE = {*vars(relax.op.unary), *vars(relax.op.binary), "astype", "where"}
_ELEMENTWISE |= {f"nn.{x}" for x in ("relu", "leakyrelu", "gelu", "gelu_tanh", "silu", "softplus")}


class RowGather(NamedTuple):
    """`source[ids]`."""

    source: relax.Expr
    ids: relax.Expr
    # As in `take`: "fast" is an error for an index out of range.
    mode: str = "fast"
    allows_negative: bool = True


class RowScatter(NamedTuple):
    """Row i of `values` goes to row `ids[i]` of a tensor of the same shape."""

    ids: relax.Expr
    values: relax.Expr
    # Whether it overwrites a tensor that others may read.
    is_in_place: bool = False


def emit_gather(builder: Builder, x: relax.Expr, ids: relax.Expr, *, wrap: bool) -> relax.Expr:
    rank, shape = ids.ty.ndim, [*shape_of(ids), *shape_of(x)[1:]]
    return gather(builder, x, ids, shape, lambda i, ids: [ids(*i[:rank]), *i[rank:]], wrap=wrap)


def emit_arange(builder: Builder, length: Dimension) -> relax.Expr:
    """With the length spelled as given, whereas TVM's operator derives its own spelling."""
    return builder.compute("arange", [length], lambda index: index[0].astype("int64"))


def is_kernel_of(mod: tvm.IRModule, call: relax.Call, emit: Callable[[Builder], Any]) -> bool:
    """The importers index with kernels that check bounds. One is known by emitting it again."""
    blocks = relax.BlockBuilder()
    blocks._begin_binding_block()
    emit(Builder(blocks))
    blocks._end_block()
    kernels = blocks.get().functions.values()
    return any(tvm_ffi.structural_equal(mod[call.args[0]], kernel) for kernel in kernels)


def _indexing_arguments(mod: tvm.IRModule, call: relax.Call) -> list[relax.Expr]:
    """The tensors that a kernel with bounds checks takes."""
    is_checked = ERROR_ATTRIBUTE in mod[call.args[0]].attrs and isinstance(
        call.args[1], relax.Tuple
    )
    return [x for x in call.args[1].fields if has_shape(x)] if is_checked else []


def row_gather(mod: tvm.IRModule, call: relax.Expr | None) -> RowGather | None:
    name = op_name(call)
    if call is None or name not in ("take", "gather_elements", "call_tir") or not has_shape(call):
        return None
    if name != "call_tir":
        x, ids = call.args
        if not (has_shape(x) and has_shape(ids)) or int(call.attrs.axis or 0) % x.ty.ndim:
            return None
        if name == "take":
            return RowGather(x, ids, str(call.attrs.mode))
        return RowGather(x, ids) if x.ty.ndim == 1 else None
    if len(arguments := _indexing_arguments(mod, call)) < 2:
        return None
    x, ids = arguments[:2]
    for wrap in (True, False) if x.ty.ndim and is_integer(dtype_of(ids)) else ():
        if is_kernel_of(mod, call, partial(emit_gather, x=x, ids=ids, wrap=wrap)):
            return RowGather(x, ids, allows_negative=wrap)
    return None


def row_scatter(mod: tvm.IRModule, graph: Graph, call: relax.Expr) -> RowScatter | None:
    """The caller must know that `ids` has one index for each row, however often it repeats it."""
    name = op_name(call)
    if name in ("scatter_nd", "scatter_elements") and all(map(has_shape, call.args)):
        target, ids, values = call.args
        if name == "scatter_nd":
            is_by_row = same_shape(shape_of(ids)[1:], [1])
        else:
            is_by_row = int(call.attrs.axis) % target.ty.ndim == 0
            is_by_row &= same_shape(shape_of(ids), shape_of(values))
        is_whole = same_shape(shape_of(target), shape_of(values))
        is_update = call.attrs.reduction == "update"
        return RowScatter(ids, values) if is_by_row and is_whole and is_update else None
    if name != "call_tir_inplace" or len(arguments := _indexing_arguments(mod, call)) != 3:
        return None
    target, values, ids = arguments
    if ids.ty.ndim != 1 or not same_shape(shape_of(target), shape_of(values)):
        return None
    copy = graph.call(target, "call_tir_inplace")
    is_copy = copy is not None and graph.call(copy.args[1][0], "builtin.alloc_tensor") is not None
    for wrap in (True, False):
        write = Write(target, values, shape_of(target), [ids], _at_row, wrap)
        if is_kernel_of(mod, call, partial(write_in_place, writes=[write])):
            return RowScatter(ids, values, not is_copy or graph.sole_user(target) is None)
    return None


def _at_row(index: list[Any], given: Any) -> list[Any]:
    return [given[0](index[0]), *index[1:]]


def is_arange(mod: tvm.IRModule, graph: Graph, x: relax.Expr) -> bool:
    """Whether element i of the vector `x` is i."""
    call = graph.call(x, "arange", "call_tir")
    if call is None or not has_shape(x) or x.ty.ndim != 1:
        return False
    if op_name(call) == "arange":
        return [getattr(call.args[i], "value", None) for i in (0, 2)] == [0, 1]
    return is_kernel_of(mod, call, partial(emit_arange, length=shape_of(x)[0]))


def keeps_rows(graph: Graph, var: relax.Var, followed: Set[relax.Expr]) -> bool:
    """Whether row i of each of its operands among `followed` reaches only row i of `var`."""
    value = graph.values.get(var)
    if isinstance(value, relax.Var | relax.TupleGetItem):
        return True
    if value is not None and op_name(value) == "split":
        return bool(int(value.attrs.axis) % value.args[0].ty.ndim)
    if value is None or not (shape := graph.shape(var)):
        return False
    if change := view_change(graph, value):
        source = View.contiguous(graph.shape(value.args[0]) or ())
        view = change(source)
        return bool(view and view.shape[:1] == source.shape[:1] and view.axes[0] == source.axes[0])
    operands = [graph.shape(x) or () for x in values_read(value) if x in followed]
    if not all(len(each) == len(shape) and each[0] == shape[0] for each in operands):
        return False
    if op_name(value) == "matmul":
        is_batched = len(shape) > 2 and min(x.ty.ndim for x in value.args) > 1
        return is_batched or (value.args[1].ty.ndim == 2 and value.args[1] not in followed)
    return op_name(value) in _ELEMENTWISE
