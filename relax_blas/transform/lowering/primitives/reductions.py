"""Reductions: long sums do not drift, and NaN and the infinities take part."""

import math
from collections.abc import Callable, Sequence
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
from ....ir.reductions import extreme
from ....ir.shapes import Dimension
from ....tir import like
from ...patterns import reduced_axes
from ...rules import Rewrite
from .kernels import copied, rule, scalars_for

# Beyond this many terms, the error of a serial float32 sum can pass 1e-5.
_SHORT = 512


def accumulator_dtype(dtype: str, count: Dimension, kind: str) -> str:
    """The dtype in which a kind of target sums `count` floats. A GPU's fusion adds as a tree."""
    is_short = isinstance(count, int) and count <= _SHORT
    return compute_dtype(dtype) if is_short or kind != "llvm" else "float64"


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
    if wide == dtype and name == "sum":
        return None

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
        if name != "sum":
            value = scalars.divide(value, as_index(count).astype(wide))
        value = scalars.function("sqrt", value) if name == "std" else value
        return value.astype(compute_dtype(dtype)).astype(dtype)

    def kernel(x: tir.Tensor, shape: list[Any], count: Dimension) -> tir.Tensor:
        sums = total(x) if name in ("sum", "mean") else squares(x, total(x), count)
        return tir.compute(name, shape, lambda *index: finish(index, sums, count))

    return rewrite.kernel(name, kernel, x, call.ty.shape, count)


@rule("cumsum")
def _long_scan(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    (x,), dtype, axis = call.args, dtype_of(call), call.attrs.axis
    length = math.prod(shape_of(x)) if axis is None else shape_of(x)[int(axis)]
    wide = accumulator_dtype(dtype, length, rewrite.target.kind.name)
    if dtype not in FLOAT or wide == dtype:
        return None
    scanned = rewrite.emit(relax.op.cumsum(x, axis, wide, bool(call.attrs.exclusive)))
    return copied(rewrite, scanned, dtype)


@rule("prod")
def _product(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    (x,), dtype, axes = call.args, dtype_of(call), reduced_axes(call)
    if dtype not in HALF or is_empty(shape_of(x)):
        return None
    product = relax.op.prod(copied(rewrite, x, "float32"), axes, bool(call.attrs.keepdims))
    return copied(rewrite, rewrite.emit(product), dtype)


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


@rule("argmax", "argmin")
def _position(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """TVM's own skips NaN, and gives -1 if no element beats the dtype's finite limit."""
    (x,), name, dtype = call.args, str(op_name(call)), dtype_of(call.args[0])
    if call.attrs.axis is None:
        x = rewrite.reshape(x, [math.prod(shape_of(x))])
    axis, positions = int(call.attrs.axis or 0) % x.ty.ndim, tir.const(2**32)

    def key(value: Any) -> Any:
        """An int64 whose maximum is wanted."""
        if dtype == "uint64":
            value = tir.bits_of(value) ^ tir.limit("int64", highest=False)
        ranked = (_rank(value, name == "argmax") if dtype in FLOAT else value).astype("int64")
        return ranked if name == "argmax" else ~ranked

    def highest(x: tir.Tensor, term: Callable[..., Any]) -> tir.Tensor:
        return tir.reduce_axes(name, "max", x, [axis], term)

    def kernel(x: tir.Tensor) -> tir.Tensor:
        # The first of equals has the highest negated position. That fits below a key of 32 bits.
        if itemsize(dtype) < 8 and dtype != "uint32":
            best = highest(x, lambda i, _: key(x(*i)) * positions + (positions - 1 - i[axis]))
        else:
            top = highest(x, lambda i, _: key(x(*i)))
            best = highest(
                x,
                lambda i, row: tir.select(
                    tir.equal(key(x(*i)), top(*row)), positions - 1 - i[axis], 0
                ),
            )
        return tir.compute(
            name, best.shape, lambda *i: (~best(*i) & (positions - 1)).astype(dtype_of(call))
        )

    return rewrite.reshape(rewrite.kernel(name, kernel, x), shape_of(call))
