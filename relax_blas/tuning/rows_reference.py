"""Evaluates a sample of a `Rows`' rows in float64, to check a candidate before it is timed."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..descriptions.dtypes import FP8, epsilon, largest
from ..descriptions.operands import Operand
from ..descriptions.rows import Branch, Rotation, Rows
from .reference import ARITHMETIC_ERROR, Bounded, Reference, apply_steps

_SAMPLES = 8


class RowsReference(Reference[Rows]):
    @staticmethod
    def spread(rows: Rows, symbols: list[int]) -> float:
        return 1

    def __init__(self, rows: Rows, symbols: list[int], inputs: Sequence[np.ndarray]) -> None:
        self._rows, self._symbols, self._inputs = rows, symbols, inputs
        self._columns = [size.value(symbols) for size in rows.columns]
        self._expected: list[tuple[Operand, np.ndarray, np.ndarray, np.ndarray]] = []
        for branch in rows.branches:
            sizes = [1, *(size.value(symbols) for size in branch.rows)]
            flat = np.unique(np.linspace(0, math.prod(sizes) - 1, _SAMPLES).astype(int))
            self._index = np.array(np.unravel_index(flat, sizes))[1:].T
            self._evaluate(branch)

    def accepts(self, outputs: Sequence[np.ndarray]) -> bool:
        for operand, offsets, value, error in self._expected:
            output = outputs[operand.argument - len(self._inputs)]
            if operand.dtype in FP8:
                value = np.clip(value, -largest(operand.dtype), largest(operand.dtype))
            floor = 2**-6 if operand.dtype in FP8 else 2**-14
            error = error + (np.abs(value) + floor) * epsilon(operand.dtype)
            if not np.all(np.abs(output.ravel()[offsets].astype(float) - value) <= error):
                return False
        return True

    def _evaluate(self, branch: Branch) -> None:
        x = self._read(branch.source)
        x, error = apply_steps(branch.before, self._read, x, np.zeros_like(x))
        if branch.rounding:
            error = error + np.abs(x) * epsilon(branch.rounding) / 2
        if branch.kept:
            self._expected.append((branch.kept, self._offsets(branch.kept), x, error))
        x, error = apply_steps(branch.after, self._read, *self._reduce(x, error))
        if branch.rotation:
            x, error = self._rotate(branch.rotation, x, error)
        self._expected.append((branch.output, self._offsets(branch.output), x, error))

    def _offsets(self, operand: Operand, nest: Sequence[int] = ()) -> np.ndarray:
        strides = np.array([stride.value(self._symbols) for stride in operand.strides])
        columns = strides[-2:] @ np.indices(nest or self._columns).reshape(2, -1)
        return np.add.outer(self._index @ strides[:-2], columns) + operand.offset.value(
            self._symbols
        )

    def _read(self, operand: Operand, nest: Sequence[int] = ()) -> np.ndarray:
        return self._inputs[operand.argument].ravel()[self._offsets(operand, nest)].astype(float)

    def _reduce(self, x: np.ndarray, error: np.ndarray) -> Bounded:
        reduction, worst = self._rows.reduction, error.max(-1, keepdims=True)
        if reduction is None:
            return x, error
        if reduction.endswith("softmax"):
            x = x - x.max(-1, keepdims=True)
            x = x - np.log(np.exp(x).sum(-1, keepdims=True))
            error = 2 * worst + (1 - x) * ARITHMETIC_ERROR
            return np.exp(x), np.exp(x) * np.expm1(error)
        x = x - x.mean(-1, keepdims=True) * (reduction == "layer_norm")
        factor = ((x * x).mean(-1, keepdims=True) + self._rows.epsilon) ** -0.5
        return x * factor, (2 * worst * factor + ARITHMETIC_ERROR) * (1 + np.abs(x * factor))

    def _rotate(self, rotation: Rotation, x: np.ndarray, error: np.ndarray) -> Bounded:
        width, own = rotation.width, np.arange(rotation.width)
        nest = (width // 2, 2) if rotation.interleaved else (2, width // 2)
        partner = own ^ 1 if rotation.interleaved else (own + width // 2) % width
        cos, sin = (self._read(table, nest) for table in (rotation.cos, rotation.sin))
        sin = sin * np.where(partner > own, *rotation.signs)
        x, error = x.copy(), error + np.abs(x) * ARITHMETIC_ERROR
        x[:, own] = x[:, own] * cos + x[:, partner] * sin
        error[:, own] = error[:, own] * np.abs(cos) + error[:, partner] * np.abs(sin)
        return x, error
