"""What the tuner asks of a kind, to check a candidate before it is timed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic

import numpy as np

from ..backends.base import Kind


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
