"""What every kind of operation has in common: the arguments of its call.

Rewriting, codegen, the tuner's loop and the runtime's argument checks know an operation only as a
`Description`. What it computes is left to its kind's finder and to the backends.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from .operands import Operand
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
        """The positions of the outputs, and of the arguments that are updated in place."""
        count = len(self.arguments)
        return [i for i, argument in enumerate(self.passed) if argument.updated or i >= count]


@dataclass(frozen=True)
class Precision:
    """The faster, less precise arithmetic that the user allows."""

    tf32: bool = False
    fast_accumulation: bool = False
    # Takes the place of `tf32` for convolutions, also for those that run as matmuls.
    conv_tf32: bool | None = None


@dataclass(frozen=True)
class Description(ABC):
    """Everything about one offloaded call. Each kind of operation is a subclass.

    Payloads and the keys of tuning records store it, so a field that is added later needs a
    default that keeps the old behaviour.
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
    def operands(self) -> Iterator[tuple[Operand, str]]:
        """Each operand with its role, which is what error messages call it."""

    def roles(self) -> dict[int, str]:
        """The role of each argument: that of the first operand in it."""
        return {operand.argument: role for operand, role in reversed(list(self.operands()))}

    @abstractmethod
    def features(self) -> set[str]:
        """What a backend's `Support` must list."""

    def overhead_if_declined(self) -> str | None:
        """What each call must do besides if no backend takes this, as the report words it."""
        return None

    def with_precision(self, precision: Precision) -> Description:
        """A copy with those of the options that apply to its dtypes."""
        return self
