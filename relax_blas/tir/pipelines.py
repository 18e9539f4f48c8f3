"""TVM's TIR pipeline, for the builds with an external allocator."""

import itertools
from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call
from tvm.ir.transform import Sequential

from ..host import arch
from .nests import nodes_in

CPU_PIPELINE, GPU_PIPELINE = "relax_blas.cpu", "relax_blas.gpu"
_WORKSPACE = "relax_blas.borrow_workspace"  # In src/core/external_allocator.cc.
_PARAMETERS = "tirx.kernel_launch_params"
_DEPENDENT_LAUNCH = "tirx.use_programtic_dependent_launch"  # TVM's spelling.
_DYNAMIC_SHARED = "tirx.use_dyn_shared_memory"
_START = """
__forceinline__ __device__ void relax_blas_start() {
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
}
"""


@tirx.transform.prim_func_pass(opt_level=0)
def _dependent_launches(kernel: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
    """Programmatic dependent launch, as our own kernels have: see src/kernels/sm80/overlap.cuh."""
    target = kernel.attrs["target"]
    if target.kind.name != "cuda" or arch.parse(str(target.attrs["arch"]))[0] < 90:
        return kernel
    start = tirx.Evaluate(cuda_func_call("relax_blas_start", source_code=_START))
    overlapping = kernel.with_body(tirx.SeqStmt([start, kernel.body]))
    # The compiler may move a load through a `__restrict__` pointer to before the wait.
    overlapping = overlapping.without_attr("tirx.noalias")
    # TVM's runtime wants the tag of dynamic shared memory last.
    tags = sorted(
        [*kernel.attrs[_PARAMETERS], _DEPENDENT_LAUNCH], key=lambda x: x == _DYNAMIC_SHARED
    )
    return overlapping.with_attr(_PARAMETERS, tags)


@tirx.transform.prim_func_pass(opt_level=0)
def _external_workspaces(function: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
    """Redirects the buffers that an operator's host code allocates between its kernels."""
    attributes = nodes_in(function.body, tirx.AttrStmt)
    devices = {x.value.value for x in attributes if x.attr_key == "device_type"}
    if all(device == tvm_ffi.DLDeviceType.kDLCPU for device in devices):
        return function
    slots = itertools.count()

    def redirect(allocation: tirx.AllocBuffer) -> tirx.Stmt:
        buffer = allocation.buffer
        count = tirx.const(tvm_ffi.dtype(buffer.dtype).itemsize, "int64")
        for size in buffer.shape:
            count *= size.astype("int64")
        data = tirx.call_intrin("handle", "tirx.tvm_call_packed", _WORKSPACE, next(slots), count)
        return tirx.DeclBuffer(buffer, data=data)

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.AllocBuffer, redirect)))


@tirx.transform.prim_func_pass(opt_level=0)
def _any_alignment(function: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
    """TVM assumes 64 bytes. A weight that is mapped from a checkpoint is seldom so aligned."""

    def forget(statement: tirx.AttrStmt) -> tirx.Stmt:
        return statement.body if statement.attr_key == "storage_alignment" else statement

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.AttrStmt, forget)))


def _cpu_pipeline() -> tuple[Any, ...]:
    lower, finalize_host, finalize_device = tirx.get_tir_pipeline("default")
    return lower, lambda: Sequential([_any_alignment, finalize_host()]), finalize_device


def _gpu_pipeline() -> tuple[Any, ...]:
    lower, finalize_host, finalize_device = tirx.get_tir_pipeline("default")
    return (
        lower,
        lambda: Sequential([_external_workspaces, finalize_host()]),
        lambda: Sequential([finalize_device(), _dependent_launches]),
    )


tirx.register_tir_pipeline(CPU_PIPELINE, _cpu_pipeline)
tirx.register_tir_pipeline(GPU_PIPELINE, _gpu_pipeline)
