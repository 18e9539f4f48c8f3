"""The description of a convolution with its epilogue.

The strides of the source, the output and the epilogue's operands run over (image, channel, *pixel).
The weight's run over (filter, channel of the group, *tap), or if it is transposed over (channel,
filter of the group, *tap).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from .dtypes import SHORT_NAMES
from .expressions import Expr
from .operands import Operand
from .signature import Description, Precision
from .sizes import ONE, ZERO, Size


@dataclass(frozen=True)
class Axis:
    """Index `o` of the output reads index `o * stride + tap * dilation - padding` of the source.

    In a transposed convolution the two change roles. What lies outside the source is zero.
    """

    source: Size
    output: Size
    window: int
    stride: int
    dilation: int
    padding: int
    # The padding at the axis's end, less any output padding. It affects only the output's size.
    far_padding: int


@dataclass(frozen=True)
class Conv(Description):
    """`m` counts the images, and `batch` is empty. It accumulates in float32 or wider.

    Of int8 or uint8, it convolves their differences from their zero points in int32. The source has
    at most one zero point, and the weight one for each filter.
    """

    kind = "conv"

    channels: int
    filters: int
    groups: int
    axes: tuple[Axis, ...]
    source: Operand
    weight: Operand
    output: Operand
    epilogue: Expr[Operand]
    transposed: bool = False
    tf32: bool = False
    source_zero: Operand | int = 0
    weight_zero: Operand | int = 0
    # Whether the weight is in the layout of panels.py, so that its strides mean nothing.
    packed: bool = False

    @property
    def source_shape(self) -> tuple[Size, ...]:
        return (self.m, Size(self.channels), *(axis.source for axis in self.axes))

    @property
    def output_shape(self) -> tuple[Size, ...]:
        return (self.m, Size(self.filters), *(axis.output for axis in self.axes))

    @property
    def weight_shape(self) -> tuple[Size, ...]:
        outer, inner = (self.filters, self.channels)[:: -1 if self.transposed else 1]
        return tuple(map(Size, (outer, inner // self.groups, *(x.window for x in self.axes))))

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.channels == self.filters

    @property
    def row_steps(self) -> tuple[int, ...]:
        return (1, 8, 64)

    def operands(self) -> Iterator[tuple[Operand, str]]:
        yield self.source, "the images"
        yield self.weight, "the weight"
        yield self.output, "the output"
        zeros = self.source_zero, self.weight_zero
        yield from ((x, "a zero point") for x in zeros if isinstance(x, Operand))
        yield from ((operand, "a bias or residual") for operand in self.epilogue.operands)

    def features(self) -> set[str]:
        dtype = self.source.dtype.removeprefix("u")
        return {SHORT_NAMES.get(dtype, dtype)}

    def with_precision(self, precision: Precision) -> Conv:
        return replace(self, tf32=precision.tf32 and self.source.dtype == "float32")

    def __str__(self) -> str:
        window = "x".join(str(axis.window) for axis in self.axes)
        return f"{window} conv of {'x'.join(map(str, self.source_shape))} to {self.filters}"


def channels_last(shape: tuple[Size, ...]) -> tuple[Size, ...]:
    """The strides of a dense tensor of this shape whose second axis is stored last."""
    strides, stride = {}, ONE
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        strides[axis] = ZERO if shape[axis] == ONE else stride
        stride *= shape[axis]
    return tuple(strides[axis] for axis in range(len(shape)))
