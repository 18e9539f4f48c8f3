"""Looks through the views, upcasts and dequantization that produce an operand."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tvm import relax

from ..descriptions.dtypes import E8M0, FP8, is_exact_upcast, itemsize
from ..descriptions.sizes import ZERO, Size
from ..ir import fp8_codes
from ..ir.queries import dtype_of, is_constant, op_name
from .graph import Graph
from .view import Shape, View
from .view_operators import view_of

# Bounds the search. The longest chain in real models is that of an MXFP8 operand.
_MAX_DEPTH = 14


@dataclass(frozen=True)
class Routes:
    """The tensor of expert indices in a mixture of experts, with one index for each row."""

    source: relax.Expr
    rows: Size
    experts: int
    bindings: tuple[relax.Var, ...] = field(compare=False)


@dataclass(frozen=True, eq=False)
class Term:
    """A tensor, as a view of `source` read as `dtype`, times `factors` and `constant`.

    A quantized weight is `(codes - origin - zero) * factors * constant + shift`. `bindings` are the
    operators that this reads through.
    """

    source: relax.Expr
    dtype: str
    view: View
    factors: tuple[Term, ...] = ()
    constant: float = 1.0
    bindings: tuple[relax.Var, ...] = ()
    origin: float = 0.0
    zero: Term | None = None
    shift: Term | None = None
    routes: Routes | None = None

    @property
    def is_shifted(self) -> bool:
        return bool(self.origin or self.zero or self.shift)

    @property
    def is_scaled(self) -> bool:
        return bool(self.factors) or self.constant != 1.0 or self.is_shifted

    @property
    def parameters(self) -> tuple[Term, ...]:
        return (*self.factors, *filter(None, (self.zero, self.shift)))

    @property
    def is_aligned(self) -> bool:
        """Whether it starts a multiple of 16 bytes into its source, as the GPU libraries need."""
        offset = self.view.offset
        return offset == ZERO or (offset * Size(itemsize(self.dtype))).multiple_of(16)

    def viewed(self, change: Callable[[View], View | None]) -> Term | None:
        if (view := change(self.view)) is None:
            return None
        if not (parameters := self.parameters):
            return replace(self, view=view)
        viewed = {each: new for each in parameters if (new := each.viewed(change))}
        if len(viewed) != len(set(parameters)):
            return None
        zero, shift = (each and viewed[each] for each in (self.zero, self.shift))
        factors = tuple(viewed[factor] for factor in self.factors)
        return replace(self, view=view, factors=factors, zero=zero, shift=shift)

    def through(self, *bindings: relax.Var) -> Term:
        return replace(self, bindings=self.bindings + bindings)


def trace(graph: Graph, expr: relax.Expr, depth: int = _MAX_DEPTH) -> list[Term]:
    """Every way to read `expr`, from the one that absorbs most to `expr` as it stands."""
    shape = graph.shape(expr)
    if shape is None:
        return []
    value = graph.producer(expr)
    deeper = [] if value is None or depth == 0 else _absorb(graph, expr, value, shape, depth - 1)
    own = Term(expr, dtype_of(expr), View.contiguous(shape))
    return [*(term.through(expr) for term in deeper), own]


def _absorb(
    graph: Graph, var: relax.Var, value: relax.Expr, shape: Shape, depth: int
) -> list[Term]:
    if isinstance(value, relax.Var) or is_constant(value):
        return trace(graph, value, depth)
    name = op_name(value)
    if step := view_of(graph, var):
        terms = (term.viewed(step.change) for term in trace(graph, step.source, depth))
        return [term.through(*step.bindings[:-1]) for term in terms if term]
    if name == "astype" and is_exact_upcast(dtype_of(value.args[0]), dtype_of(var)):
        return trace(graph, value.args[0], depth)
    if name == "take":
        return _decoded(graph, var, depth)
    if name == "dequantize":
        data = trace(graph, value.args[0], depth)
        scale = along_axis(graph, value, value.args[1]) if is_zero(value.args[2]) else None
        return _scaled(data, scale) if scale else []
    if name == "multiply":
        # The factors of a product are short chains; halving the depth bounds the branching.
        for data, scale in (value.args, value.args[::-1]):
            if graph.shape(data) == shape:
                narrow = [t for t in trace(graph, data, depth // 2) if t.dtype != dtype_of(var)]
                if narrow:
                    readings = _factors(graph, scale, shape, depth)
                    return [term for reading in readings for term in _scaled(narrow, reading)]
    return []


def _decoded(graph: Graph, var: relax.Var, depth: int) -> list[Term]:
    """The FP8 tensor, if `var` upcasts one by the table lookup of `decode_fp8`."""
    hole = relax.Var("codes")
    for dtype in (*FP8, E8M0):
        if found := graph.unify(var, fp8_codes.lookup(hole, dtype), hole):
            codes, bindings = found
            bits = graph.unify(codes, fp8_codes.reinterpret(hole, "uint8"), hole)
            if bits and dtype_of(bits[0]) == dtype:
                codes, bindings = bits[0], bindings + bits[1]
            if dtype_of(codes) in (dtype, "uint8"):
                terms = [t for t in trace(graph, codes, depth) if t.dtype == dtype_of(codes)]
                return [replace(term, dtype=dtype).through(*bindings) for term in terms]
    return []


# A constant with the bindings that compute it, or a tensor.
Factor = tuple[float, list[relax.Var]] | Term


def _factors(graph: Graph, expr: relax.Expr, shape: Shape, depth: int) -> list[Factor]:
    """The readings of `expr` broadcast to `shape`."""
    if constant := graph.scalar(expr):
        return [constant]
    terms = [term for term in trace(graph, expr, depth) if term.is_aligned and not term.is_scaled]
    return [spread for t in terms if (spread := t.viewed(lambda view: view.broadcast(shape)))]


def is_zero(expr: relax.Expr) -> bool:
    return is_constant(expr) and not expr.value.numpy().any()


def along_axis(graph: Graph, call: relax.Call, parameter: relax.Expr) -> Factor | None:
    """The scale or zero point of a `quantize` or `dequantize`, in the call's shape."""
    shape, own_shape = graph.shape(call), graph.shape(parameter)
    if not shape or own_shape is None or len(own_shape) > 1:
        return None
    # Broadcast it with `axis` last, then move the axis back.
    axis = int(call.attrs.axis) % len(shape)
    order = [*range(axis), len(shape) - 1, *range(axis, len(shape) - 1)]
    moved = (*shape[:axis], *shape[axis + 1 :], shape[axis])
    found = next(iter(_factors(graph, parameter, moved, depth=2)), None)
    return found.viewed(lambda view: view.permute(order)) if isinstance(found, Term) else found


def _scaled(terms: list[Term], scale: Factor) -> list[Term]:
    if isinstance(scale, Term):
        return [replace(t, factors=(*t.factors, scale)).through(*scale.bindings) for t in terms]
    return [replace(t, constant=t.constant * scale[0]).through(*scale[1]) for t in terms]
