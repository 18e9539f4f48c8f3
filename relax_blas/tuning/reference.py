"""What the tuner asks of a kind, to check a candidate before it is timed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Generic

import numpy as np

from ..backends.base import Kind
from ..descriptions.activations import ACTIVATIONS
from ..descriptions.dtypes import epsilon
from ..descriptions.gemm import Step
from ..descriptions.operands import Operand

# Allows for the sums and the GPU's fast functions.
ARITHMETIC_ERROR = 64 * epsilon("float32")
_OPERATORS = {"add": np.add, "subtract": np.subtract, "max": np.maximum, "min": np.minimum}

# Values, and the error that each may have.
Bounded = tuple[np.ndarray, np.ndarray]


class Reference(ABC, Generic[Kind]):
    @staticmethod
    @abstractmethod
    def spread(description: Kind, symbols: list[int]) -> float:
        """The magnitude of made-up inputs with which every result is finite."""

    @staticmethod
    def make_typical(description: Kind, symbols: list[int], inputs: Sequence[np.ndarray]) -> None:
        """Overwrites those made-up inputs whose values decide the time."""

    @abstractmethod
    def __init__(
        self, description: Kind, symbols: list[int], inputs: Sequence[np.ndarray]
    ) -> None: ...

    @abstractmethod
    def accepts(self, outputs: Sequence[np.ndarray]) -> bool:
        """Whether these, the tensors that the signature says are written, are right."""


def apply_steps(
    steps: Sequence[Step], read: Callable[[Operand], np.ndarray], x: np.ndarray, error: np.ndarray
) -> Bounded:
    for step in steps:
        y = (read(step.operand) if step.operand else np.zeros(())) + (step.constant or 0)
        error = error + np.abs(x) * ARITHMETIC_ERROR
        if step.op in ACTIVATIONS:
            x, error = ACTIVATIONS[step.op].reference(x), 1.2 * error + np.abs(x) * 2**-14
        elif step.op in _OPERATORS:
            x = _OPERATORS[step.op](x, y)
        else:
            factor = y if step.op == "multiply" else 1 / y
            x, error = x * factor, error * np.abs(factor)
    return x, error
