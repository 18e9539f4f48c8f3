"""How an operation of any kind reads or writes one of its signature's tensors."""

from __future__ import annotations

from dataclasses import dataclass

from .dtypes import bits
from .sizes import ONE, ZERO, Size


@dataclass(frozen=True)
class Operand:
    """An argument read as `dtype`, with strides in elements over (*batch, row, column)."""

    argument: int
    dtype: str
    strides: tuple[Size, ...]
    # Where its first element lies in the argument, in elements.
    offset: Size = ZERO

    @property
    def varies_by_batch(self) -> bool:
        return any(stride != ZERO for stride in self.strides[:-2])

    @property
    def varies_by_row(self) -> bool:
        return self.strides[-2] != ZERO

    @property
    def varies_by_column(self) -> bool:
        return self.strides[-1] != ZERO

    @property
    def is_scalar(self) -> bool:
        return all(stride == ZERO for stride in self.strides)

    def strides_aligned(self, byte_count: int) -> bool:
        """Whether the offset, and each stride but the unit one, is a multiple of `byte_count`."""
        elements = 8 * byte_count // bits(self.dtype)
        unit = len(self.strides) - (1 if self.strides[-1] == ONE else 2)
        others = (stride for axis, stride in enumerate(self.strides) if axis != unit)
        return all(size.multiple_of(elements) for size in (self.offset, *others))
