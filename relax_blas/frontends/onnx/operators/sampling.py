"""Which source pixels each output pixel of a `Resize` reads, and with what weights.

Coordinates are computed in float32 and in onnxruntime's order, so that one that falls between two
pixels picks the same neighbour.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from tvm import relax

from ....ir.builder import Builder
from ....ir.resampling import cubic_weights
from ....ir.shapes import Dimension, is_static, same_size, simplify
from ...common.slicing import arange

CROP = "tf_crop_and_resize"


@dataclass(frozen=True)
class ResizeOptions:
    mode: str
    transform: str
    # None before opset 11, which rounds down when it enlarges and up when it shrinks.
    rounding: str | None
    cubic_a: float = -0.75
    excludes_outside: bool = False
    outside_value: float = 0


@dataclass(frozen=True)
class ResizedAxis:
    """One axis that is resized from `source` to `size` elements."""

    axis: int
    source: Dimension
    size: Dimension
    # A float or a scalar tensor. None stands for size / source.
    scale: Any = None
    # For `CROP`: where the region starts and ends, as scalar tensors from 0 to 1.
    region: Any = None

    @property
    def factor(self) -> int | None:
        """The whole number by which the axis is enlarged, if there is one."""
        ratio = self.scale if self.scale is not None else simplify(self.size // self.source)
        is_whole = isinstance(ratio, int | float) and ratio >= 1 and ratio % 1 == 0
        return int(ratio) if is_whole and same_size(self.source * int(ratio), self.size) else None

    @property
    def is_scaled_by_sizes(self) -> bool:
        """Whether the scale is exactly size / source."""
        if isinstance(self.scale, float) and is_static([self.source, self.size]):
            return self.scale * self.source == self.size
        return self.scale is None or self.factor is not None


class Sampler:
    """Computes the source coordinates and the interpolation weights along one axis.

    It uses numpy if the axis is static, since TVM's constant folding would compile a kernel for
    each step. Otherwise it emits Relax.
    """

    def __init__(self, builder: Builder, axis: ResizedAxis, options: ResizeOptions) -> None:
        self._builder, self._axis, self._options = builder, axis, options
        given = axis.source, axis.size, axis.scale, *(axis.region or ())
        self._is_static = all(isinstance(x, int | float | None) for x in given)
        self._ops: Any = np if self._is_static else relax.op
        self._source, self._size = self._number(axis.source), self._number(axis.size)
        self._scale = self._size / self._source if axis.scale is None else self._number(axis.scale)
        self._zero, self._half, self._one = map(self._number, (0, 0.5, 1))
        # Where each element of the result lies in the source.
        self.at = self._coordinates()

    def _number(self, value: Any) -> Any:
        return np.float32(value) if self._is_static else self._builder.tensor(value, "float32")

    def tensor(self, vector: Any, dtype: str, shape: list[Dimension]) -> relax.Expr:
        if self._is_static:
            return relax.const(vector.astype(dtype).reshape(shape), dtype)
        return self._builder.reshape(self._builder.cast(self._builder.emit(vector), dtype), shape)

    def indices(self, pixels: Any) -> relax.Expr:
        """The `pixels` as a tensor, with those outside the source moved to its edge."""
        inside = self._ops.maximum(self._ops.minimum(pixels, self._source - self._one), self._zero)
        return self.tensor(inside, "int64", [self._axis.size])

    def is_outside(self, pixels: Any) -> Any:
        return self._ops.logical_or(pixels < self._zero, pixels > self._source - self._one)

    def _coordinates(self) -> Any:
        source, size, scale, ops = self._source, self._size, self._scale, self._ops
        count, half, one = self._axis.size, self._half, self._one
        if self._is_static:
            at = np.arange(count).astype("float32")
        else:
            at = self._builder.cast(arange(self._builder, 0, 1, count, "int64"), "float32")
        centered, intervals = (at + half) / scale - half, ops.maximum(size - one, one)
        match self._options.transform:
            case "asymmetric":
                return at / scale
            case "align_corners":
                return at * (source - one) / intervals
            case "half_pixel":
                return centered
            case "pytorch_half_pixel":
                return ops.where(size > one, centered, self._zero)
            case "half_pixel_symmetric":
                return source * half * (one - size / (scale * source)) + (at + half) / scale - half
            case "tf_half_pixel_for_nn":
                return (at + half) / scale
        start, end = map(self._number, self._axis.region or (0, 1))
        spread = start * (source - one) + at * (end - start) * (source - one) / intervals
        return ops.where(size > one, spread, half * (start + end) * (source - one))

    def nearest(self) -> Any:
        ops, at = self._ops, self.at
        match self._options.rounding:
            case "round_prefer_floor":
                return ops.ceil(at - self._half)
            case "round_prefer_ceil":
                return ops.floor(at + self._half)
            case "floor":
                return ops.floor(at)
            case "ceil":
                return ops.ceil(at)
        return ops.where(self._scale < self._one, ops.ceil(at), ops.floor(at))

    def taps(self) -> list[tuple[Any, Any]]:
        """Each neighbour that a linear or cubic interpolation reads, and its weight."""
        ops, number, one = self._ops, self._number, self._one
        first = ops.floor(self.at)
        fraction = self.at - first
        if self._options.mode == "linear":
            taps = [(first, one - fraction), (first + one, fraction)]
        else:
            weights = cubic_weights(fraction, number, self._options.cubic_a)
            taps = [(first + number(i - 1), weight) for i, weight in enumerate(weights)]
        if not self._options.excludes_outside:
            return taps
        taps = [(i, ops.where(self.is_outside(i), self._zero, weight)) for i, weight in taps]
        total = reduce(ops.add, (weight for _, weight in taps))
        return [(i, weight / total) for i, weight in taps]
