"""Finds `clip` where a constant bound is spelled as a `where` that propagates NaN."""

import math

from tvm import relax

from ... import tir
from ...ir.queries import op_name
from ..patterns import either_order, is_real, keeps_shape, uniform_value
from ..rules import Rewrite
from .table import CANONICAL


@CANONICAL.on("where")
def _bounded(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    condition, x, other = call.args
    if not is_real(x) or not keeps_shape(call, x):
        return None
    for compared, invalid in either_order(rewrite.graph.call(condition, "logical_or")):
        test, nan = (
            rewrite.graph.call(compared, "greater", "less"),
            rewrite.graph.call(invalid, "isnan"),
        )
        if test is None or nan is None or not all(each.args[0].same_as(x) for each in (test, nan)):
            continue
        bound = uniform_value(rewrite, other)
        if bound is not None and bound == uniform_value(rewrite, test.args[1]):
            bounds = (bound, math.inf) if op_name(test) == "greater" else (-math.inf, bound)
            return relax.op.clip(x, *map(_exact, bounds))
    return None


def _exact(bound: float) -> relax.Expr:
    """The bound as a float64, since TVM would turn a Python float into a float32."""
    return tir.const(bound, "float64")
