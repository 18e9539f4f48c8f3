"""Constant folding and range analysis for integer tensors."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np
from tvm import relax

from ..ir.queries import dtype_of, is_constant, is_integer, op_name
from .effects import RESHAPES
from .graph import Graph
from .view_operators import view_of

_LONGEST_TABLE = 64
_MAX_DEPTH = 10
Range = tuple[int, int]


def table_of(graph: Graph, expr: relax.Expr) -> tuple[np.ndarray, list[relax.Var]] | None:
    """The values of a short tensor that depends on no input, and the bindings that compute it."""
    sizes = [size.static for size in graph.shape(expr) or ()]
    shape = [size for size in sizes if size]
    if len(shape) < len(sizes) or math.prod(shape) > _LONGEST_TABLE:
        return None
    if is_constant(expr):
        return expr.value.numpy(), []
    call = graph.producer(expr)
    name = op_name(call)
    if call is None:
        return None
    if name == "arange" and shape and is_integer(dtype_of(expr)):
        start, step = (getattr(call.args[index], "value", None) for index in (0, 2))
        if isinstance(start, int) and isinstance(step, int):
            return (start + step * np.arange(shape[0])).astype(dtype_of(expr)), [expr]
    if name not in ("astype", "multiply", *RESHAPES):
        return None
    operands = call.args[: 1 + (name == "multiply")]
    found = [table for operand in operands if (table := table_of(graph, operand))]
    if len(found) < len(operands):
        return None
    values = np.asarray(math.prod(table[0] for table in found))
    bindings = [var for table in found for var in table[1]]
    return values.astype(dtype_of(expr)).reshape(shape), [*bindings, expr]


def range_of(graph: Graph, expr: relax.Expr, depth: int = _MAX_DEPTH) -> Range:
    """Bounds on the values of an integer tensor."""
    limits = limits_of(dtype_of(expr))
    if table := table_of(graph, expr):
        return int(table[0].min()), int(table[0].max())
    found = _computed_range(graph, expr, depth - 1) if depth else None
    return found if found and is_within(found, limits) else limits


def limits_of(dtype: str) -> Range:
    limits = ml_dtypes.iinfo(dtype)
    return int(limits.min), int(limits.max)


def is_within(inner: Range, outer: Range) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def clamp_of(graph: Graph, where: relax.Call) -> Range | None:
    """The bounds to which `where(x > c, x, c)` or `where(x < c, x, c)` clamps integers."""
    condition, x, other = where.args
    test = graph.call(condition, "greater", "less") if is_integer(dtype_of(x)) else None
    if test is None or not test.args[0].same_as(x):
        return None
    bound, compared = graph.uniform(other), graph.uniform(test.args[1])
    if not bound or not compared or bound[0] != compared[0]:
        return None
    low, high = limits_of(dtype_of(x))
    return (int(bound[0]), high) if op_name(test) == "greater" else (low, int(bound[0]))


def _computed_range(graph: Graph, var: relax.Var, depth: int) -> Range | None:
    """The range of a call's result, ignoring overflow."""
    if move := view_of(graph, var):
        return range_of(graph, move.source, depth)
    if (call := graph.producer(var)) is None:
        return None
    name = op_name(call)
    if isinstance(call, relax.Var):
        return range_of(graph, call, depth)
    if isinstance(call, relax.TupleGetItem) and call.index == 1:
        top = graph.call(call.tuple_value, "topk")
        shape = None if top is None else graph.shape(top.args[0])
        length = shape[int(top.attrs.axis)].static if top is not None and shape else None
        return (0, length - 1) if length else None
    if name == "where" and (bounds := clamp_of(graph, call)):
        low, high = (
            min(max(x, bounds[0]), bounds[1]) for x in range_of(graph, call.args[1], depth)
        )
        return low, high
    if name in ("concat", "stack") and isinstance(call.args[0], relax.Tuple):
        lows, highs = zip(*(range_of(graph, x, depth) for x in call.args[0].fields), strict=True)
        return min(lows), max(highs)
    if name in ("astype", "flip") and is_integer(dtype_of(call.args[0])):
        return range_of(graph, call.args[0], depth)
    if name not in ("bitwise_and", "bitwise_xor", "right_shift", "add", "subtract"):
        return None
    (a, b), (c, d) = (range_of(graph, x, depth) for x in call.args)
    if name == "bitwise_and":
        masks = [high for low, high in ((a, b), (c, d)) if low >= 0]
        return (0, min(masks)) if masks else None
    if name == "bitwise_xor":
        return (0, 2 ** max(b, d).bit_length() - 1) if min(a, c) >= 0 else None
    if name == "right_shift":
        return (min(a, 0) >> c, max(b, 0) >> c) if 0 <= c < 64 else None
    return (a + c, b + d) if name == "add" else (a - d, b - c)


def holds_codes(graph: Graph, x: relax.Expr, dtype: str) -> bool:
    """Whether it is `clip(round(...) + zero)`, with whole numbers that are within `dtype`."""
    low, high, numbers = -math.inf, math.inf, list[float]()
    while (call := graph.producer(x)) is not None and (name := op_name(call)) != "round":
        if name == "clip" and not numbers:
            least, most = (getattr(bound, "value", 0.5) for bound in call.args[1:])
            low, high = max(low, least), min(high, most)
        elif name == "add" and (zero := graph.uniform(call.args[1])):
            numbers.append(zero[0])
        elif name not in ("astype", *RESHAPES):
            return False
        x = call.args[0]
    is_whole = all(number % 1 == 0 for number in (low, high, *numbers))
    return call is not None and is_whole and is_within((int(low), int(high)), limits_of(dtype))
