"""Checks some rows of attention's output against float64."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..descriptions.attention import Attention, BiasStrides, Bound
from ..descriptions.dtypes import epsilon
from ..descriptions.expressions import Expr, load
from ..descriptions.operands import Operand
from .evaluation import Bounded, evaluate
from .reference import Reference, evenly_spaced, strided_view

_HEADS, _ROWS = 3, 12


def _score_shape(attention: Attention, symbols: list[int]) -> list[int]:
    return [size.value(symbols) for size in (*attention.batch, attention.m, attention.keys)]


class AttentionReference(Reference[Attention]):
    @staticmethod
    def input_magnitude(attention: Attention, symbols: list[int]) -> float:
        return max(abs(attention.scale) * attention.head_dim**0.5, 1) ** -0.5

    @staticmethod
    def make_typical(
        attention: Attention, symbols: list[int], inputs: Sequence[np.ndarray]
    ) -> None:
        """No padding, a single packed sequence, and queries aligned with the last keys."""
        mask, shape = attention.mask, _score_shape(attention, symbols)
        for flag in mask.flags:
            inputs[flag.operand.argument].fill(not flag.hides)
        keys = np.arange(shape[3])
        queries = np.arange(shape[3] - shape[2], shape[3])[:, None]
        for bound in mask.first + mask.last:
            is_equality = bound in mask.first and bound in mask.last
            for operand, values in ((bound.positions, queries), (bound.key_positions, keys)):
                if operand:
                    own = (*shape[:2], *np.atleast_2d(values).shape)
                    view = strided_view(inputs[operand.argument], operand, symbols, own)
                    view[:] = 0 if is_equality else values

    def __init__(
        self, attention: Attention, symbols: list[int], inputs: Sequence[np.ndarray]
    ) -> None:
        super().__init__(attention, symbols, inputs)
        self._attention, self._shape = attention, _score_shape(attention, symbols)
        sequences, heads, queries, _ = self._shape
        self._rows = evenly_spaced(queries, _ROWS)
        places = (divmod(int(index), heads) for index in evenly_spaced(sequences * heads, _HEADS))
        self._expected = {place: self._head(*place) for place in places}

    def accepts(self, outputs: Sequence[np.ndarray]) -> bool:
        attention = self._attention
        shape = [*self._shape[:3], attention.value_head_dim]
        output = strided_view(outputs[0], attention.output, self._symbols, shape)
        return all(
            expected.admits(output[place][self._rows], attention.output.dtype, 0)
            for place, expected in self._expected.items()
        )

    def _read(self, operand: Operand, place: tuple[int, int], *matrix: int) -> np.ndarray:
        shape = [place[0] + 1, place[1] + 1, *(matrix or self._shape[2:])]
        return strided_view(self._inputs[operand.argument], operand, self._symbols, shape)[place]

    def _distances(self, bound: Bound, place: tuple[int, int]) -> np.ndarray:
        """How far each key lies beyond the bound."""
        rows, keys = self._rows[:, None], np.arange(self._shape[3])
        if bound.positions:
            rows = self._read(bound.positions, place)[self._rows]
        if bound.key_positions:
            keys = self._read(bound.key_positions, place)[self._rows]
        return keys - rows - sum(self._sizes(bound.offset))

    def _bias(self, bias: Expr[Operand], place: tuple[int, int]) -> Bounded:
        indices: tuple[Any, ...] = (*place, self._rows[:, None], np.arange(self._shape[3]))

        def loaded(node: Expr[Operand], args: tuple[Expr[Any], ...]) -> Expr[Any]:
            if not node.operand:
                return replace(node, args=args)
            inner, outer, entry = BiasStrides.of(node)
            at: Any = node.operand.offset.value(self._symbols)
            strides = zip(self._sizes(inner), self._sizes(outer), strict=True)
            splits = self._attention.splits or (0,) * 4
            for i, split, (near, far) in zip(indices, splits, strides, strict=True):
                at = at + (i // split * far + i % split * near if split else i * near)
            if node.op == "gather":
                chosen = np.clip(np.asarray(args[0].operand), 0, int(node.value or 0) - 1).astype(
                    int
                )
                at = at + chosen * entry.value(self._symbols)
            return load(self._inputs[node.operand.argument].reshape(-1)[at].astype(float))

        result = bias.rewritten(loaded)
        return evaluate(result, lambda node: np.asarray(node.operand))[id(result)]

    def _scores(self, logits: np.ndarray, place: tuple[int, int]) -> Bounded:
        """The error is that of the biases."""
        attention, mask = self._attention, self._attention.mask
        scores, error = logits * attention.scale, np.zeros(logits.shape)
        if attention.cap:
            scores = attention.cap * np.tanh(scores / attention.cap)
        for bias in attention.biases:
            added = self._bias(bias, place)
            scores, error = scores + added.value, error + added.error
        attended = [
            np.ones(scores.shape, bool),
            *(self._distances(bound, place) >= 0 for bound in mask.first),
            *(self._distances(bound, place) <= 0 for bound in mask.last),
            *(self._read(flag.operand, place)[self._rows] != flag.hides for flag in mask.flags),
        ]
        masked = -np.inf if mask.fill is None else mask.fill + scores * (not mask.replaces)
        return Bounded(np.where(np.all(attended, axis=0), scores, masked), error)

    def _head(self, sequence: int, head: int) -> Bounded:
        """One head's sampled rows and their error bound, which is infinite for a masked-out row."""
        attention, (_, _, queries, keys) = self._attention, self._shape
        place, shared = (sequence, head), (sequence, head // attention.group)
        query = self._read(attention.query, place, queries, attention.head_dim)[self._rows]
        key = self._read(attention.key, shared, keys, attention.head_dim).astype(float)
        value = self._read(attention.value, shared, keys, attention.value_head_dim).astype(float)
        scores, shifts = self._scores(query.astype(float) @ key.T, place)
        if attention.tf32:
            shifts = shifts + 2**-10 * abs(attention.scale) * np.abs(query) @ np.abs(key.T)
        shift = np.where(scores > -1e3, shifts, 0).max(axis=1, keepdims=True, initial=0)
        sinks = np.full((len(scores), 1), -np.inf)
        if attention.sinks:
            sinks = self._read(attention.sinks, place, queries, 1)[self._rows].astype(float)
        scores = np.concatenate([scores, sinks], axis=1)
        row_max = np.maximum(scores.max(axis=1, keepdims=True), -1e3)
        weights = np.exp(scores - row_max)
        weights = (weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-300))[:, :-1]
        roundings = 2 * epsilon(attention.query.dtype) + (2**-9 if attention.tf32 else 2**-16)
        roundings += 8 * epsilon(attention.rounding) if attention.rounding else 0
        error = (roundings + np.expm1(2 * shift)) * weights @ np.abs(value)
        result = Bounded(weights @ value, np.where(row_max > -1e3, error, np.inf))
        return self._applied(attention.quantization, result)
