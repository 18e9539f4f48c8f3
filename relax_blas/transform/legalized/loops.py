"""Reads an unscheduled kernel as a list of stages, each of which computes one whole buffer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ...ops.shapes import same_size

Load = tvm.ir.expr.TensorLoad
_REDUCERS = {tirx.Add: "sum", tirx.Max: "max", tirx.Min: "min"}


@dataclass(frozen=True, eq=False)
class Stage:
    """`buffer[axes] = term`, or with a `reducer` that of `term` over the axes `reduced`."""

    nest: tirx.Stmt
    buffer: tirx.Var
    # None stands for an axis of size 1.
    axes: list[tirx.Var | None]
    reduced: list[tirx.Var]
    extents: dict[tirx.Var, Any]
    # None if the stage has no such form, and can only stay a kernel.
    term: Any
    reducer: str | None = None


def loads_in(node: Any) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(node, (Load, found.append))
    return found


def uncast(value: Any) -> Any:
    while isinstance(value, tirx.Cast):
        value = value.value
    return value


def factors_of(term: Any) -> list[Any] | None:
    """The loads of a product of two different ones."""
    if not isinstance(term, tirx.Mul):
        return None
    pair = [uncast(term.a), uncast(term.b)]
    are_loads = all(isinstance(each, Load) for each in pair)
    return pair if are_loads and not tvm_ffi.structural_equal(*pair) else None


def has_contraction(kernel: tirx.PrimFunc) -> bool:
    """Whether it accumulates products of two tensors. It may be scheduled."""
    found = []

    def note(store: tirx.BufferStore) -> None:
        if isinstance(store.value, tirx.Add) and _is_own_element(store.value.a, store):
            found.append(factors_of(store.value.b))

    tvm_ffi.structural_walk(kernel.body, (tirx.BufferStore, note))
    return any(found)


def stages_of(kernel: tirx.PrimFunc) -> list[Stage] | None:
    if "tirx.is_scheduled" in kernel.attrs or not isinstance(kernel.body, s_tir.SBlockRealize):
        return None
    root = kernel.body.block
    body = root.body if root.name_hint == "root" else kernel.body
    nests = body.seq if isinstance(body, tirx.SeqStmt) else [body]
    stages = [stage for stage in map(_stage, nests) if stage]
    is_whole = len({stage.buffer for stage in stages}) == len(nests)
    return stages if is_whole and not root.match_buffers else None


def _is_own_element(value: Any, store: tirx.BufferStore) -> bool:
    return (
        isinstance(value, Load)
        and value.source.same_as(store.buffer)
        and tvm_ffi.structural_equal(value.indices, store.indices)
    )


def _is_zero(index: Any) -> bool:
    return isinstance(index, tirx.IntImm) and index.value == 0


def _stage(nest: tirx.Stmt) -> Stage | None:
    """None unless the nest is plain loops around one block with one store."""
    inner, loops = nest, dict[tirx.Var, Any]()
    while isinstance(inner, tirx.For) and inner.kind == tirx.ForKind.SERIAL and _is_zero(inner.min):
        loops[inner.loop_var], inner = inner.extent, inner.body
    if not isinstance(inner, s_tir.SBlockRealize) or not isinstance(inner.predicate, tirx.IntImm):
        return None
    block, store = inner.block, inner.block.body
    if not isinstance(store, tirx.BufferStore) or block.match_buffers or not inner.predicate.value:
        return None
    extents = {}
    for each, value in zip(block.iter_vars, inner.iter_values, strict=True):
        if not _is_zero(value) and not (isinstance(value, tirx.Var) and value in loops):
            return None
        extents[each.var] = 1 if _is_zero(value) else loops.pop(value)
    axes = [index if isinstance(index, tirx.Var) else None for index in store.indices]
    for axis, index, size in zip(axes, store.indices, store.buffer.shape, strict=True):
        extent = 1 if _is_zero(index) else extents.get(axis)
        if extent is None or not same_size(extent, size):
            return None
    if len({*axes} - {None}) != sum(axis is not None for axis in axes):
        return None
    reduced = [each.var for each in block.iter_vars if each.iter_type != tirx.IterVar.DataPar]
    term, reducer = (store.value, None) if block.init is None else _reduction(block, store)
    reads_itself = term is not None and any(x.source.same_as(store.buffer) for x in loads_in(term))
    is_plain = not reads_itself and all(same_size(extent, 1) for extent in loops.values())
    return Stage(nest, store.buffer, axes, reduced, extents, term if is_plain else None, reducer)


def _reduction(block: s_tir.SBlock, store: tirx.BufferStore) -> tuple[Any, str | None]:
    reducer, dtype = _REDUCERS.get(type(store.value)), str(store.buffer.dtype)
    if not reducer or not _is_own_element(store.value.a, store):
        return None, None
    start = {"sum": lambda x: tirx.const(0, x), "max": tirx.min_value, "min": tirx.max_value}
    starts_empty = isinstance(block.init, tirx.BufferStore) and tvm_ffi.structural_equal(
        block.init.value, start[reducer](dtype)
    )
    return (store.value.b, reducer) if starts_empty else (None, None)
