"""Padding, also with the symbolic or negative widths that Relax's `pad` does not take."""

import math
from collections.abc import Sequence
from typing import Any

from tvm import relax

from ... import tir
from ...descriptions.dtypes import FLOAT
from ...ir.builder import Builder
from ...ir.numbers import number_of
from ...ir.queries import as_index, dtype_of, is_empty, shape_of
from ...ir.shapes import Dimension, equals, is_single, is_static, simplify

# The widths before and after each axis.
Pads = Sequence[tuple[Dimension, Dimension]]


def cropped_range(size: Dimension, before: Dimension, after: Dimension) -> tuple[Any, Any]:
    """The start and the length of what negative pads leave of an axis."""
    start, cut = (tir.maximum(-as_index(pad), 0) for pad in (before, after))
    return start, size - start - cut


def padded(
    builder: Builder,
    x: relax.Expr,
    pads: Pads,
    mode: str = "constant",
    fill: Any = 0,
    shape: Sequence[Dimension] = (),
) -> relax.Expr:
    """Pads in one of ONNX's modes. A negative pad crops. `shape` spells the result's sizes."""
    axes = [axis for axis, pair in enumerate(pads) if not all(equals(n, 0) for n in pair)]
    if not axes:
        return x
    widths, value = [n for pair in pads for n in pair], _number(builder, fill)
    is_plain = is_static(widths) and min(widths) >= 0 and not is_empty(shape_of(x))
    if is_plain and mode == "constant" and value == 0 and dtype_of(x) in FLOAT and not shape:
        return builder.emit(relax.op.nn.pad(x, widths))  # A convolution can absorb this one.
    shape = shape or [simplify(n + sum(pair)) for n, pair in zip(shape_of(x), pads, strict=True)]
    fill = builder.reshape(builder.tensor(fill, dtype_of(x)), [])
    if is_empty(shape_of(x)):
        return builder.broadcast(fill, shape)

    def filled(index: list[Any], x: Any, fill: Any, befores: Any) -> Any:
        inside = []
        for axis in axes:
            index[axis] -= befores[axis]
            inside += [index[axis] >= 0, index[axis] < x.shape[axis]]
        return tir.if_then_else(tir.all_of(*inside), x(*index), fill())

    def repeated(index: list[Any], x: Any, befores: Any, afters: Any) -> Any:
        for axis in axes:
            start, length = cropped_range(x.shape[axis], befores[axis], afters[axis])
            index[axis] = start + _source_index(mode, index[axis] - befores[axis] - start, length)
        return x(*index)

    befores, afters = ([as_index(pair[side]) for pair in pads] for side in (0, 1))
    if mode == "constant":
        return builder.compute("pad", shape, filled, x, fill, befores)
    return builder.compute("pad", shape, repeated, x, befores, afters)


def _number(builder: Builder, fill: Any) -> float | None:
    """None for -0 too."""
    if isinstance(fill, relax.Expr):
        is_one = is_single(shape_of(fill))
        fill = number_of(fill, builder.blocks.lookup_binding) if is_one else None
    return fill if isinstance(fill, int | float) and math.copysign(1, fill) > 0 else None


def _source_index(mode: str, at: Any, length: Any) -> Any:
    """The index in [0, length) that "edge", "wrap" or "reflect" reads for position `at`."""
    if mode == "edge":
        return tir.clamp(at, 0, length - 1)
    if mode == "wrap":
        return at % length
    period = tir.maximum(2 * length - 2, 1)
    return tir.minimum(at % period, period - at % period)
