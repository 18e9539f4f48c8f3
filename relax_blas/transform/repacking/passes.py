"""Puts prepared weights in place of the given ones.

A weight in another layout is replaced by the result of a `Preparation`, and so is a scale or a zero
point that would otherwise be computed on each call. What the function computes does not change.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

import tvm
from tvm import relax

from ...ir.queries import bindings_of, op_name
from ..rules import Rewrite, Rules, open_functions, with_blocks
from .planner import RepackingPlan, Replacements, behind_view
from .preparations import Evaluator, Preparation


def with_preparations(
    mod: tvm.IRModule, name: str, weights: Collection[relax.Var]
) -> tuple[tvm.IRModule, list[Preparation]]:
    """The function takes the result of each preparation after its own parameters."""
    plan = RepackingPlan(mod, mod[name], weights)
    mod = _replaced(mod, plan.replacements)
    if preparations := list(plan.preparations.values()):
        results = (each.result for each in preparations)
        mod[name] = with_blocks(mod[name], mod[name].body.blocks, *results)
    return mod, preparations


def repack_on_each_call(mod: tvm.IRModule, name: str, positions: Collection[int]) -> tvm.IRModule:
    """For the parameters at `positions`, whose values may change between calls."""
    weights = [mod[name].params[position] for position in positions]
    return _replaced(mod, RepackingPlan(mod, mod[name], weights, is_inline=True).replacements)


def repack_constants(mod: tvm.IRModule) -> tuple[tvm.IRModule, set[relax.Expr]]:
    """Also gives the constants that then hold codes."""
    evaluator, codes = Evaluator(), set()
    for function in open_functions(mod).values():
        plan = RepackingPlan(mod, function, (), evaluator)
        mod = _replaced(mod, plan.replacements)
        codes |= plan.constant_codes
    return mod, codes


def keep_packed(mod: tvm.IRModule, codes: set[relax.Expr]) -> tvm.IRModule:
    """Keeps TVM from dequantizing them as it compiles: it folds nothing through a view."""
    readers: Replacements = {}
    for function in open_functions(mod).values() if codes else ():
        for binding in bindings_of(function):
            if read := codes.intersection(getattr(binding.value, "args", ())):
                readers[binding.var] = {x: partial(behind_view, x=x) for x in read}
    return _replaced(mod, readers)


def _replaced(mod: tvm.IRModule, replacements: Replacements) -> tvm.IRModule:
    def replace(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
        if not (own := replacements.get(rewrite.var)):
            return None
        arguments = [own[x](rewrite) if x in own else x for x in call.args]
        return relax.Call(call.op, arguments, call.attrs, call.ty_args)

    if not replacements:
        return mod
    rules, functions = Rules(), mod.functions.values()
    bindings = (b for f in functions if isinstance(f, relax.Function) for b in bindings_of(f))
    rules.on(*{op_name(b.value) or "" for b in bindings if b.var in replacements} - {""})(replace)
    return rules.apply(mod, tvm.target.Target("llvm"))
