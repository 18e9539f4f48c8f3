"""Operators that cut a tensor along its axes, join tensors, or pad one."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from tvm import relax

from .... import tir
from ....ir.queries import as_index, dtype_of, shape_of
from ....ir.shapes import Dimension, ceil_div, equals, is_static, same_size, simplify
from ...common.padding import cropped_range, padded
from ...common.slicing import concatenate, replaced, window
from ...errors import ModelError
from ..sizes import small_constant
from .registry import OnnxNode, checked_axis, converts, in_range, validated
from .shapes import range_length

# A bound of a slice beyond this stands for "to the end".
_UNBOUNDED = 2**31 - 1


@converts("Concat")
def _concat(node: OnnxNode) -> relax.Expr:
    parts, axis = list(node.inputs), node.axis(1)
    floats = [value for x in parts if (value := small_constant(x, "float32")) is not None]
    if len(floats) == len(parts):
        return relax.const(np.concatenate(floats, axis), "float32")
    # Relax checks that the parts fit together.
    node.builder.blocks.normalize(relax.op.concat(parts, axis))
    length = simplify(sum(shape_of(part)[axis] for part in parts))
    return concatenate(node.builder, parts, axis, replaced(shape_of(node.x), axis, length))


@converts("Slice")
def _slice(node: OnnxNode) -> relax.Expr:
    x, rank = node.x, node.x.ty.ndim
    starts = node.known(1, "starts")
    count = len(starts) if starts is not None else shape_of(node.inputs[1])[0]
    axes, steps = node.known(3, "axes", list(range(count))), node.known(4, "", [1] * count)
    if axes is None or steps is None or not is_static([*axes, *steps]):
        return _slice_by_tensors(node, axes, steps)
    starts, ends = node.integers(1, "starts"), node.integers(2, "ends")
    if 0 in steps:
        raise ModelError("a step is 0")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = _slice_axis(node, x, checked_axis(axis, rank), start, end, step)
    return x


def _slice_by_tensors(node: OnnxNode, axes: Any, steps: Any) -> relax.Expr:
    """TVM's converter, with checks of the axes and steps that are known only at run time."""
    builder, inputs, rank = node.builder, node.inputs[:5], node.x.ty.ndim
    if axes is None:
        inputs[3] = in_range(builder, inputs[3], -rank, rank)
    if steps is None:
        error = "ValueError: a step of a slice is 0"
        inputs[4] = validated(builder, inputs[4], lambda step: step != 0, error)
    return node.by_tvm(inputs)


def _slice_axis(
    node: OnnxNode, x: relax.Expr, axis: int, start: Dimension, end: Dimension, step: int
) -> relax.Expr:
    size, value = shape_of(x)[axis], node.sizes.value(x)
    high = size if step > 0 else size - 1

    def clamp(index: Dimension, low: int) -> Dimension:
        if isinstance(index, int) and abs(index) >= _UNBOUNDED:
            return high if index > 0 else low
        index = as_index(index)
        index = tir.select(index < 0, index + size, index)
        return simplify(tir.minimum(tir.maximum(index, low), high))

    first = clamp(start, 0)
    length = range_length(first, clamp(end, 0 if step > 0 else -1), step)
    if value is not None and is_static([first, length]):
        picked = value.take(np.arange(length) * step + first, axis)
        return node.sizes.tensor(picked, dtype_of(x))
    is_prefix = equals(start, 0) and step == 1
    if (
        is_prefix
        and not any(isinstance(n, int) for n in (end, length))
        and not same_size(length, end)
    ):
        # A position table `table[:n]` is next added to a tensor of length n. So the slice gets the
        # length n, which Relax can match, and not min(n, len(table)).
        if equals(simplify(end >= 0), 1):
            node.sizes.require(end <= size, f"{end} <= {size}")
            length = end
    return window(node.builder, x, axis, first, length, step)


@converts("Split")
def _split(node: OnnxNode) -> relax.Expr:
    lengths, count = node.extents(1, "split", []), node.output_count
    size = shape_of(node.x)[node.axis(0)]
    if not lengths:
        if node.opset < 18:  # From then on, the last part may be shorter.
            node.sizes.require_multiple(size, count)
        length = size // count if node.opset < 18 else ceil_div(size, count)
        lengths = [*[length] * (count - 1), simplify(size - length * (count - 1))]
    if len(lengths) != count:
        raise ModelError(f"it has {len(lengths)} lengths for {count} outputs")
    return split(node, lengths)


def split(node: OnnxNode, lengths: Sequence[Dimension]) -> relax.Expr:
    """The parts of the node's input along its axis, as a tuple."""
    axis, starts = node.axis(0), [simplify(n) for n in accumulate(lengths, initial=0)]
    for length in lengths:
        node.sizes.require_at_least(length, 0)
    node.sizes.require_equal(shape_of(node.x)[axis], starts[-1])
    if (value := node.sizes.value(node.x)) is not None and is_static(lengths):
        parts = np.split(value, starts[1:-1], axis)
        return relax.Tuple([node.sizes.tensor(part, node.dtype) for part in parts])
    # TVM cannot compile a split that has an empty part.
    if is_static(lengths) and all(lengths) and len(lengths) > 1:
        x = node.builder.reshape(node.x, replaced(shape_of(node.x), axis, starts[-1]))
        return relax.op.split(x, starts[1:-1], axis)
    ranges = zip(starts, lengths, strict=False)
    return relax.Tuple([window(node.builder, node.x, axis, at, n, 1) for at, n in ranges])


@converts("Pad")
def _pad(node: OnnxNode) -> relax.Expr:
    rank, mode = node.x.ty.ndim, node.choice("mode", "constant", "edge", "reflect", "wrap")
    pads, axes = node.integers(1, "pads"), node.known(3, "", list(range(rank)))
    if axes is None:
        raise ModelError("its axes depend on a tensor's values")
    if len(pads) != 2 * len(axes):
        raise ModelError(f"it has {len(pads)} pads for {len(axes)} axes")
    shape, pairs = shape_of(node.x), [(0, 0)] * rank
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        pairs[checked_axis(axis, rank)] = before, after
        if not (equals(before, 0) and equals(after, 0)):
            # The other modes need an element to repeat.
            least, kept = int(mode != "constant"), cropped_range(shape[axis], before, after)[1]
            left = simplify(kept if least else shape[axis] + before + after)
            node.sizes.require_at_least(left, least)
    fill = node.attrs.get("value", 0) if node.inputs[2] is None else node.inputs[2]
    return padded(node.builder, node.x, pairs, mode, fill)
