"""Follows a matmul's result through its consumers, one at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tvm import relax

from ...descriptions.activations import ACTIVATIONS
from ...descriptions.dtypes import FLOAT, FP8, is_exact_upcast, largest
from ...descriptions.expressions import INPUT, Expr, constant, load
from ...descriptions.sizes import ZERO, volume
from ...ir import fp8_codes
from ...ir.queries import dtype_of, op_name
from ..graph import Graph
from ..producers import Factor, Term, along_axis, is_zero, trace
from ..view import Shape, View
from ..view_operators import view_change
from .activations import spelled_out_activation

_MAX_OPERATORS = 12


# The ways to read one operand, the one that absorbs the most producers first.
Readings = tuple[Term, ...]


@dataclass(frozen=True)
class Link:
    """One absorbed consumer, which leaves its result in `end`."""

    end: relax.Var
    bindings: tuple[relax.Var, ...]
    # What it computes from the previous link's result.
    function: Expr[Readings] = INPUT
    # Bindings that compute its scalars and scales; others may use them too.
    constants: tuple[relax.Var, ...] = ()

    def then(self, op: str, *others: Expr[Readings]) -> Link:
        return replace(self, function=self.function.then(op, *others))


def follow(graph: Graph, matmul: relax.Var, frame: Shape, accumulator: str) -> list[Link]:
    """The matmul and every consumer that can be absorbed. `frame` is (*batch, M, N)."""
    chain = [Link(matmul, (matmul,))]
    while graph.is_internal(var := chain[-1].end) and graph.users[var]:
        link = _next(graph, var, frame)
        if link is None or any(binding in graph.claimed for binding in link.bindings):
            break
        if dtype_of(link.end) == "float64" != accumulator:
            break
        chain.append(link)
        if sum(len(link.function.spine) for link in chain) >= _MAX_OPERATORS:
            break
    return chain


def keeps_casts(graph: Graph, chain: list[Link]) -> bool:
    """Whether the final rounding is at least as coarse as each cast that the graph asks for."""
    final = dtype_of(chain[-1].end)
    for link in chain:
        for var in link.bindings:
            call = graph.values[var]
            if op_name(call) == "astype" and dtype_of(var) in FLOAT:
                if not any(
                    is_exact_upcast(x, dtype_of(var)) for x in (dtype_of(call.args[0]), final)
                ):
                    return False
    return True


def _next(graph: Graph, var: relax.Var, frame: Shape) -> Link | None:
    users = graph.users[var]
    if len(users) > 1:
        if dtype_of(var) in FLOAT and (found := spelled_out_activation(graph, var)):
            function = INPUT.then(found.name)
            if found.slope != 1:
                there, back = (constant(found.slope**power) for power in (1, -1))
                function = INPUT.then("multiply", there).then(found.name).then("multiply", back)
            return Link(found.end, tuple(found.bindings), function, tuple(found.constants))
        return None
    user = users[0]
    call, shape, before = graph.values.get(user), graph.shape(user), graph.shape(var)
    if call is None or shape is None or before is None or volume(shape) != volume(frame):
        return None
    if ZERO in shape and shape != before:
        return None  # Equal volumes prove nothing about empty tensors.
    if call.same_as(var):
        return Link(user, (user,))
    if change := view_change(graph, call):
        in_order = change(View.contiguous(before)) == View.contiguous(shape)
        return Link(user, (user,)) if in_order else None
    leaves_integers = dtype_of(var) == "int32" and op_name(call) in ("astype", "dequantize")
    if dtype_of(var) not in FLOAT and not leaves_integers:
        return None
    if op_name(call) == "memory.view":
        return _encoded(graph, var)
    if dtype_of(user) not in FLOAT + FP8:
        return None
    return _elementwise(graph, var, user, shape, frame)


def _elementwise(
    graph: Graph, var: relax.Var, user: relax.Var, shape: Shape, frame: Shape
) -> Link | None:
    call = graph.values[user]
    name = (op_name(call) or "").removeprefix("nn.")
    link = Link(user, (user,))
    if name == "astype":
        return link
    if name in ACTIVATIONS:
        return link.then(name)
    if name == "clip":
        low, high = (getattr(bound, "value", math.nan) for bound in call.args[1:])
        bounds = (("max", low, -math.inf), ("min", high, math.inf))
        for op, bound, neutral in bounds:
            if bound != neutral and not math.isfinite(bound):
                return None
            link = link if bound == neutral else link.then(op, constant(bound))
        return link if low <= high else None
    if name in ("quantize", "dequantize") and call.args[0].same_as(var):
        return _quantization(graph, link, frame)
    if name not in ("add", "subtract", "multiply", "divide"):
        return None
    others = [argument for argument in call.args if not argument.same_as(var)]
    if len(others) != 1 or (name in ("subtract", "divide") and not call.args[0].same_as(var)):
        return None
    return _with_operand(graph, link, name, others[0], shape, frame)


def _quantization(graph: Graph, link: Link, frame: Shape) -> Link | None:
    call = graph.values[link.end]
    _, scale, zero_point = call.args
    pairs = [("divide", scale), ("add", zero_point)]
    if op_name(call) == "dequantize":
        pairs = [("subtract", zero_point), ("multiply", scale)]
    for op, parameter in pairs:
        if op in ("divide", "multiply") or not is_zero(parameter):
            if not (longer := _with_factor(link, op, along_axis(graph, call, parameter), frame)):
                return None
            link = longer
    if dtype_of(link.end) == "float32":
        return link
    limit = largest(dtype_of(link.end))  # TVM clips to the output's range.
    return link.then("max", constant(-limit)).then("min", constant(limit))


def _with_operand(
    graph: Graph, link: Link, op: str, operand: relax.Expr, shape: Shape, frame: Shape
) -> Link | None:
    if scalar := graph.scalar(operand):
        return _with_factor(link, op, scalar, frame)
    if op == "multiply" and (split := _with_each_factor(graph, link, operand, shape, frame)):
        return split
    terms = [
        framed
        for term in trace(graph, operand)
        if term.is_aligned
        and not term.is_scaled
        and (spread := term.viewed(lambda view: view.broadcast(shape)))
        and (framed := _framed(spread, frame))
    ]
    return link.then(op, load(tuple(terms))) if terms else None


def _with_each_factor(
    graph: Graph, link: Link, operand: relax.Expr, shape: Shape, frame: Shape
) -> Link | None:
    """mm * (sa * sb) as (mm * sa) * sb, which spares a kernel and perhaps an M x N tensor."""
    product = graph.producer(operand)
    if product is None or op_name(product) != "multiply" or len(link.constants) > 3:
        return None
    split: Link | None = replace(link, constants=(*link.constants, operand))
    for part in product.args:
        part_shape = graph.shape(part)
        if split is None or part_shape is None or volume(part_shape) == volume(frame):
            return None
        split = _with_operand(graph, split, "multiply", part, shape, frame)
    return split


def _framed(term: Term, frame: Shape) -> Term | None:
    framed = term.viewed(lambda view: view.reshape(frame))
    return framed if framed and framed.view.strides() else None


def _with_factor(link: Link, op: str, factor: Factor | None, frame: Shape) -> Link | None:
    if factor is None:
        return None
    if isinstance(factor, Term):
        framed = _framed(factor, frame)
        return link.then(op, load((framed,))) if framed else None
    value, bindings = factor
    if op == "divide":
        if abs(value) < 1e-30:
            return None
        op, value = "multiply", 1 / value
    elif op == "subtract":
        op, value = "add", -value
    return replace(link.then(op, constant(value)), constants=(*link.constants, *bindings))


def _encoded(graph: Graph, var: relax.Var) -> Link | None:
    """`encode_fp8(var)`, whose last call is the next view of the bits as FP8."""
    hole, end = relax.Var("value"), graph.users[var][0]
    for _ in range(_MAX_OPERATORS):
        if dtype_of(end) in FP8:
            found = graph.unify(end, fp8_codes.encode(hole, dtype_of(end)), hole)
            if not found or not found[0].same_as(var):
                return None
            region = set(found[1])
            closed = all(
                graph.is_internal(inner) and region.issuperset(graph.users[inner])
                for inner in region - {end}
            )
            return Link(end, tuple(region)) if closed else None
        if not graph.users[end]:
            break
        end = graph.users[end][0]
    return None
