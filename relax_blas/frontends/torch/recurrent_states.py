"""Where a hybrid model's layers keep their states: with the caller, or in rows of pools."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from .aten.linear_attention import (
    linear_attention,
    packed_convolution,
    packed_linear_attention,
    state_dtype,
)


def _alike(operands: Sequence[Any]) -> list[Any]:
    """Gives the query, the key and the value one dtype."""
    dtype = reduce(torch.promote_types, [x.dtype for x in operands[:3]])
    return [*(x.to(dtype) for x in operands[:3]), *operands[3:]]


class DenseStates:
    """Each row of a batch is a sequence, whose state the model passes and keeps."""

    def scan(
        self,
        operands: Sequence[Any],
        scale: float = 1.0,
        delta: bool = False,
        normalizes: bool = False,
        transposed: bool = False,
    ) -> Sequence[Any]:
        """The `operands` are the tensors of `linear_attention`."""
        return linear_attention(*_alike(operands), scale, delta, normalizes, transposed)

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, dilation: int
    ) -> Any:
        """The model's own convolution serves."""
        return NotImplemented


class PackedStates(DenseStates):
    """For a model that is called without a cache, on a batch of 1 that packs several sequences.

    Sequence s has the tokens from `starts[s]` to before `starts[s + 1]`, at least one, and every
    token has a sequence. Its states are in row `rows[s]` of each pool, and are updated in place.
    `positions` has each token's place in its sequence, and at position 0 the row is not read.
    `pool(shape, dtype)` gives the next pool, a tensor [rows, *shape] that is an input of the graph.
    """

    def __init__(
        self,
        starts: Tensor,
        rows: Tensor,
        positions: Tensor,
        pool: Callable[[tuple[int, ...], torch.dtype], Tensor],
    ) -> None:
        self._starts, self._rows, self._positions, self._pool = starts, rows, positions, pool

    def scan(
        self,
        operands: Sequence[Any],
        scale: float = 1.0,
        delta: bool = False,
        normalizes: bool = False,
        transposed: bool = False,
    ) -> Sequence[Any]:
        *given, _ = _, key, value, *_ = _alike(operands)
        shape = value.shape[2], key.shape[3], value.shape[3]
        pool = self._pool(shape, state_dtype(value.dtype))
        places = pool, self._starts, self._rows, self._positions
        return packed_linear_attention(*given, *places, scale, delta, normalizes), None

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, dilation: int
    ) -> Any:
        from transformers.activations import ACT2FN

        if not (history := (weight.shape[1] - 1) * dilation):
            return NotImplemented
        pool = self._pool((history, weight.shape[0]), weight.dtype)
        places = pool, self._starts, self._rows, self._positions
        result = packed_convolution(x.mT.to(weight.dtype), *places, weight, bias, dilation)
        return (result if activation is None else ACT2FN[activation](result)).to(x.dtype).mT
