"""Packs the constant weights of the CPU's GEMMs and convolutions, in place of the given ones.

A BYOC function's body keeps the plain weight, from which codegen recovers its description. So the
function is only marked here, and its calls get the packed constants after `RunCodegen`.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cache

import numpy as np
import tvm
from tvm import relax

from ..descriptions.panels import Panels, packable
from ..descriptions.signature import Description
from ..ir.queries import is_constant
from .codegen import PACKED
from .rules import Rewrite, Rules, open_functions

Layouts = dict[int, tuple[Panels, ...]]


def mark_packed(
    mod: tvm.IRModule, descriptions: Mapping[str, Description]
) -> tuple[tvm.IRModule, dict[str, Layouts]]:
    """Marks the arguments to pack in these functions, and also returns them by function.

    A constant that anything reads in another way, such as a tied embedding, stays as it is. It is
    then packed on each call, a little at a time, and so is never held twice.
    """
    wanted = {name: packable(each) for name, each in descriptions.items()}
    if not any(wanted.values()):
        return mod, {}
    reads: Counter[int] = Counter()
    given = defaultdict[tuple[str, int], list[relax.Expr]](list)
    for function in open_functions(mod).values():
        for value in _values(function):
            reads.update(map(_address, filter(is_constant, _operands(value))))
            name = getattr(getattr(value, "op", None), "name_hint", "")
            for position in wanted.get(name, ()):
                given[name, position].append(value.args[position])
    given = defaultdict(list, {key: xs for key, xs in given.items() if all(map(is_constant, xs))})
    packed_reads = Counter(
        (_address(x), wanted[name][position]) for (name, position), xs in given.items() for x in xs
    )
    chosen = defaultdict[str, Layouts](dict)
    for (name, position), constants in given.items():
        panels = wanted[name][position]
        if all(packed_reads[_address(x), panels] == reads[_address(x)] for x in constants):
            chosen[name][position] = panels
    mod = mod.clone()
    for name, layouts in chosen.items():
        mod[name] = mod[name].with_attr(PACKED, list(layouts))
    return mod, chosen


def pass_packed(mod: tvm.IRModule, layouts: Mapping[str, Layouts]) -> tvm.IRModule:
    """Replaces the constants in the calls that `RunCodegen` has made of marked functions."""
    rules, constants = Rules(), dict[int, relax.Expr]()

    @cache
    def packed(address: int, panels: tuple[Panels, ...]) -> relax.Expr:
        weight = np.from_dlpack(constants[address].value)
        return relax.const(np.concatenate([each.pack(weight) for each in panels]), panels[0].dtype)

    @rules.on("call_dps_packed")
    def replace(_rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
        if not (own := layouts.get(getattr(call.args[0], "global_symbol", ""))):
            return None
        arguments = list(call.args[1].fields)
        for position, panels in own.items():
            constants[address := _address(arguments[position])] = arguments[position]
            arguments[position] = packed(address, panels)
        return relax.Call(call.op, [call.args[0], relax.Tuple(arguments)], call.attrs, call.ty_args)

    return rules.apply(mod, tvm.target.Target("llvm")) if layouts else mod


def _address(constant: relax.Expr) -> int:
    return int(constant.value.data_ptr())


def _values(expr: relax.Expr) -> Iterator[relax.Expr]:
    """The values of all bindings, those in branches and local functions too."""
    if isinstance(expr, relax.Function):
        yield from _values(expr.body)
    elif isinstance(expr, relax.If):
        yield from (*_values(expr.true_branch), *_values(expr.false_branch))
    elif isinstance(expr, relax.SeqExpr):
        for value in (*(x.value for block in expr.blocks for x in block.bindings), expr.body):
            yield from _values(value)
    else:
        yield expr


def _operands(value: relax.Expr) -> Iterator[relax.Expr]:
    if isinstance(value, relax.Call | relax.Tuple):
        for each in value.args if isinstance(value, relax.Call) else value.fields:
            yield from _operands(each)
    else:
        yield value
