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
from .reference import Reference

_SAMPLES = 24


class ConvReference(Reference[Conv]):
    @staticmethod
    def spread(conv: Conv, symbols: list[int]) -> float:
        taps = math.prod(axis.window for axis in conv.axes)
        return (taps * conv.channels / conv.groups) ** -0.25

    def __init__(self, conv: Conv, symbols: list[int], inputs: Sequence[np.ndarray]) -> None:
        self._conv, self._symbols = conv, symbols
        images, _, *grid = self._sizes(conv.output_shape)
        flat = np.linspace(0, images * math.prod(grid) - 1, _SAMPLES).astype(int)
        self._places = np.unravel_index(flat, [images, *grid])
        source = self._view(conv.source, conv.source_shape, inputs[conv.source.argument])
        weight = self._view(conv.weight, conv.weight_shape, inputs[conv.weight.argument])
        sums, sizes = np.zeros((2, _SAMPLES, conv.filters))
        for tap in np.ndindex(weight.shape[2:]):
            x = self._under(source, tap).reshape(_SAMPLES, conv.groups, -1)
            w = weight[(..., *tap)].astype(float).reshape(conv.groups, -1, weight.shape[1])
            formula = "sgc,gcf->sgf" if conv.transposed else "sgc,gfc->sgf"
            sums += np.einsum(formula, x, w).reshape(sums.shape)
            sizes += np.einsum(formula, np.abs(x), np.abs(w)).reshape(sums.shape)
        # A library may round the sums before a second launch applies the epilogue.
        error = sizes * (2**-10 if conv.tf32 else 2**-18) + np.abs(sums) * epsilon(
            conv.output.dtype
        )

        def read(x: Expr[Operand]) -> np.ndarray:
            assert x.operand
            return self._sample(x.operand, inputs[x.operand.argument])

        self._expected = evaluate(conv.epilogue, read, [Bounded(sums, error)])[id(conv.epilogue)]

    def accepts(self, outputs: Sequence[np.ndarray]) -> bool:
        output = self._conv.output
        return self._expected.admits(self._sample(output, outputs[0]), output.dtype, 2**-14)

    def _sizes(self, sizes: Sequence[Size]) -> list[int]:
        return [size.value(self._symbols) for size in sizes]

    def _view(self, operand: Operand, shape: Sequence[Size], array: np.ndarray) -> np.ndarray:
        start = array.reshape(-1)[operand.offset.value(self._symbols) :]
        strides = [stride * array.itemsize for stride in self._sizes(operand.strides)]
        return np.ndarray(self._sizes(shape), array.dtype, start.view("uint8").data, 0, strides)

    def _sample(self, operand: Operand, array: np.ndarray) -> np.ndarray:
        view = self._view(operand, self._conv.output_shape, array)
        return np.moveaxis(view, 1, -1)[self._places].astype(float)

    def _under(self, source: np.ndarray, tap: Sequence[int]) -> np.ndarray:
        """The channels that each sampled pixel multiplies by this tap."""
        index, exists = [self._places[0]], np.ones(_SAMPLES, bool)
        for i, axis in enumerate(self._conv.axes):
            shift, place = tap[i] * axis.dilation - axis.padding, self._places[1 + i]
            if self._conv.transposed:
                place, rest = np.divmod(place - shift, axis.stride)
            else:
                place, rest = place * axis.stride + shift, np.zeros_like(place)
            exists &= (rest == 0) & (place >= 0) & (place < source.shape[2 + i])
            index.append(place * exists)
        return np.moveaxis(source, 1, -1)[tuple(index)].astype(float) * exists[:, None]
