"""Elementwise operators on integers: they wrap around, and no operand stops the process."""

import math
from collections.abc import Callable
from typing import Any

from tvm import relax

from .... import tir
from ....descriptions.dtypes import itemsize
from ....ir.queries import dtype_of, is_integer, is_tensor, op_name
from ....matching.effects import RESHAPES
from ....tir import Scalars, like
from ...rules import Rewrite
from .kernels import device_kind, mapped, rule, scalar_value


def _is_small(rewrite: Rewrite, x: relax.Expr, depth: int = 6) -> bool:
    """Whether it is an index that was computed from numbers alone, and is far from wrapping."""
    call: Any = rewrite.graph.value_of(x) if depth else None
    if op_name(call) == "arange":
        return all(tir.is_static(y) and abs(int(y)) < 2**24 for y in call.args)
    if op_name(call) in ("add", "subtract", "abs", "negative", "mod", "floor_mod", *RESHAPES):
        return all(_is_small(rewrite, y, depth - 1) for y in call.args if is_tensor(y))
    return abs(math.inf if (number := scalar_value(rewrite, x)) is None else number) < 2**24


def _mend(name: str, function: Callable[..., Any]) -> None:
    @rule(name)
    def replace(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
        # Left plain, index arithmetic stays visible to a fusion.
        is_index = dtype_of(call) == "int64" and all(_is_small(rewrite, x) for x in call.args)
        if is_index or not is_integer(dtype_of(call)):
            return None
        scalars = Scalars(device_kind(rewrite))
        return mapped(rewrite, call, lambda *values: function(scalars, *values))


def _negative(scalars: Scalars, x: Any) -> Any:
    # TVM folds an unsigned 0 - x to 0.
    return scalars.wrapping("+", ~x, like(x, 1))


def _is_signed(x: Any) -> bool:
    return dtype_of(x).startswith("int")


_mend("add", lambda s, a, b: s.wrapping("+", a, b))
_mend("subtract", lambda s, a, b: s.wrapping("-", a, b))
_mend("multiply", lambda s, a, b: s.wrapping("*", a, b))
_mend("square", lambda s, x: s.wrapping("*", x, x))
_mend("negative", _negative)
_mend("abs", lambda s, x: tir.select(x < like(x, 0), _negative(s, x), x))
_mend("bitwise_not", lambda s, x: s.wrapping("+", ~x, like(x, 0)))
_mend("sign", lambda s, x: s.wrapping("-", *(c.astype(dtype_of(x)) for c in (x > 0, x < 0))))


_ON_BOOLS = {
    "equal": lambda a, b: tir.logical_not(a ^ b),
    "not_equal": lambda a, b: a ^ b,
    "less": lambda a, b: tir.all_of(tir.logical_not(a), b),
    "less_equal": lambda a, b: tir.any_of(tir.logical_not(a), b),
    "greater": lambda a, b: tir.all_of(a, tir.logical_not(b)),
    "greater_equal": lambda a, b: tir.any_of(a, tir.logical_not(b)),
    "maximum": tir.any_of,
    "minimum": tir.all_of,
}


@rule(*_ON_BOOLS)
def _compare_bools(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """On llvm, TVM compares them as floats, which does not compile."""
    if dtype_of(call.args[0]) != "bool" or device_kind(rewrite) != "llvm":
        return None
    return mapped(rewrite, call, _ON_BOOLS[str(op_name(call))])


@rule("left_shift", "right_shift")
def _shift(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """A count that is negative, or the width or more, shifts every bit out."""
    dtype, left = dtype_of(call), op_name(call) == "left_shift"
    if not is_integer(dtype):
        return None
    width = 8 * itemsize(dtype)
    if not left and scalar_value(rewrite, call.args[1]) in range(width):
        return None
    scalars = Scalars(device_kind(rewrite))

    def shifted(x: Any, count: Any) -> Any:
        inside = tir.equal(count >> like(x, width.bit_length() - 1), 0)
        count = tir.select(inside, count, width - 1)
        if left:
            power = scalars.cast(tir.const(1, "uint64") << count.astype("uint64"), dtype)
            return tir.select(inside, scalars.wrapping("*", x, power), 0)
        return x >> count if _is_signed(x) else tir.select(inside, x >> count, 0)

    return mapped(rewrite, call, shifted)


_DIVISIONS = {
    "divide": "truncdiv",
    "mod": "truncmod",
    "floor_divide": "floordiv",
    "floor_mod": "floormod",
}


@rule(*_DIVISIONS)
def _division(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """The CPU traps on a divisor of 0, and on the lowest number divided by -1."""
    if not is_integer(dtype_of(call)) or (scalar_value(rewrite, call.args[1]) or 0) > 0:
        return None
    name, scalars = str(op_name(call)), Scalars(device_kind(rewrite))

    def divided(a: Any, b: Any) -> Any:
        result = tir.intrinsic(_DIVISIONS[name], a, b)
        if _is_signed(a):
            by_minus_one = like(a, 0) if name.endswith("mod") else _negative(scalars, a)
            result = tir.if_then_else(tir.equal(b, -1), by_minus_one, result)
        return tir.if_then_else(tir.not_equal(b, 0), result, 0)

    # As in torch, a GPU does not stop for it.
    error = "ValueError: an integer is divided by zero"
    is_cpu = rewrite.target.kind.name == "llvm"
    return mapped(rewrite, call, divided, error=error if is_cpu else None)
