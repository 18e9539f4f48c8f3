"""Recognizes an activation however it is spelled, by expanding it into a polynomial.

GELU and SiLU are polynomials in x and in one function f of a polynomial in x. Comparing the
coefficients makes the order and grouping of the operators irrelevant.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import product
from typing import Any

from ...descriptions.activations import ACTIVATIONS, Polynomial
from ...descriptions.dtypes import FLOAT, HALF, epsilon
from ...descriptions.expressions import INPUT, Expr, constant

_X: Polynomial = {(1, 0): 1.0}
# Keeps the expansion of a long formula cheap.
_MAX_TERMS = 4
# The slopes by which x can be scaled and scaled back at little cost to float32's range.
_SLOPES = (1 / 16, 16)


def as_activation(function: Expr[Any], dtypes: Iterable[str]) -> Expr[Any] | None:
    """The same as a chain, if it is one activation. Its constants were rounded to `dtypes`."""
    tolerance = max((_tolerance(dtype) for dtype in dtypes if dtype in FLOAT), default=0)
    for name, activation in ACTIVATIONS.items():
        if not (spelling := activation.spelling) or not (f := function.find(spelling.function)):
            continue
        argument, slope = _expanded(f.args[0], f), 1.0
        if f.op == "sigmoid" and argument.keys() == _X.keys():
            argument, slope = _X, argument[1, 0]
        pairs = (argument, spelling.argument), (_expanded(function, f), spelling.whole)
        if not _SLOPES[0] <= slope <= _SLOPES[1] or not all(_close(*x, tolerance) for x in pairs):
            continue
        if slope == 1:
            return INPUT.then(name)
        # CLIP's x * sigmoid(1.702 * x) is such a SiLU.
        there, back = (constant(slope**power) for power in (1, -1))
        return INPUT.then("multiply", there).then(name).then("multiply", back)
    return None


def _tolerance(dtype: str) -> float:
    """A coefficient is the product of up to three constants, each rounded to `dtype`."""
    return epsilon(dtype) * (1.5 if dtype in HALF else 8)


def _close(actual: Polynomial, wanted: Polynomial, tolerance: float) -> bool:
    """A coefficient of 0.5 or 1 is exact in every dtype, so it gets no tolerance."""
    return actual.keys() == wanted.keys() and all(
        math.isclose(actual[powers], value, rel_tol=0 if value in (0.5, 1) else tolerance)
        for powers, value in wanted.items()
    )


def _expanded(function: Expr[Any], f: Expr[Any]) -> Polynomial:
    """As a polynomial in the input and in `f`. It has no terms if it is not a short one."""
    known: dict[int, Polynomial] = {}
    for x in function.nodes:
        terms: Polynomial = defaultdict(float)
        arguments = [known[id(each)].items() for each in x.args]
        if x is f or x.op == "input":
            terms[(0, 1) if x is f else (1, 0)] = 1.0
        elif x.op == "constant":
            terms[0, 0] = x.value or 0
        elif x.op == "add":
            for powers, coefficient in (*arguments[0], *arguments[1]):
                terms[powers] += coefficient
        elif x.op == "multiply":
            for ((x1, f1), c1), ((x2, f2), c2) in product(*arguments):
                terms[x1 + x2, f1 + f2] += c1 * c2
        if not 0 < len(terms) <= _MAX_TERMS:
            return {}
        known[id(x)] = terms
    return known[id(function)]
