"""Reductions: long sums do not drift, and NaN and the infinities take part."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tvm import relax

from .... import tir
from ....descriptions.dtypes import FLOAT, HALF, itemsize
from ....ir.queries import (
    as_index,
    compute_dtype,
    dtype_of,
    is_empty,
    is_integer,
    op_name,
    shape_of,
)
from ....ir.reductions import extreme, summable
from ....ir.shapes import Dimension, ceil_div, is_single
from ....tir import like
from ...patterns import reduced_axes
from ...rules import Rewrite
from .kernels import copied, rule, scalars_for

# Beyond this many terms, the error of a serial float32 sum can pass 1e-5.
_SHORT = 512
# A GPU's threads share a row, so that each adds only some of its terms.
_SHORT_ON_GPU = 16384
_FEW = 16
# The elements that one thread of a GPU compares.
_PER_THREAD = 64


def accumulator_dtype(dtype: str, count: Dimension, kind: str = "llvm") -> str:
    """The dtype in which a kind of target sums `count` floats."""
    longest = {"llvm": _SHORT, "cuda": _SHORT_ON_GPU, "rocm": _SHORT_ON_GPU}.get(kind)
    if longest is None or (isinstance(count, int) and count <= longest):
        return compute_dtype(dtype)
    return "float64"


def _count(x: Any, axes: list[int]) -> Dimension:
    return math.prod(shape_of(x)[axis] for axis in axes)


@rule("sum", "mean", "prod", "max", "min", "argmax", "argmin", "variance", "std")
def _trivial(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """TVM cannot reduce no axis, and leaves a reduction of no elements unwritten."""
    (x,), name, dtype = call.args, str(op_name(call)), dtype_of(call)
    if x.ty.ndim == 0 and name not in ("variance", "std"):
        return relax.const(0, dtype) if name.startswith("arg") else x
    count = _count(x, reduced_axes(call)) if x.ty.ndim else 1
    if not isinstance(count, int) or count or dtype not in FLOAT or name in ("sum", "prod"):
        return None
    value = {"max": -math.inf, "min": math.inf}.get(name, math.nan)
    return rewrite.broadcast(relax.const(value, dtype), shape_of(call))


@rule("sum")
def _few_terms(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """A sum of a few rows, as over experts. Spelled out, it fuses with what is around it."""
    (x,), axes, dtype = call.args, reduced_axes(call), dtype_of(call)
    count = _count(x, axes)
    is_outer = len(axes) == 1 and axes[0] < x.ty.ndim - 1
    if dtype not in FLOAT or not is_outer or not isinstance(count, int) or not 1 < count <= _FEW:
        return None
    view = rewrite.graph.call(x, "memory.view")  # See `summable`.
    if view is not None and isinstance(view.args[3], relax.Tuple) and view.args[0].ty == x.ty:
        x = view.args[0]

    def element(index: list[Any], x: tir.Tensor) -> Any:
        before, after = index[: axes[0]], index[axes[0] + bool(call.attrs.keepdims) :]
        terms = (x(*before, as_index(i), *after).astype(compute_dtype(dtype)) for i in range(count))
        return tir.total(terms).astype(dtype)

    return rewrite.compute("terms", shape_of(call), element, x)


@rule("sum", "mean", "variance", "std")
def _sum(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    (x,), name, dtype = call.args, str(op_name(call)), dtype_of(call)
    axes, scalars = reduced_axes(call) if x.ty.ndim else [], scalars_for(rewrite)
    count = _count(x, axes)
    if isinstance(count, int) and count == 0:
        return None
    if dtype in FLOAT:
        wide = accumulator_dtype(dtype, count, scalars.kind)
    elif is_integer(dtype) and name == "sum":
        # LLVM assumes that a sum does not overflow.
        wide = "int64" if scalars.kind == "llvm" and itemsize(dtype) < 8 else dtype
    else:
        return None
    source = x if scalars.kind == "llvm" or not axes else summable(rewrite, x, axes)
    exact = name == "sum" or (scalars.kind != "cuda" and x.ty.ndim)
    if wide == dtype and isinstance(count, int) and exact:
        return None if source.same_as(x) else relax.Call(call.op, [source], call.attrs)

    def total(x: tir.Tensor) -> tir.Tensor:
        return tir.reduce_axes("total", "sum", x, axes, lambda i, _: x(*i).astype(wide))

    def squares(x: tir.Tensor, sums: tir.Tensor, count: Dimension) -> tir.Tensor:
        def square(index: list[Any], row: Any) -> Any:
            mean = scalars.divide(sums(*row), as_index(count).astype(wide))
            deviation = scalars.subtract(x(*index).astype(wide), mean)
            return deviation * deviation

        return tir.reduce_axes("squares", "sum", x, axes, square)

    def finish(index: Sequence[Any], sums: tir.Tensor, count: Dimension) -> Any:
        dropped = axes if call.attrs.keepdims else ()
        value = sums(*(i for axis, i in enumerate(index) if axis not in dropped))
        if not isinstance(count, int):
            value = tir.select(count > 0, value, 0)
        if name != "sum":
            value = scalars.divide(value, as_index(count).astype(wide))
        value = scalars.function("sqrt", value) if name == "std" else value
        return value.astype(compute_dtype(dtype)).astype(dtype)

    def kernel(x: tir.Tensor, shape: list[Any], count: Dimension) -> tir.Tensor:
        sums = total(x) if name in ("sum", "mean") else squares(x, total(x), count)
        return tir.compute(name, shape, lambda *index: finish(index, sums, count))

    if rewrite.target.kind.name == "llvm":
        is_split = isinstance(count, int)  # A kernel for each loop, which the threads can share.
    else:
        # The last step then fuses with what follows. Inside a sum to one number, it would crash
        # TVM's GPU scheduler.
        is_scalar_mean = name == "mean" and is_single(shape_of(call))
        is_split = scalars.kind != "llvm" and (name == "sum" or is_scalar_mean)
    if not is_split:
        return rewrite.kernel(name, kernel, source, call.ty.shape, count)
    sums = rewrite.kernel("total", total, source)
    if name in ("variance", "std"):
        sums = rewrite.kernel("squares", squares, source, sums, count)
    return rewrite.compute(name, shape_of(call), finish, sums, count)


@rule("prod")
def _product(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    (x,), dtype, axes = call.args, dtype_of(call), reduced_axes(call)
    count = _count(x, axes)
    if dtype == "bool" or is_empty(shape_of(x)) or (dtype not in HALF and isinstance(count, int)):
        return None
    x = copied(rewrite, x, compute_dtype(dtype))
    product = rewrite.kernel(
        "prod", partial(tir.stock_reduction, "prod"), x, axes, call.attrs.keepdims
    )

    def finish(index: list[Any], product: tir.Tensor, count: Dimension) -> Any:
        return tir.select(as_index(count) > 0, product(*index), 1).astype(dtype)

    return rewrite.compute("prod", shape_of(call), finish, product, count)


@rule("max", "min")
def _extreme(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    if dtype_of(call) not in FLOAT:
        return None
    x = copied(rewrite, call.args[0], compute_dtype(dtype_of(call)))
    result = extreme(rewrite, x, reduced_axes(call), op_name(call) == "max")
    return rewrite.reshape(copied(rewrite, result, dtype_of(call)), shape_of(call))


def _rank(x: Any, largest: bool) -> Any:
    """An integer that orders floats as torch does: NaN always wins, and -0 equals 0."""
    x = x.astype(compute_dtype(dtype_of(x)))
    bits = tir.bits_of(x)
    top = tir.limit(dtype_of(bits), highest=True)
    ordered = tir.select(bits < like(bits, 0), -(bits & top), bits)
    return tir.select(tir.intrinsic("isnan", x), top if largest else -top, ordered)


def _tournament(rewrite: Rewrite, x: relax.Expr, key: Callable[[Any], Any]) -> relax.Expr:
    """An argmax of `key` as a tree of kernels. TVM would give a whole row to one thread.

    Each int64 holds a key above its negated position, so a maximum prefers the first of equals.
    """
    positions = tir.const(2**32, "int64")

    def round_of(x: tir.Tensor, is_first: bool) -> tir.Tensor:
        length = int(x.shape[-1])
        winners = ceil_div(length, _PER_THREAD)

        def winner(*index: Any) -> Any:
            places = (
                tir.minimum(index[-1] + start, length - 1) for start in range(0, length, winners)
            )
            values = ((x(*index[:-1], place), place) for place in places)
            best = tir.maximum(*(key(v) * positions - at if is_first else v for v, at in values))
            return best if winners > 1 else -best & (positions - 1)

        return tir.compute("tournament", [*x.shape[:-1], winners], winner)

    result = x
    while shape_of(result)[-1] > 1:
        kernel = partial(round_of, is_first=result.same_as(x))
        result = rewrite.kernel("tournament", kernel, result, attrs=tir.OPAQUE)
    return result


@rule("argmax", "argmin")
def _position(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """TVM's own skips NaN, and gives -1 if no element beats the dtype's finite limit."""
    (x,), name = call.args, str(op_name(call))
    axis = None if call.attrs.axis is None else int(call.attrs.axis)

    def key(value: Any) -> Any:
        if dtype_of(x) in FLOAT:
            return _rank(value, name == "argmax")
        return value if itemsize(dtype_of(x)) >= 4 else value.astype("int32")

    def kernel(x: tir.Tensor) -> tir.Tensor:
        keys = tir.compute("keys", x.shape, lambda *i: key(x(*i)))
        found = tir.stock_reduction(name, keys, axis, call.attrs.keepdims)
        return tir.compute(
            "compute", found.shape, lambda *i: tir.maximum(found(*i).astype(dtype_of(call)), 0)
        )

    length, is_last = shape_of(x)[-1], x.ty.ndim == 1 or axis in (-1, x.ty.ndim - 1)
    is_long = isinstance(length, int) and _PER_THREAD < length < 2**31
    # An int64 must have room for a key, or its negative, above a position.
    packs = itemsize(dtype_of(x)) < 4 or dtype_of(x) == "float32"
    if rewrite.target.kind.name != "llvm" and is_last and is_long and packs:
        sign = tir.const(1 if name == "argmax" else -1, "int64")
        found = _tournament(rewrite, x, lambda value: key(value).astype("int64") * sign)
        return rewrite.reshape(rewrite.cast(found, dtype_of(call)), shape_of(call))
    return rewrite.kernel(name, kernel, x)
