"""Matmuls in which each row meets the weight of its own expert."""

import math

import numpy as np
from tvm import relax
from tvm.relax import Expr, op

from ..descriptions.dtypes import FLOAT
from ..ir.queries import compute_dtype, dtype_of
from ..ir.shapes import Dimension, reshaped, same_shape, type_of


def mm_routed(a: Expr, weights: Expr, routes: Expr, out_dtype: str | None = None) -> Expr:
    """`a[i] @ weights[routes[i]].T` for `weights` [E, N, K]. A route is taken modulo E.

    `a` is [..., K]. `routes` has its leading axes, and may have one more, along which a row goes to
    several experts. The result has the shape of `routes`, and then N.
    """
    (dtype, shape), (_, own) = _operands(a, weights)
    kind, given = type_of(routes, "routes")
    if kind not in ("int32", "int64"):
        raise TypeError(f"routes must be int32 or int64, but are {kind}")
    is_shared = len(given) == len(shape) and isinstance(given[-1], int)
    if not same_shape(given[:-1] if is_shared else given, shape[:-1]):
        raise ValueError(f"routes {given} must be {shape[:-1]}, or have one more constant axis")
    rows = math.prod(given)
    if is_shared and given[-1] != 1:
        a = op.repeat(reshaped(a, [math.prod(shape[:-1]), shape[-1]]), given[-1], axis=0)
    product = routed_product(reshaped(a, [rows, 1, shape[-1]]), weights, reshaped(routes, [rows]))
    product, wanted = reshaped(product, [*given, own[1]]), str(out_dtype or dtype)
    return product if wanted == compute_dtype(dtype) else op.astype(product, wanted)


def mm_grouped(a: Expr, weights: Expr, ends: Expr, out_dtype: str | None = None) -> Expr:
    """`mm_routed` for `a` [M, K], whose rows up to `ends[e]` go to expert e, in order.

    Rows beyond the last end go to the last expert.
    """
    (_, shape), (_, own) = _operands(a, weights)
    kind, given = type_of(ends, "ends")
    if len(shape) != 2 or not same_shape(given, own[:1]) or kind not in ("int32", "int64"):
        raise ValueError(f"a {shape} must be [M, K], and ends {given} must be {own[0]} integers")
    return mm_routed(a, weights, routes_from_ends(ends, shape[0]), out_dtype)


def routed_product(a: Expr, weights: Expr, routes: Expr) -> Expr:
    """For `a` [M, 1, K], in float32 or wider."""
    chosen = op.permute_dims(of_routes(weights, routes), [0, 2, 1])
    return op.matmul(a, chosen, compute_dtype(type_of(a, "a")[0]))


def of_routes(x: Expr, routes: Expr) -> Expr:
    """The part of `x`, such as a bias [E, N], for each route."""
    return op.take(x, routes, axis=0, mode="wrap")


def routes_from_ends(ends: Expr, rows: Dimension) -> Expr:
    places = op.expand_dims(op.arange(0, rows, 1, "int64"), 1)
    passed = op.sum(op.astype(op.less_equal(op.astype(ends, "int64"), places), "int32"), 1)
    return op.minimum(passed, relax.const(type_of(ends, "ends")[1][0] - 1, "int32"))


def histogram(x: Expr, bins: int, low: float, high: float) -> Expr:
    """int32 counts of a vector in equal bins from `low` to `high`. What is outside is ignored."""
    dtype = dtype_of(x)
    first, last, count = (relax.const(np.array(n).astype(dtype), dtype) for n in (low, high, bins))
    inside = op.logical_and(op.greater_equal(x, first), op.less_equal(x, last))
    offset = op.subtract(op.where(inside, x, first), first)
    place = op.astype(op.divide(op.multiply(offset, count), op.subtract(last, first)), "int32")
    place = op.minimum(place, relax.const(bins - 1, "int32"))
    zeros = op.broadcast_to(relax.const(0, "int32"), [bins])
    return op.scatter_elements(zeros, place, op.astype(inside, "int32"), 0, "add")


def _operands(a: Expr, weights: Expr) -> list[tuple[str, list[Dimension]]]:
    (dtype, shape), (other, own) = both = [type_of(a, "a"), type_of(weights, "weights")]
    if dtype not in FLOAT or other != dtype:
        raise TypeError(f"a and weights must be of one float dtype, but are {dtype} and {other}")
    if len(own) != 3 or not isinstance(own[0], int) or not same_shape(shape[-1:], own[-1:]):
        raise ValueError(f"weights {own} must be [E, N, K] with a constant E, for a {shape}")
    return both
