"""Relax's elementwise operators in the expression language.

Where it can, a formula has the value that depends on the input as its first argument and a leaf as
its second. That keeps it a chain, which a vendor's library may take.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tvm import relax

from ...descriptions.activations import ACTIVATIONS
from ...descriptions.expressions import FUNCTIONS, Expr, constant, node

AnyExpr = Expr[Any]

# Its reciprocal is well within float32's range.
_LEAST_DIVISOR = 1e-30
_MAX_WHOLE_EXPONENT = 64


def _is_second_the_input(x: AnyExpr, y: AnyExpr) -> bool:
    return x.find("input") is None and y.find("input") is not None


def _commuting(op: str, x: AnyExpr, y: AnyExpr) -> AnyExpr:
    return y.then(op, x) if _is_second_the_input(x, y) else x.then(op, y)


def _times(x: AnyExpr, factor: float) -> AnyExpr:
    return x.then("multiply", constant(factor))


def _subtract(x: AnyExpr, y: AnyExpr) -> AnyExpr:
    if y.op == "constant":
        return x.then("add", constant(-(y.value or 0)))
    return _times(y, -1).then("add", x) if _is_second_the_input(x, y) else x.then("subtract", y)


def _divide(x: AnyExpr, y: AnyExpr) -> AnyExpr:
    number = y.value if y.op == "constant" else None
    return (
        _times(x, 1 / number) if number and abs(number) >= _LEAST_DIVISOR else x.then("divide", y)
    )


def _power(x: AnyExpr, y: AnyExpr) -> AnyExpr | None:
    if not (exponent := y.value if y.op == "constant" else None):
        return None
    if exponent != int(exponent):
        # A negative number has no such power, but -inf has that of inf.
        base = node("select", x.then("equal", x.then("add", x)), x.then("abs"), x)
        return _times(base.then("log"), exponent).then("exp")
    if abs(exponent) > _MAX_WHOLE_EXPONENT:
        return None
    result = x
    for bit in f"{abs(int(exponent)):b}"[1:]:
        result = result.then("multiply", result)
        result = result.then("multiply", x) if bit == "1" else result
    return result if exponent > 0 else constant(1).then("divide", result)


def _at_most(x: AnyExpr, y: AnyExpr) -> AnyExpr:
    return x.then("less", y).then("or", x.then("equal", y))


def _where_less(x: AnyExpr, y: AnyExpr, yes: AnyExpr, no: AnyExpr) -> AnyExpr:
    return node("select", x.then("less", y), yes, no)


def _sign(x: AnyExpr) -> AnyExpr:
    zero = constant(0)
    return _where_less(zero, x, constant(1), _where_less(x, zero, constant(-1), zero))


def _clip(call: relax.Call, x: AnyExpr) -> AnyExpr | None:
    low, high = (getattr(bound, "value", math.nan) for bound in call.args[1:])
    for op, bound, neutral in (("max", low, -math.inf), ("min", high, math.inf)):
        if bound != neutral and not math.isfinite(bound):
            return None
        x = x if bound == neutral else x.then(op, constant(bound))
    return x if low <= high else None


def _leaky_relu(call: relax.Call, x: AnyExpr) -> AnyExpr:
    return _where_less(constant(0), x, x, _times(x, float(call.attrs.alpha)))


def _softplus(call: relax.Call, x: AnyExpr) -> AnyExpr:
    beta, threshold = float(call.attrs.beta), constant(call.attrs.threshold)
    scaled = _times(x, beta)
    curved = _divide(scaled.then("exp").then("log1p"), constant(beta))
    return _where_less(threshold, scaled, x, curved)


# Each takes the operator's tensors. It gives None for what the language cannot say.
COMPARISONS: dict[str, Callable[..., AnyExpr | None]] = {
    "less": partial(node, "less"),
    "equal": partial(node, "equal"),
    "greater": lambda x, y: y.then("less", x),
    "less_equal": _at_most,
    "greater_equal": lambda x, y: _at_most(y, x),
    "not_equal": lambda x, y: x.then("equal", y).then("not"),
}
_FORMULAS: dict[str, Callable[..., AnyExpr | None]] = {
    **{name: partial(node, name) for name in FUNCTIONS},
    **{f"nn.{name}": partial(node, name) for name in ACTIVATIONS},
    **{f"logical_{name}": partial(node, name) for name in ("and", "or", "not")},
    **{name: partial(_commuting, name) for name in ("add", "multiply")},
    **{f"{name}imum": partial(_commuting, name) for name in ("max", "min")},
    **COMPARISONS,
    "isnan": lambda x: x.then("equal", x).then("not"),
    "subtract": _subtract,
    "divide": _divide,
    "negative": lambda x: _times(x, -1),
    "square": lambda x: x.then("multiply", x),
    "power": _power,
    "sign": _sign,
    "where": partial(node, "select"),
    "astype": lambda x: node("select", x, constant(1), constant(0)) if x.dtype == "bool" else x,
}
# These also take the call, for its parameters.
_WITH_PARAMETERS: dict[str, Callable[[relax.Call, AnyExpr], AnyExpr | None]] = {
    "clip": _clip,
    "nn.leakyrelu": _leaky_relu,
    "nn.softplus": _softplus,
}
OPERATORS = frozenset({*_FORMULAS, *_WITH_PARAMETERS})


def formula(name: str, call: relax.Call, *arguments: AnyExpr) -> AnyExpr | None:
    """One of `OPERATORS`, applied to the values of the call's tensors. It does not round."""
    if name in _WITH_PARAMETERS:
        return _WITH_PARAMETERS[name](call, *arguments)
    # Relax also compares bools, adds them, and takes floats for conditions.
    conditions = len(arguments) if name.startswith("logical_") else int(name == "where")
    is_typed = all((x.dtype == "bool") == (i < conditions) for i, x in enumerate(arguments))
    return _FORMULAS[name](*arguments) if is_typed or name == "astype" else None
