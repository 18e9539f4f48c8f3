"""Operators that cut a tensor along its axes, join tensors, or pad one."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from tvm import relax

from .... import tir
from ....ops.builder import Builder
from ....ops.expressions import as_index, dtype_of, is_empty, shape_of
from ....ops.shapes import Dimension, ceil_div, same_size, simplify
from ...common.slicing import concatenate, replaced, window
from ...errors import ModelError
from ..sizes import equals, is_static, small_floats
from .registry import OnnxNode, checked_axis, converts, in_range, validated
from .shapes import require_multiple

# A bound of a slice beyond this stands for "to the end".
_UNBOUNDED = 2**31 - 1


@converts("Concat")
def _concat(node: OnnxNode) -> relax.Expr:
    parts, axis = list(node.inputs), node.axis(1)
    floats = [x for x in map(small_floats, parts) if x is not None]
    if len(floats) == len(parts):
        return relax.const(np.concatenate(floats, axis), "float32")
    # Relax checks that the parts fit together.
    node.builder.blocks.normalize(relax.op.concat(parts, axis))
    length = simplify(sum(shape_of(part)[axis] for part in parts))
    return concatenate(node.builder, parts, axis, replaced(shape_of(node.x), axis, length))


@converts("Slice")
def _slice(node: OnnxNode) -> relax.Expr:
    x, rank = node.x, node.x.ty.ndim
    starts, ends = node.known(1, "starts"), node.known(2, "ends")
    count = len(starts) if starts is not None else shape_of(node.inputs[1])[0]
    axes, steps = node.known(3, "axes", list(range(count))), node.known(4, "", [1] * count)
    if any(each is None for each in (starts, ends, axes, steps)) or not is_static([*axes, *steps]):
        return _slice_by_tensors(node, axes, steps)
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
    first, length = _slice_range(size, start, end, step)
    if value is not None and is_static([first, length]):
        picked = value.take(np.arange(length) * step + first, axis)
        return node.sizes.tensor(picked, dtype_of(x))
    if not isinstance(end, int) and equals(start, 0) and step == 1 and not same_size(length, end):
        # A position table `table[:n]` is next added to a tensor of length n. So the slice gets the
        # length n, which Relax can match, and not min(n, len(table)).
        if equals(simplify(end >= 0), 1):
            node.sizes.require(end <= size, f"{end} <= {size}")
            length = end
    return window(node.builder, x, axis, first, length, step)


def _slice_range(
    size: Dimension, start: Dimension, end: Dimension, step: int
) -> tuple[Dimension, Dimension]:
    """The first index of a slice, and its length."""
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamp(index: Dimension, low: Dimension) -> Dimension:
        if isinstance(index, int) and abs(index) >= _UNBOUNDED:
            return high if index > 0 else low
        index = as_index(index)
        index = tir.select(index < 0, index + size, index)
        return simplify(tir.minimum(tir.maximum(index, low), high))

    first = clamp(start, 0)
    span = (clamp(end, low) - first) * (1 if step > 0 else -1)
    return first, simplify(tir.maximum((span + abs(step) - 1) // abs(step), 0))


@converts("Split")
def _split(node: OnnxNode) -> relax.Expr:
    lengths, size, count = (
        node.known(1, "split", []),
        shape_of(node.x)[node.axis(0)],
        node.output_count,
    )
    if lengths is None:
        raise ModelError("its lengths depend on a tensor's values")
    if not lengths:
        if node.opset < 18:  # From then on, the last part may be shorter.
            require_multiple(node, size, count)
        length = size // count if node.opset < 18 else ceil_div(size, count)
        lengths = [*[length] * (count - 1), simplify(size - length * (count - 1))]
    if len(lengths) != count:
        raise ModelError(f"it has {len(lengths)} lengths for {count} outputs")
    return split(node, lengths)


def split(node: OnnxNode, lengths: Sequence[Dimension]) -> relax.Expr:
    """The parts of the node's input along its axis, as a tuple."""
    axis, starts = node.axis(0), [simplify(n) for n in accumulate(lengths, initial=0)]
    for length in lengths:
        node.sizes.require(length >= 0, f"{length} >= 0")
    node.sizes.require_equal(shape_of(node.x)[axis], starts[-1])
    # TVM cannot compile a split that has an empty part.
    if is_static(lengths) and all(lengths) and len(lengths) > 1:
        x = node.builder.reshape(node.x, replaced(shape_of(node.x), axis, starts[-1]))
        if node.sizes.value(x) is None:
            return relax.op.split(x, starts[1:-1], axis)
    value, parts = node.sizes.value(node.x), list(zip(starts, lengths, strict=False))
    if value is not None and is_static(lengths):
        pieces = np.split(value, starts[1:-1], axis)
        return relax.Tuple([node.sizes.tensor(piece, node.dtype) for piece in pieces])
    return relax.Tuple([window(node.builder, node.x, axis, at, n, 1) for at, n in parts])


@converts("Pad")
def _pad(node: OnnxNode) -> relax.Expr:
    rank, mode = node.x.ty.ndim, node.attrs.get("mode", b"constant").decode()
    pads, axes = node.known(1, "pads"), node.known(3, "", list(range(rank)))
    if pads is None or axes is None:
        raise ModelError("its pads or axes depend on a tensor's values")
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise ModelError(f"mode={mode} is not supported")
    if len(pads) != 2 * len(axes):
        raise ModelError(f"it has {len(pads)} pads for {len(axes)} axes")
    shape, margins = shape_of(node.x), [(0, 0)] * rank
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        margins[checked_axis(axis, rank)] = before, after
        if not (equals(before, 0) and equals(after, 0)):
            # The other modes need an element to repeat.
            least, kept = int(mode != "constant"), _kept(shape[axis], before, after)[1]
            left = simplify(kept if least else shape[axis] + before + after)
            node.sizes.require(left >= least, f"{left} >= {least}")
    fill = node.attrs.get("value", 0) if node.inputs[2] is None else node.inputs[2]
    return padded(node.builder, node.x, margins, mode, fill)


def _kept(size: Dimension, before: Dimension, after: Dimension) -> tuple[Any, Any]:
    """The start and the length of what negative pads leave of an axis."""
    start, cut = (tir.maximum(-as_index(pad), 0) for pad in (before, after))
    return start, size - start - cut


def padded(
    builder: Builder,
    x: relax.Expr,
    margins: Sequence[tuple[Dimension, Dimension]],
    mode: str = "constant",
    fill: Any = 0,
) -> relax.Expr:
    """`x` with a margin before and after each axis. A negative margin crops."""
    axes = [axis for axis, pair in enumerate(margins) if not all(equals(n, 0) for n in pair)]
    if not axes:
        return x
    shape = [simplify(n + sum(pair)) for n, pair in zip(shape_of(x), margins, strict=True)]
    fill = builder.reshape(builder.tensor(fill, dtype_of(x)), [])
    if is_empty(shape_of(x)):
        return builder.broadcast(fill, shape)

    def element(index: list[Any], x: Any, fill: Any, befores: Any, afters: Any) -> Any:
        inside = []
        for axis in axes:
            at, size = index[axis] - befores[axis], x.shape[axis]
            start, length = _kept(size, befores[axis], afters[axis])
            inside += [at >= 0, at < size]
            index[axis] = at if mode == "constant" else start + _folded(mode, at - start, length)
        if mode != "constant":
            return x(*index)
        return tir.if_then_else(tir.all_of(*inside), x(*index), fill())

    befores, afters = ([as_index(pair[side]) for pair in margins] for side in (0, 1))
    return builder.compute("pad", shape, element, x, fill, befores, afters)


def _folded(mode: str, at: Any, length: Any) -> Any:
    """The index in [0, length) that a mode reads for one that may be outside."""
    if mode == "edge":
        return tir.clamp(at, 0, length - 1)
    if mode == "wrap":
        return at % length
    period = tir.maximum(2 * length - 2, 1)
    return tir.minimum(at % period, period - at % period)
