"""Gives each of a GPU's threads several elements of a large elementwise kernel.

TVM gives it one, so that little is being loaded at a time: a bf16 kernel then reaches a third of
the memory's bandwidth.
"""

import math
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.s_tir import dlight
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from ...ops.builder import OPAQUE
from ...ops.expressions import as_index, dtype_of
from ...ops.shapes import ceil_div, unflattened
from ..lowering.primitives.kernels import SCHEDULED
from ..lowering.routers.stages import Loop, plain_loop, substituted
from .kernels import as_root, is_open

AFTER = "FuseTIR"
# With fewer, every element has a thread at once.
_LEAST_ELEMENTS = 1 << 19
_THREADS, _EACH = 256, 8


def schedule(mod: tvm.IRModule, _target: tvm.target.Target) -> tvm.IRModule:
    for name, function in list(mod.functions_items()):
        if isinstance(function, tirx.PrimFunc):
            mod[name] = _scheduled(function).with_attr("op_pattern", OPAQUE)
    return mod


def is_large(shape: Sequence[Any]) -> bool:
    sizes = [size for size in shape if isinstance(size, int | tirx.IntImm)]
    return len(sizes) == len(shape) and math.prod(map(int, sizes)) >= _LEAST_ELEMENTS


def _inlined_loop(function: tirx.PrimFunc) -> Loop | None:
    if not is_open(function):
        return None
    schedule = s_tir.Schedule(function)
    blocks = dlight.normalize_prim_func(schedule)
    if not blocks or not all(block.is_injective() for block in blocks):
        return None
    dlight.try_inline(schedule, blocks)
    root = schedule.mod["main"].body.block
    return None if root.alloc_buffers else plain_loop(root.body)


def _scheduled(function: tirx.PrimFunc) -> tirx.PrimFunc:
    last = function.params[-1] if function.params else None
    loop = _inlined_loop(function) if is_large(getattr(last, "shape", [None])) else None
    if not loop or not isinstance(store := loop.body, tirx.BufferStore):
        return function
    if not is_large(extents := list(loop.extents)):
        return function
    count = math.prod(map(int, extents))
    with (
        IRBuilder() as statements,
        T.thread_binding(as_index(ceil_div(count, _THREADS * _EACH)), thread="blockIdx.x") as group,
        T.thread_binding(as_index(_THREADS), thread="threadIdx.x") as thread,
    ):
        # All are computed first: for all nvcc knows, a store could overwrite an operand.
        values = T.alloc_local([_EACH], dtype_of(store.value))
        for is_stored in False, True:
            with T.unroll(as_index(_EACH)) as i:
                number = (group * _EACH + i) * _THREADS + thread
                place = unflattened(tirx.min(number, count - 1), extents)
                at = dict(zip(loop.axes, place, strict=True))
                if is_stored:
                    with T.If(number < count), T.Then():
                        T.buffer_store(store.buffer, values[i], substituted(store.indices, at))
                else:
                    T.buffer_store(values, substituted(store.value, at), [i])
    return function.with_body(as_root(statements.get())).with_attrs(SCHEDULED)
