"""Operators that read or change a shape, or make a tensor of a given shape."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from tvm import relax

from .... import tir
from ....ir.queries import as_index, is_integer, shape_of
from ....ir.shapes import Dimension, equals, is_static, same_size, simplify
from ...common.slicing import arange, tile
from ...errors import ModelError
from ..protos import dtype_named
from ..sizes import LARGEST_SHAPE, as_array
from .registry import OnnxNode, as_sizes, checked_axis, converts, in_range


@converts("Shape")
def _shape(node: OnnxNode) -> relax.Expr:
    sizes = shape_of(node.x)[node.attrs.get("start") : node.attrs.get("end")]
    return node.sizes.tensor(as_array(sizes), "int64")


@converts("Size")
def _size(node: OnnxNode) -> relax.Expr:
    count = simplify(math.prod(shape_of(node.x)))
    return node.sizes.tensor(as_array([count]).reshape(()), "int64")


@converts("Unsqueeze")
def _unsqueeze(node: OnnxNode) -> relax.Expr:
    axes, shape = node.known(1, "axes"), shape_of(node.x)
    if axes is None:
        return _with_axes_from_tensor(node, len(shape) + shape_of(node.inputs[1])[0])
    for axis in sorted(checked_axis(axis, node.x.ty.ndim + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return node.sizes.reshaped(node.x, shape)


@converts("Squeeze")
def _squeeze(node: OnnxNode) -> relax.Expr:
    axes, shape = node.known(1, "axes", []), shape_of(node.x)
    if axes is None:
        return _with_axes_from_tensor(node, len(shape))
    dropped = {checked_axis(axis, len(shape)) for axis in axes}
    for axis, size in enumerate(shape):
        if axis in dropped:
            node.sizes.require_equal(size, 1)
        elif not axes and equals(size, 1):
            dropped.add(axis)
        elif not axes:  # The rank of the result is fixed now, so a dynamic axis has to stay.
            wording = f"{size} != 1 (to drop that axis, fix it with `sizes`)"
            node.sizes.require(tir.not_equal(size, 1), wording)
    kept = [size for axis, size in enumerate(shape) if axis not in dropped]
    reshape = node.sizes.reshaped if is_static(shape) else node.builder.reshape
    return reshape(node.x, kept)


def _with_axes_from_tensor(node: OnnxNode, rank: int) -> relax.Expr:
    """`Squeeze` or `Unsqueeze` by TVM's converter, which checks neither axes nor sizes."""
    result = node.by_tvm([node.x, in_range(node.builder, node.inputs[1], -rank, rank)])
    return node.sizes.reshaped(node.x, shape_of(result))


@converts("Flatten")
def _flatten(node: OnnxNode) -> relax.Expr:
    shape, axis = shape_of(node.x), node.attrs.get("axis", 1)
    axis = axis if axis == len(shape) else checked_axis(axis, len(shape))
    matrix = [simplify(math.prod(part)) for part in (shape[:axis], shape[axis:])]
    return node.sizes.reshaped(node.x, matrix)


def _shape_from_values(node: OnnxNode) -> list[Dimension]:
    """The result's shape for a `Reshape`. A kernel resolves 0 and -1, and each call reads that."""
    own, wanted = [*map(as_index, shape_of(node.x))], node.vector(1)
    copies, (rank,) = not node.attrs.get("allowzero"), shape_of(wanted)

    def resolved(index: list[Any], wanted: Any, own: list[Any]) -> Any:
        sizes = [wanted(axis) for axis in range(rank)]
        for axis, size in enumerate(own[:rank] if copies else ()):
            sizes[axis] = tir.select(tir.equal(sizes[axis], 0), size, sizes[axis])
        # With one -1 among the sizes, their product is minus that of the others.
        inferred = math.prod(own, start=as_index(1)) // tir.maximum(-math.prod(sizes), 1)
        size = sizes[0]
        for axis in range(1, rank):
            size = tir.select(tir.equal(index[0], axis), sizes[axis], size)
        return tir.select(tir.all_of(tir.equal(size, -1), math.prod(sizes) < 0), inferred, size)

    shape = node.builder.compute("resolved_shape", [rank], resolved, wanted, own)
    return node.sizes.read(as_sizes(node, shape))


@converts("Reshape")
def _reshape(node: OnnxNode) -> relax.Expr:
    own, shape = shape_of(node.x), node.known(1)
    if shape is None:
        return node.sizes.reshaped(node.x, _shape_from_values(node))
    is_inferred = any(equals(size, -1) for size in shape)
    if not node.attrs.get("allowzero"):
        shape = [own[i] if equals(size, 0) else size for i, size in enumerate(shape)]
        # A dynamic size that is 0 at run time would also mean "copy the input's size". The check
        # of the element count catches that, unless a -1 makes up for it.
        for size, copied in zip(shape, own, strict=False) if is_inferred else ():
            if not isinstance(size, int) and not same_size(size, copied):
                node.sizes.require(tir.any_of(size > 0, as_index(copied) <= 0), f"{size} > 0")
    given = [size for size in shape if not equals(size, -1)]
    if is_inferred and any(equals(size, 0) for size in given):
        raise ModelError(f"the -1 in {shape} cannot be inferred for an empty tensor")
    shape = [_quotient(node, own, given) if equals(size, -1) else size for size in shape]
    return node.sizes.reshaped(node.x, shape)


def _factors(sizes: Sequence[Dimension]) -> list[Dimension]:
    factors = []
    for size in map(simplify, sizes):
        factors += _factors([size.a, size.b]) if tir.kind_of(size) == "multiply" else [size]
    return factors


def _quotient(
    node: OnnxNode, dividend: Sequence[Dimension], divisor: Sequence[Dimension]
) -> Dimension:
    """The quotient of two products, with the factors that they share cancelled."""
    numerator, denominator = _factors(dividend), []
    for factor in _factors(divisor):
        shared = next((i for i, other in enumerate(numerator) if same_size(factor, other)), None)
        if shared is None:
            denominator.append(factor)
        else:
            del numerator[shared]
    rest = math.prod(denominator)
    if not isinstance(rest, int):  # The host would crash on a division by zero, ahead of any check.
        node.sizes.require(rest > 0, f"{rest} > 0")
        rest = tir.maximum(rest, 1)
    return simplify(math.prod(numerator) // rest)


@converts("Expand")
def _expand(node: OnnxNode) -> relax.Expr:
    shapes, is_read = (shape_of(node.x), node.extents(1)), node.known(1) is None
    own, wanted = ([1] * (max(map(len, shapes)) - len(each)) + each for each in shapes)
    for axis, (size, other) in enumerate(zip(own, wanted, strict=True)):
        if equals(other, 1) or same_size(size, other):
            wanted[axis] = size
        elif (is_read or isinstance(size, int)) and not equals(size, 1):
            fits = tir.any_of(*(tir.equal(other, n) for n in (1, size)))
            node.sizes.require(fits, f"{other} to be 1 or {size}")
            wanted[axis] = size
        elif not equals(size, 1):  # As in elementwise operators, a dynamic axis is not broadcast.
            own[axis] = other
    x = node.sizes.resized(node.x, own[len(own) - node.x.ty.ndim :])
    return node.builder.broadcast(x, wanted)


@converts("Tile")
def _tile(node: OnnxNode) -> relax.Expr:
    own, counts = shape_of(node.x), node.extents(1)
    if len(counts) != len(own):
        raise ModelError(f"it has {len(counts)} repeats for an input of rank {len(own)}")
    if all(equals(count, 1) for count in counts):
        return node.x
    shape = [simplify(size * count) for size, count in zip(own, counts, strict=True)]
    return tile(node.builder, node.x, _not_negative(node, shape))


def _not_negative(node: OnnxNode, shape: list[Dimension]) -> list[Dimension]:
    for size in shape:
        node.sizes.require_at_least(size, 0)
    return shape


@converts("ConstantOfShape")
def _constant_of_shape(node: OnnxNode) -> relax.Expr:
    shape, attrs = _not_negative(node, node.extents(0)), node.attrs
    fill = onnx.numpy_helper.to_array(attrs["value"]) if "value" in attrs else np.float32(0)
    if is_static(shape) and math.prod(shape) <= LARGEST_SHAPE:
        return relax.const(np.full(shape, fill.reshape(())), str(fill.dtype))
    return node.builder.broadcast(relax.const(fill.reshape(()), str(fill.dtype)), shape)


@converts("EyeLike")
def _eye(node: OnnxNode) -> relax.Expr:
    code, diagonal = node.attrs.get("dtype"), node.attrs.get("k", 0)
    rows, columns = shape_of(node.x)
    eye = node.builder.compute(
        "eye", [rows, columns], lambda i: tir.equal(i[0] + diagonal, i[1]).astype("int32")
    )
    return node.builder.cast(eye, dtype_named(code) if code else node.dtype)


def range_length(start: Dimension, end: Dimension, step: int) -> Dimension:
    """`len(range(start, end, step))` for bounds that may be symbolic."""
    span = end - start if step > 0 else start - end
    return simplify(tir.maximum((span + abs(step) - 1) // abs(step), 0))


@converts("Range")
def _range(node: OnnxNode) -> relax.Expr:
    bounds = [node.known(position) if is_integer(node.dtype) else None for position in range(3)]
    if any(bound is None for bound in bounds) or not is_static(bounds[2] or ()):
        return node.by_tvm(node.inputs)
    (start,), (end,), (step,) = filter(None, bounds)
    if step == 0:
        raise ModelError("its step is 0")
    length = range_length(start, end, step)
    if is_static([start, length]) and length <= LARGEST_SHAPE:
        return relax.const(np.arange(length) * step + start, node.dtype)
    return arange(node.builder, start, step, length, node.dtype)


@converts("DepthToSpace", "SpaceToDepth")
def _move_blocks(node: OnnxNode) -> relax.Expr:
    if node.name == "SpaceToDepth" and node.attrs.get("mode") == b"CRD":
        return NotImplemented
    block, shape = node.attrs["blocksize"], shape_of(node.x)
    sizes, divisor = (shape[1:2], block**2) if node.name == "DepthToSpace" else (shape[2:], block)
    for size in sizes:
        node.sizes.require_multiple(size, divisor)
    return node.by_tvm(node.inputs)
