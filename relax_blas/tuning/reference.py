"""The base of each kind's float64 reference, which checks a tactic before the tuner times it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Generic

import numpy as np

from ..backends.base import Kind
from ..descriptions.expressions import Expr
from ..descriptions.operands import Operand
from ..descriptions.sizes import Size
from .evaluation import Bounded, evaluate


class Reference(ABC, Generic[Kind]):
    """Computes a sample of the outputs in float64 from `inputs`, at these values of the symbols."""

    # Whether times on made-up inputs can rank its tactics.
    is_tunable = True

    def __init__(self, description: Kind, symbols: list[int], inputs: Sequence[np.ndarray]) -> None:
        self._symbols, self._inputs = symbols, inputs

    @staticmethod
    def input_magnitude(description: Kind, symbols: list[int]) -> float:
        """How large random inputs may be for every result to stay finite."""
        return 1

    @staticmethod
    def make_typical(description: Kind, symbols: list[int], inputs: Sequence[np.ndarray]) -> None:
        """Gives realistic values to the inputs that decide the time, such as masks and routes."""

    @abstractmethod
    def accepts(self, outputs: Sequence[np.ndarray]) -> bool:
        """Whether `outputs`, the tensors that the signature says are written, are right."""

    def _applied(self, function: Expr[Operand] | None, x: Bounded) -> Bounded:
        """Its operands have no axes."""

        def read(node: Expr[Operand]) -> np.ndarray:
            assert node.operand
            array = self._inputs[node.operand.argument]
            return strided_view(array, node.operand, self._symbols, ()).astype(float)

        return evaluate(function, read, [x])[id(function)] if function else x

    def _sizes(self, sizes: Iterable[Size]) -> list[int]:
        return [size.value(self._symbols) for size in sizes]


def strided_view(
    array: np.ndarray, operand: Operand, symbols: list[int], shape: Sequence[int]
) -> np.ndarray:
    offset, *strides = (
        x.value(symbols) * array.itemsize for x in (operand.offset, *operand.strides)
    )
    return np.ndarray(shape, array.dtype, array, offset, strides)


def evenly_spaced(count: int, samples: int) -> np.ndarray:
    """Up to `samples` indices below `count`, with the first and the last."""
    return np.unique(np.linspace(0, count - 1, samples).round().astype(int))
