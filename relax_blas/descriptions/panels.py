"""The layout in which the CPU's micro-kernel reads constant weights, on every instruction set.

A panel is 16 columns of the result: rows of a GEMM's `b`, or filters of one group. Its lines run
over the taps, and within each over K or the channels. A line has 32 bits for each column: one
float32, or four neighbouring 8-bit codes. What pads a panel or a line is zero.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .conv import Conv
from .dtypes import BYTES, itemsize
from .gemm import Gemm
from .operands import Operand
from .signature import Argument, Description
from .sizes import ONE, Size, ceil_div

_COLUMNS = 16
# The runtime spreads smaller groups of filters over the lanes instead.
_FEWEST_FILTERS = 5
# Up to this size a weight is packed however much of it is padding.
_SMALL_BYTES = 1 << 16


@dataclass(frozen=True)
class Panels:
    """One matrix or filter, by its sizes and its strides over (group, column, *tap, channel)."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def padded_shape(self) -> tuple[int, ...]:
        """Groups, panels, a panel's columns, taps, lines, and the elements in 32 bits."""
        (groups, columns, *taps, channels), word = self.shape, 4 // itemsize(self.dtype)
        return (
            groups,
            ceil_div(columns, _COLUMNS),
            _COLUMNS,
            math.prod(taps),
            ceil_div(channels, word),
            word,
        )

    @property
    def size(self) -> int:
        return math.prod(self.padded_shape)

    @property
    def is_compact(self) -> bool:
        is_small = self.size * itemsize(self.dtype) <= _SMALL_BYTES
        return self.size > 0 and (is_small or 3 * self.size <= 4 * math.prod(self.shape))

    def pack(self, argument: np.ndarray) -> np.ndarray:
        flat = argument.reshape(-1).view(self.dtype)[self.offset :]
        strides = [stride * flat.itemsize for stride in self.strides]
        weight = np.lib.stride_tricks.as_strided(flat, self.shape, strides)
        groups, panels, _, _, lines, word = shape = self.padded_shape
        padded = np.zeros((groups, panels * _COLUMNS, *self.shape[2:-1], lines * word), self.dtype)
        padded[:, : self.shape[1], ..., : self.shape[-1]] = weight
        return padded.reshape(shape).transpose(0, 1, 3, 4, 2, 5).reshape(-1)


def packable(description: Description) -> dict[int, tuple[Panels, ...]]:
    """For each argument that is only read as such weights, their panels in order."""
    found: dict[int, list[Panels | None]] = {}
    for operand, panels in _weights(description):
        found.setdefault(operand.argument, []).append(panels)
    read = [operand.argument for operand, _ in description.operands()]
    return {
        position: usable
        for position, own in found.items()
        if len(usable := tuple(x for x in own if x and x.is_compact)) == read.count(position)
    }


def has_reduced_range(weight: np.ndarray) -> bool:
    """As onnxruntime's `reduce_range` makes it. See `Matrix`."""
    return bool(weight.dtype == np.int8 and weight.min() >= -64 and weight.max() <= 64)


def with_packed(
    description: Description, positions: Collection[int], reduced: Collection[int]
) -> Description:
    """Each of these `packable` arguments becomes a vector that holds its panels.

    Those in `reduced` are known to have a reduced range.
    """
    arguments, ends = list(description.signature.arguments), dict.fromkeys(positions, 0)
    operands = []
    for operand, panels in _weights(description):
        if panels and (position := operand.argument) in ends:
            operand = replace(operand, offset=Size(ends[position]))
            ends[position] += panels.size
            arguments[position] = Argument(operand.dtype, (Size(ends[position]),))
        operands.append(operand)
    result = replace(description, signature=replace(description.signature, arguments=(*arguments,)))
    if isinstance(result, Conv):
        return replace(result, weight=operands[0], packed=True)
    assert isinstance(result, Gemm)
    products = []
    for each, x in zip(result.products, operands, strict=True):
        is_reduced = x.argument in reduced and x.dtype == "int8"  # It may be a view of the bytes.
        b = replace(each.b, operand=x, packed=x.argument in ends, reduced_range=is_reduced)
        products.append(replace(each, b=b))
    return replace(result, products=tuple(products))


def _weights(description: Description) -> list[tuple[Operand, Panels | None]]:
    """Only those have panels that the micro-kernel multiplies as they are stored."""
    is_double = any(operand.dtype == "float64" for operand, _ in description.operands())
    if isinstance(conv := description, Conv):
        filters, channels, *taps = conv.weight_shape
        by_filter, by_channel, *by_tap = conv.weight.strides
        columns = Size(filters.factor // conv.groups)
        shape = Size(conv.groups), columns, *taps, channels
        panels = _panels(conv.weight, shape, (columns * by_filter, by_filter, *by_tap, by_channel))
        is_wide = conv.groups == 1 or columns.factor >= _FEWEST_FILTERS
        return [
            (conv.weight, panels if is_wide and not conv.transposed and not is_double else None)
        ]
    if not isinstance(gemm := description, Gemm):
        return []
    weights = []
    for product in gemm.products:
        b, operand = product.b, product.b.operand
        is_read = b.dtype in BYTES if gemm.accumulator == "int32" else b.dtype == "float32"
        suits = is_read and not (is_double or b.scale or b.shift or operand.varies_by_batch)
        panels = _panels(operand, (ONE, product.n, gemm.k), (ONE, *operand.strides[-2:]))
        weights.append((operand, panels if suits else None))
    return weights


def _panels(operand: Operand, shape: Sequence[Size], strides: Sequence[Size]) -> Panels | None:
    is_static = not any(size.symbols for size in (*shape, *strides, operand.offset))
    if not is_static or operand.dtype not in ("float32", *BYTES):
        return None
    sizes, steps = (tuple(size.factor for size in each) for each in (shape, strides))
    return Panels(operand.dtype, sizes, steps, operand.offset.factor)
