"""Elementwise operators on floats: NaN and infinity are kept, and float32 is precise."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tvm import relax

from .... import tir
from ....descriptions.dtypes import FLOAT, HALF
from ....ir.queries import compute_dtype, dtype_of, is_tensor, op_name
from ....tir import Scalars, cpu_math, like
from ....tir.scalars import FROM_LIBM
from ...rules import Rewrite
from .kernels import copied, device_kind, mapped, rule, scalar_value, scalars_for

# Whether TVM's own lowering of a call would be wrong.
Fault = Callable[[Rewrite, relax.Call], bool]


def _in_floats(
    rewrite: Rewrite,
    call: relax.Call,
    function: Callable[..., Any],
    operands: Sequence[relax.Expr] | None = None,
) -> relax.Expr | None:
    """`function(scalars, *elements)`, with half precision computed in float32."""
    dtype = dtype_of(call.args[0])
    if dtype not in FLOAT:
        return None
    scalars = scalars_for(rewrite)

    def element(*values: Any) -> Any:
        return function(scalars, *(x.astype(compute_dtype(dtype)) for x in values)).astype(
            dtype_of(call)
        )

    operands = call.args if operands is None else operands
    if scalars.is_vectorized and dtype == "bfloat16" and all(map(is_tensor, operands)):
        operands = [copied(rewrite, x, "float32") for x in operands]  # See tir/cpu_math.py.
    return mapped(rewrite, call, element, operands)


def _mend(name: str, function: Callable[..., Any], *faults: Fault) -> None:
    """Replaces an operator where it has one of `faults`, or everywhere if none is given."""

    @rule(name)
    def replace(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
        if dtype_of(call.args[0]) not in FLOAT:
            return None
        faulty = not faults or any(fault(rewrite, call) for fault in faults)
        return _in_floats(rewrite, call, function) if faulty else None


def _is_half(_rewrite: Rewrite, call: relax.Call) -> bool:
    """TVM would round each step, or find no such function."""
    return dtype_of(call.args[0]) in HALF


def _on_llvm(rewrite: Rewrite, _call: relax.Call) -> bool:
    return device_kind(rewrite) == "llvm"


def _has_no_vectors(rewrite: Rewrite, _call: relax.Call) -> bool:
    """TVM calls C's library for each element of a CPU's kernel."""
    return rewrite.target.kind.name == "llvm"


def _on_gpu(rewrite: Rewrite, call: relax.Call) -> bool:
    return not _on_llvm(rewrite, call)


def _has_fast_math(rewrite: Rewrite, call: relax.Call) -> bool:
    return device_kind(rewrite) == "cuda" and dtype_of(call.args[0]) != "float64"


def _is_too_coarse(rewrite: Rewrite, call: relax.Call) -> bool:
    return _has_fast_math(rewrite, call) and scalars_for(rewrite).precise


def _has_literal_zero(rewrite: Rewrite, call: relax.Call) -> bool:
    """TVM writes a constant into its kernel, and then takes a product with 0 for 0."""
    return any(scalar_value(rewrite, x) == 0 for x in call.args)


def _function(name: str) -> Callable[..., Any]:
    return lambda scalars, *operands: scalars.function(name, *operands)


def _selu(scalars: Scalars, x: Any) -> Any:
    below = like(x, 1.6732632423543772) * scalars.subtract(scalars.function("exp", x), like(x, 1))
    positive = scalars.compare("greater", x, like(x, 0))
    return like(x, 1.0507009873554805) * tir.select(positive, x, below)


def _log1p_exp(scalars: Scalars, x: Any) -> Any:
    return scalars.function("log1p", scalars.function("exp", x))


def _log_add_exp(scalars: Scalars, a: Any, b: Any) -> Any:
    # Equal infinities have no difference.
    distance = tir.intrinsic("abs", scalars.subtract(a, b))
    gap = tir.select(scalars.compare("equal", a, b), 0, distance)
    return scalars.extreme("maximum", a, b) + _log1p_exp(scalars, -gap)


def _sign(scalars: Scalars, x: Any) -> Any:
    above, below = (scalars.compare(name, x, like(x, 0)) for name in ("greater", "less"))
    return tir.select(above, 1, tir.select(below, like(x, -1), 0))


def _remainder(scalars: Scalars, a: Any, b: Any) -> tuple[Any, Any]:
    """C's remainder, and whether its sign is not the divisor's, as Python's is."""
    rest, zero = scalars.function("fmod", a, b), like(a, 0)
    opposite = scalars.compare("less", rest, zero) ^ scalars.compare("less", b, zero)
    return rest, tir.all_of(scalars.compare("not_equal", rest, zero), opposite)


def _floor_mod(scalars: Scalars, a: Any, b: Any) -> Any:
    rest, opposite = _remainder(scalars, a, b)
    return tir.select(opposite, rest + b, rest)


def _floor_divide(scalars: Scalars, a: Any, b: Any) -> Any:
    # The floor of the rounded quotient would make 1 // 0.1 ten, not nine.
    rest, opposite = _remainder(scalars, a, b)
    whole = tir.intrinsic("round", scalars.divide(scalars.subtract(a, rest), b))
    floor = tir.select(opposite, scalars.subtract(whole, like(a, 1)), whole)
    return tir.select(scalars.compare("equal", b, like(b, 0)), scalars.divide(a, b), floor)


def _against_infinity(relation: str, scalars: Scalars, x: Any) -> Any:
    return scalars.compare(relation, tir.intrinsic("abs", x), like(x, math.inf))


_POWERS: dict[float, Callable[[Scalars, Any], Any]] = {
    2: lambda _, x: x * x,
    3: lambda _, x: x * x * x,
    4: lambda _, x: x * x * x * x,
    0.5: _function("sqrt"),
    -0.5: _function("rsqrt"),
    -1: lambda s, x: s.divide(like(x, 1), x),
}


@rule("power")
def _simple_power(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """A precise `pow` is slow."""
    if scalar_value(rewrite, call.args[0]) == 2 and _has_fast_math(rewrite, call):
        return _in_floats(rewrite, call, _function("exp2"), call.args[1:])
    function = _POWERS.get(scalar_value(rewrite, call.args[1]))
    return function and _in_floats(rewrite, call, function, call.args[:1])


@rule("sin", "cos")
def _sin_or_cos_on_cpu(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    if not _has_no_vectors(rewrite, call) or dtype_of(call) == "float64":
        return None
    name = str(op_name(call))
    return _in_floats(rewrite, call, lambda _, x: cpu_math.sin_or_cos(name, x).astype("float32"))


_mend("multiply", Scalars.multiply, _has_literal_zero)
_mend("divide", Scalars.divide, _has_literal_zero, _has_fast_math)
_mend("floor_divide", _floor_divide)
_mend("floor_mod", _floor_mod)
_mend("mod", _function("fmod"), _is_half, _has_fast_math, _has_literal_zero)
_mend("power", _function("pow"), _is_half, _has_fast_math)
_mend("atan2", _function("atan2"), _is_half, _has_fast_math)
_mend("log_add_exp", _log_add_exp)
_mend("negative", Scalars.negative, _is_too_coarse)
_mend("sign", _sign, _has_fast_math)
_mend("abs", _function("abs"), _has_fast_math)
_mend("exp", Scalars.exp, _is_half, _is_too_coarse, _has_no_vectors)
_mend("tanh", _function("tanh"), _is_half, _is_too_coarse, _on_llvm)
_mend("log", _function("log"), _is_half, _has_fast_math, _has_no_vectors)
_mend("erf", Scalars.erf, _is_half, _has_no_vectors)
for _name in ("sqrt", "rsqrt", "sin", "cos", "floor", "ceil"):
    _mend(_name, _function(_name), _is_half, _has_fast_math)
for _name in FROM_LIBM:
    _mend(_name, _function(_name), _is_half, _has_fast_math, _on_llvm)
for _name in ("round", "trunc"):
    _mend(_name, lambda _, x, name=_name: tir.intrinsic(name, x), _is_half)

_mend("sigmoid", Scalars.sigmoid, _is_half, _is_too_coarse, _has_no_vectors)
_mend("nn.silu", Scalars.silu, _is_half, _is_too_coarse, _has_no_vectors)
_mend("nn.gelu_tanh", Scalars.gelu_tanh, _is_half, _is_too_coarse, _has_no_vectors)
_mend("nn.gelu", Scalars.gelu, _is_half, _has_no_vectors)
_mend("nn.selu", _selu)
_mend("nn.relu", Scalars.relu)
for _name in ("maximum", "minimum"):
    _mend(_name, lambda s, a, b, name=_name: s.extreme(name, a, b))

_mend("not_equal", lambda s, a, b: s.compare("not_equal", a, b))
_mend("isnan", lambda _, x: tir.intrinsic("isnan", x), _is_half)
_mend("isinf", partial(_against_infinity, "equal"), _is_half, _on_gpu)
_mend("isfinite", partial(_against_infinity, "less"))


@rule("clip")
def _clip(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    x, *bounds = call.args
    if dtype_of(x) not in FLOAT:
        return None

    def clipped(scalars: Scalars, x: Any, low: Any, high: Any) -> Any:
        return scalars.extreme("minimum", scalars.extreme("maximum", x, low), high)

    limits = [rewrite.tensor(getattr(b, "value", b), compute_dtype(dtype_of(x))) for b in bounds]
    return _in_floats(rewrite, call, clipped, [x, *limits])


@rule("nn.softplus")
def _softplus(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    def softplus(scalars: Scalars, x: Any) -> Any:
        beta, threshold = like(x, call.attrs.beta), like(x, call.attrs.threshold)
        curved = scalars.divide(_log1p_exp(scalars, x * beta), beta)
        return tir.select(scalars.compare("greater", x * beta, threshold), x, curved)

    return _in_floats(rewrite, call, softplus)
