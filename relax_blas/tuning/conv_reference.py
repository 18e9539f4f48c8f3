"""Evaluates a sample of a `Conv`'s pixels in float64, to check a candidate before it is timed."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..descriptions.conv import Conv
from ..descriptions.dtypes import epsilon
from ..descriptions.expressions import Expr
from ..descriptions.operands import Operand
from ..descriptions.sizes import Size
from .evaluation import Bounded, evaluate
from .reference import Reference, strided_view

_SAMPLES = 24


class ConvReference(Reference[Conv]):
    @staticmethod
    def input_magnitude(conv: Conv, symbols: list[int]) -> float:
        taps = math.prod(axis.window for axis in conv.axes)
        return (taps * conv.channels / conv.groups) ** -0.25

    def __init__(self, conv: Conv, symbols: list[int], inputs: Sequence[np.ndarray]) -> None:
        super().__init__(conv, symbols, inputs)
        self._conv = conv
        images, _, *grid = self._sizes(conv.output_shape)
        flat = np.linspace(0, images * math.prod(grid) - 1, _SAMPLES).astype(int)
        self._pixels = np.unravel_index(flat, [images, *grid])
        source = self._view(conv.source, conv.source_shape, inputs[conv.source.argument])
        weight = self._view(conv.weight, conv.weight_shape, inputs[conv.weight.argument])
        accumulators, magnitudes = np.zeros((2, _SAMPLES, conv.filters))
        for tap in np.ndindex(weight.shape[2:]):
            x = self._im2col(source, tap).reshape(_SAMPLES, conv.groups, -1)
            w = weight[(..., *tap)].astype(float).reshape(conv.groups, -1, weight.shape[1])
            formula = "sgc,gcf->sgf" if conv.transposed else "sgc,gfc->sgf"
            accumulators += np.einsum(formula, x, w).reshape(_SAMPLES, -1)
            magnitudes += np.einsum(formula, np.abs(x), np.abs(w)).reshape(_SAMPLES, -1)
        error = magnitudes * (2**-10 if conv.tf32 else 2**-18)
        # A library may round the accumulators before a second launch applies the epilogue.
        error += np.abs(accumulators) * epsilon(conv.output.dtype)

        def read(x: Expr[Operand]) -> np.ndarray:
            assert x.operand
            return self._sample(x.operand, inputs[x.operand.argument])

        values = evaluate(conv.epilogue, read, [Bounded(accumulators, error)])
        self._expected = values[id(conv.epilogue)]

    def accepts(self, outputs: Sequence[np.ndarray]) -> bool:
        output = self._conv.output
        return self._expected.admits(self._sample(output, outputs[0]), output.dtype, 2**-14)

    def _view(self, operand: Operand, shape: Sequence[Size], array: np.ndarray) -> np.ndarray:
        return strided_view(array, operand, self._symbols, self._sizes(shape))

    def _sample(self, operand: Operand, array: np.ndarray) -> np.ndarray:
        view = self._view(operand, self._conv.output_shape, array)
        return np.moveaxis(view, 1, -1)[self._pixels].astype(float)

    def _im2col(self, source: np.ndarray, tap: Sequence[int]) -> np.ndarray:
        """The input channels that this filter tap reads for each sampled pixel; 0 in padding."""
        index, in_bounds = [self._pixels[0]], np.ones(_SAMPLES, bool)
        for i, axis in enumerate(self._conv.axes):
            shift, place = tap[i] * axis.dilation - axis.padding, self._pixels[1 + i]
            if self._conv.transposed:
                place, rest = np.divmod(place - shift, axis.stride)
            else:
                place, rest = place * axis.stride + shift, np.zeros_like(place)
            in_bounds &= (rest == 0) & (place >= 0) & (place < source.shape[2 + i])
            index.append(place * in_bounds)
        return np.moveaxis(source, 1, -1)[tuple(index)].astype(float) * in_bounds[:, None]
