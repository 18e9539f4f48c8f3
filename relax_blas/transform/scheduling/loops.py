"""Reads a fused kernel as one loop."""

from typing import Any

from tvm import relax, s_tir, tirx
from tvm.s_tir import dlight

from ..lowering.routers.stages import Loop, plain_loop


def single_loop(function: tirx.PrimFunc, *, may_reduce: bool = False) -> Loop | None:
    """With its stages inlined. None too for a kernel that has a schedule, or will be a view."""
    if "tirx.is_scheduled" in function.attrs or relax.analysis.has_reshape_pattern(function):
        return None
    schedule = s_tir.Schedule(function)
    blocks = dlight.normalize_prim_func(schedule)
    if not blocks or not (may_reduce or all(block.is_injective() for block in blocks)):
        return None
    dlight.try_inline(schedule, blocks)
    root = schedule.mod["main"].body.block
    return None if root.alloc_buffers else plain_loop(root.body)


def as_root(statement: tirx.Stmt) -> Any:
    return s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", statement))
