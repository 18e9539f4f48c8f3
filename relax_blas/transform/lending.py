"""Builds a module that takes all its memory from its caller, through src/core/lending.cc.

TVM's own pools know nothing of streams or of captured graphs: they would hand a buffer to one
stream while another still reads it, and free one that a graph refers to. They also keep a buffer
of every size that they have ever been asked for.
"""

import itertools
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from .overlap import overlapping_launches

_STORAGE, _WORKSPACE = "relax_blas.borrow_storage", "relax_blas.borrow_workspace"
_CPU_PIPELINE, _GPU_PIPELINE = "relax_blas.lending_cpu", "relax_blas.lending"


@relax.expr_functor.mutator
class _BorrowedStorage(relax.PyExprMutator):
    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        if call.op.same_as(tvm.ir.Op.get("relax.vm.alloc_storage")):
            size, _device, dtype, _scope = call.args
            return relax.Call(relax.ExternFunc(_STORAGE), [size, dtype], ty_args=[call.ty])
        if call.op.same_as(tvm.ir.Op.get("relax.vm.alloc_tensor")):
            storage, offset, shape, dtype, _device = call.args
            view = relax.ExternFunc("runtime.TVMTensorCreateView")
            return relax.Call(view, [storage, shape, dtype, offset], ty_args=[call.ty])
        return call


@relax.transform.function_pass(opt_level=0)
def _borrowed_storage(function: relax.Function, _mod: Any, _context: Any) -> relax.Function:
    return _BorrowedStorage().visit_expr(function)


@tirx.transform.prim_func_pass(opt_level=0)
def _borrowed_workspaces(function: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
    """Redirects the buffers that an operator's host code allocates between its kernels."""
    on_cpu, slots = [], itertools.count()

    def note_device(statement: tirx.AttrStmt) -> None:
        if statement.attr_key == "device_type":
            on_cpu.append(statement.value.value == tvm_ffi.DLDeviceType.kDLCPU)

    def redirect(allocation: tirx.AllocBuffer) -> tirx.Stmt:
        buffer = allocation.buffer
        count = tirx.const(tvm_ffi.dtype(buffer.dtype).itemsize, "int64")
        for size in buffer.shape:
            count *= size.astype("int64")
        data = tirx.call_intrin("handle", "tirx.tvm_call_packed", _WORKSPACE, next(slots), count)
        return tirx.DeclBuffer(buffer, data=data)

    tvm_ffi.structural_walk(function.body, (tirx.AttrStmt, note_device))
    if all(on_cpu):
        return function
    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.AllocBuffer, redirect)))


@tirx.transform.prim_func_pass(opt_level=0)
def _any_alignment(function: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
    """TVM assumes 64 bytes. A weight that is mapped from a checkpoint is seldom so aligned."""

    def forget(statement: tirx.AttrStmt) -> tirx.Stmt:
        return statement.body if statement.attr_key == "storage_alignment" else statement

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.AttrStmt, forget)))


def _cpu_pipeline() -> tuple[Any, ...]:
    lower, finalize_host, finalize_device = tirx.get_tir_pipeline("default")
    return (
        lower,
        lambda: tvm.transform.Sequential([_any_alignment, finalize_host()]),
        finalize_device,
    )


def _gpu_pipeline() -> tuple[Any, ...]:
    lower, finalize_host, finalize_device = tirx.get_tir_pipeline("default")

    def redirect_and_finalize_host() -> tvm.transform.Pass:
        return tvm.transform.Sequential([_borrowed_workspaces, finalize_host()])

    def overlap_and_finalize_device() -> tvm.transform.Pass:
        return tvm.transform.Sequential([finalize_device(), overlapping_launches])

    return lower, redirect_and_finalize_host, overlap_and_finalize_device


tirx.register_tir_pipeline(_CPU_PIPELINE, _cpu_pipeline)
tirx.register_tir_pipeline(_GPU_PIPELINE, _gpu_pipeline)


def compile_borrowing(mod: tvm.IRModule, target: tvm.target.Target, pipeline: Any) -> Any:
    return tvm.compile(
        mod,
        target,
        relax_pipeline=tvm.transform.Sequential([pipeline, _borrowed_storage]),
        tir_pipeline=_CPU_PIPELINE if target.kind.name == "llvm" else _GPU_PIPELINE,
    )
