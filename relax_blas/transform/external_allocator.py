"""Builds a module whose memory all comes from its caller: see src/core/external_allocator.cc.

TVM's own pools know nothing of streams or of captured graphs: they would hand a buffer to one
stream while another still reads it, and free one that a graph refers to. They also keep a buffer
of every size that they have ever been asked for.
"""

from typing import Any

import tvm
from tvm import relax

from ..tir.pipelines import CPU_PIPELINE, GPU_PIPELINE

_STORAGE = "relax_blas.borrow_storage"


@relax.expr_functor.mutator
class _ExternalStorage(relax.PyExprMutator):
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
def _external_storage(function: relax.Function, _mod: Any, _context: Any) -> relax.Function:
    return _ExternalStorage().visit_expr(function)


def compile_with_external_allocator(
    mod: tvm.IRModule, target: tvm.target.Target, pipeline: Any
) -> Any:
    return tvm.compile(
        mod,
        target,
        relax_pipeline=tvm.transform.Sequential([pipeline, _external_storage]),
        tir_pipeline=CPU_PIPELINE if target.kind.name == "llvm" else GPU_PIPELINE,
    )
