"""Functions for which Relax has no operator. The matcher knows their form."""

import math

from tvm import relax
from tvm.relax import op


def log1p(x: relax.Expr) -> relax.Expr:
    """For an `x` of float64."""
    # The quotient corrects for the rounding of 1 + x, which would swamp a small x.
    one, infinity = (relax.const(number, "float64") for number in (1, math.inf))
    total = op.add(x, one)
    corrected = op.multiply(op.log(total), op.divide(x, op.subtract(total, one)))
    return op.where(op.logical_or(op.equal(total, one), op.equal(x, infinity)), x, corrected)


def expm1(x: relax.Expr) -> relax.Expr:
    """For an `x` that has been emitted, of float32 or float64."""

    def number(value: float) -> relax.Expr:
        return relax.const(value, str(x.ty.dtype))

    # Near zero, where exp(x) - 1 cancels, the Taylor series is exact to float64.
    series = number(1)
    for n in range(8, 1, -1):
        series = op.add(number(1), op.multiply(op.divide(x, number(n)), series))
    small = op.less(op.abs(x), number(0.05))
    return op.where(small, op.multiply(x, series), op.subtract(op.exp(x), number(1)))
