"""Brings a gather that makes a bias for attention to the form that attention's kernels take.

Those cannot raise an error, and read an index for every score. So the indices are checked and
narrowed to int32 before they are broadcast, and a `clip`, which then changes none, shows the finder
that all are in range. If no kernel takes the gather, it is lowered as any other.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from tvm import relax
from tvm.relax import op

from ...descriptions.sizes import Size, volume
from ...ir.attention import AttentionComposite
from ...ir.gathering import Locate, gather, valid_indices
from ...ir.queries import dtype_of, has_shape, is_constant, is_float, op_name, shape_of
from ...matching.attention.biases import is_table_index
from ...matching.view_operators import view_change
from ..routing.rows import is_kernel_of
from ..rules import Rewrite
from .table import EXPANSIONS

_ELEMENTWISE = ("add", "subtract", "multiply", "divide", "negative", "astype", "where")


@EXPANSIONS.on("call_tir", "take", "gather_elements")
def _bias_gather(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    name = op_name(call)
    arguments = list(getattr(call.args[1], "fields", []) if name == "call_tir" else call.args)
    if len(arguments) < 2 or not all(map(has_shape, (call, *arguments[:2]))):
        return None
    table, ids = arguments[:2]
    if not is_float(dtype_of(call)) or dtype_of(ids) not in ("int32", "int64"):
        return None
    if is_constant(table) and is_constant(ids):  # TVM folds it.
        return None
    spread = rewrite.graph.call(ids, "broadcast_to")
    compact = ids if spread is None or not has_shape(spread.args[0]) else spread.args[0]
    count = _count(rewrite, call)
    if _count(rewrite, compact) == count or not _makes_bias(rewrite, count):
        return None
    for operator, axis, wrap in _gathers(rewrite, call, table, ids):
        if not isinstance(length := shape_of(table)[axis], int) or not 0 < length < 2**31:
            return None
        if name == operator and is_table_index(rewrite.graph.value_of(compact), length):
            return None
        valid = rewrite.cast(valid_indices(rewrite, compact, [length], wrap=wrap), "int32")
        clipped = rewrite.emit(op.clip(valid, 0, length - 1))
        return getattr(op, operator)(table, rewrite.broadcast(clipped, shape_of(ids)), axis)
    return None


def _count(rewrite: Rewrite, x: relax.Expr) -> Size | None:
    return None if (shape := rewrite.graph.shape(x)) is None else volume(shape)


def _makes_bias(rewrite: Rewrite, count: Size | None) -> bool:
    """Whether the result serves only one attention, with one element for each of its scores."""
    graph, var = rewrite.graph, rewrite.var
    while (call := graph.consumer(var)) is not None:
        if op_name(call) == AttentionComposite.name:
            query, key = map(graph.shape, call.args[:2])
            is_mask = any(var.same_as(x) for x in call.args[3:])
            return bool(is_mask and query and key and volume((*query[:3], key[2])) == count)
        if op_name(call) == "nn.softmax":
            return True
        is_link = op_name(call) in _ELEMENTWISE or view_change(graph, call)
        var = graph.users[var][0]
        if not is_link or _count(rewrite, var) != count:
            return False
    return False


def _gathers(
    rewrite: Rewrite, call: relax.Call, table: relax.Expr, ids: relax.Expr
) -> Iterator[tuple[str, int, bool]]:
    """The operator and the axis that the call amounts to, and whether an index may be negative."""
    name, rank = op_name(call) or "", ids.ty.ndim
    if name != "call_tir":
        if name != "take" or call.attrs.mode == "fast":
            yield name, int(call.attrs.axis or 0) % table.ty.ndim, True
        return

    def take(axis: int, index: list[Any], ids: Any) -> list[Any]:
        return [*index[:axis], ids(*index[axis : axis + rank]), *index[axis + rank :]]

    def elements(axis: int, index: list[Any], ids: Any) -> list[Any]:
        return [*index[:axis], ids(*index), *index[axis + 1 :]]

    for axis in reversed(range(table.ty.ndim)):
        forms: dict[str, Locate] = {}
        if call.ty.ndim == table.ty.ndim + rank - 1:
            forms["take"] = partial(take, axis)
        if call.ty.ndim == table.ty.ndim == rank:
            forms["gather_elements"] = partial(elements, axis)
        for operator, locate in forms.items():
            for wrap in (False, True):
                emit = partial(
                    gather, x=table, indices=ids, shape=shape_of(call), locate=locate, wrap=wrap
                )
                if is_kernel_of(rewrite.blocks.get(), call, emit):
                    yield operator, axis, wrap
