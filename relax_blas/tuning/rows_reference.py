"""Evaluates a sample of a `Rows`' rows in float64, to check a candidate before it is timed."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..descriptions.expressions import Expr
from ..descriptions.operands import Operand
from ..descriptions.rows import Rows
from .evaluation import Bounded, evaluate
from .reference import Reference, evenly_spaced

_SAMPLES = 8


def row_offsets(
    x: Expr[Operand], rows: np.ndarray, nest: Sequence[int], symbols: list[int]
) -> np.ndarray:
    """Where a node's operand has each column of these rows, given by their indices."""
    assert x.operand
    if x.pairing:
        nest = [2, x.pairing.width // 2][:: -1 if x.pairing.interleaved else 1]
    strides = np.array([stride.value(symbols) for stride in x.operand.strides])
    columns = strides[-2:] @ np.indices(nest).reshape(2, -1)
    return x.operand.offset.value(symbols) + np.add.outer(rows @ strides[:-2], columns)


class RowsReference(Reference[Rows]):
    def __init__(self, rows: Rows, symbols: list[int], inputs: Sequence[np.ndarray]) -> None:
        super().__init__(rows, symbols, inputs)
        self._columns = self._sizes(rows.columns)
        # For each store: where the samples lie, and what they must be.
        self._expected: list[tuple[Operand, np.ndarray, Bounded]] = []
        for branch in rows.branches:
            sizes = [1, *self._sizes(branch.rows)]
            flat = evenly_spaced(math.prod(sizes), _SAMPLES)
            self._index = np.array(np.unravel_index(flat, sizes))[1:].T
            values = evaluate(branch.expression, self._read, columns=math.prod(self._columns))
            for x in branch.expression.nodes:
                if x.op == "store" and x.operand:
                    self._expected.append((x.operand, self._offsets(x), values[id(x)]))

    def accepts(self, outputs: Sequence[np.ndarray]) -> bool:
        first = len(self._inputs)
        return all(
            expected.admits(outputs[x.argument - first].ravel()[offsets], x.dtype, 2**-14)
            for x, offsets, expected in self._expected
        )

    def _offsets(self, x: Expr[Operand]) -> np.ndarray:
        return row_offsets(x, self._index, self._columns, self._symbols)

    def _read(self, x: Expr[Operand]) -> np.ndarray:
        assert x.operand
        return self._inputs[x.operand.argument].ravel()[self._offsets(x)].astype(float)
