"""Sizes that may be known only at run time.

A `Size` is a constant times a product of symbols. A signature lists its `Symbol`s in an order in
which each depends only on the arguments' shapes and on those before it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

SIZE_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}


@dataclass(frozen=True)
class Size:
    """A constant times a product of symbols, which index `Signature.symbols`."""

    factor: int
    symbols: tuple[int, ...] = ()

    @property
    def static(self) -> int | None:
        return None if self.symbols else self.factor

    def __mul__(self, other: Size) -> Size:
        factor = self.factor * other.factor
        return Size(factor, tuple(sorted(self.symbols + other.symbols)) if factor else ())

    def divided_by(self, other: Size) -> Size | None:
        """The quotient, if it is whole for every value of the symbols."""
        if other.factor == 0 or self.factor % other.factor:
            return None
        left = sorted(self.symbols)
        for symbol in other.symbols:
            if symbol not in left:
                return None
            left.remove(symbol)
        return Size(self.factor // other.factor, tuple(left))

    def multiple_of(self, number: int) -> bool:
        return self.factor % number == 0

    def value(self, symbols: Sequence[int]) -> int:
        return self.factor * math.prod(symbols[index] for index in self.symbols)

    def __str__(self) -> str:
        parts = [str(self.factor)] if self.factor != 1 or not self.symbols else []
        return "*".join(parts + [f"s{index}" for index in self.symbols])


ZERO, ONE = Size(0), Size(1)


def volume(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes, start=ONE)


@dataclass(frozen=True)
class Symbol:
    """A size known at run time: axis `right` of argument `left`, or `left op right`."""

    op: str  # "axis", or one of `SIZE_OPERATORS`
    left: Size
    right: Size
    # The upper bound that the Relax function declares. It only guides the choice of tactics.
    most: int | None = None


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def next_power_of_two(wanted: float) -> int:
    """The first that is not below `wanted`."""
    return 1 << (max(1, math.ceil(wanted)) - 1).bit_length()
