"""Places the checks on sizes, and keeps TVM's passes from moving work across them or a branch."""

from collections.abc import Collection
from typing import Any

import tvm
from tvm import relax

from ... import tir
from ..common.size_checks import (
    checked_bindings,
    fence,
    is_decided_by,
    with_blocks,
    with_checks,
)
from .sizes import SizeCheck


def with_size_checks(
    mod: tvm.IRModule, checks: Collection[SizeCheck], given: Collection[tir.Variable], has_if: bool
) -> tvm.IRModule:
    """Adds the checks to `main`, whose parameters define the `given` sizes.

    It also starts a new dataflow block wherever a size is read from a tensor. Within one block,
    TVM's fusion may move a kernel that needs the size to before that place.
    """
    if has_if or any(isinstance(x, relax.MatchCast) for x in _bindings_of(mod["main"].body)):
        blocks = relax.BlockBuilder(relax.transform.ToNonDataflow()(mod))
        main, later = blocks.get()["main"], [x for x in checks if not is_decided_by(x, given)]
        bindings = checked_bindings(blocks, main.body, later, _sizes_given_to(main))
        blocks.update_func(mod.get_global_var("main"), _with_bindings(main, bindings))
        mod = relax.transform.ConvertToDataflow(min_size=1)(_fence_sizes(blocks.get()))
    return with_checks(mod, [x for x in checks if is_decided_by(x, given)])


@relax.transform.function_pass(opt_level=0)
def _fence_sizes(function: relax.Function, _mod: Any, _context: Any) -> relax.Function:
    given, bindings = _sizes_given_to(function), []
    for binding in (before := _bindings_of(function.body)):
        if isinstance(binding, relax.MatchCast):
            if not given.issuperset(relax.analysis.tir_vars_in_type(binding.ty)):
                bindings.append(fence())
        bindings.append(binding)
    return function if len(bindings) == len(before) else _with_bindings(function, bindings)


def _sizes_given_to(function: relax.Function) -> set[tir.Variable]:
    return {n for x in function.params for n in relax.analysis.definable_tir_vars_in_type(x.ty)}


def _bindings_of(body: relax.SeqExpr) -> list[relax.Binding]:
    return [binding for block in body.blocks for binding in block.bindings]


def _with_bindings(function: relax.Function, bindings: list[relax.Binding]) -> relax.Function:
    return relax.BlockBuilder().normalize(with_blocks(function, [relax.BindingBlock(bindings)]))
