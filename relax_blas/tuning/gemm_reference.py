"""Evaluates a sample of a `Gemm`'s elements in float64, to check a candidate before it is timed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from ..descriptions.dtypes import NIBBLES, epsilon
from ..descriptions.expressions import Expr
from ..descriptions.gemm import BlockScale, Gemm, Matrix
from ..descriptions.operands import Operand
from .evaluation import Bounded, evaluate
from .reference import Reference

_SAMPLES = {"batch": 3, "rows": 48, "columns": 192}


class GemmReference(Reference[Gemm]):
    @staticmethod
    def input_magnitude(gemm: Gemm, symbols: list[int]) -> float:
        # Small enough that no product, gated or scaled, overflows f16.
        return max(gemm.k.value(symbols), 1) ** -0.25

    @staticmethod
    def make_typical(gemm: Gemm, symbols: list[int], inputs: Sequence[np.ndarray]) -> None:
        random = np.random.default_rng(0)
        if gemm.routing:
            routes = inputs[gemm.routing.routes.argument]
            routes[...] = random.integers(gemm.batch[0].factor, size=routes.shape)
        for b in (product.b for product in gemm.products if gemm.is_weight_only):
            if "float8" not in b.dtype:
                data = inputs[b.operand.argument].reshape(-1).view(np.uint8)
                # Bytes of up to 15 keep an unscaled product finite.
                pattern = random.integers(256 if b.dtype in NIBBLES else 16, size=65537)
                data[...] = np.resize(pattern.astype(np.uint8), data.shape)
            if b.zero:
                zeros = inputs[b.zero.operand.argument]
                zeros[...] = np.resize(random.integers(6, 10, 251), zeros.shape)
        if gemm.is_weight_only:  # Quantized weights are larger, so shrink A to match.
            a = inputs[gemm.a.operand.argument]
            a *= a.dtype.type(2**-6)

    def __init__(self, gemm: Gemm, symbols: list[int], inputs: Sequence[np.ndarray]) -> None:
        super().__init__(gemm, symbols, inputs)
        self._gemm, sizes = gemm, self._sizes(gemm.batch)
        flat = _sample(math.prod(sizes), _SAMPLES["batch"])[:, None, None]
        self._batch = np.unravel_index(flat, sizes) if sizes else ()
        self._rows = _sample(gemm.m.value(symbols), _SAMPLES["rows"])[:, None]
        rows_of_a = self._rows
        if gemm.routing:  # Each sampled row is a batch of its own.
            self._rows = self._rows[::-4, :, None]
            routes = inputs[gemm.routing.routes.argument].ravel()
            self._batch = (routes[self._rows] % sizes[0],)
            rows_of_a = self._rows // gemm.routing.repeats
        # For each output: where the samples lie, and what they must be.
        self._expected: list[tuple[Operand, np.ndarray, Bounded]] = []
        previous: list[Bounded] = []
        a = self._matrix(gemm.a, rows_of_a)
        for product in gemm.products:
            columns = _sample(product.n.value(symbols), _SAMPLES["columns"])
            b = self._matrix(product.b, columns[:, None]).swapaxes(-1, -2)
            accumulators = Bounded(a @ b, np.abs(a) @ np.abs(b) * self._summation_error())
            read, x = partial(self._loaded, columns), product.epilogue
            # The libraries' approximate tanh is accurate to 11 bits.
            result = evaluate(x, read, [accumulators, *previous], activation_error=2**-11)[id(x)]
            previous = [result]
            if output := product.output:
                self._expected.append((output, self._offsets(output, self._rows, columns), result))

    def accepts(self, outputs: Sequence[np.ndarray]) -> bool:
        return all(
            expected.admits(output.ravel()[offsets], operand.dtype, 2**-6)
            for (operand, offsets, expected), output in zip(self._expected, outputs, strict=True)
        )

    def _summation_error(self) -> float:
        gemm, k = self._gemm, self._gemm.k.value(self._symbols)
        if gemm.accumulator == "int32":
            return 0
        tensor_cores = 2**-7 if gemm.fast_accumulation else 2**-10 * (gemm.is_fp8 or gemm.tf32)
        dequantization = epsilon(gemm.a.dtype) / 2 if gemm.is_weight_only else 0
        return epsilon(gemm.accumulator) * (16 + k / 16) + tensor_cores + dequantization

    def _offsets(self, operand: Operand, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        indices = zip((*self._batch, rows, columns), self._sizes(operand.strides), strict=True)
        start = np.full_like(rows, operand.offset.value(self._symbols))
        return sum((index * stride for index, stride in indices), start)

    def _read(self, operand: Operand, offsets: np.ndarray) -> np.ndarray:
        data = self._inputs[operand.argument].ravel()
        if operand.dtype in NIBBLES:
            nibbles = data.view(np.uint8)[offsets // 2] >> offsets % 2 * 4 & 15
            return nibbles.astype(np.uint8).view(operand.dtype).astype(float)
        return data.view(operand.dtype)[offsets].astype(float)

    def _matrix(self, matrix: Matrix, rows: np.ndarray) -> np.ndarray:
        k = np.arange(self._gemm.k.value(self._symbols))

        def by_block(blocks: BlockScale | None, absent: float) -> np.ndarray | float:
            if not blocks:
                return absent
            block = k // blocks.columns
            if blocks.swizzled:
                within_tile = rows % 32 * 16 + rows % 128 // 32 * 4 + block % 4
                offsets = self._offsets(blocks.operand, rows // 128, block // 4) + within_tile
            else:
                offsets = self._offsets(blocks.operand, rows // blocks.rows, block)
            return self._read(blocks.operand, offsets)

        codes = self._read(matrix.operand, self._offsets(matrix.operand, rows, k))
        centered = codes - matrix.origin - by_block(matrix.zero, 0)
        return centered * by_block(matrix.scale, 1) + by_block(matrix.shift, 0)

    def _loaded(self, columns: np.ndarray, x: Expr[Operand]) -> np.ndarray:
        assert x.operand
        return self._read(x.operand, self._offsets(x.operand, self._rows, columns))


def _sample(size: int, count: int) -> np.ndarray:
    """Both ends, where the tail tiles are, and random indices between."""
    inner = np.random.default_rng(size).integers(size, size=count - 2)
    return np.unique([0, size - 1, *inner])
