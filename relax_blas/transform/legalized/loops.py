"""Reads an unscheduled kernel as a list of stages, each of which computes one whole buffer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import tvm_ffi

from ... import tir
from ...ir.shapes import same_size

_REDUCERS = {"add": "sum", "maximum": "max", "minimum": "min"}


@dataclass(frozen=True, eq=False)
class Stage:
    """`buffer[axes] = term`, or with a `reducer` that of `term` over the axes `reduced`."""

    nest: tir.Statement
    buffer: tir.Variable
    # None stands for an axis of size 1.
    axes: list[tir.Variable | None]
    reduced: list[tir.Variable]
    extents: dict[tir.Variable, Any]
    # None if the stage has no such form, and can only stay a kernel.
    term: Any
    reducer: str | None = None


def _uncast(value: tir.Value) -> tir.Value:
    return _uncast(value.value) if tir.kind_of(value) == "cast" else value


def factors_of(term: tir.Value) -> list[tir.Value] | None:
    """The two loads of a product of two different loads."""
    if tir.kind_of(term) != "multiply":
        return None
    pair = [_uncast(term.a), _uncast(term.b)]
    are_loads = all(tir.kind_of(each) == "load" for each in pair)
    return pair if are_loads and not tvm_ffi.structural_equal(*pair) else None


def has_contraction(kernel: tir.Kernel) -> bool:
    """Whether it accumulates products of two tensors. It may be scheduled."""
    stores = tir.stores_in(kernel.body)
    return any(_reducer_of(store) == "sum" and factors_of(store.value.b) for store in stores)


def stages_of(kernel: tir.Kernel) -> list[Stage] | None:
    nests = tir.nests_of(kernel) or []
    stages = [stage for stage in map(_stage, nests) if stage]
    return stages if len({stage.buffer for stage in stages}) == len(nests) else None


def _reducer_of(store: tir.Statement) -> str | None:
    """The reducer of a store such as `x[i] = x[i] + term`."""
    reducer = _REDUCERS.get(tir.kind_of(store.value) or "")
    if not reducer or tir.kind_of(old := store.value.a) != "load":
        return None
    is_same_index = tvm_ffi.structural_equal(old.indices, store.indices)
    return reducer if old.source.same_as(store.buffer) and is_same_index else None


def _stage(nest: tir.Nest) -> Stage | None:
    """None unless the nest has one store, which writes each element of its buffer."""
    if tir.kind_of(store := nest.step) != "store":
        return None
    axes = [index if tir.is_symbol(index) else None for index in store.indices]
    for axis, index, size in zip(axes, store.indices, store.buffer.shape, strict=True):
        extent = 1 if tir.is_static(index) and index.value == 0 else nest.extents.get(axis)
        if extent is None or not same_size(extent, size):
            return None
    if len({*axes} - {None}) != sum(axis is not None for axis in axes):
        return None
    term, reducer = (store.value, None) if nest.init is None else _reduction(nest.init, store)
    if term is not None and any(x.source.same_as(store.buffer) for x in tir.loads_in(term)):
        term = None
    return Stage(nest.statement, store.buffer, axes, nest.reduced, nest.extents, term, reducer)


def _reduction(init: tir.Statement, store: tir.Statement) -> tuple[tir.Value, str | None]:
    """The term and the reducer, if the reduction starts from that reducer's identity."""
    reducer, dtype = _reducer_of(store), str(store.buffer.dtype)
    if not reducer or tir.kind_of(init) != "store":
        return None, None
    start = tir.const(0, dtype) if reducer == "sum" else tir.limit(dtype, highest=reducer == "min")
    return (store.value.b, reducer) if tvm_ffi.structural_equal(init.value, start) else (None, None)
