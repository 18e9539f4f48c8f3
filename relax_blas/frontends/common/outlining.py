"""Moves a branch or a loop's body into a function of its own."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import tvm
from tvm import relax

from ... import tir
from ...ir.queries import values_read
from .size_checks import checked_bindings

T = TypeVar("T")


def recorded(blocks: relax.BlockBuilder, emit: Callable[[], T]) -> tuple[relax.BindingBlock, T]:
    """The bindings that `emit` makes, which stay out of the current block, and its result."""
    blocks.begin_scope()
    blocks._begin_binding_block()
    try:
        result = emit()
    finally:
        block = blocks._end_block()
        blocks.end_scope()
    return block, result


def outlined(
    blocks: relax.BlockBuilder,
    name: str,
    body: relax.SeqExpr,
    checks: Sequence[Any] = (),
    outer: Collection[tir.Variable] = (),
) -> relax.Call:
    """A call of a new function that makes the `checks` and computes `body`.

    `outer` lists the sizes that are defined outside it, if it has checks. Left inline, TVM's memory
    planner would let code outside a branch use storage that only the branch allocates.
    """
    body, sizes, captured = closure_of(blocks, body, checks, outer)
    parameters = [relax.Var("sizes", relax.ShapeType(sizes)), *captured]
    added = add_function(blocks, name, relax.Function(parameters, body, body.ty))
    return added(relax.ShapeExpr(sizes), *captured)


def closure_of(
    blocks: relax.BlockBuilder,
    body: relax.SeqExpr,
    checks: Sequence[Any],
    outer: Collection[tir.Variable],
) -> tuple[relax.SeqExpr, list[tir.Variable], list[relax.Var]]:
    """The body with its checks and without dead code, and the sizes and values that it reads."""
    live = relax.analysis.remove_all_unused(relax.Function([], body, body.ty)).body
    bindings = checked_bindings(blocks, live, checks, outer)
    checked = relax.SeqExpr([relax.BindingBlock(bindings)], live.body)
    relax.expr._update_type(checked, body.ty)
    captured = values_read(checked)
    shaping = (size for x in captured for size in relax.analysis.tir_vars_in_type(x.ty))
    free = relax.analysis.free_symbolic_vars(relax.Function(captured, checked, body.ty))
    return checked, list(dict.fromkeys([*outer, *shaping, *free])), captured


def add_function(
    blocks: relax.BlockBuilder, name: str, function: relax.Function
) -> relax.GlobalVar:
    """Adds a private copy, which has variables of its own and dataflow blocks."""
    copy = relax.utils.copy_with_new_vars(function.with_attr("relax.force_pure", True))
    # The first pass also makes plain variables of those that were captured from a dataflow block.
    passes = relax.transform.ToNonDataflow(), relax.transform.ConvertToDataflow(min_size=1)
    mod = tvm.transform.Sequential(passes)(tvm.IRModule({name: blocks.normalize(copy)}))
    return blocks.add_func(mod[name], name)
