"""Where each element of a permuted, reshaped, sliced or repeated tensor lies in its source."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from ..descriptions.sizes import ONE, ZERO, Size, volume

Shape = tuple[Size, ...]
# A model's layers repeat the same few views, and finders ask about each many times.
_CACHED = 4096


class Run(NamedTuple):
    """`size` indices that lie `stride` elements apart."""

    size: Size
    stride: Size


@dataclass(frozen=True)
class View:
    """Each axis is a nest of runs, outermost first; an axis of size one needs none.

    A method returns None where the result cannot be proved for every value of the symbols.
    """

    shape: Shape
    axes: tuple[tuple[Run, ...], ...]
    # Of the first element in the source.
    offset: Size = ZERO

    @staticmethod
    @lru_cache(maxsize=_CACHED)
    def contiguous(shape: Shape) -> View:
        axes, stride = [], ONE
        for size in reversed(shape):
            axes.append(() if size == ONE else (Run(size, stride),))
            stride *= ONE if size == ZERO else size
        return View(shape, tuple(reversed(axes)))

    def strides(self) -> Shape | None:
        if any(len(runs) > 1 for runs in self.axes):
            return None
        return tuple(runs[0].stride if runs else ZERO for runs in self.axes)

    def permute(self, order: Sequence[int]) -> View:
        shape, axes = tuple(self.shape[i] for i in order), tuple(self.axes[i] for i in order)
        return View(shape, axes, self.offset)

    def broadcast(self, shape: Shape) -> View | None:
        added = len(shape) - len(self.shape)
        sizes, axes = (ONE,) * added + self.shape, [()] * added + list(self.axes)
        for axis, (size, wanted) in enumerate(zip(sizes, shape, strict=True)):
            if size != wanted:
                if size != ONE:
                    return None
                axes[axis] = (Run(wanted, ZERO),)
        return View(shape, tuple(axes), self.offset)

    def reshape(self, shape: Shape) -> View | None:
        return self if shape == self.shape else self._reshaped(shape)

    @lru_cache(maxsize=_CACHED)  # noqa: B019
    def _reshaped(self, shape: Shape) -> View | None:
        if volume(shape) != volume(self.shape):
            return None
        if ZERO in shape:
            return View.contiguous(shape)
        runs = _merged([run for axis in self.axes for run in axis])
        if volume(run.size for run in runs) != volume(shape):
            return None  # An axis was cut short inside its nest.
        axes = []
        for size in reversed(shape):
            taken: list[Run] = []
            while size != ONE:
                run = runs.pop()
                if rest := size.divided_by(run.size):
                    taken.insert(0, run)
                    size = rest
                elif rest := run.size.divided_by(size):
                    taken.insert(0, Run(size, run.stride))
                    runs.append(Run(rest, run.stride * size))
                    size = ONE
                else:
                    return None
            axes.append(tuple(taken))
        return View(shape, tuple(reversed(axes)), self.offset)

    def repeat(self, axis: int, count: int) -> View:
        axes, shape = list(self.axes), list(self.shape)
        axes[axis] = tuple(_merged([*axes[axis], Run(Size(count), ZERO)]))
        shape[axis] *= Size(count)
        return View(tuple(shape), tuple(axes), self.offset)

    def window(self, axis: int, start: int, length: Size, step: int = 1) -> View | None:
        """`length` elements of an axis, from `start` on and `step` apart, all of which exist."""
        runs, offset = self.axes[axis], self.offset
        # A leading window keeps a nest whole, as the layouts of block scales are known by theirs.
        is_leading = start == 0 and step == 1
        while len(runs) > 1 and not is_leading:
            block = volume(run.size for run in runs[1:]).static
            if not block or (moved := _sum(offset, Size(start // block) * runs[0].stride)) is None:
                return None
            start, offset = start % block, moved
            if length.static and start + (length.static - 1) * step < block:
                runs = runs[1:]
                continue
            if start or step > 1:
                return None
            if blocks := length.divided_by(Size(block)):
                runs = (Run(blocks, runs[0].stride), *runs[1:])
            break
        if len(runs) == 1:
            if (moved := _sum(offset, Size(start) * runs[0].stride)) is None:
                return None
            offset = moved
            runs = () if length == ONE else (Run(length, runs[0].stride * Size(step)),)
        axes, shape = list(self.axes), list(self.shape)
        axes[axis], shape[axis] = runs, length
        return View(tuple(shape), tuple(axes), offset)


def _sum(left: Size, right: Size) -> Size | None:
    if ZERO in (left, right):
        return right if left == ZERO else left
    alike = left.symbols == right.symbols
    return replace(left, factor=left.factor + right.factor) if alike else None


def _merged(runs: list[Run]) -> list[Run]:
    merged: list[Run] = []
    for run in runs:
        if merged and merged[-1].stride == run.size * run.stride:
            merged[-1] = Run(merged[-1].size * run.size, run.stride)
        elif run.size != ONE:
            merged.append(run)
    return merged
