"""Gives each of a GPU's threads several elements of a large elementwise kernel.

TVM gives it one, so that little is being loaded at a time: a bf16 kernel then reaches a third of
the memory's bandwidth. This runs the start of TVM's pipeline, which later finds that done.
"""

import math

import tvm
from tvm import relax, s_tir, tirx
from tvm.relax.backend.cuda import pipeline
from tvm.s_tir import dlight
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from ..ops.builder import OPAQUE
from ..ops.expressions import as_index, dtype_of, has_shape, op_name, shape_of
from ..ops.shapes import ceil_div, unflattened
from .lowering.primitives.kernels import SCHEDULED
from .lowering.routers.stages import plain_loop, substituted
from .rules import open_functions

# With fewer, every element has a thread at once.
_LEAST_ELEMENTS = 1 << 19
_THREADS, _EACH = 256, 8


def schedule_large_kernels(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    if target.kind.name != "cuda" or not any(map(_has_large_result, open_functions(mod).values())):
        return mod
    *fusing, _ = pipeline.legalize_passes(target)
    with target:
        mod = tvm.transform.Sequential([*pipeline.library_dispatch_passes(target), *fusing])(mod)
    for name, function in list(mod.functions_items()):
        if isinstance(function, tirx.PrimFunc):
            mod[name] = _scheduled(function).with_attr("op_pattern", OPAQUE)
    return mod


def _is_large(shape: list[object]) -> bool:
    sizes = [size for size in shape if isinstance(size, int | tirx.IntImm)]
    return len(sizes) == len(shape) and math.prod(map(int, sizes)) >= _LEAST_ELEMENTS


def _has_large_result(function: relax.Function) -> bool:
    bindings = (each for block in function.body.blocks for each in block.bindings)
    calls = (each for each in bindings if op_name(each.value) not in (None, "call_dps_packed"))
    return any(has_shape(each.var) and _is_large([*shape_of(each.var)]) for each in calls)


def _scheduled(function: tirx.PrimFunc) -> tirx.PrimFunc:
    last = function.params[-1] if function.params else None
    if "tirx.is_scheduled" in function.attrs or not _is_large(list(getattr(last, "shape", [None]))):
        return function
    if relax.analysis.has_reshape_pattern(function):  # It will be a view.
        return function
    schedule = s_tir.Schedule(function)
    blocks = dlight.normalize_prim_func(schedule)
    if not blocks or not all(block.is_injective() for block in blocks):
        return function
    dlight.try_inline(schedule, blocks)
    inlined = schedule.mod["main"]
    loop = plain_loop(inlined.body.block.body)
    if not loop or not isinstance(store := loop.body, tirx.BufferStore):
        return function
    if not _is_large(extents := list(loop.extents)):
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
    root = s_tir.SBlock([], [], [], "root", statements.get())
    return inlined.with_body(s_tir.SBlockRealize([], True, root)).with_attrs(SCHEDULED)
