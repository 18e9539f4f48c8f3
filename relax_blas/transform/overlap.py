"""Launches TVM's kernels as ours are launched: see src/kernels/sm80/overlap.cuh."""

from typing import Any

from tvm import tirx

from ..host import arch

_PARAMETERS = "tirx.kernel_launch_params"
_OVERLAPS = "tirx.use_programtic_dependent_launch"  # TVM's spelling.


@tirx.transform.prim_func_pass(opt_level=0)
def overlapping_launches(kernel: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
    target = kernel.attrs["target"]
    if target.kind.name != "cuda" or arch.parse(str(target.attrs["arch"]))[0] < 90:
        return kernel
    calls = ("cudaTriggerProgrammaticLaunchCompletion", "cudaGridDependencySynchronize")
    start = [tirx.Evaluate(tirx.call_extern("void", name)) for name in calls]
    overlapping = kernel.with_body(tirx.SeqStmt([*start, kernel.body]))
    # The compiler may move a load through a `__restrict__` pointer to before the wait.
    overlapping = overlapping.without_attr("tirx.noalias")
    return overlapping.with_attr(_PARAMETERS, [*kernel.attrs[_PARAMETERS], _OVERLAPS])
