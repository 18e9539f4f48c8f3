"""Finds softmax, layer norm and RMS norm where they are spelled out in arithmetic."""

import math

import tvm_ffi
from tvm import relax

from ...ir.layers import fully_masked_rows, normalize, softmax
from ...ir.queries import dtype_of, op_name, shape_of
from ...ir.shapes import same_shape
from ..patterns import (
    before_upcast,
    either_order,
    is_real,
    keeps_shape,
    operand,
    reduced_axes,
    source_of_row_maxima,
    uniform_value,
)
from ..rules import Rewrite
from .table import CANONICAL

# A tensor and the axes that are reduced.
Rows = tuple[relax.Expr, list[int]]


def _same(rewrite: Rewrite, a: relax.Expr, b: relax.Expr, depth: int = 3) -> bool:
    """Whether two values are one, or are one short formula written twice."""
    if a.same_as(b):
        return True
    operators = ("subtract", "mean", "astype", "exp")
    x, y = rewrite.graph.call(a, *operators), rewrite.graph.call(b, *operators)
    if not depth or x is None or y is None or not x.op.same_as(y.op):
        return False
    return tvm_ffi.structural_equal(x.attrs, y.attrs) and all(
        _same(rewrite, p, q, depth - 1) for p, q in zip(x.args, y.args, strict=True)
    )


def _reduction(rewrite: Rewrite, value: relax.Expr, operator: str) -> Rows | None:
    call = rewrite.graph.call(value, operator)
    if call is None or not call.attrs.keepdims or not is_real(call.args[0]):
        return None
    x = call.args[0]
    view = rewrite.graph.call(x, "memory.view")  # It may only be there to stop TVM's fusion.
    if view is not None and keeps_shape(view, view.args[0]):
        if all(
            isinstance(each, relax.Tuple) or rewrite.graph.call(each, "null_value") is not None
            for each in view.args[2:]
        ):
            x = view.args[0]
    return x, reduced_axes(call)


def _mean(rewrite: Rewrite, value: relax.Expr) -> Rows | None:
    quotient = rewrite.graph.call(value, "divide")
    if quotient is None:
        return _reduction(rewrite, value, "mean")
    rows = _reduction(rewrite, quotient.args[0], "sum")
    if rows is None or not keeps_shape(value, quotient.args[0]):
        return None
    count = math.prod(shape_of(rows[0])[axis] for axis in rows[1])
    whole = isinstance(count, int) and uniform_value(rewrite, quotient.args[1]) == count
    return rows if whole else None


def _base(rewrite: Rewrite, value: relax.Expr, exponent: float) -> relax.Expr | None:
    """The `x` for which `value` is `x ** exponent`, where that is 2, 0.5 or -0.5."""
    if (
        call := rewrite.graph.call(value, {2: "square", 0.5: "sqrt", -0.5: "rsqrt"}[exponent])
    ) is not None:
        return call.args[0]
    call = rewrite.graph.call(value, "power", "multiply", "divide")
    if call is None:
        return None
    (left, right), name = call.args, op_name(call)
    if name == "power" and uniform_value(rewrite, right) == exponent and keeps_shape(call, left):
        return left
    if name == "multiply" and exponent == 2 and _same(rewrite, left, right):
        return left
    if name == "divide" and exponent == -0.5 and uniform_value(rewrite, left) == 1:
        return _base(rewrite, right, 0.5)
    return None


def _centred(rewrite: Rewrite, deviation: relax.Expr, axes: list[int]) -> relax.Expr | None:
    """The `x` of `x - mean(x)`."""
    difference = rewrite.graph.call(deviation, "subtract")
    if difference is None or not (rows := _mean(rewrite, difference.args[1])):
        return None
    return rows[0] if rows[1] == axes and _same(rewrite, rows[0], difference.args[0]) else None


def _axes_of_spread(rewrite: Rewrite, spread: relax.Expr, values: relax.Expr) -> list[int] | None:
    """The axes, if `spread` is the mean square of `values`."""
    if rows := _reduction(rewrite, spread, "variance"):
        x = _centred(rewrite, values, rows[1])
        return rows[1] if x is not None and _same(rewrite, x, rows[0]) else None
    if rows := _mean(rewrite, spread):
        x = _base(rewrite, rows[0], 2)
        return rows[1] if x is not None and _same(rewrite, x, values) else None
    return None


@CANONICAL.on("multiply", "divide")
def _norm(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    divides = op_name(call) == "divide"
    for values, factor in [tuple(call.args)] if divides else either_order(call):
        padded = _base(rewrite, factor, 0.5 if divides else -0.5)
        for spread, constant in either_order(rewrite.graph.call(padded, "add")):
            epsilon = uniform_value(rewrite, constant)
            axes = _axes_of_spread(rewrite, spread, values)
            if epsilon is None or not axes or not keeps_shape(call, values):
                continue
            if axes[0] + len(axes) == values.ty.ndim:
                x = _centred(rewrite, values, axes)
                source, centre = (values, False) if x is None else (x, True)
                return normalize(rewrite, source, len(axes), None, None, epsilon, centre=centre)
    return None


@CANONICAL.on("multiply", "add")
def _affine(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """Moves a weight or a bias into the norm before it, if that has none."""
    for normed, vector in either_order(call):
        norm = rewrite.graph.call(normed, "nn.layer_norm", "nn.rms_norm")
        if (
            norm is None
            or not is_real(call, vector, *norm.args)
            or dtype_of(call) != dtype_of(norm)
        ):
            continue
        (x, weight, *bias), attrs = norm.args, norm.attrs
        rank = len(attrs.axes)
        trailing = [int(axis) % x.ty.ndim - x.ty.ndim for axis in attrs.axes] == [*range(-rank, 0)]
        fits = trailing and same_shape(shape_of(vector), shape_of(x)[-rank:])
        if not fits or rewrite.graph.sole_user(normed) is None:
            continue
        if bias and uniform_value(rewrite, bias[0]) != 0:
            continue
        if op_name(call) == "multiply" and uniform_value(rewrite, weight) == 1:
            return normalize(rewrite, x, rank, vector, None, attrs.epsilon, centre=bool(bias))
        if op_name(call) == "add" and bias:
            weight = weight if attrs.scale else None
            return normalize(rewrite, x, rank, weight, vector, attrs.epsilon, centre=True)
    return None


@CANONICAL.on("nn.softmax")
def _unshifted(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """Drops a subtraction of the row's maximum before a softmax, which does that itself."""
    shifted = rewrite.graph.call(before_upcast(rewrite, call.args[0]), "subtract")
    if shifted is None or not is_real(call) or call.attrs.axis % call.ty.ndim != call.ty.ndim - 1:
        return None
    rows = source_of_row_maxima(rewrite, shifted.args[1])
    if rows is None or not rows.same_as(before_upcast(rewrite, shifted.args[0])):
        return None
    return softmax(rewrite, shifted.args[0], dtype_of(call))


@CANONICAL.on("divide")
def _softmax(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    shifted = rewrite.graph.call(operand(rewrite, call.args[0], "exp"), "subtract")
    if shifted is None:
        return None
    top, total = (
        _reduction(rewrite, shifted.args[1], "max"),
        _reduction(rewrite, call.args[1], "sum"),
    )
    if (rows := source_of_row_maxima(rewrite, shifted.args[1])) is not None:
        if rows.same_as(before_upcast(rewrite, shifted.args[0])):
            top = shifted.args[0], [rows.ty.ndim - 1]
    if not top or not total or top[1] != total[1] or len(top[1]) != 1:
        return None
    if _same(rewrite, total[0], call.args[0]) and _same(rewrite, top[0], shifted.args[0]):
        return softmax(rewrite, top[0], dtype_of(call), top[1][0])
    return None


@CANONICAL.on("where")
def _safe_softmax(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """torch's decomposition of `_safe_softmax`, which is in that of every attention."""
    graph, (condition, zeros, weights) = rewrite.graph, call.args
    found, full = graph.call(weights, "nn.softmax"), graph.call(zeros, "full_like")
    if found is None or not is_real(call, weights) or not keeps_shape(call, weights):
        return None
    if uniform_value(rewrite, zeros if full is None else full.args[1]) != 0:
        return None
    any_of = operand(rewrite, operand(rewrite, condition, "logical_not"), "astype")
    if (reduction := graph.call(any_of, "max")) is None or not reduction.attrs.keepdims:
        return None
    attended = operand(rewrite, reduction.args[0], "astype")
    test = graph.call(operand(rewrite, attended, "logical_not"), "equal")
    (scores,), axis = found.args, found.attrs.axis % call.ty.ndim
    if test is None or not test.args[0].same_as(scores) or reduced_axes(reduction) != [axis]:
        return None
    if uniform_value(rewrite, test.args[1]) != -math.inf or not keeps_shape(test, scores):
        return None
    is_masked = rewrite.emit(fully_masked_rows(scores, axis))
    return relax.op.where(is_masked, relax.const(0, dtype_of(call)), weights)
