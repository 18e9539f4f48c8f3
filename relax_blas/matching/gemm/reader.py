"""Reads elementwise bindings, with the tensors that they take from outside, as one expression."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import reduce
from typing import TypeVar

from tvm import relax

from ...descriptions.dtypes import FLOAT, HALF, is_exact_upcast, largest
from ...descriptions.expressions import FUNCTIONS, INPUT, Expr, constant, load, node
from ...descriptions.sizes import volume
from ...ir.formulas import log1p
from ...ir.queries import dtype_of, is_tensor, op_name
from ..graph import Graph
from ..producers import Factor, Term, along_axis, is_zero, trace
from ..view import Shape
from .elementwise import COMPARISONS, OPERATORS, formula

T = TypeVar("T")
# The ways to read one operand, the one that absorbs the most producers first.
Readings = tuple[Term, ...]

QUANTIZATIONS = ("quantize", "dequantize")
# How far back to look into what computes an operand.
_MAX_DEPTH = 4


class _UnreadableError(Exception):
    """The expression language cannot say it, or a kernel could not load it."""


def _required(value: T | None) -> T:
    if value is None:
        raise _UnreadableError
    return value


class LinkReader:
    """Input 0 stands for `start`. The bindings of `region` depend on it, and are all elementwise.

    Loads are viewed in the shape `frame`. `shared` collects the other bindings that are absorbed.
    """

    def __init__(
        self,
        graph: Graph,
        start: relax.Var,
        region: Collection[relax.Var],
        frame: Shape,
        accumulator: str,
    ) -> None:
        self._graph, self._start, self._region = graph, start, set(region)
        self._frame, self._accumulator = frame, accumulator
        # An outside tensor has a value for each shape to which it is broadcast.
        self._values: dict[tuple[int, Shape | None], Expr[Readings]] = {(hash(start), None): INPUT}
        self._depth = 0
        self.shared: list[relax.Var] = []

    def read(self, end: relax.Var) -> Expr[Readings] | None:
        return self._attempt(lambda: self._value(end, self._frame))

    def read_integer_sum(self, end: relax.Var) -> Expr[Readings] | None:
        """For `start + x` or `start - x` in int32, where `x` may be a product of two tensors."""
        call, shape = self._graph.values[end], _required(self._graph.shape(end))

        def integers(expr: relax.Expr) -> Expr[Readings]:
            terms = tuple(x for x in self._readings(expr, shape) if x.dtype == "int32")
            return node("load_index", operand=_required(terms or None))

        def read() -> Expr[Readings]:
            if self._is_inside(other := call.args[1]):
                raise _UnreadableError
            if (product := self._graph.producer(other)) is None or op_name(product) != "multiply":
                return INPUT.then(f"{op_name(call)}_integers", integers(other))
            self.shared.append(other)
            term = node("multiply_integers", *map(integers, product.args))
            return INPUT.then(f"{op_name(call)}_integers", term)

        return self._attempt(read)

    def _attempt(self, read: Callable[[], T]) -> T | None:
        """Leaves no trace if it fails."""
        before = dict(self._values), [*self.shared], self._depth
        try:
            return read()
        except _UnreadableError:
            self._values, self.shared, self._depth = before
            return None

    def _is_inside(self, expr: relax.Expr) -> bool:
        return expr in self._region or expr.same_as(self._start)

    def _is_full(self, expr: relax.Expr) -> bool:
        return volume(_required(self._graph.shape(expr))) == volume(self._frame)

    def _value(self, expr: relax.Expr, shape: Shape) -> Expr[Readings]:
        """`shape` is that of the operator that uses it."""
        is_inside = self._is_inside(expr)
        if (key := (hash(expr), None if is_inside else shape)) not in self._values:
            self._values[key] = self._inner(expr) if is_inside else self._outer(expr, shape)
        return self._values[key]

    def _inner(self, var: relax.Var) -> Expr[Readings]:
        graph, hole = self._graph, relax.Var("x")
        call, shape = graph.values[var], _required(graph.shape(var))
        name = op_name(call)
        if name == "where" and (found := graph.unify(var, log1p(hole), hole)):
            if self._is_inside(found[0]) and self._suits_float32("log1p", found[0]):
                return self._value(found[0], shape).then("log1p")
        if name in ("multiply", "divide") and op_name(graph.consumer(var)) == "round":
            # As it is written, since a reciprocal or another order could move a tie.
            if self._accumulator == "int32" and dtype_of(var) == "float32":
                return node(name, *(self._value(x, shape) for x in call.args))
        if name in OPERATORS:
            return self._computed(call, shape)
        source = call if name is None else call.args[0]
        if not self._is_inside(source):
            raise _UnreadableError
        x = self._value(source, shape)
        return self._quantization(x, call) if name in QUANTIZATIONS else x  # Else it is a view.

    def _computed(self, call: relax.Call, shape: Shape) -> Expr[Readings]:
        name, tensors = str(op_name(call)), list(filter(is_tensor, call.args))
        if not self._suits_float32(name, *tensors):
            raise _UnreadableError
        if name == "multiply" and sum(map(self._is_inside, tensors)) == 1:
            own, other = sorted(tensors, key=self._is_inside, reverse=True)
            factors = [self._value(own, shape), *self._factors(other, shape, _MAX_DEPTH)]
            return reduce(lambda x, y: _required(formula(name, call, x, y)), factors)
        read = self._rounded if name in COMPARISONS else self._value
        return _required(formula(name, call, *(read(x, shape) for x in tensors)))

    def _suits_float32(self, name: str, *tensors: relax.Expr) -> bool:
        """Whether the accumulator's precision will do for this operator.

        It will for float64 only in one function of an upcast, which is how the importers ask for
        one that is precise. Arithmetic in float64 may be there to avoid a cancellation.
        """
        wide = any(dtype_of(x) == "float64" != self._accumulator for x in tensors)
        if not wide or name == "astype":
            return True
        cast = self._graph.call(tensors[0], "astype")
        is_upcast = cast is not None and dtype_of(cast.args[0]) != "float64"
        return is_upcast and name in (*FUNCTIONS, "power")

    def _rounded(self, expr: relax.Expr, shape: Shape) -> Expr[Readings]:
        """As the graph rounds it. Elsewhere that is skipped, but it can decide a comparison."""
        x = self._value(expr, shape)
        while dtype_of(expr) not in HALF and (cast := self._graph.call(expr, "astype")) is not None:
            expr = cast.args[0]
        is_exact = dtype_of(expr) not in HALF or x.op in ("load", "constant") or x.dtype == "bool"
        return x if is_exact else x.then("cast", dtype=dtype_of(expr))

    def _factors(self, expr: relax.Expr, shape: Shape, depth: int) -> list[Expr[Readings]]:
        """mm * (sa * sb) as (mm * sa) * sb, which spares a kernel and perhaps an M x N tensor."""

        def split() -> list[Expr[Readings]]:
            parts = _required(product).args
            if any(map(self._is_full, parts)):
                raise _UnreadableError
            self.shared.append(expr)
            return [factor for x in parts for factor in self._factors(x, shape, depth // 2)]

        product = self._graph.producer(expr)
        factors = self._attempt(split) if depth and op_name(product) == "multiply" else None
        return factors or [self._value(expr, shape)]

    def _outer(self, expr: relax.Expr, shape: Shape) -> Expr[Readings]:
        if scalar := self._graph.scalar(expr):
            return self._leaf(scalar)
        if dtype_of(expr) == "bool":  # No kernel loads one.
            return self._inlined(expr, shape)
        if dtype_of(expr) not in FLOAT:
            raise _UnreadableError
        if self._is_full(expr) and self._is_expanded(expr, _MAX_DEPTH):
            if inlined := self._attempt(lambda: self._inlined(expr, shape)):
                return inlined
        return load(_required(self._readings(expr, shape) or None))

    def _readings(self, expr: relax.Expr, shape: Shape) -> Readings:
        return tuple(
            framed
            for term in trace(self._graph, expr)
            if term.is_aligned
            and not term.is_scaled
            and (spread := term.viewed(lambda view: view.broadcast(shape)))
            and (framed := self._framed(spread))
        )

    def _is_expanded(self, expr: relax.Expr, depth: int) -> bool:
        """Whether it is a formula of smaller tensors, as `a[:, None] + b` is, and has one user."""
        call = self._graph.producer(expr)
        if not depth or op_name(call) not in OPERATORS or self._graph.sole_user(expr) is None:
            return False
        tensors = (x for x in _required(call).args if is_tensor(x))
        return all(not self._is_full(x) or self._is_expanded(x, depth - 1) for x in tensors)

    def _inlined(self, expr: relax.Expr, shape: Shape) -> Expr[Readings]:
        call = _required(self._graph.producer(expr))
        if op_name(call) not in OPERATORS or self._depth > _MAX_DEPTH:
            raise _UnreadableError
        source, dtype = dtype_of(call.args[0]), dtype_of(call)
        rounds = op_name(call) == "astype" and not is_exact_upcast(source, dtype)
        if rounds and not (source == "float32" and dtype in HALF):
            raise _UnreadableError
        self.shared.append(expr)
        self._depth += 1
        x = self._computed(call, shape)
        self._depth -= 1
        return x.then("cast", dtype=dtype) if rounds else x

    def _framed(self, term: Term) -> Term | None:
        framed = term.viewed(lambda view: view.reshape(self._frame))
        return framed if framed and framed.view.strides() else None

    def _leaf(self, factor: Factor) -> Expr[Readings]:
        if isinstance(factor, Term):
            return load((_required(self._framed(factor)),))
        self.shared += factor[1]
        return constant(factor[0])

    def _quantization(self, x: Expr[Readings], call: relax.Call) -> Expr[Readings]:
        _, scale, zero_point = call.args
        if self._is_inside(scale) or self._is_inside(zero_point):
            raise _UnreadableError
        steps = [("divide", scale), ("add", zero_point)]
        if op_name(call) == "dequantize":
            steps = [("subtract", zero_point), ("multiply", scale)]
        for op, parameter in steps:
            if op in ("divide", "multiply") or not is_zero(parameter):
                leaf = self._leaf(_required(along_axis(self._graph, call, parameter)))
                x = _required(formula(op, call, x, leaf))
        if dtype_of(call) == "float32":
            return x
        limit = largest(dtype_of(call))  # TVM clips to the output's range.
        return x.then("max", constant(-limit)).then("min", constant(limit))
