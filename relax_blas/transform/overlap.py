"""Launches TVM's kernels as ours are launched: see src/kernels/sm80/overlap.cuh."""

from typing import Any

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from ..host import arch

_PARAMETERS = "tirx.kernel_launch_params"
_OVERLAPS = "tirx.use_programtic_dependent_launch"  # TVM's spelling.
_START = """
__forceinline__ __device__ void relax_blas_start() {
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
}
"""


@tirx.transform.prim_func_pass(opt_level=0)
def overlapping_launches(kernel: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
    target = kernel.attrs["target"]
    if target.kind.name != "cuda" or arch.parse(str(target.attrs["arch"]))[0] < 90:
        return kernel
    start = tirx.Evaluate(cuda_func_call("relax_blas_start", source_code=_START))
    overlapping = kernel.with_body(tirx.SeqStmt([start, kernel.body]))
    # The compiler may move a load through a `__restrict__` pointer to before the wait.
    overlapping = overlapping.without_attr("tirx.noalias")
    return overlapping.with_attr(_PARAMETERS, [*kernel.attrs[_PARAMETERS], _OVERLAPS])
