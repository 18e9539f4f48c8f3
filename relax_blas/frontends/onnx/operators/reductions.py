"""Reductions, scans, and the operators that sort or search an axis."""

import math
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op

from .... import tir
from ....ir.queries import as_index, compute_dtype, dtype_of, is_float, shape_of
from ....ir.shapes import equals
from ...common.slicing import replaced, window
from ...errors import ModelError
from .registry import OnnxNode, checked_axis, converts, in_float32

converts("CumSum", "GlobalAveragePool", "GlobalLpPool")(in_float32)


def _axes(node: OnnxNode) -> list[int]:
    axes, rank = node.known(1, "axes", []), node.x.ty.ndim
    if axes is None:
        raise ModelError("its axes must be constants")
    if not node.attrs.get("noop_with_empty_axes") and not axes:
        axes = range(rank)
    return sorted({checked_axis(axis, rank) for axis in axes})


def _compute_dtype(node: OnnxNode) -> str:
    if node.name in ("ReduceMax", "ReduceMin"):
        return "uint8" if node.dtype == "bool" else node.dtype
    has_fractions = node.name in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMean")
    return "float64" if has_fractions and not is_float(node.dtype) else compute_dtype(node.dtype)


@converts("ReduceMax", "ReduceMin", "ReduceSum", "ReduceMean", "ReduceProd", "ReduceSumSquare")
@converts("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
def _reduce(node: OnnxNode) -> relax.Expr:
    builder, axes, keep = node.builder, _axes(node), bool(node.attrs.get("keepdims", 1))
    x = builder.cast(node.x, _compute_dtype(node))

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
