"""Functions of a float32 or float64 without calls or branches, so that LLVM vectorizes them.

Each is within three units in the last place, and treats NaN, infinities and denormals as C does.
Every sum is an LLVM intrinsic, which TVM's simplifier does not reorder. An operand must not
read bfloat16: inside the value of a `Let`, TVM takes its bits for an integer.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from tvm import tirx

from .values import alike, bits_of, dtype_of, intrinsic, let, like, reinterpret, select

# The logarithm of 2. The first part has so few bits that its product with any exponent is exact.
_LOG_2 = {
    "float32": (0.693145751953125, 1.4286068203094173e-06),
    "float64": (0.6931471805592082, 7.371002565167799e-13),
}
_EXP_TERMS = {"float32": 7, "float64": 13}
_LOG_TERMS = {"float32": 4, "float64": 10}
# Minimax fits for float32, from the constant term up: erf(x) / x - 1 in x² for x up to 1, and
# log(erfc(x)) in x - 1 for x from 1 to 4.
_ERF_NEAR = (0.12837912, -0.37612325, 0.11280175, -0.026711227, 0.004917484, -0.00056312163)
_ERF_FAR = (-1.8496056, -2.6389604, -0.84321296, -0.041062683, 0.009063397, -0.001162989)
# 1 / 2π in parts. The product of any but the last with a float32 is exact in float64.
_TURNS = (
    0.15915494039654732,
    2.6953480003477637e-09,
    1.7916237000301966e-17,
    2.77735701037504e-25,
    2.5454160642013064e-33,
    3.267362080829451e-41,
)


def _llvm(name: str, *operands: Any) -> Any:
    return tirx.call_llvm_pure_intrin(dtype_of(operands[0]), f"llvm.{name}", *alike(*operands))


def _fma(a: Any, b: Any, c: Any) -> Any:
    return _llvm("fmuladd", a, b, c)


def _sum(a: Any, b: Any) -> Any:
    return _fma(a, 1, b)


def _product(a: Any, b: Any) -> Any:
    """A fusion would guard a plain one against being contracted, which does no harm here."""
    return _fma(a, b, -0.0)


def _limits(x: Any) -> np.finfo[Any]:
    return np.finfo(dtype_of(x))


def _polynomial(x: Any, terms: Sequence[float]) -> Any:
    return reduce(lambda total, term: _fma(total, x, term), terms[-2::-1], like(x, terms[-1]))


def _at_most(x: Any, limit: float) -> Any:
    """A minimum that keeps NaN."""
    return select(x > like(x, limit), limit, x)


def _rounder(x: Any) -> float:
    """Adding this number rounds to an integer, which is then in the mantissa's low bits."""
    return 1.5 * 2.0 ** _limits(x).nmant


def _rounded(x: Any, factor: float) -> Any:
    return _sum(_fma(x, factor, _rounder(x)), -_rounder(x))


def _power_of_two(whole: Any) -> Any:
    limits = _limits(whole)
    biased = bits_of(_sum(whole, _rounder(whole) + limits.maxexp - 1))
    return reinterpret(biased << limits.nmant, dtype_of(whole))


def _split_exp(x: Any, body: Callable[[Any, Any], Any]) -> Any:
    """`body(n, excess)`, where e^x is 2^n (1 + excess)."""
    high, low = _LOG_2[dtype_of(x)]
    terms = [1 / math.factorial(n) for n in range(2, _EXP_TERMS[dtype_of(x)] + 1)]

    def excess(rest: Any) -> Any:
        return _fma(_polynomial(rest, terms), _product(rest, rest), rest)

    return let(
        _rounded(x, 1 / math.log(2)),
        lambda n: body(n, let(_fma(n, -low, _fma(n, -high, x)), excess)),
    )


def _exp(x: Any) -> Any:
    def scaled(n: Any, excess: Any) -> Any:
        # In two steps, since 2^n may be a denormal or too large.
        return let(
            _rounded(n, 0.5),
            lambda half: _fma(
                _product(_sum(excess, 1), _power_of_two(half)), _power_of_two(_fma(half, -1, n)), 0
            ),
        )

    # A masked score would otherwise underflow, which is slow on some processors.
    is_far = intrinsic("abs", x) > like(x, 1 - math.log(_limits(x).smallest_subnormal))
    near = let(select(is_far, 0, x), lambda x: _split_exp(x, scaled))
    return select(is_far, select(x > like(x, 0), like(x, math.inf), 0), near)


def _tanh(x: Any) -> Any:
    def expm1(n: Any, excess: Any) -> Any:
        return let(_power_of_two(n), lambda power: _fma(power, excess, _sum(power, -1)))

    grown = let(_at_most(intrinsic("abs", x), 20) * like(x, 2), lambda x: _split_exp(x, expm1))
    return _llvm("copysign", let(grown, lambda grown: grown / _sum(grown, 2)), x)


def _erf(x: Any) -> Any:
    if dtype_of(x) == "float64":
        return intrinsic("erf", x)

    def complement(n: Any, excess: Any) -> Any:
        return let(_power_of_two(n), lambda power: _fma(-power, excess, _fma(power, -1, 1)))

    def of_size(x: Any) -> Any:
        near = let(_product(x, x), lambda square: _fma(_polynomial(square, _ERF_NEAR), x, x))
        exponent = let(_sum(x, -1), lambda beyond: _polynomial(beyond, _ERF_FAR))
        far = let(exponent, lambda exponent: _split_exp(exponent, complement))
        return select(x < like(x, 1), near, far)

    return _llvm("copysign", let(_at_most(intrinsic("abs", x), 4), of_size), x)


def _log(x: Any) -> Any:
    limits, (high, low) = _limits(x), _LOG_2[dtype_of(x)]
    terms = [-2 / (2 * n + 3) for n in range(_LOG_TERMS[dtype_of(x)])]
    is_tiny = x < like(x, limits.smallest_normal)

    def near_one(excess: Any) -> Any:
        # log(1 + e) is 2 atanh(s) for s = e / (2 + e), and 2s is e - s e.
        def series(s: Any) -> Any:
            rest = let(
                _product(s, s), lambda square: _fma(_polynomial(square, terms), square, excess)
            )
            return _fma(-s, rest, excess)

        return let(excess / _sum(excess, 2), series)

    def of_bits(bits: Any) -> Any:
        exponent = (bits - bits_of(like(x, math.sqrt(0.5)))) >> limits.nmant
        fraction = reinterpret(bits - (exponent << limits.nmant), dtype_of(x))
        # Before AVX-512, no vector of int64 converts to floats.
        scaled = exponent.astype("int32").astype(dtype_of(x))
        return let(
            _sum(scaled, select(is_tiny, like(x, -limits.nmant), 0)),
            lambda n: _fma(n, high, _fma(n, low, let(_sum(fraction, -1), near_one))),
        )

    normal = intrinsic("abs", x) * select(is_tiny, like(x, 2**limits.nmant), 1)
    positive = select(x < like(x, math.inf), let(bits_of(normal), of_bits), x)
    other = select(x < like(x, 0), like(x, math.nan), -math.inf)
    return select(x <= like(x, 0), other, positive)


def _log1p(x: Any) -> Any:
    def corrected(total: Any) -> Any:
        lost = _fma(_sum(total, -1), -1, x) / total
        return _sum(_log(total), select(intrinsic("isnan", lost), 0, lost))

    return let(_sum(x, 1), corrected)


def sin_or_cos(name: str, x: Any) -> Any:
    """The "sin" or "cos" of a float32, as a float64 that is good for rounding to float32."""
    terms = [(-1) ** n * math.tau ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(8)]

    def fraction(turns: Any) -> Any:
        return _fma(_rounded(turns, 1), -1, turns)

    def part(turns: Any) -> Any:
        return select(intrinsic("abs", turns) < like(turns, 2**50), fraction(turns), 0)

    def angle(x: Any) -> Any:
        *exact, rest = (x * like(x, factor) for factor in _TURNS)
        return let(reduce(_sum, [*(let(each, part) for each in exact), rest]), fraction)

    def folded(turns: Any) -> Any:
        """The angle within a quarter of a turn of 0 whose sine is the result."""
        if name == "cos":
            return _fma(intrinsic("abs", turns), -1, 0.25)
        mirrored = _fma(turns, -1, _llvm("copysign", like(turns, 0.5), turns))
        return select(intrinsic("abs", turns) > like(turns, 0.25), mirrored, turns)

    def sine(turns: Any) -> Any:
        return let(turns * turns, lambda square: _polynomial(square, terms)) * turns

    return let(let(let(x.astype("float64"), angle), folded), sine)


def maximum(a: Any, b: Any) -> Any:
    """NaN if either operand is."""
    return _llvm("maximum", a, b)


FUNCTIONS = {"exp": _exp, "tanh": _tanh, "erf": _erf, "log": _log, "log1p": _log1p}


def call(name: str, x: Any) -> Any:
    return let(x, FUNCTIONS[name])
