"""Reads a tensor as `(codes - zero point) * scales + shift`, perhaps of routed experts."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tvm import relax

from ...descriptions.dtypes import BYTES, CODES, E2M1, E8M0, FLOAT, FP8, is_exact_upcast
from ...descriptions.sizes import ONE
from ...ir.queries import dtype_of, is_constant, is_integer, op_name
from ...ops.quantized import fp4_values
from ..graph import Graph
from ..integers import is_within, limits_of, range_of
from ..producers import Factor, Term, along_axis, is_zero, trace
from ..view import Shape, View
from ..view_operators import view_of
from .nibbles import unpacked
from .routing import routed, routes_of

_MAX_DEPTH = 20
# Every float type holds these integers.
_EXACT = (-256, 256)


def read_weight(
    graph: Graph,
    expr: relax.Expr,
    packed: bool = True,
    into_experts: bool = True,
    lone_route: bool = False,
) -> Term | None:
    """`expr` as a weight-only quantized matrix of 4 or 8 bits, or as experts chosen by routes.

    Casts to the dtype of `expr` are looked through, so a kernel may round to that once. Unless
    `packed`, the source of 4-bit codes is the tensor that has one in each element. Unless
    `into_experts`, the experts are read as they stand before their `take`. Unless `lone_route`,
    a `take` of one expert is not looked through, which suits a matmul of any number of rows.
    """
    term = _Reader(graph, dtype_of(expr), packed, into_experts, lone_route).read(expr, _MAX_DEPTH)
    return (
        term if term and (term.dtype in CODES or term.routes) and dtype_of(expr) in FLOAT else None
    )


def read_codes(graph: Graph, expr: relax.Expr) -> Term | None:
    """Integers as int8 or uint8, perhaps less a zero point that is within their dtype."""
    term = _Reader(graph, "", packed=False, is_stored=True).read(expr, _MAX_DEPTH)
    if not term or term.dtype not in BYTES or term.routes or not is_integer(dtype_of(expr)):
        return None
    if term.factors or term.shift or term.constant != 1 or term.origin % 1:
        return None
    if term.zero:
        return term if term.zero.dtype == term.dtype and not term.origin else None
    return term if is_within((int(term.origin),) * 2, limits_of(term.dtype)) else None


@dataclass
class _Reader:
    graph: Graph
    rounded_to: str
    packed: bool = True
    into_experts: bool = True
    lone_route: bool = False
    # A plain reader looks through view operators and exact casts, but not through arithmetic.
    is_plain: bool = False
    # Whether integers keep the dtype in which they are stored, whatever their range.
    is_stored: bool = False

    def read(self, expr: relax.Expr, depth: int) -> Term | None:
        """The term that absorbs the most producers of `expr`."""
        if (shape := self.graph.shape(expr)) is None:
            return None
        if self.packed and not self.is_plain and (nibbles := unpacked(self.graph, expr)):
            return nibbles
        value = self.graph.producer(expr)
        if (
            value is not None
            and depth > 0
            and (term := self._absorb(expr, value, shape, depth - 1))
        ):
            return term.through(expr)
        dtype = dtype_of(expr)
        if not self.packed and not self.is_stored and is_integer(dtype):
            held = range_of(self.graph, expr)
            kinds = ("uint4", "int4", "uint8", "int8")
            dtype = next((kind for kind in kinds if is_within(held, limits_of(kind))), dtype)
        return Term(expr, dtype, View.contiguous(shape))

    def _absorb(self, var: relax.Var, value: relax.Expr, shape: Shape, depth: int) -> Term | None:
        if isinstance(value, relax.Var) or is_constant(value):
            return self.read(value, depth)
        if move := view_of(self.graph, var):
            inner = self.read(move.source, depth)
            moved = inner and inner.viewed(move.change)
            return moved and moved.through(*move.bindings[:-1])
        name = op_name(value)
        if name == "astype":
            return self._cast(value.args[0], dtype_of(var), depth)
        routes = routes_of(self.graph, value)
        if routes and value.args[1].ty.ndim == 1 and (self.lone_route or routes.rows != ONE):
            experts = self.read(value.args[0], depth * self.into_experts)
            return experts and routed(experts, routes)
        if self.is_plain:
            return None
        if name == "take":
            return self._looked_up(var, value, depth)
        if name == "dequantize":
            return self._dequantized(value, depth)
        if name not in ("subtract", "add", "multiply"):
            return None
        for data, other in [value.args, value.args[::-1]][: 1 if name == "subtract" else 2]:
            if self.graph.shape(data) == shape and (term := self.read(data, depth)):
                if term.dtype in CODES and (parameter := self._parameter(other, shape)):
                    result = _applied(term, name, parameter)
                    fits = result and (dtype_of(var) in FLOAT or _holds(dtype_of(var), result))
                    return result if fits else None
            depth //= 2  # This bounds the branching.
        return None

    def _cast(self, x: relax.Expr, dtype: str, depth: int) -> Term | None:
        if not (term := self.read(x, depth)):
            return None
        is_rounding = dtype == self.rounded_to and term.dtype in CODES
        is_exact = _holds(dtype, term) or is_exact_upcast(
            dtype_of(x) if term.is_scaled else term.dtype, dtype
        )
        return term if is_exact or is_rounding else None

    def _looked_up(self, var: relax.Var, call: relax.Call, depth: int) -> Term | None:
        table = call.args[0]
        is_short = is_constant(table) and tuple(table.value.shape) == (16,)
        if is_short and (table.value.numpy().astype(float) == fp4_values()).all():
            codes = self.read(call.args[1], depth)
            if codes and codes.dtype == "uint4" and not codes.is_scaled:
                return replace(codes, dtype=E2M1)
        term = trace(self.graph, var)[0]
        return None if term.source.same_as(var) else term

    def _dequantized(self, call: relax.Call, depth: int) -> Term | None:
        term = self.read(call.args[0], depth)
        for name, given in ("subtract", call.args[2]), ("multiply", call.args[1]):
            if name == "multiply" or not is_zero(given):
                parameter = along_axis(self.graph, call, given)
                term = term and parameter and _applied(term, name, parameter)
        return term

    def _parameter(self, expr: relax.Expr, shape: Shape) -> Factor | None:
        """An FP8 scale may itself have scales. No parameter is rounded."""
        if constant := self.graph.scalar(expr):
            return constant
        term = _Reader(self.graph, "", lone_route=self.lone_route).read(expr, _MAX_DEPTH // 2)
        if not term or term.dtype not in (*FP8, E8M0) or term.is_shifted:
            term = replace(self, rounded_to="", into_experts=True, is_plain=True).read(
                expr, _MAX_DEPTH // 2
            )
        return term and term.viewed(lambda view: view.broadcast(shape))


def _holds(dtype: str, term: Term) -> bool:
    """Whether `dtype` holds every value of an integer term exactly.

    Only the term's dtypes may decide that, since codegen sees no constant's values.
    """
    parts = [term, *filter(None, [term.zero])]
    if term.factors or term.shift or term.constant != 1 or term.origin % 1:
        return False
    if not all("int" in each.dtype for each in parts) or not (dtype in FLOAT or is_integer(dtype)):
        return False
    if dtype in ("float32", "float64", "int64") or (dtype == "int32" and term.dtype in CODES):
        return True  # Only an absurd zero point could overflow these.
    (low, high), (least, most) = (
        limits_of(term.dtype),
        limits_of(term.zero.dtype) if term.zero else (0, 0),
    )
    held = low - most - int(term.origin), high - least - int(term.origin)
    return is_within(held, _EXACT if dtype in FLOAT else limits_of(dtype))


def _applied(term: Term, name: str, parameter: Factor) -> Term | None:
    is_bare = not term.factors and term.constant == 1
    if term.shift:
        return None
    if not isinstance(parameter, Term):
        value, term = parameter[0], term.through(*parameter[1])
        if name == "multiply":
            return replace(term, constant=term.constant * value)
        origin = term.origin + (value if name == "subtract" else -value)
        return replace(term, origin=origin) if is_bare else None
    term, alone = term.through(*parameter.bindings), replace(parameter, factors=(), constant=1.0)
    if name == "multiply":
        factors = (*term.factors, alone, *parameter.factors)
        return replace(term, factors=factors, constant=term.constant * parameter.constant)
    if parameter.is_scaled:
        return None
    if name == "subtract":
        return replace(term, zero=alone) if is_bare and not term.zero else None
    return replace(term, shift=alone) if len(term.factors) == 1 and term.constant == 1 else None
