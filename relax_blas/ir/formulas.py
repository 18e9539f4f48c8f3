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
