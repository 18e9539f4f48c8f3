"""Operators that take indices from a tensor. TVM's converters would use them unchecked."""

import math
from typing import Any

from tvm import relax

from .... import tir
from ....ir.gathering import Locate, gather, valid_indices
from ....ir.queries import is_empty, shape_of
from ....ir.shapes import Dimension, simplify
from ...common.slicing import replaced, window
from ...errors import ModelError
from ..sizes import constant
from .registry import OnnxNode, converts, in_range


@converts("Gather")
def _gather(node: OnnxNode) -> relax.Expr:
    (x, ids), axis = node.inputs, node.axis(0)
    end = axis + ids.ty.ndim
    shape = [*shape_of(x)[:axis], *shape_of(ids), *shape_of(x)[axis + 1 :]]
    size, known = shape_of(x)[axis], constant(ids)
    if isinstance(size, int) and known is not None and known.size == 1:
        if -size <= (index := int(known.item())) < size:  # A slice needs no check, and fuses.
            return node.builder.reshape(window(node.builder, x, axis, index % size, 1, 1), shape)
    return _gathered(node, shape, lambda i, ids: [*i[:axis], ids(*i[axis:end]), *i[end:]])


@converts("GatherElements")
def _gather_elements(node: OnnxNode) -> relax.Expr:
    axis = node.axis(0)
    return _gathered(node, shape_of(node.inputs[1]), lambda i, ids: replaced(i, axis, ids(*i)))


def _index_depth(node: OnnxNode) -> int:
    """How many axes each index of a `GatherND` or a `ScatterND` addresses."""
    if not isinstance(depth := shape_of(node.inputs[1])[-1], int):
        raise ModelError("the last axis of its indices must be static")
    return depth


@converts("GatherND")
def _gather_nd(node: OnnxNode) -> relax.Expr:
    outer, depth = shape_of(node.inputs[1])[:-1], _index_depth(node)
    batch = node.attrs.get("batch_dims", 0)
    for size, other in zip(outer[:batch], shape_of(node.x), strict=False):
        node.sizes.require_equal(size, other)

    def locate(i: list[Any], ids: Any) -> list[Any]:
        rank = len(outer)
        return [*i[:batch], *(ids(*i[:rank], k) for k in range(depth)), *i[rank:]]

    return _gathered(node, [*outer, *shape_of(node.x)[batch + depth :]], locate)


def _gathered(node: OnnxNode, shape: list[Dimension], locate: Locate) -> relax.Expr:
    return gather(node.builder, node.x, node.inputs[1], shape, locate, wrap=True)


@converts("Scatter", "ScatterElements")
def _scatter_elements(node: OnnxNode) -> relax.Expr:
    (x, ids, updates), axis = node.inputs, node.axis(0)
    for other, (count, size) in enumerate(zip(shape_of(ids), shape_of(x), strict=True)):
        if other != axis:
            node.sizes.require(count <= size, f"{count} <= {size}")
    ids = valid_indices(node.builder, ids, [shape_of(x)[axis]], wrap=True)
    return relax.op.scatter_elements(x, ids, updates, axis, _reduction(node))


def _reduction(node: OnnxNode) -> str:
    """Relax's name for how a scatter combines an update with the old value."""
    return node.choice("reduction", "none", "add", "mul", "min", "max").replace("none", "update")


@converts("ScatterND")
def _scatter_nd(node: OnnxNode) -> relax.Expr:
    (x, ids, updates), depth = node.inputs, _index_depth(node)
    ids = valid_indices(node.builder, ids, shape_of(x)[:depth], wrap=True)
    updates = node.fitted(updates, [*shape_of(ids)[:-1], *shape_of(x)[depth:]], "updates")
    return relax.op.scatter_nd(x, ids, updates, _reduction(node))


@converts("MaxUnpool")
def _unpool(node: OnnxNode) -> relax.Expr:
    builder, (x, ids, wanted) = node.builder, node.inputs[:3]
    if wanted is not None:
        raise ModelError("output_shape is not supported")
    kernel, shape = node.attrs["kernel_shape"], shape_of(x)
    rank = len(kernel)
    strides, pads = node.attrs.get("strides", [1] * rank), node.attrs.get("pads", [0] * 2 * rank)
    for i in range(rank):
        shape[2 + i] = (shape[2 + i] - 1) * strides[i] + kernel[i] - pads[i] - pads[rank + i]
    size, count = math.prod(shape), math.prod(shape_of(x))
    zeros = builder.broadcast(relax.const(0, node.dtype), [size])
    ids = in_range(builder, node.fitted(ids, shape_of(x), "the indices"), 0, size)
    ids, values = (builder.reshape(each, [count]) for each in (ids, x))
    return builder.reshape(builder.emit(relax.op.scatter_elements(zeros, ids, values)), shape)


@converts("OneHot")
def _one_hot(node: OnnxNode) -> relax.Expr:
    builder, (ids, _, values), (depth,) = node.builder, node.inputs, node.extents(1)
    size = int(depth) if isinstance(depth, float) else depth
    axis = node.axis(-1, ids.ty.ndim + 1)

    def element(i: list[Any], ids: Any, values: Any, size: Any) -> Any:
        position = ids(*i[:axis], *i[axis + 1 :])
        is_on = tir.any_of(tir.equal(position, i[axis]), tir.equal(position, i[axis] - size))
        return tir.select(is_on, values(1), values(0))

    shape = [*shape_of(ids)[:axis], size, *shape_of(ids)[axis:]]
    return builder.compute("one_hot", shape, element, builder.cast(ids, "int64"), values, size)


@converts("ReverseSequence")
def _reverse_sequences(node: OnnxNode) -> relax.Expr:
    shape, time = shape_of(node.x), node.attrs.get("time_axis", 0)
    if {time, batch := node.attrs.get("batch_axis", 1)} != {0, 1}:
        raise ModelError("time_axis and batch_axis must be 0 and 1, in either order")
    lengths = node.fitted(node.inputs[1], [shape[batch]], "sequence_lens")

    def element(i: list[Any], x: Any, lengths: Any) -> Any:
        length = lengths(i[batch])
        return x(*replaced(i, time, tir.select(i[time] < length, length - 1 - i[time], i[time])))

    lengths = in_range(node.builder, lengths, 0, shape[time] + 1)
    return node.builder.compute("reversed", shape, element, node.x, lengths)


@converts("Trilu")
def _triangle(node: OnnxNode) -> relax.Expr:
    node.attrs.get("upper")
    return node.x if is_empty(shape_of(node.x)) else node.by_tvm(node.inputs)


@converts("Compress")
def _compress(node: OnnxNode) -> relax.Expr:
    """Flags past the end of the axis are ignored. TVM's converter would read there."""
    (x, flags), shape = node.inputs, shape_of(node.x)
    size = shape[node.axis(0)] if "axis" in node.attrs else math.prod(shape)
    length = simplify(tir.minimum(size, shape_of(flags)[0]))
    return node.by_tvm([x, window(node.builder, flags, 0, 0, length, 1)])
