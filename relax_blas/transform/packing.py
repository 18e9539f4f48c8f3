"""Packs the constant and frozen weights of the CPU's GEMMs and convolutions.

A BYOC function's body keeps the plain weight, from which codegen recovers its description. So the
function is only marked here, and its calls get the packed weights after `RunCodegen`. A frozen one
is packed by a kernel, which `hoist_frozen` then moves out of `main`.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
import tvm
from tvm import relax

from .. import tir
from ..descriptions.panels import Panels, has_reduced_range, packable
from ..descriptions.signature import Description
from ..ir.queries import dtype_of, is_constant, shape_of
from .codegen import PACKED, REDUCED_RANGE
from .freezing import frozen_weights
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
    frozen, chosen = frozen_weights(mod), defaultdict[str, Layouts](dict)
    for (name, position), weights in given.items():
        panels = wanted[name][position]
        if all(x in frozen and dtype_of(x) == panels[0].dtype for x in weights):
            chosen[name][position] = panels
    given = defaultdict(list, {key: xs for key, xs in given.items() if all(map(is_constant, xs))})
    packed_reads = Counter(
        (_address(x), wanted[name][position]) for (name, position), xs in given.items() for x in xs
    )
    for (name, position), constants in given.items():
        panels = wanted[name][position]
        if all(packed_reads[_address(x), panels] == reads[_address(x)] for x in constants):
            chosen[name][position] = panels
    mod = mod.clone()
    for name, layouts in chosen.items():
        own = {i: given[name, i] for i in layouts}
        reduced = [i for i, xs in own.items() if xs and all(map(_has_reduced_range, xs))]
        mod[name] = mod[name].with_attr({PACKED: list(layouts), REDUCED_RANGE: reduced})
    return mod, chosen


def pass_packed(mod: tvm.IRModule, layouts: Mapping[str, Layouts]) -> tvm.IRModule:
    """Replaces the weights in the calls that `RunCodegen` has made of marked functions."""
    rules, constants = Rules(), dict[int, relax.Expr]()

    @cache
    def packed(address: int, panels: tuple[Panels, ...]) -> relax.Expr:
        weight = np.from_dlpack(constants[address].value)
        return relax.const(np.concatenate([each.pack(weight) for each in panels]), panels[0].dtype)

    @rules.on("call_dps_packed")
    def replace(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
        if not (own := layouts.get(getattr(call.args[0], "global_symbol", ""))):
            return None
        arguments = list(call.args[1].fields)
        for position, panels in own.items():
            if is_constant(weight := arguments[position]):
                constants[_address(weight)] = weight
                arguments[position] = packed(_address(weight), panels)
            else:
                parts = [_packing(rewrite, weight, each) for each in panels]
                arguments[position] = (
                    rewrite.emit(relax.op.concat(parts)) if parts[1:] else parts[0]
                )
        return relax.Call(call.op, [call.args[0], relax.Tuple(arguments)], call.attrs, call.ty_args)

    return rules.apply(mod, tvm.target.Target("llvm")) if layouts else mod


def _packing(rewrite: Rewrite, weight: relax.Expr, panels: Panels) -> relax.Expr:
    """`Panels.pack` as a kernel."""
    (groups, count, width, _, lines, word), taps = panels.padded_shape, panels.shape[2:-1]

    def element(index: list[Any], flat: tir.Tensor) -> Any:
        group, panel, *tap, line, column, part = index
        at = [group, panel * width + column, *tap, line * word + part]
        place = sum(i * stride for i, stride in zip(at, panels.strides, strict=True))
        return tir.if_then_else(tir.in_bounds(at, panels.shape), flat(place + panels.offset), 0)

    flat = rewrite.reshape(weight, [math.prod(shape_of(weight))])
    packed = rewrite.compute("panels", [groups, count, *taps, lines, width, word], element, flat)
    return rewrite.reshape(packed, [panels.size])


def _has_reduced_range(constant: relax.Expr) -> bool:
    return has_reduced_range(np.from_dlpack(constant.value))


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
