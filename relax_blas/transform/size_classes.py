"""Rounds the size of each dynamic allocation up, so that the VM's pool stays bounded.

TVM's default allocator keeps every buffer, and reuses one only for the very same size. It would
grow with each new sequence length. src/core/size_classes.cc has the rounding.
"""

from typing import Any

import tvm
from tvm import relax

from ..ir.queries import op_name


@relax.expr_functor.mutator
class _Rounded(relax.PyExprMutator):
    def visit_call_(self, call: relax.Call) -> relax.Expr:
        if op_name(call) != "vm.alloc_storage" or isinstance(call.args[0], relax.ShapeExpr):
            return call
        size_class = relax.ExternFunc("relax_blas.size_class")
        size = relax.Call(size_class, call.args[:1], ty_args=[relax.ShapeType(ndim=1)])
        return relax.Call(call.op, [self.builder_.emit(size), *call.args[1:]])


@relax.transform.function_pass(opt_level=0)
def with_size_classes(function: relax.Function, _mod: tvm.IRModule, _context: Any) -> Any:
    """For the end of a pipeline, where the shapes that are not constant have been lowered."""
    is_dynamic = any(
        getattr(getattr(binding.value, "op", None), "global_symbol", "") == "vm.builtin.make_shape"
        or isinstance(binding.value, relax.If)
        for block in function.body.blocks
        for binding in block.bindings
    )
    return _Rounded().visit_expr(function) if is_dynamic else function
