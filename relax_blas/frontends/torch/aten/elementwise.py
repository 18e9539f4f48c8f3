"""Elementwise operators. As in torch, half precision is computed in float32."""

import math
from collections.abc import Callable
from typing import Any

import torch
from tvm import relax
from tvm.relax import op

from ....ir.formulas import expm1, log1p
from ....ir.queries import compute_dtype, dtype_of, is_float, is_tensor
from .registry import Site, lowers


def _operands(site: Site, *values: Any) -> list[relax.Expr]:
    return [site.tensor(value, compute_dtype(site.dtype)) for value in values]


def _like(x: relax.Expr, value: float) -> relax.Expr:
    return relax.const(value, dtype_of(x))


def _register(name: str, function: Callable[..., relax.Expr]) -> None:
    lowers(name, arithmetic=True)(lambda site, *xs: site.emit(function(*_operands(site, *xs))))


@lowers("log1p", arithmetic=True)
def _precise_log1p(site: Site, x: relax.Expr) -> relax.Expr:
    return site.cast(site.precisely(log1p, x), compute_dtype(site.dtype))


for _name, _function in {
    "abs": op.abs,
    "atan": op.atan,
    "erf": op.erf,
    "exp": op.exp,
    "expm1": expm1,
    "log": op.log,
    "log10": lambda x: op.divide(op.log(x), _like(x, math.log(10))),
    "log2": lambda x: op.divide(op.log(x), _like(x, math.log(2))),
    "neg": op.negative,
    "reciprocal": lambda x: op.divide(_like(x, 1), x),
    "relu": op.nn.relu,
    "rsqrt": op.rsqrt,
    "sigmoid": op.sigmoid,
    "sign": lambda x: x if dtype_of(x) == "bool" else op.sign(x),
    "silu": op.nn.silu,
    "sqrt": op.sqrt,
    "div.Scalar": op.divide,
    "div.Tensor": op.divide,
    "true_divide.Tensor": op.divide,
}.items():
    _register(_name, _function)


def _register_rounding(name: str, function: Callable[[relax.Expr], relax.Expr]) -> None:
    lowers(name)(lambda site, x: site.emit(function(site.upcast(x))) if is_float(site.dtype) else x)


for _name in ("ceil", "floor", "round", "trunc"):
    _register_rounding(_name, getattr(op, _name))


@lowers("gelu", arithmetic=True)
def _gelu(site: Site, x: relax.Expr, approximate: str) -> relax.Expr:
    if approximate == "tanh":
        return site.gelu_tanh(x, site.dtype)
    return site.emit(op.nn.gelu(site.upcast(x)))


def _combine(site: Site, function: Callable[..., relax.Expr], a: Any, b: Any, alpha: Any) -> Any:
    # One operation on two half-precision tensors rounds just as it would from float32.
    native = all(is_tensor(x) and dtype_of(x) == site.dtype for x in (a, b))
    if not (native and isinstance(alpha, int | float) and alpha == 1):
        a, b = _operands(site, a, b)
    return site.emit(function(a, site.scale(b, alpha)))


@lowers("add.Tensor", "add.Scalar", arithmetic=True)
def _add(site: Site, a: Any, b: Any, alpha: Any) -> relax.Expr:
    return _combine(site, op.logical_or if site.dtype == "bool" else op.add, a, b, alpha)


@lowers("sub.Tensor", "sub.Scalar", arithmetic=True)
def _subtract(site: Site, a: Any, b: Any, alpha: Any) -> relax.Expr:
    return _combine(site, op.subtract, a, b, alpha)


@lowers("mul.Tensor", "mul.Scalar", arithmetic=True)
def _multiply(site: Site, a: Any, b: Any) -> relax.Expr:
    return _combine(site, op.logical_and if site.dtype == "bool" else op.multiply, a, b, 1)


lowers("tanh", arithmetic=True)(lambda site, x: site.tanh(x, site.dtype))
lowers("exp2", arithmetic=True)(lambda site, x: site.power(2.0, x, compute_dtype(site.dtype)))


def _register_precise(name: str) -> None:
    lowers(name)(lambda site, x: site.precisely(getattr(op, name), *_operands(site, x)))


for _name in ("sin", "cos", "tan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh"):
    _register_precise(_name)


@lowers("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar", arithmetic=True)
def _power(site: Site, base: Any, exponent: Any) -> relax.Expr:
    # torch takes these as roots, and the root of -inf is NaN.
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return site.emit((op.sqrt if exponent > 0 else op.rsqrt)(*_operands(site, base)))
    return site.power(base, exponent, compute_dtype(site.dtype))


def _remainders(site: Site, a: relax.Expr, b: relax.Expr) -> tuple[relax.Expr, relax.Expr]:
    """C's remainder of floats, and where its sign is not the divisor's, as Python's is."""
    rest, zero = site.emit(op.mod(a, b)), _like(a, 0)
    below = op.logical_and(op.less(rest, zero), op.greater(b, zero))
    return rest, site.emit(
        op.logical_or(below, op.logical_and(op.greater(rest, zero), op.less(b, zero)))
    )


@lowers("div.Tensor_mode", "div.Scalar_mode")
def _divide_and_round(site: Site, a: Any, b: Any, mode: str | None) -> relax.Expr:
    a, b = _operands(site, a, b)
    if not is_float(site.dtype):
        return site.emit((op.floor_divide if mode == "floor" else op.divide)(a, b))
    quotient = site.emit(op.divide(a, b))
    if mode != "floor":
        return site.emit(op.trunc(quotient)) if mode else quotient
    # TVM's own rounds the quotient first, so that it finds 1 // 0.1 to be 10, not 9.
    rest, opposite = _remainders(site, a, b)
    whole = op.round(op.divide(op.subtract(a, rest), b)) - op.astype(opposite, dtype_of(a))
    return site.emit(op.where(op.equal(b, _like(b, 0)), quotient, whole))


@lowers("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor")
def _remainder(site: Site, a: Any, b: Any) -> relax.Expr:
    a, b = _operands(site, a, b)
    if not is_float(site.dtype):
        return site.emit(op.floor_mod(a, b))
    rest, opposite = _remainders(site, a, b)
    return site.emit(op.where(opposite, op.add(rest, b), rest))


lowers("fmod.Tensor", "fmod.Scalar")(lambda site, *xs: site.emit(op.mod(*_operands(site, *xs))))


def _register_shift(side: str, function: Callable[..., relax.Expr]) -> None:
    names = [
        f"bitwise_{side}_shift.{each}" for each in ("Tensor", "Tensor_Scalar", "Scalar_Tensor")
    ]
    names += [f"__{side[0]}shift__.{each}" for each in ("Tensor", "Scalar")]
    lowers(*names)(lambda site, *xs: site.emit(function(*_operands(site, *xs))))


_register_shift("left", op.left_shift)
_register_shift("right", op.right_shift)


def _extreme(site: Site, wins: Callable[..., relax.Expr], a: Any, b: Any) -> relax.Expr:
    """The operand that wins a comparison. A NaN always does; TVM's `maximum` would drop it."""
    a, b = _operands(site, a, b)
    if site.dtype == "bool":
        return site.emit((op.logical_or if wins is op.greater else op.logical_and)(a, b))
    choose_a = op.logical_or(wins(a, b), op.isnan(a)) if is_float(site.dtype) else wins(a, b)
    return site.emit(op.where(choose_a, a, b))


lowers("maximum")(lambda site, a, b: _extreme(site, op.greater, a, b))
lowers("minimum")(lambda site, a, b: _extreme(site, op.less, a, b))


@lowers("clamp", "clamp.Tensor", arithmetic=True)
def _clamp(site: Site, x: relax.Expr, low: Any, high: Any) -> relax.Expr:
    if low is not None:
        x = _extreme(site, op.greater, x, low)
    return x if high is None else _extreme(site, op.less, x, high)


@lowers("where.self")
def _where(site: Site, condition: relax.Expr, a: relax.Expr, b: relax.Expr) -> relax.Expr:
    return site.emit(op.where(site.cast(condition, "bool"), *_operands(site, a, b)))


def _common_dtype(*values: Any) -> str:
    """The dtype in which torch compares these tensors and numbers."""

    def example(value: Any) -> Any:
        if not is_tensor(value):
            return value if isinstance(value, int | float) else 0
        return torch.empty([1] * value.ty.ndim, dtype=getattr(torch, dtype_of(value)))

    return str(torch.result_type(*map(example, values))).removeprefix("torch.")


def _register_comparison(name: str, function: Callable[..., relax.Expr]) -> None:
    @lowers(f"{name}.Tensor", f"{name}.Scalar")
    def _compare(site: Site, a: Any, b: Any) -> relax.Expr:
        dtype = _common_dtype(a, b)
        dtype = "int32" if dtype == "bool" else dtype
        return site.emit(function(*(site.upcast(site.tensor(x, dtype)) for x in (a, b))))


for _name, _function in {
    "eq": op.equal,
    # TVM's own != is false when an operand is NaN.
    "ne": lambda a, b: op.logical_not(op.equal(a, b)),
    "lt": op.less,
    "le": op.less_equal,
    "gt": op.greater,
    "ge": op.greater_equal,
}.items():
    _register_comparison(_name, _function)


def _register_logic(name: str, *overloads: str) -> None:
    @lowers(f"logical_{name}", *(f"bitwise_{name}.{overload}" for overload in overloads))
    def _logic(site: Site, *values: Any) -> relax.Expr:
        kind = "logical" if site.dtype == "bool" else "bitwise"
        return site.emit(getattr(op, f"{kind}_{name}")(*_operands(site, *values)))


_register_logic("not", "default")
for _name in ("and", "or", "xor"):
    _register_logic(_name, "Tensor", "Scalar")


def _as_float(site: Site, x: relax.Expr) -> relax.Expr:
    return x if dtype_of(x) == "float64" else site.cast(x, "float32")


lowers("isnan")(lambda site, x: site.emit(op.isnan(_as_float(site, x))))
lowers("isinf")(lambda site, x: site.emit(op.isinf(_as_float(site, x))))
