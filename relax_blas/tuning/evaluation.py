"""Evaluates an expression in float64, with a bound on the error that a kernel may have."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..descriptions.activations import ACTIVATIONS
from ..descriptions.dtypes import FP8, epsilon, largest
from ..descriptions.expressions import INTEGER_ARITHMETIC, NORMS, Expr, Pairing

# Allows for a kernel's order of summation, and for the GPU's fast functions.
ARITHMETIC_ERROR = 64 * epsilon("float32")
# Each is monotonic.
_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


class Bounded(NamedTuple):
    """The error of a bool is not zero where a kernel may find either value."""

    value: np.ndarray
    error: np.ndarray

    @np.errstate(invalid="ignore")
    def admits(self, stored: np.ndarray, dtype: str, floor: float) -> bool:
        """Whether `stored` may be this value rounded to `dtype`. `floor` adds an absolute error."""
        value, error = self
        if dtype in FP8:
            value, floor = np.clip(value, -largest(dtype), largest(dtype)), 2**-6
        if "int" not in dtype:
            error = error + (np.abs(value) + floor) * epsilon(dtype)
        # Random inputs may overflow a formula or leave its domain, which tells nothing of a kernel.
        limit = math.inf if "int" in dtype or dtype in FP8 else largest(dtype)
        is_defined = np.abs(value) + error < limit
        is_close = np.abs(stored.astype(float) - value) <= error
        return bool(np.all(is_close | ~is_defined))


@np.errstate(all="ignore")
def evaluate(
    x: Expr[Any],
    read: Callable[[Expr[Any]], np.ndarray],
    inputs: Sequence[Bounded] = (),
    columns: int = 0,
    activation_error: float = 2**-14,
) -> dict[int, Bounded]:
    """The value of each node, by its `id`. The last axis holds the columns.

    `read` gives the elements of a node's operand. With a pairing, as in a rotary embedding, it
    gives only the rotated columns, and `columns` must say how many there are in all.
    """
    found: dict[int, Bounded] = {}
    for node in x.nodes:
        arguments = [found[id(each)] for each in node.args]
        if node.op == "input":
            result = inputs[int(node.value or 0)]
        elif node.op == "constant":
            result = _exact(node.value)
        elif node.op in ("load", "load_index"):
            result = _exact(_padded(read(node), columns) if node.pairing else read(node))
        elif node.op == "gather":
            result = _exact(np.take_along_axis(read(node), arguments[0].value.astype(int), -1))
        elif node.op == "is_paired" and node.pairing:
            result = _exact(np.arange(columns) < node.pairing.width)
        elif node.op in ACTIVATIONS:
            value, error = arguments[0]
            error = 1.2 * error + np.abs(value) * activation_error
            result = Bounded(ACTIVATIONS[node.op].reference(value), error)
        else:
            result = _computed(node, *arguments)
        found[id(node)] = result
    return found


def _exact(value: Any) -> Bounded:
    return Bounded(np.asarray(value), np.zeros(np.shape(value)))


def _padded(table: np.ndarray, columns: int) -> np.ndarray:
    return np.pad(table, [(0, 0)] * (table.ndim - 1) + [(0, columns - table.shape[-1])])


def _computed(node: Expr[Any], *arguments: Bounded) -> Bounded:
    op, (x, error), (y, other_error) = node.op, arguments[0], arguments[-1]
    if op in (*NORMS, "log_softmax"):
        return _normalized(op, node.value or 0, x, error.max(-1, keepdims=True))
    if op == "partner" and node.pairing:
        index, signs = _partners(node.pairing, x.shape[-1])
        return Bounded(x[..., index] * signs, error[..., index])
    if op == "select":
        yes, no = arguments[1:]
        either = np.abs(yes.value - no.value) + yes.error + no.error
        error = np.where(error, either, np.where(x, yes.error, no.error))
        return Bounded(np.where(x, yes.value, no.value), error)
    if op in ("less", "equal"):
        margin = error + other_error
        is_sure = (np.abs(x - y) > margin) | (margin == 0) | (node.args[0] is node.args[1])
        return Bounded(getattr(np, op)(x, y), 1.0 - is_sure)
    if op in ("and", "or"):
        return Bounded(getattr(np, f"logical_{op}")(x, y), error + other_error)
    if op in ("not", "abs"):
        return Bounded(np.logical_not(x) if op == "not" else np.abs(x), error)
    if op in ("max", "min"):
        return Bounded(getattr(np, f"{op}imum")(x, y), np.maximum(error, other_error))
    if op in INTEGER_ARITHMETIC:
        return Bounded(getattr(np, op.removesuffix("_integers"))(x, y), error)
    if op == "round":
        return Bounded(np.rint(x), np.rint(x + error) - np.rint(x - error))
    if op == "row_max" and (block := int(node.value or 0)):
        blocks = (y.reshape(*y.shape[:-1], -1, block) for y in (x, error))
        return Bounded(*(y.max(-1).repeat(block, -1) for y in blocks))
    if op == "row_max":
        return Bounded(x.max(-1, keepdims=True), error.max(-1, keepdims=True))
    if op == "row_sum":
        error = error + np.abs(x) * ARITHMETIC_ERROR
        return Bounded(x.sum(-1, keepdims=True), error.sum(-1, keepdims=True))
    if function := _FUNCTIONS.get(op):
        error, exact = error + np.abs(x) * ARITHMETIC_ERROR, function(x)
        error = np.maximum(np.abs(function(x - error) - exact), np.abs(function(x + error) - exact))
        return Bounded(exact, error + np.abs(exact) * ARITHMETIC_ERROR)
    if op == "cast":
        return Bounded(x, error + np.abs(x) * epsilon(node.dtype) / 2)
    if op in ("store", "first"):
        return arguments[0]
    if op == "divide":
        y, other_error = 1 / y, other_error / np.abs(y) / np.maximum(np.abs(y) - other_error, 0)
        other_error = other_error + np.abs(y) * 2 * epsilon("float32")
    if op in ("multiply", "divide"):
        x, error = x * y, error * (np.abs(y) + other_error) + np.abs(x) * other_error
    else:
        x, error = getattr(np, op)(x, y), error + other_error
    return Bounded(x, error + np.abs(x) * epsilon("float32"))


def _partners(pairing: Pairing, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Each column's partner and sign. A column beyond the width gets itself."""
    own, width = np.arange(columns), pairing.width
    other = own ^ 1 if pairing.interleaved else (own + width // 2) % width
    return np.where(own < width, other, own), np.where(other > own, *pairing.signs)


def _normalized(op: str, norm_epsilon: float, x: np.ndarray, worst: np.ndarray) -> Bounded:
    if op.endswith("softmax"):
        x = x - x.max(-1, keepdims=True)
        x = x - np.log(np.exp(x).sum(-1, keepdims=True))
        error = 2 * worst + (1 - x) * ARITHMETIC_ERROR
        if op == "log_softmax":
            return Bounded(x, error)
        return Bounded(np.exp(x), np.exp(x) * np.expm1(error))
    x = x - x.mean(-1, keepdims=True) * (op == "layer_norm")
    factor = ((x * x).mean(-1, keepdims=True) + norm_epsilon) ** -0.5
    return Bounded(x * factor, (2 * worst * factor + ARITHMETIC_ERROR) * (1 + np.abs(x * factor)))
