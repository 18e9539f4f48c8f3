"""Reductions, scans, and the operators that sort or search an axis."""

import math
from functools import partial
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op

from .... import tir
from ....ir.queries import as_index, compute_dtype, dtype_of, is_empty, is_float, shape_of
from ....ir.shapes import equals
from ...common.slicing import replaced, window
from ...errors import ModelError
from .axes import around_axis, split_for_reduction
from .registry import OnnxNode, checked_axis, converts, in_float32

converts("GlobalAveragePool", "GlobalLpPool")(in_float32)


@converts("CumSum", "CumProd")
def _scan(node: OnnxNode) -> relax.Expr:
    builder, flip = (
        node.builder,
        partial(op.flip, axis=1) if node.attrs.get("reverse") else lambda x: x,
    )
    x, scan = builder.upcast(around_axis(node, 1).x), getattr(op, node.name.lower())
    result = scan(flip(x), 1, dtype_of(x), bool(node.attrs.get("exclusive")))
    return builder.reshape(node.result(flip(result)), shape_of(node.x))


def _compute_dtype(node: OnnxNode) -> str:
    if node.name in ("ReduceMax", "ReduceMin"):
        return "uint8" if node.dtype == "bool" else node.dtype
    has_fractions = node.name in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMean")
    return "float64" if has_fractions and not is_float(node.dtype) else compute_dtype(node.dtype)


@converts("ReduceMax", "ReduceMin", "ReduceSum", "ReduceMean", "ReduceProd", "ReduceSumSquare")
@converts("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
def _reduce(node: OnnxNode) -> relax.Expr:
    axes, keep, rank = (
        node.known(1, "axes", []),
        bool(node.attrs.get("keepdims", 1)),
        node.x.ty.ndim,
    )
    if not node.attrs.get("noop_with_empty_axes") and axes == []:
        axes = range(rank)
    if axes is not None:
        return _reduced(node, node.x, sorted({checked_axis(axis, rank) for axis in axes}), keep)
    split, shape = split_for_reduction(node, 1, keep)
    if is_empty(shape_of(node.x)):
        return node.builder.broadcast(_of_nothing(node), shape)
    x = node.builder.reshape(node.x, split)
    return node.sizes.reshaped(_reduced(node, x, list(range(1, 2 * rank, 2)), False), shape)


def _of_nothing(node: OnnxNode) -> relax.Expr:
    """The reduction of no elements."""
    low, high, mean = -math.inf, math.inf, math.nan
    if not is_float(node.dtype):
        limits = None if node.dtype == "bool" else np.iinfo(node.dtype)
        low, high, mean = (limits.min, limits.max, 0) if limits else (0, 1, 0)
    values = {"Max": low, "LogSum": low, "LogSumExp": low, "Min": high, "Prod": 1, "Mean": mean}
    return node.builder.tensor(values.get(node.name.removeprefix("Reduce"), 0), node.dtype)


def _reduced(node: OnnxNode, x: relax.Expr, axes: list[int], keep: bool) -> relax.Expr:
    builder, sizes = node.builder, enumerate(shape_of(x))
    if is_empty(shape_of(x)):
        shape = [1 if axis in axes else n for axis, n in sizes if keep or axis not in axes]
        return builder.broadcast(_of_nothing(node), shape)
    x = builder.cast(x, _compute_dtype(node))

    def over_axes(reduction: Any, terms: relax.Expr, keep: bool = keep) -> relax.Expr:
        # With `noop_with_empty_axes` only the reduction is skipped, not the square or the log.
        return builder.emit(reduction(terms, axes, keep) if axes else terms)

    match node.name.removeprefix("Reduce"):
        case "SumSquare":
            result = over_axes(op.sum, x * x)
        case "L1":
            result = over_axes(op.sum, op.abs(x))
        case "L2":
            result = op.sqrt(over_axes(op.sum, x * x))
        case "LogSum":
            result = op.log(over_axes(op.sum, x))
        case "LogSumExp":
            maximum, dtype = over_axes(op.max, x, True), dtype_of(x)
            # Subtracting an infinite maximum would give inf - inf, which is NaN.
            is_finite = op.abs(maximum) < relax.const(math.inf, dtype)
            maximum = builder.emit(op.where(is_finite, maximum, relax.const(0, dtype)))
            total = over_axes(op.sum, op.exp(x - maximum))
            result = op.log(total) + builder.reshape(maximum, shape_of(total))
        case plain:
            result = over_axes(getattr(op, plain.lower()), x)
    return node.result(result)


@converts("ArgMax", "ArgMin")
def _arg_extreme(node: OnnxNode) -> relax.Expr:
    size = shape_of(node.x)[node.axis(0)]
    node.sizes.require(size > 0, f"{size} > 0")
    node.attrs["axis"] = node.axis(0)  # Before opset 11, TVM's converter takes no negative one.
    return node.by_tvm(node.inputs)


@converts("TopK")
def _top_k(node: OnnxNode) -> relax.Expr:
    """TVM sorts only signed types of 32 and 64 bits, and one NaN spoils the order of the rest."""
    if node.dtype == "uint64":
        raise ModelError("uint64 is not supported")
    builder, axis, (count,) = node.builder, node.axis(-1), node.extents(1, "k")
    size = shape_of(node.x)[axis]
    fits = tir.all_of(as_index(count) >= 0, as_index(count) <= size)
    node.sizes.require(fits, f"0 <= {count} <= {size}")
    is_largest = bool(node.attrs.get("largest", 1))
    node.attrs.get("sorted")  # The result is always sorted, which sorted=0 also allows.
    if equals(count, 0):  # To Relax, k = 0 means the whole axis.
        shape = replaced(shape_of(node.x), axis, 0)
        return relax.Tuple([builder.empty(shape, dtype) for dtype in (node.dtype, "int64")])
    if is_float(node.dtype):
        keys = builder.upcast(node.x)
        keys = builder.emit(op.where(op.isnan(keys), relax.const(math.inf, dtype_of(keys)), keys))
    else:
        keys = builder.cast(node.x, str(np.promote_types(node.dtype, "int32")))
    # Relax's k is a constant. For any other, the whole axis is sorted.
    kept = count if isinstance(count, int) else 0
    positions = builder.emit(
        builder.emit(op.topk(keys, kept, axis, "both", is_largest, "int64"))[1]
    )
    positions = positions if kept else window(builder, positions, axis, 0, count, 1)
    return relax.Tuple([op.gather_elements(node.x, positions, axis), positions])


@converts("Unique")
def _unique(node: OnnxNode) -> relax.Expr:
    flat = [math.prod(shape_of(node.x))]
    return node.by_tvm([node.x if "axis" in node.attrs else node.builder.reshape(node.x, flat)])
