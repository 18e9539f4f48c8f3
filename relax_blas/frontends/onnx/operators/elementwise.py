"""Arithmetic and activations."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np
from tvm import relax
from tvm.relax import op

from ....ir.formulas import expm1, log1p
from ....ir.queries import compute_dtype, dtype_of, is_float, shape_of
from ..sizes import constant, small_constant
from .registry import OnnxNode, converts, in_float32

Formula = Callable[..., relax.Expr]
Number = Callable[[float], relax.Expr]

converts("Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish")(in_float32)
converts("Log", "Reciprocal", "Sigmoid", "Softsign", "Sqrt", "Sin", "Cos", "Tanh")(in_float32)


@converts("Floor", "Ceil")
def _round(node: OnnxNode) -> relax.Expr:
    """A small constant is folded, as it may go on to become a size."""
    if (value := small_constant(node.x, "float32")) is None:
        return node.by_tvm(node.inputs)
    return relax.const(np.floor(value) if node.name == "Floor" else np.ceil(value), "float32")


@converts("IsNaN", "IsInf")
def _classify(node: OnnxNode) -> relax.Expr:
    x = node.x if node.dtype == "float64" else node.builder.cast(node.x, "float32")
    if node.name == "IsInf":
        signs = {-math.inf: "detect_negative", math.inf: "detect_positive"}
        wanted = [value for value, name in signs.items() if node.attrs.get(name, 1)]
        if len(wanted) < 2:  # Nothing equals NaN.
            return op.equal(x, relax.const(next(iter(wanted), math.nan), dtype_of(x)))
    return node.by_tvm([x])


@converts("Log1p")
def _log1p(node: OnnxNode) -> relax.Expr:
    return node.result(node.builder.precisely(log1p, node.x))


@converts("Expm1")
def _expm1(node: OnnxNode) -> relax.Expr:
    return node.result(expm1(node.builder.upcast(node.x)))


@converts("Mod")
def _remainder(node: OnnxNode) -> relax.Expr:
    if not is_float(node.dtype) or node.attrs.get("fmod"):
        return node.by_tvm(node.inputs)
    a, b = map(node.builder.upcast, node.inputs)
    rest, zero = node.builder.emit(op.mod(a, b)), relax.const(0, dtype_of(a))
    # C's remainder has the dividend's sign, and this one has the divisor's, even if it is zero.
    moved = op.where(op.not_equal(rest < zero, b < zero), rest + b, rest)
    signed_zero = op.where(b < zero, relax.const(-0.0, dtype_of(a)), zero)
    return node.result(op.where(op.equal(rest, zero), signed_zero, moved))


def _where_nan(node: OnnxNode, x: relax.Expr, a: relax.Expr, b: relax.Expr) -> relax.Expr:
    """`a` where `x` is NaN, and elsewhere `b`."""
    return op.where(op.isnan(node.builder.upcast(x)), a, b) if is_float(node.dtype) else b


@converts("Sign")
def _sign(node: OnnxNode) -> relax.Expr:
    """ONNX keeps NaN, as numpy does. In Relax and torch its sign is 0."""
    return _where_nan(node, node.x, node.x, op.sign(node.x))


@converts("Max", "Min")
def _extreme(node: OnnxNode) -> relax.Expr:
    return reduce(op.maximum if node.name == "Max" else op.minimum, node.inputs)


@converts("Sum", "Mean")
def _sum(node: OnnxNode) -> relax.Expr:
    total = reduce(op.add, map(node.builder.upcast, node.inputs))
    if node.name == "Mean":
        total = op.divide(total, relax.const(len(node.inputs), compute_dtype(node.dtype)))
    return node.result(total)


@converts("Pow")
def _power(node: OnnxNode) -> relax.Expr:
    exponent = node.inputs[1]
    value = constant(exponent) if exponent.ty.ndim == 0 else None
    if not is_float(node.dtype) and (value is None or value.item() not in range(65)):
        # In float64, as onnxruntime computes it. A GPU's `pow` may fall just short of an integer.
        exponent = node.builder.cast(exponent, "float64")
        power = node.builder.precisely(op.power, node.x, exponent)
        is_whole = op.equal(op.floor(op.abs(exponent)), exponent)
        return node.result(op.where(is_whole, op.round(power), power))
    exponent = exponent if value is None else value.item()
    return node.builder.cast(
        node.builder.power(node.x, exponent, compute_dtype(node.dtype)), node.dtype
    )


def _literal(bound: relax.Expr | None, default: float) -> float:
    """The value of a bound of `Clip`, or NaN if it is known only at run time."""
    value = np.array(default) if bound is None else constant(bound)
    return math.nan if value is None else float(value.item())


@converts("Clip")
def _clip(node: OnnxNode) -> relax.Expr:
    x, bounds = node.x, node.inputs[1:3]
    if node.opset < 11:
        largest = np.finfo("float32").max
        given = [node.attrs.get("min", -largest), node.attrs.get("max", largest)]
        with np.errstate(over="ignore"):
            bounds = [relax.const(np.array(bound, node.dtype)) for bound in given]
    low, high = map(_literal, bounds, (-math.inf, math.inf))
    if is_float(node.dtype) and low <= high:
        return op.clip(x, low, high)
    for bound, limited in zip(bounds, (op.maximum, op.minimum), strict=True):
        if bound is not None:
            bound = node.builder.reshape(bound, [])
            # As in onnxruntime, a bound that is NaN is no bound.
            x = _where_nan(node, bound, x, limited(x, bound))
    return x


def _activation(*names: str) -> Callable[[Formula], Formula]:
    """Registers `formula(node, x, number)`. `x` is upcast; `number` makes constants for it."""

    def register(formula: Formula) -> Formula:
        @converts(*names)
        def convert(node: OnnxNode) -> relax.Expr:
            dtype = compute_dtype(node.dtype)
            result = formula(node, node.builder.upcast(node.x), lambda n: relax.const(n, dtype))
            return node.result(result)

        return formula

    return register


@_activation("LeakyRelu", "PRelu")
def _leaky_relu(node: OnnxNode, x: relax.Expr, number: Number) -> relax.Expr:
    if node.name == "LeakyRelu":
        slope = number(node.attrs.get("alpha", 0.01))
    else:
        slope = node.builder.upcast(node.inputs[1])
        if node.opset < 7 and slope.ty.ndim == 1:  # Old slopes are per channel, not broadcast.
            slope = node.builder.reshape(slope, [*shape_of(slope), *[1] * (x.ty.ndim - 2)])
    return op.where(x < number(0), x * slope, x)


@_activation("ThresholdedRelu")
def _thresholded_relu(node: OnnxNode, x: relax.Expr, number: Number) -> relax.Expr:
    return op.where(x > number(node.attrs.get("alpha", 1)), x, number(0))


@_activation("Elu")
def _elu(node: OnnxNode, x: relax.Expr, number: Number, alpha: float = 1) -> relax.Expr:
    # exp(x) - 1, in a form that does not cancel near 0.
    below = op.tanh(x * number(0.5)) * (op.exp(x) + number(1))
    return op.where(x < number(0), below * number(node.attrs.get("alpha", alpha)), x)


@_activation("Selu")
def _selu(node: OnnxNode, x: relax.Expr, number: Number) -> relax.Expr:
    alpha, gamma = (1.6732, 1.0507) if node.opset < 6 else (1.6732631921768188, 1.0507010221481323)
    return _elu(node, x, number, alpha) * number(node.attrs.get("gamma", gamma))


@_activation("Softplus", "Mish")
def _softplus(node: OnnxNode, x: relax.Expr, _number: Number) -> relax.Expr:
    # Beyond this threshold softplus(x) equals x, even in float64.
    softplus = op.nn.softplus(x, threshold=40.0)
    return x * op.tanh(softplus) if node.name == "Mish" else softplus
