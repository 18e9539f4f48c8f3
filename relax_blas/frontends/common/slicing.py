"""Slices, concatenation, tiling and ranges, with exactly the symbolic shape that the caller gives.

Along a static axis they are TVM's own operators. Those derive a symbolic length in their own way,
and its fusion then fails to see that two spellings of a shape are the same.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from tvm import relax

from ... import tir
from ...ir.builder import Builder
from ...ir.queries import as_index, is_float, shape_of
from ...ir.shapes import Dimension, is_static, same_shape, same_size


def replaced(values: Sequence[Any], axis: int, value: Any) -> list[Any]:
    result = list(values)
    result[axis] = value
    return result


def window(
    builder: Builder, x: relax.Expr, axis: int, start: Dimension, length: Dimension, step: Dimension
) -> relax.Expr:
    """`length` elements along an axis, all of which must exist."""
    shape = replaced(shape_of(x), axis, length)
    if isinstance(step, int) and step > 0 and same_shape(shape, shape_of(x)):
        return x
    if is_static([start, length, step, shape_of(x)[axis]]) and step > 0:
        end = start + max((length - 1) * step + 1, 0)
        return builder.emit(relax.op.strided_slice(x, [axis % len(shape)], [start], [end], [step]))

    def element(index: list[Any], x: Any, start: Dimension, step: Dimension) -> Any:
        return x(*replaced(index, axis, start + index[axis] * step))

    return builder.compute("slice", shape, element, x, start, step)


def concatenate(
    builder: Builder, parts: Sequence[relax.Expr], axis: int, shape: Sequence[Dimension]
) -> relax.Expr:
    if len(parts) == 1:
        return parts[0]
    lengths = [shape_of(part)[axis] for part in parts]
    alike = all(same_shape(replaced(shape_of(part), axis, shape[axis]), shape) for part in parts)
    if is_static(lengths) and alike:
        return builder.emit(relax.op.concat(parts, axis))

    def element(index: list[Any], parts: list[Any]) -> Any:
        starts = list(accumulate((part.shape[axis] for part in parts[:-1]), initial=as_index(0)))
        value = None
        for part, start in zip(reversed(parts), reversed(starts), strict=True):
            own = part(*replaced(index, axis, index[axis] - start))
            within = index[axis] < start + part.shape[axis]
            value = own if value is None else tir.if_then_else(within, own, value)
        return value

    return builder.compute("concat", shape, element, list(parts))


def tile(builder: Builder, x: relax.Expr, shape: Sequence[Dimension]) -> relax.Expr:
    """`x` repeated until it fills `shape`, which may have further axes in front."""
    is_kept = list(map(same_size, shape_of(x), shape[len(shape) - x.ty.ndim :]))

    def element(index: list[Any], x: Any) -> Any:
        axes = zip(index[len(index) - len(x.shape) :], x.shape, is_kept, strict=True)
        return x(*(i if kept else i % size for i, size, kept in axes))

    return builder.compute("tile", shape, element, x)


def arange(builder: Builder, start: Any, step: Any, length: Dimension, dtype: str) -> relax.Expr:
    # TVM miscounts the elements for a negative step.
    if is_static([start, step, length]) and step > 0 and not is_float(dtype):
        steps = relax.op.arange(start, start + length * step, step, "int64")
        return builder.cast(builder.emit(steps), dtype)
    if is_static([start, step]) and (start, step, dtype) == (0, 1, "int64"):
        if tir.is_symbol(length):
            return builder.emit(relax.op.arange(0, length, 1, dtype))
    wide = "float64" if is_float(dtype) else "int64"

    def element(index: list[Any], *bounds: Any) -> Any:
        first, stride = (
            tir.const(x, wide) if isinstance(x, int | float) else x.astype(wide) for x in bounds
        )
        return first + index[0].astype(wide) * stride

    return builder.cast(builder.compute("arange", [length], element, start, step), dtype)
