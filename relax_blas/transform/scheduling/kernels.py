"""What both schedules ask of a kernel, and how they wrap its new body."""

from typing import Any

from tvm import relax, s_tir, tirx


def is_open(function: tirx.PrimFunc) -> bool:
    """False for a kernel that has a schedule, or will be a view."""
    return not (
        "tirx.is_scheduled" in function.attrs or relax.analysis.has_reshape_pattern(function)
    )


def as_root(statement: tirx.Stmt) -> Any:
    return s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", statement))
