"""Brings the dynamic quantization of activations to one form, and computes it only once.

The largest magnitude over the last axes becomes `max(abs(x))`. A model that quantizes a tensor for
each of its readers, as for Q, K and V, then shares the codes, so that those GEMMs can merge.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import relax

from ...descriptions.dtypes import is_exact_upcast
from ...ir.queries import dtype_of, is_constant, op_name, shape_of
from ...ir.reductions import extreme
from ...matching.effects import RESHAPES, Aliases, has_in_place_calls
from ...matching.graph import Graph
from ...matching.rows.quantization import rounded_values, source_of_magnitudes, unchanged_source
from ..patterns import either_order, is_real, operand, reduced_axes
from ..routing.rows import is_kernel_of
from ..rules import Rewrite, Rules, open_functions
from .table import CANONICAL

# How many earlier quantizations each is compared with, and how far back from its codes.
_MOST_EARLIER, _MAX_DEPTH = 4, 48
# These never return an argument's memory, or else `Aliases` knows it.
_PURE = {*vars(relax.op.unary), *vars(relax.op.binary), "astype", "where", "max", "min", "take"}
_PURE |= {"call_tir", "memory.view", "broadcast_to", "repeat", "concat", "strided_slice", *RESHAPES}


class _Peak(NamedTuple):
    """`sign * max(s * x for s in signs)` over the last `rank` axes, perhaps with 0 among those."""

    x: relax.Expr
    rank: int
    signs: frozenset[int]
    sign: int


def _reduction(rewrite: Rewrite, call: relax.Expr | None) -> _Peak | None:
    """Relax's `max` or `min`, or the importers' kernel for it."""
    if call is None or op_name(call) not in ("max", "min", "call_tir"):
        return None
    is_kernel = op_name(call) == "call_tir"
    name = str(call.args[0].name_hint)[:3] if is_kernel else op_name(call)
    if name not in ("max", "min") or (is_kernel and not getattr(call.args[1], "fields", ())):
        return None
    if not is_real(call, x := call.args[1][0] if is_kernel else call.args[0]):
        return None
    rank = x.ty.ndim - call.ty.ndim if is_kernel else len(reduced_axes(call))
    axes, sign = list(range(x.ty.ndim - rank, x.ty.ndim)), 1 if name == "max" else -1
    if is_kernel:
        emit = partial(extreme, x=x, axes=axes, largest=sign > 0)
        is_over_rows = rank > 0 and is_kernel_of(rewrite.blocks.get(), call, emit)
    else:
        is_over_rows = reduced_axes(call) == axes
    return _Peak(x, rank, frozenset([sign]), sign) if is_over_rows else None


@CANONICAL.on("call_tir")
def _largest_magnitude(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    (x, *others) = getattr(call.args[1], "fields", None) or [None]
    if x is None or others or source_of_magnitudes(rewrite.graph, x) is None:
        return None
    peak = _reduction(rewrite, call)
    return relax.op.max(x, list(range(-peak.rank, 0))) if peak and peak.sign > 0 else None


def _peak(rewrite: Rewrite, value: relax.Expr, depth: int = 12) -> _Peak | None:
    call = rewrite.graph.value_of(value)
    if call is None or (name := op_name(call)) not in ("astype", "negative", "clip", *RESHAPES):
        return _reduction(rewrite, call)
    if not depth or not (inner := _peak(rewrite, call.args[0], depth - 1)):
        return None
    if name == "negative":
        return inner._replace(sign=-inner.sign)
    if name == "clip":
        bounds = sorted(inner.sign * getattr(x, "value", math.nan) for x in call.args[1:])
        return inner if bounds == [0, math.inf] else None
    source = unchanged_source(rewrite.graph, inner.x)
    return inner if is_exact_upcast(dtype_of(source), dtype_of(call)) else None


def _compared(rewrite: Rewrite, call: relax.Call) -> Iterator[relax.Expr]:
    """The operands of a `maximum`, which the importers spell as a `where` that keeps NaN."""
    if op_name(call) == "maximum":
        yield from call.args
        return
    condition, *values = call.args
    for compared, invalid in either_order(rewrite.graph.call(condition, "logical_or")):
        test = rewrite.graph.call(compared, "greater")
        if test is not None and values[0].same_as(operand(rewrite, invalid, "isnan")):
            yield from values if all(map(relax.Expr.same_as, test.args, values)) else ()


@CANONICAL.on("maximum", "where")
def _larger_extreme(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """`max(-min(x), max(x))`, as in torchao's symmetric integers."""
    values = list(_compared(rewrite, call))
    peaks = [peak for x in values if (peak := _peak(rewrite, x)) and peak.sign > 0]
    if len(peaks) != 2 or not is_real(call) or peaks[0].signs == peaks[1].signs:
        return None
    first, second = peaks
    shapes = {rewrite.graph.shape(x) for x in (call, *values)}
    same = unchanged_source(rewrite.graph, first.x).same_as(
        unchanged_source(rewrite.graph, second.x)
    )
    is_alike = rewrite.graph.shape(first.x) == rewrite.graph.shape(second.x)
    if not (same and is_alike) or first.rank != second.rank or len(shapes) > 1:
        return None
    largest = rewrite.emit(relax.op.max(relax.op.abs(first.x), list(range(-first.rank, 0))))
    return rewrite.cast(rewrite.reshape(largest, shape_of(call)), dtype_of(call))


def without_repeated_quantizations(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """Each binding of a repeated quantization becomes an alias of its twin in the first."""
    twins: dict[relax.Var, relax.Var] = {}
    operators: set[str] = set()
    for function in open_functions(mod).values():
        blocks = [(x, Graph(x.bindings)) for x in function.body.blocks]
        found = [
            (graph, _codes_in(graph)) for x, graph in blocks if isinstance(x, relax.DataflowBlock)
        ]
        if all(len(codes) < 2 for _, codes in found):
            continue
        aliases = Aliases(has_in_place_calls(mod))
        for binding in (each for block, _ in blocks for each in block.bindings):
            aliases.add(binding)
        whole = Graph([each for block, _ in blocks for each in block.bindings], aliases)
        for graph, codes in found:
            twins |= _twins(graph, whole, codes)
        operators.update(str(op_name(whole.values[x])) for x in twins if x in whole.values)
    rules = Rules()
    rules.on(*operators)(lambda rewrite, _call: twins.get(rewrite.var))
    return rules.apply(mod, target) if twins else mod


def _codes_in(graph: Graph) -> list[relax.Var]:
    return [var for var in graph.calls_of("astype", "memory.view") if rounded_values(graph, var)]


def _twins(graph: Graph, whole: Graph, codes: list[relax.Var]) -> dict[relax.Var, relax.Var]:
    """`whole` is the graph of the function, which knows its writes."""
    twins: dict[relax.Var, relax.Var] = {}
    firsts: list[relax.Var] = []
    for var in codes:
        for first in firsts[: -_MOST_EARLIER - 1 : -1]:
            pairs: dict[relax.Var, relax.Var] = {}
            if _is_same(graph, var, first, pairs, _MAX_DEPTH) and _may_merge(graph, whole, pairs):
                twins |= pairs
                break
        else:
            firsts.append(var)
    return twins


def _is_same(
    graph: Graph, x: relax.Expr, y: relax.Expr, pairs: dict[relax.Var, relax.Var], depth: int
) -> bool:
    """Whether `x` is the formula `y` again. `pairs` gets each of its bindings, with its twin."""
    if x.same_as(y) or (x in pairs and pairs[x].same_as(y)):
        return True
    same = partial(_is_same, graph, pairs=pairs, depth=depth - 1)
    if isinstance(x, relax.Tuple) and isinstance(y, relax.Tuple):
        return len(x.fields) == len(y.fields) and all(map(same, x.fields, y.fields))
    if not isinstance(x, relax.Var) or not isinstance(y, relax.Var):
        is_large = is_constant(x) and math.prod(x.value.shape) > 1 << 16
        return not is_large and bool(tvm_ffi.structural_equal(x, y))
    own, other = graph.values.get(x), graph.values.get(y)
    if own is None or other is None or not depth or op_name(own) not in _PURE or x in pairs:
        return False
    if op_name(own) != op_name(other) or graph.position[x] < graph.position[y]:
        return False
    if not tvm_ffi.structural_equal([own.attrs, x.ty], [other.attrs, y.ty]):
        return False
    if len(own.args) != len(other.args) or not all(map(same, own.args, other.args)):
        return False
    pairs[x] = y
    return True


def _may_merge(graph: Graph, whole: Graph, pairs: dict[relax.Var, relax.Var]) -> bool:
    """Nothing may write to what they read or compute, nor may a caller get one tensor twice."""
    for var, twin in pairs.items():
        read = relax.analysis.free_vars(graph.values[var])
        start, end = whole.position[twin], whole.position[var]
        if any(whole.is_overwritten(x, start, end) for x in read) or _escapes(graph, var):
            return False
        if any(whole.is_overwritten(x, 0, len(whole.position)) for x in (var, twin)):
            return False
    return True


def _escapes(graph: Graph, var: relax.Var) -> bool:
    users = ((user, op_name(graph.values.get(user))) for user in graph.users[var])
    return not graph.is_internal(var) or any(
        name is None or (name in (*RESHAPES, "memory.view") and _escapes(graph, user))
        for user, name in users
    )
