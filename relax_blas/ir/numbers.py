"""Evaluates arithmetic on single constants, such as a quantization of one and its inverse."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax

from .queries import dtype_of, is_constant, is_tensor, op_name

ARITHMETIC: dict[str, Callable[..., Any]] = {
    "astype": lambda x: x,
    "round": np.round,
    "clip": np.clip,
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
}


def number_of(x: relax.Expr, producer: Callable[[relax.Expr], Any]) -> float:
    """The one value of `x`, rounded at each step as the graph does. NaN if that is not known."""
    if is_constant(x):
        return float(x.value.numpy().item()) if math.prod(x.value.shape) == 1 else math.nan
    if not is_tensor(x):
        return float(getattr(x, "value", math.nan))
    if (call := producer(x) if isinstance(x, relax.Var) else None) is None:
        return math.nan
    if is_constant(call) or op_name(call) == "reshape":
        return number_of(call if is_constant(call) else call.args[0], producer)
    if (function := ARITHMETIC.get(str(op_name(call)))) is None:
        return math.nan
    with np.errstate(all="ignore"):
        value = function(*(number_of(each, producer) for each in call.args))
        rounded = float(np.array(value).astype(dtype_of(x)))
    return rounded if "float" in dtype_of(x) or rounded == value else math.nan
