"""What every kind of operation has in common: the arguments of its call.

Rewriting, codegen, the tuner's loop and the runtime's argument checks know an operation only as a
`Description`. What it computes is left to its kind's finder and to the backends.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from .sizes import Size, Symbol


@dataclass(frozen=True)
class Argument:
    """A tensor, or (with dtype "shape") a tuple of integers."""

    dtype: str
    shape: tuple[Size, ...]
    # In elements. Without them the tensor is contiguous.
    strides: tuple[Size, ...] | None = None
    # An input that the call also writes to.
    updated: bool = False


@dataclass(frozen=True)
class Signature:
    """A call passes `arguments`, which it reads, and then `outputs`, which it only writes.

    A description refers to a tensor by its position in the two as one list.
    """

    arguments: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    symbols: tuple[Symbol, ...]

    @property
    def passed(self) -> tuple[Argument, ...]:
        return self.arguments + self.outputs

    @property
    def written(self) -> list[int]:
        """The positions of what holds results after a call."""
        count = len(self.arguments)
        return [i for i, argument in enumerate(self.passed) if argument.updated or i >= count]


@dataclass(frozen=True)
class Precision:
    """The shortcuts that the user allows."""

    tf32: bool = False
    fast_accumulation: bool = False


@dataclass(frozen=True)
class Description(ABC):
    """Everything about one offloaded call. Each kind of operation is a subclass.

    Payloads and the keys of tuning records store it, so a field that is added later needs a
    default with which the operation is as before.
    """

    kind: ClassVar[str]

    signature: Signature
    # Tactics are chosen for a range of `m`, which counts rows, and a typical `batch`.
    batch: tuple[Size, ...]
    m: Size

    @property
    def most_rows(self) -> int | None:
        """The largest `m` to expect, if there is one."""
        bounds = [symbol.most or 0 for symbol in self.signature.symbols]
        return self.m.value(bounds) if all(bounds[i] for i in self.m.symbols) else None

    @property
    def row_steps(self) -> tuple[int, ...]:
        """The values of a symbolic `m` at which tactics are chosen."""
        return (16, 64, 256, 1024, 4096)

    @abstractmethod
    def roles(self) -> dict[int, str]:
        """What an error message calls the tensor at each position."""

    @abstractmethod
    def features(self) -> set[str]:
        """What a backend's `Support` must list."""

    def with_precision(self, precision: Precision) -> Description:
        """With those of the shortcuts that apply to it."""
        return self
