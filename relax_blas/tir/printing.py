"""Prints the expression language as the definition of a kernel, for any target.

The frame is a shape whose last `rank` axes are the columns. An operand is a tensor that broadcasts
to it, but that of a `store` is the dtype of a new result. A reduction is a stage of the kernel, and
so is a node with several users; all else is inlined.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tvm_ffi
from tvm import relax

from ..descriptions.activations import ACTIVATIONS
from ..descriptions.dtypes import HALF
from ..descriptions.expressions import FUNCTIONS, Expr
from .kernels import call
from .scalars import Scalars
from .tensors import Tensor, compute, read_broadcast, reduce
from .values import (
    Value,
    alike,
    all_of,
    any_of,
    clamp,
    const,
    equal,
    intrinsic,
    is_one,
    like,
    logical_not,
    select,
)

# From an index into the frame to a node's value there.
Element = Callable[..., Value]


def call_expression(
    blocks: relax.BlockBuilder,
    name: str,
    expression: Expr[Any],
    shape: Sequence[Any],
    scalars: Scalars,
    *,
    rank: int = 1,
    dtype: str = "float32",
    sum_dtype: str = "float32",
) -> relax.Call:
    """Calls a kernel with a result for each store. It computes in `dtype`, but for its sums."""
    tensors = list(dict.fromkeys(x for x in expression.operands if not isinstance(x, str)))

    def definition(given: list[Tensor], shape: list[Value]) -> list[Tensor]:
        own = dict(zip(tensors, given, strict=True))
        printer = _Printer(shape, rank, scalars, dtype, sum_dtype)
        return printer.results(expression.with_operands(lambda x: own.get(x, x)))

    return call(blocks, name, definition, tensors, [alike(size)[0] for size in shape])


@dataclass(frozen=True)
class _Printer:
    shape: list[Value]
    rank: int
    scalars: Scalars
    dtype: str
    sum_dtype: str

    def results(self, expression: Expr[Any]) -> list[Tensor]:
        users = Counter(id(x) for node in expression.nodes for x in node.args)
        elements: dict[int, Element] = {}
        results = []
        for node in expression.nodes:
            element = self._element(node, *(elements[id(x)] for x in node.args))
            if node.args and users[id(node)] > 1 and node.op not in ("row_sum", "row_max"):
                element = compute(node.op, self.shape, element)
            if node.op == "store":
                results.append(compute("result", self.shape, _cast(element, str(node.operand))))
            elements[id(node)] = element
        return results

    def _element(self, node: Expr[Any], *args: Element) -> Element:
        op, operand = node.op, node.operand
        if op == "constant":
            return lambda *_: const(node.value or 0, self.dtype)
        if op in ("load", "load_index"):
            return _cast(self._load(node), self.dtype if op == "load" else "int64")
        if op == "gather":
            return _cast(lambda *i: _in_column(operand, i, args[0](*i)), self.dtype)
        if op == "is_paired" and (pairing := node.pairing):
            return lambda *i: i[-1] < pairing.width
        if op == "partner":
            return partial(_partner, node, args[0])
        if op == "row_sum":
            return _cast(self._rows(op, "sum", args[0]), self.dtype)
        if op == "row_max":
            return self._rows(op, "maximum", args[0])
        if op in ("layer_norm", "rms_norm"):
            return self._norm(node, args[0])
        if op.endswith("softmax"):
            return self._softmax(op, args[0])
        if op in (*ACTIVATIONS, *FUNCTIONS) and self.scalars.is_vectorized:
            args = (compute("argument", self.shape, args[0]),)  # See cpu_math.py on bfloat16.
        function = self._function(node)
        return lambda *i: function(*(x(*i) for x in args))

    def _function(self, node: Expr[Any]) -> Callable[..., Value]:
        scalars = self.scalars
        if node.op in (*ACTIVATIONS, "exp", "erf", "sigmoid", "subtract", "divide"):
            return getattr(scalars, node.op)
        functions: dict[str, Callable[..., Value]] = {
            **{name: partial(scalars.function, name) for name in FUNCTIONS},
            **{"and": all_of, "or": any_of, "not": logical_not},
            **{name: partial(scalars.compare, name) for name in ("less", "equal")},
            **{name: partial(scalars.extreme, f"{name}imum") for name in ("max", "min")},
            **dict.fromkeys(("store", "first"), lambda x, *_: x),
            "add": operator.add,
            "multiply": operator.mul,
            "select": select,
            "round": partial(intrinsic, "nearbyint"),
            "cast": lambda x: scalars.rounded(x, node.dtype),
        }
        return functions[node.op]

    def _load(self, node: Expr[Any]) -> Element:
        x: Tensor = node.operand
        if node.pairing:  # It has only the pairing's columns.
            return lambda *i: _in_column(x, i, i[-1])
        if tvm_ffi.structural_equal(list(x.shape), self.shape):
            return x
        return lambda *i: read_broadcast(x, i)

    def _rows(self, name: str, reducer: str, x: Element) -> Element:
        """The reduction of each row, as an element of the frame. A sum is in `sum_dtype`."""
        rows, columns = self.shape[: -self.rank], self.shape[-self.rank :]
        term = _cast(x, self.sum_dtype) if reducer == "sum" else x

        reduced = compute(name, rows, lambda *row: reduce(reducer, columns, partial(term, *row)))
        return lambda *i: reduced(*i[: len(rows)])

    @property
    def _columns(self) -> Value:
        return math.prod(self.shape[-self.rank :])

    def _norm(self, node: Expr[Any], x: Element) -> Element:
        """In two passes: E[x^2] - E[x]^2 would cancel."""
        count = self._columns.astype(self.sum_dtype)
        is_half = getattr(node.args[0].operand, "dtype", None) in HALF

        def mean(name: str, x: Element) -> Element:
            total = self._rows(name, "sum", x)
            return lambda *i: (total(*i) / count).astype(self.dtype)

        def minus(x: Element, y: Element) -> Element:
            return lambda *i: x(*i) - y(*i)

        def first(x: Element) -> Element:
            return lambda *i: x(*i[: -self.rank], *[0] * self.rank)

        if node.op == "layer_norm":
            # Shifting a row by its first element keeps a large mean from costing it digits.
            x = x if is_half or is_one(self._columns) else minus(x, first(x))
            x = minus(x, mean("total", x))
        variance = mean("squares", lambda *i: x(*i) * x(*i))
        epsilon = const(node.value or 0, self.dtype)
        return lambda *i: x(*i) * intrinsic("rsqrt", variance(*i) + epsilon)

    def _softmax(self, op: str, x: Element) -> Element:
        scalars, scores = self.scalars, compute("scores", self.shape, x)
        # The maximum starts from the lowest finite number, so a row of -inf sums to 0, not NaN.
        row_max = self._rows("row_max", "max", scores)
        powers = compute(
            "powers", self.shape, lambda *i: scalars.function("exp", scores(*i) - row_max(*i))
        )

        def row_sum(name: str, x: Element) -> Element:
            return _cast(self._rows(name, "sum", x), self.dtype)

        if op != "log_softmax":
            total = row_sum("row_sum", powers)

            def softmax(*i: Value) -> Value:
                value = scalars.divide(powers(*i), total(*i))
                return select(equal(total(*i), 0), 0, value) if op == "safe_softmax" else value

            return softmax

        # The maxima are summed apart: each adds exp(0) = 1, which would swallow small terms.
        ties = row_sum("ties", lambda *i: select(equal(scores(*i), row_max(*i)), powers(*i), 0))
        rest = row_sum("rest", lambda *i: select(equal(scores(*i), row_max(*i)), 0, powers(*i)))

        def log_softmax(*i: Value) -> Value:
            # The opaque product keeps TVM from reordering this as (ties + rest) - 1.
            excess = scalars.multiply(ties(*i) - 1, const(1, self.dtype)) + rest(*i)
            return scalars.subtract(scores(*i) - row_max(*i), scalars.function("log1p", excess))

        return log_softmax


def _cast(x: Element, dtype: str) -> Element:
    return lambda *i: x(*i).astype(dtype)


def _in_column(x: Tensor, index: Sequence[Value], column: Value) -> Value:
    return read_broadcast(x, [*index[:-1], clamp(column, 0, x.shape[-1] - 1)])


def _partner(node: Expr[Any], x: Element, *index: Value) -> Value:
    assert node.pairing
    own, width, signs = index[-1], node.pairing.width, node.pairing.signs
    other = own ^ like(own, 1) if node.pairing.interleaved else (own + width // 2) % width
    value = x(*index[:-1], select(own < width, other, own))
    return value * select(other > own, like(value, signs[0]), signs[1])
