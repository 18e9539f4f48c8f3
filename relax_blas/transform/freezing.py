"""Moves what `main` computes from frozen weights alone into a function that is called once.

It runs after offloading, so it also catches what the passes add: repacked quantized weights, folded
batch norms, filters converted to channels last, and the CPU's panels.
"""

import math
from collections.abc import Sequence

import tvm
from tvm import relax

from ..descriptions.dtypes import itemsize
from ..ir.queries import bindings_of, dtype_of, has_shape, op_name, shape_of, values_read
from ..matching.effects import RESHAPES, Aliases, may_write
from ..matching.functions import extract
from ..matching.graph import Graph
from .rules import with_blocks

# It takes the frozen parameters, and returns what `main` takes after its own.
PREPARE = "prepare"
_FROZEN = "relax_blas.frozen"
# A result up to this size is kept even if it is larger than its weights.
_SMALL_BYTES = 1 << 16


def with_frozen(mod: tvm.IRModule, positions: Sequence[int]) -> tvm.IRModule:
    """Marks the parameters of `main` whose values will not change."""
    mod["main"] = mod["main"].with_attr(_FROZEN, list(positions))
    return mod


def frozen_weights(mod: tvm.IRModule) -> set[relax.Var]:
    """The frozen parameters of `main`, and what it computes from them that is no larger."""
    if "main" not in mod or _FROZEN not in mod["main"].attrs:
        return set()
    weights = _weights(mod["main"])
    derived = _sources(mod["main"], weights).items()
    return {
        *weights,
        *(x for x, own in derived if has_shape(x) and _bytes(x) <= sum(map(_bytes, own))),
    }


def _weights(main: relax.Function) -> list[relax.Var]:
    return [main.params[int(position)] for position in main.attrs[_FROZEN]]


def hoist_frozen(mod: tvm.IRModule) -> tvm.IRModule:
    if "main" not in mod or _FROZEN not in mod["main"].attrs:
        return mod
    main = mod["main"]
    weights, graph = _weights(main), Graph(bindings_of(main))
    sources = _sources(main, weights)
    results, staying = _split(main, graph, sources)
    if not results:
        return mod

    needed, pending = set[relax.Var](), list(results)
    while pending:
        if (var := pending.pop()) in sources and var not in needed:
            needed.add(var)
            pending += values_read(graph.values[var])
    prepare = extract(graph, needed, weights, results)
    prepared = {var: relax.Var(f"{var.name}.prepared", var.ty) for var in results}
    blocks = [
        type(block)(
            [
                relax.VarBinding(each.var, prepared[each.var]) if each.var in prepared else each
                for each in block.bindings
                if each.var not in sources or each.var in prepared or each.var in staying
            ]
        )
        for block in main.body.blocks
    ]
    mod = mod.clone()
    mod["main"] = with_blocks(main, blocks, *prepared.values())
    mod[PREPARE] = prepare.with_attr("global_symbol", PREPARE)
    return mod


def _sources(main: relax.Function, weights: list[relax.Var]) -> dict[relax.Var, set[relax.Var]]:
    """Each variable that is computed from constants and weights alone, with those weights."""
    found = {weight: {weight} for weight in weights}
    for block in (each for each in main.body.blocks if isinstance(each, relax.DataflowBlock)):
        for binding in (each for each in block.bindings if isinstance(each, relax.VarBinding)):
            value, read = binding.value, relax.analysis.free_vars(binding.value)
            is_fixed = not may_write(value) and not relax.analysis.free_symbolic_vars(value)
            if is_fixed and all(var in found for var in read):
                found[binding.var] = set().union(*(found[var] for var in read))
    return {var: own for var, own in found.items() if var not in set(weights)}


def _split(
    main: relax.Function, graph: Graph, sources: dict[relax.Var, set[relax.Var]]
) -> tuple[list[relax.Var], set[relax.Var]]:
    """Among `sources`, the results of `prepare`, and the variables that `main` still computes."""
    aliases = Aliases()
    for binding in bindings_of(main):
        aliases.add(binding)
    written = {group for value in graph.values.values() for group in aliases.overwritten_by(value)}

    def is_worth_keeping(var: relax.Var) -> bool:
        value = graph.values[var]
        is_view = isinstance(value, relax.Var) or op_name(value) in (*RESHAPES, "memory.view")
        if is_view or not sources[var] or not has_shape(var) or aliases.group(var) in written:
            return False
        # A broadcast or a dequantized weight would take more memory than the model does.
        # A packed one has some padding.
        return _bytes(var) <= max(sum(map(_bytes, sources[var])) * 4 // 3, _SMALL_BYTES)

    results, staying = list[relax.Var](), set[relax.Var]()
    returned = set(values_read(main.body.body))
    for var in reversed(sources):
        is_read = var in returned or any(x in staying or x not in sources for x in graph.users[var])
        if is_read and is_worth_keeping(var):
            results.append(var)
        elif is_read:
            staying.add(var)
    return results, staying


def _bytes(x: relax.Var) -> int:
    return math.prod(shape_of(x)) * itemsize(dtype_of(x))
