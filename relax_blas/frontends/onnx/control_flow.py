"""Keeps TVM's passes from moving work out of a branch, or ahead of a size that it needs."""

from collections.abc import Collection, Sequence
from typing import Any

import tvm
from tvm import relax

from ... import tir
from .checks import checked_bindings
from .sizes import Check


def as_call(
    blocks: relax.BlockBuilder,
    branch: relax.SeqExpr,
    checks: Sequence[Check],
    outer: Collection[tir.Variable],
) -> relax.Expr:
    """Moves a branch, with its checks, into a function. `outer` are the sizes defined outside it.

    Left inline, TVM's memory planner would let code outside a branch use storage that only the
    branch allocates.
    """
    bindings = checked_bindings(blocks, _bindings_of(branch), checks, outer)
    body = relax.SeqExpr([relax.BindingBlock(bindings)], branch.body)
    tensors = [x for x in relax.analysis.free_vars(branch) if not tvm.ir.is_prim_expr(x)]
    sizes = list(outer)
    function = relax.Function(
        [relax.Var("sizes", relax.ShapeType(sizes)), *tensors], body, branch.ty
    ).with_attr("relax.force_pure", True)
    name = blocks.add_func(blocks.normalize(relax.utils.copy_with_new_vars(function)), "branch")
    return name(relax.ShapeExpr(sizes), *tensors)


def in_dataflow_blocks(mod: tvm.IRModule, checks: Sequence[Check]) -> tvm.IRModule:
    """Adds the checks to `main`, and starts a new block wherever a size is read from a tensor.

    Within one block, TVM's fusion may move a kernel that needs the size to before that place.
    """
    blocks = relax.BlockBuilder(relax.transform.ToNonDataflow()(mod))
    main = blocks.get()["main"]
    bindings = checked_bindings(blocks, _bindings_of(main.body), checks, _sizes_given_to(main))
    blocks.update_func(mod.get_global_var("main"), _with_bindings(main, bindings))
    return relax.transform.ConvertToDataflow(min_size=1)(_fence_sizes(blocks.get()))


@relax.transform.function_pass(opt_level=0)
def _fence_sizes(function: relax.Function, _mod: Any, _context: Any) -> relax.Function:
    given, bindings = _sizes_given_to(function), []
    for binding in (before := _bindings_of(function.body)):
        if isinstance(binding, relax.MatchCast):
            if not given.issuperset(relax.analysis.tir_vars_in_type(binding.ty)):
                # This call does nothing, but it is not known to be pure, so it ends the block.
                nothing = relax.ShapeType([])
                call = relax.Call(relax.ExternFunc("ffi.Shape"), [], ty_args=[nothing])
                bindings.append(relax.VarBinding(relax.Var("_", nothing), call))
        bindings.append(binding)
    return function if len(bindings) == len(before) else _with_bindings(function, bindings)


def _sizes_given_to(function: relax.Function) -> set[tir.Variable]:
    return {n for x in function.params for n in relax.analysis.definable_tir_vars_in_type(x.ty)}


def _bindings_of(body: relax.SeqExpr) -> list[relax.Binding]:
    return [binding for block in body.blocks for binding in block.bindings]


def _with_bindings(function: relax.Function, bindings: list[relax.Binding]) -> relax.Function:
    body = relax.SeqExpr([relax.BindingBlock(bindings)], function.body.body)
    result = relax.Function(function.params, body, function.ret_ty, attrs=function.attrs)
    return relax.BlockBuilder().normalize(result.with_attr("relax.force_pure", True))
