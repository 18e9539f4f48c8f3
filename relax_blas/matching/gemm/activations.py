"""Recognizes an activation however it is spelled, by expanding it into a polynomial.

GELU and SiLU are polynomials in x and in one function f of a polynomial in x. Comparing the
coefficients makes the order and grouping of the operators irrelevant.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from typing import NamedTuple

from tvm import relax

from ...descriptions.activations import ACTIVATIONS, Polynomial
from ...descriptions.dtypes import FLOAT, HALF, epsilon
from ...ir.queries import dtype_of, op_name
from ..graph import Graph

_X: Polynomial = {(1, 0): 1.0}
_MAX_OPERATORS = 16
# The slopes by which x can be scaled and scaled back at little cost to float32's range.
_SLOPES = (1 / 16, 16)


class SpelledActivation(NamedTuple):
    name: str
    end: relax.Var
    bindings: list[relax.Var]
    constants: list[relax.Var]
    # The function is `name(slope * x) / slope`. CLIP's x * sigmoid(1.702 * x) is such a SiLU.
    slope: float


def spelled_out_activation(graph: Graph, x: relax.Var) -> SpelledActivation | None:
    """The activation that all the users of `x` compute together, if they do."""
    known: dict[relax.Var, Polynomial] = {x: _X}
    constants: list[relax.Var] = []
    # The activations whose f has been seen, with their whole polynomials.
    wholes: dict[str, Polynomial] = {}
    tolerance, slope = _tolerance(dtype_of(x)), 1.0
    pending = sorted(graph.position[user] for user in graph.users[x])
    at = {graph.position[user]: user for user in graph.users[x]}
    while pending and len(known) <= _MAX_OPERATORS:
        var = at[heapq.heappop(pending)]
        call = graph.producer(var)
        name = op_name(call)
        if call is None or name is None:
            return None
        if dtype_of(var) not in FLOAT or graph.shape(var) != graph.shape(x):
            return None
        operands = []
        for argument in call.args:
            if argument in known:
                operands.append(known[argument])
            elif constant := graph.scalar(argument):
                operands.append({(0, 0): constant[0]})
                constants += constant[1]
            else:
                return None
        tolerance = max(tolerance, _tolerance(dtype_of(var)))
        if not wholes and name == "sigmoid" and operands[0].keys() == _X.keys():
            slope, operands = operands[0][1, 0], [_X]
            if not _SLOPES[0] <= slope <= _SLOPES[1]:
                return None
        if not wholes and (wholes := _having(name, operands[0], tolerance)):
            known[var] = {(0, 1): 1.0}
        elif (result := _apply(name, operands)) is not None:
            known[var] = result
        else:
            return None
        for activation, whole in wholes.items():
            if not pending and _close(known[var], whole, tolerance):
                return SpelledActivation(activation, var, list(known)[1:], constants, slope)
        if not graph.is_internal(var):
            return None
        for user in graph.users[var]:
            if graph.position[user] not in at:
                at[graph.position[user]] = user
                heapq.heappush(pending, graph.position[user])
    return None


def _having(function: str, argument: Polynomial, tolerance: float) -> dict[str, Polynomial]:
    """The whole polynomial of each activation whose f is `function(argument)`."""
    spellings = {name: each.spelling for name, each in ACTIVATIONS.items() if each.spelling}
    return {
        name: spelling.whole
        for name, spelling in spellings.items()
        if spelling.function == function and _close(argument, spelling.argument, tolerance)
    }


def _tolerance(dtype: str) -> float:
    """A coefficient is the product of up to three constants, each rounded to `dtype`."""
    return epsilon(dtype) * (1.5 if dtype in HALF else 8)


def _close(actual: Polynomial, wanted: Polynomial, tolerance: float) -> bool:
    """A coefficient of 0.5 or 1 is exact in every dtype, so it gets no tolerance."""
    return actual.keys() == wanted.keys() and all(
        math.isclose(actual[powers], value, rel_tol=0 if value in (0.5, 1) else tolerance)
        for powers, value in wanted.items()
    )


def _apply(name: str, operands: list[Polynomial]) -> Polynomial | None:
    left, right = operands[0], operands[-1]
    number = right.get((0, 0)) if len(right) == 1 else None
    if name == "astype":
        return left
    if name == "add":
        return {powers: left.get(powers, 0) + right.get(powers, 0) for powers in left | right}
    if name in ("multiply", "square"):
        return _times(left, right)
    if name == "divide" and number:
        return _times(left, {(0, 0): 1 / number})
    if name == "power" and number in (2, 3):
        square = _times(left, left)
        return square if number == 2 else _times(square, left)
    return None


def _times(left: Polynomial, right: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for (x1, f1), c1 in left.items():
        for (x2, f2), c2 in right.items():
            result[x1 + x2, f1 + f2] += c1 * c2
    return dict(result)
