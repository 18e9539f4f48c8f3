"""Schedules for kernels that are one parallel loop: fusion, a CPU's partitions, and coarsening."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import tvm_ffi
from tvm import relax, s_tir, tirx
from tvm.s_tir import dlight

from .kernels import SCHEDULED, Kernel, is_scheduled, root_block, sequence
from .nests import ParallelLoop, accesses, nests_of, nodes_in, redirect, register
from .statements import Buffer, Statement, grid, local, recorded, unrolled, when
from .values import (
    Value,
    Variable,
    dtype_of,
    intrinsic,
    is_static,
    is_symbol,
    minimum,
    select,
    substitute,
    symbol,
    unflatten,
)

# An axis of this length has a partition for each of a CPU's threads.
_LONG_AXIS = 32


class LoopKernel(NamedTuple):
    """A kernel that is one loop. Its last parameter is its result."""

    kernel: Kernel
    loop: ParallelLoop


def _may_schedule(kernel: Kernel) -> bool:
    """TVM turns a kernel that only reshapes into a view, unless it has been rescheduled."""
    return not (is_scheduled(kernel) or relax.analysis.has_reshape_pattern(kernel))


def _sole_loop(kernel: Kernel) -> ParallelLoop | None:
    nests = nests_of(kernel)
    if not nests or len(nests) > 1 or kernel.body.block.alloc_buffers:
        return None
    loop = nests[0].as_parallel()
    return loop if loop and loop.axes else None


def as_loop_kernel(kernel: Kernel) -> LoopKernel | None:
    """With fresh variables, so that two calls of one kernel can be fused."""
    if not isinstance(kernel.body, s_tir.SBlockRealize) or not _may_schedule(kernel):
        return None
    kernel = s_tir.renew_defs(kernel)
    return LoopKernel(kernel, loop) if (loop := _sole_loop(kernel)) else None


def inlined_loop(kernel: Kernel) -> ParallelLoop | None:
    """The one loop and store that are left of an elementwise kernel once it is inlined."""
    if not _may_schedule(kernel):
        return None
    schedule = s_tir.Schedule(kernel)
    blocks = dlight.normalize_prim_func(schedule)
    if not blocks or not all(block.is_injective() for block in blocks):
        return None
    dlight.try_inline(schedule, blocks)
    loop = _sole_loop(schedule.mod["main"])
    return loop if loop and isinstance(loop.body, tirx.BufferStore) else None


def coarsened(kernel: Kernel, loop: ParallelLoop, threads: int, per_thread: int) -> Kernel:
    """A GPU's schedule of a static `inlined_loop`, in which a thread has several elements."""
    store, count = loop.body, math.prod(map(int, loop.extents))

    def body() -> None:
        with grid(math.ceil(count / (threads * per_thread)), threads) as (block, thread):
            # All loads come first: nvcc must assume that a store may overwrite an operand.
            values = local([per_thread], dtype_of(store.value))
            for is_stored in False, True:
                with unrolled(per_thread) as i:
                    number = (block * per_thread + i) * threads + thread
                    place = unflatten(minimum(number, count - 1), loop.extents)
                    at = dict(zip(loop.axes, place, strict=True))
                    if is_stored:
                        with when(number < count):
                            Buffer(store.buffer)[substitute(store.indices, at)] = values[i]
                    else:
                        values[i] = substitute(store.value, at)

    return kernel.with_body(root_block(recorded(body))).with_attrs(SCHEDULED)


def fused(calls: Sequence[tuple[LoopKernel, Sequence[Hashable]]]) -> tuple[LoopKernel, list[Any]]:
    """One loop for kernels with equal extents, and its operands. A call names its result last.

    Each result but the last stays in a register, so it must be read only where it is written.
    """
    last = calls[-1][0]
    registers: dict[Hashable, Variable] = {}
    given: list[tuple[Variable, Hashable]] = []
    statements = []
    for each, operands in calls:
        if each is not last:
            registers[operands[-1]] = register("value", each.kernel.params[-1].dtype)
            statements.append(tirx.AllocBuffer(registers[operands[-1]]))
        pairs = list(zip(each.kernel.params, operands, strict=True))
        held = {own: registers[x] for own, x in pairs if x in registers}
        kept = [(own, x) for own, x in pairs if own not in held]
        # One substitution for both, because the shapes of the parameters hold sizes too.
        part = tirx.PrimFunc([own for own, _ in kept], _in_registers(each.loop.body, held))
        part = substitute(part, _renamed_for(last.loop, each, held))
        given += zip(part.params, [x for _, x in kept], strict=True)
        statements.append(part.body)
    kernel = tirx.PrimFunc([own for own, _ in given], sequence(statements), attrs=last.kernel.attrs)
    loop = ParallelLoop(last.loop.axes, last.loop.extents, kernel.body, last.loop.steps)
    return LoopKernel(kernel, loop), [x for _, x in given]


def _in_registers(body: Statement, held: dict[Variable, Variable]) -> Statement:
    def rounded(store: Statement) -> Statement:
        is_product = isinstance(store.value, tirx.Mul) and "float" in dtype_of(store.value)
        if not is_product or store.buffer not in set(held.values()):
            return store
        # LLVM would contract the product and a later sum into an FMA, and so skip its rounding.
        same = select(intrinsic("isnan", store.buffer[0]), math.nan, store.buffer[0])
        return tirx.SeqStmt([store, tirx.BufferStore(store.buffer, same, [0])])

    body = redirect(body, lambda buffer, _: (held[buffer], [0]) if buffer in held else None)
    return tvm_ffi.structural_map(body, (tirx.BufferStore, rounded))


def _renamed_for(
    loop: ParallelLoop, part: LoopKernel, held: dict[Variable, Variable]
) -> dict[Variable, Value]:
    """The values in `loop` of a part's counters, and of the sizes that only `held` defined."""
    values = dict(zip(part.loop.axes, loop.axes, strict=True))
    for buffer in held:
        sizes = zip(buffer.shape, loop.extents, strict=True)
        values |= {own: size for own, size in sizes if is_symbol(own)}
    for parameter in part.kernel.params:
        for defined in () if parameter in held else getattr(parameter, "shape", [parameter]):
            values.pop(defined, None)
    return values


def partitioned(whole: LoopKernel) -> Kernel:
    """A CPU's kernel for one partition of an axis. It first takes its number, and their count."""
    loop, part, parts = whole.loop, symbol("part"), symbol("parts")
    last = len(loop.axes) - 1

    # The last axis is kept for vectors, and of two symbols the first is likely a small batch.
    def merit(axis: int) -> tuple[int, int]:
        if not is_static(size := loop.extents[axis]):
            return (_LONG_AXIS - 1, axis) if axis < last else (2, 0)
        return min(size.value, _LONG_AXIS if axis < last else 2), -axis

    def along(axis: int, body: Statement) -> Statement:
        var, ends = loop.axes[axis], [0, loop.extents[axis]]
        if axis == max(range(last + 1), key=merit):
            ends = [loop.extents[axis].astype("int64") * i // parts for i in (part, part + 1)]
        start, end = (relax.prim_value(x, dtype_of(var)).astype(var.ty) for x in ends)
        own = symbol(var.name, dtype_of(var))
        return tirx.For(own, start, end - start, tirx.ForKind.SERIAL, substitute(body, {var: own}))

    body = _by_rows(loop, partial(along, last)) if _reduces_rows(loop) else along(last, loop.body)
    for axis in reversed(range(last)):
        body = along(axis, body)
    parameters = [part, parts, *whole.kernel.params]
    kernel = tirx.PrimFunc(parameters, root_block(_on_the_stack(body)), attrs=whole.kernel.attrs)
    return kernel.without_attr("global_symbol").with_attrs(SCHEDULED)


def _on_the_stack(body: Statement) -> Statement:
    """TVM puts a CPU's "local" buffers on the heap, where LLVM cannot make registers of them."""
    buffers = (allocation.buffer for allocation in nodes_in(body, tirx.AllocBuffer))
    moved = {old: tirx.decl_buffer(old.shape, old.dtype, old.name) for old in buffers}
    return tvm_ffi.structural_map(body, (tirx.Var, lambda var: moved.get(var, var)))


def _reduces_rows(loop: ParallelLoop) -> bool:
    """Whether a reduction reads along the last axis of its result, as a sum of rows does."""
    reads = (x.indices for x in accesses(loop.body) if x.indices and not x.is_store)
    is_along = any(indices[-1].same_as(loop.axes[-1]) for indices in reads)
    return loop.steps > 1 and is_along and isinstance(loop.body, tirx.SeqStmt)


def _by_rows(loop: ParallelLoop, along_row: Callable[[Statement], Statement]) -> Statement:
    """Each step updates a row of the result. An element still takes its terms in their order."""
    allocation, start, steps, result = loop.body.seq
    place = result.buffer, result.indices
    in_result = redirect(
        tirx.SeqStmt([start, steps]), lambda x, _: place if x.same_as(allocation.buffer) else None
    )
    return tvm_ffi.structural_map(in_result, (tirx.BufferStore, along_row))
