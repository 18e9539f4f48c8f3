"""Evaluates arithmetic on shape tensors during the import: see `onnx/sizes.py`."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from tvm import relax

from .... import tir
from ....ir.queries import dtype_of
from ....ir.shapes import equals, is_static, simplify
from ...errors import ModelError
from ..protos import dtype_named
from ..sizes import as_array, as_condition, as_number
from .registry import SHAPE_ARITHMETIC, OnnxNode

_INT32_MAX = 2**31 - 1
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": partial(tir.intrinsic, "truncdiv"),
    "Mod": partial(tir.intrinsic, "floormod"),
    "Min": tir.minimum,
    "Max": tir.maximum,
}
_TRUNCATED_MOD = partial(tir.intrinsic, "truncmod")
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": tir.equal,
    "Less": partial(tir.compare, "less"),
    "LessOrEqual": partial(tir.compare, "less_equal"),
    "Greater": partial(tir.compare, "greater"),
    "GreaterOrEqual": partial(tir.compare, "greater_equal"),
}
_LOGIC: dict[str, Callable[..., Any]] = {
    "And": tir.all_of,
    "Or": tir.any_of,
    "Not": tir.logical_not,
}

# From a node and the known values of its inputs to its result, or to None to decline.
ShapeRule = Callable[..., "relax.Expr | None"]


def _on_values(*names: str) -> Callable[[ShapeRule], ShapeRule]:
    """Registers a rule, which is applied only if the values of all inputs are known."""

    def register(rule: ShapeRule) -> ShapeRule:
        def convert(node: OnnxNode) -> relax.Expr | None:
            values = [node.sizes.value(x) for x in node.inputs]
            return rule(node, *values) if values and all(x is not None for x in values) else None

        SHAPE_ARITHMETIC.update(dict.fromkeys(names, convert))
        return rule

    return register


def _map(function: Callable[..., Any], *values: np.ndarray) -> np.ndarray:
    """Applies a function to each element, with broadcasting."""
    arrays = np.broadcast_arrays(*values)
    elements = zip(*(array.flat for array in arrays), strict=True)
    return as_array([simplify(function(*each)) for each in elements]).reshape(arrays[0].shape)


@_on_values(*_ARITHMETIC)
def _arithmetic(node: OnnxNode, *values: np.ndarray) -> relax.Expr:
    if node.name in ("Div", "Mod") and any(equals(divisor, 0) for divisor in values[1].flat):
        raise ModelError("it divides an integer by zero")
    function = _TRUNCATED_MOD if node.attrs.get("fmod") else _ARITHMETIC[node.name]
    result = _map(lambda *each: reduce(function, map(as_number, each)), *values)
    return node.sizes.tensor(result, node.dtype)


@_on_values("Neg")
def _negate(node: OnnxNode, value: np.ndarray) -> relax.Expr:
    return node.sizes.tensor(_map(operator.neg, value), node.dtype)


@_on_values(*_COMPARISONS, *_LOGIC)
def _compare(node: OnnxNode, *values: np.ndarray) -> relax.Expr:
    function = (_COMPARISONS | _LOGIC)[node.name]
    operand = as_condition if node.name in _LOGIC else as_number
    return node.sizes.tensor(_map(lambda *each: function(*map(operand, each)), *values), "bool")


@_on_values("Where")
def _where(node: OnnxNode, *values: np.ndarray) -> relax.Expr:
    def select(condition: Any, a: Any, b: Any) -> Any:
        return tir.select(as_condition(condition), as_number(a), as_number(b))

    return node.sizes.tensor(_map(select, *values), dtype_of(node.inputs[1]))


@_on_values("Cast")
def _cast(node: OnnxNode, value: np.ndarray) -> relax.Expr | None:
    dtype = dtype_named(node.attrs["to"]) if node.opset >= 6 else None
    if dtype == "bool":
        return node.sizes.tensor(_map(as_condition, value), dtype)
    fits = all(abs(n) <= _INT32_MAX for n in value.flat if isinstance(n, int))
    if dtype == "int64" or (dtype == "int32" and fits):
        return node.sizes.tensor(_map(as_number, value), dtype)
    return None


@_on_values("Gather")
def _gather(node: OnnxNode, value: np.ndarray, positions: np.ndarray) -> relax.Expr | None:
    axis = node.axis(0)
    size = value.shape[axis]
    if not is_static(positions.flat) or not all(-size <= at < size for at in positions.flat):
        return None
    shape = [*value.shape[:axis], *positions.shape, *value.shape[axis + 1 :]]
    picked = value.take(positions.astype("int64").reshape(-1), axis)
    return node.sizes.tensor(picked.reshape(shape), node.dtype)


@_on_values("Concat")
def _concat(node: OnnxNode, *values: np.ndarray) -> relax.Expr:
    return node.sizes.tensor(np.concatenate(values, node.axis(1)), node.dtype)


@_on_values("Transpose")
def _transpose(node: OnnxNode, value: np.ndarray) -> relax.Expr:
    return node.sizes.tensor(value.transpose(node.attrs.get("perm")), node.dtype)
