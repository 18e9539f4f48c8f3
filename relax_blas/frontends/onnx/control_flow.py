"""Places the checks on sizes, and keeps TVM's passes from moving work across them or a branch."""

from collections.abc import Collection, Sequence
from typing import Any

import tvm
from tvm import relax

from ... import tir
from ...ir.queries import values_read
from ..common.size_checks import check_binding, impure_binding, with_blocks, with_checks
from .sizes import SizeCheck


def as_call(
    blocks: relax.BlockBuilder,
    branch: relax.SeqExpr,
    checks: Sequence[SizeCheck],
    outer: Collection[tir.Variable],
) -> relax.Expr:
    """Moves a branch, with its checks, into a function. `outer` are the sizes defined outside it.

    Left inline, TVM's memory planner would let code outside a branch use storage that only the
    branch allocates.
    """
    bindings = _checked_bindings(blocks, branch, checks, outer)
    body = relax.SeqExpr([relax.BindingBlock(bindings)], branch.body)
    tensors, sizes = values_read(branch), list(outer)
    function = relax.Function(
        [relax.Var("sizes", relax.ShapeType(sizes)), *tensors], body, branch.ty
    ).with_attr("relax.force_pure", True)
    name = blocks.add_func(blocks.normalize(relax.utils.copy_with_new_vars(function)), "branch")
    return name(relax.ShapeExpr(sizes), *tensors)


def with_size_checks(
    mod: tvm.IRModule, checks: Collection[SizeCheck], given: Collection[tir.Variable], has_if: bool
) -> tvm.IRModule:
    """Adds the checks to `main`, whose parameters define the `given` sizes.

    It also starts a new dataflow block wherever a size is read from a tensor. Within one block,
    TVM's fusion may move a kernel that needs the size to before that place.
    """
    if has_if or any(isinstance(x, relax.MatchCast) for x in _bindings_of(mod["main"].body)):
        blocks = relax.BlockBuilder(relax.transform.ToNonDataflow()(mod))
        main, later = blocks.get()["main"], [x for x in checks if not _is_decided_by(x, given)]
        bindings = _checked_bindings(blocks, main.body, later, _sizes_given_to(main))
        blocks.update_func(mod.get_global_var("main"), _with_bindings(main, bindings))
        mod = relax.transform.ConvertToDataflow(min_size=1)(_fence_sizes(blocks.get()))
    return with_checks(mod, [x for x in checks if _is_decided_by(x, given)])


def _is_decided_by(check: SizeCheck, defined: Collection[tir.Variable]) -> bool:
    return set(defined).issuperset(tir.symbols_in(check.condition))


def _checked_bindings(
    blocks: relax.BlockBuilder,
    body: relax.SeqExpr,
    checks: Sequence[SizeCheck],
    given: Collection[tir.Variable],
) -> list[relax.Binding]:
    """The body's bindings, with each check at the first place where its sizes are defined.

    A check is dropped if the binding that defined one of its sizes was dead code.
    """
    defined, waiting, result = set(given), list(checks), list[relax.Binding]()

    def add_decided() -> None:
        for check in (x for x in waiting if _is_decided_by(x, defined)):
            result.append(check_binding(blocks, blocks.get_unique_name("check_inner_size"), *check))
        waiting[:] = [x for x in waiting if not _is_decided_by(x, defined)]

    add_decided()
    for binding in _bindings_of(body):
        result.append(binding)
        if isinstance(binding, relax.MatchCast):
            defined.update(relax.analysis.tir_vars_in_type(binding.ty))
            add_decided()
    return result


@relax.transform.function_pass(opt_level=0)
def _fence_sizes(function: relax.Function, _mod: Any, _context: Any) -> relax.Function:
    given, bindings = _sizes_given_to(function), []
    for binding in (before := _bindings_of(function.body)):
        if isinstance(binding, relax.MatchCast):
            if not given.issuperset(relax.analysis.tir_vars_in_type(binding.ty)):
                # This call does nothing, but it is not known to be pure, so it ends the block.
                bindings.append(impure_binding("ffi.Shape", [], relax.ShapeType([])))
        bindings.append(binding)
    return function if len(bindings) == len(before) else _with_bindings(function, bindings)


def _sizes_given_to(function: relax.Function) -> set[tir.Variable]:
    return {n for x in function.params for n in relax.analysis.definable_tir_vars_in_type(x.ty)}


def _bindings_of(body: relax.SeqExpr) -> list[relax.Binding]:
    return [binding for block in body.blocks for binding in block.bindings]


def _with_bindings(function: relax.Function, bindings: list[relax.Binding]) -> relax.Function:
    return relax.BlockBuilder().normalize(with_blocks(function, [relax.BindingBlock(bindings)]))
