"""Evaluates a sample of a `PagedAttention`'s tokens in float64, and of what it writes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..descriptions.dtypes import epsilon
from ..descriptions.expressions import Expr
from ..descriptions.operands import Operand
from ..descriptions.paged_attention import PagedAttention
from .evaluation import Bounded, evaluate
from .reference import Reference, evenly_spaced, strided_view
from .rows_reference import row_offsets

_SAMPLES = 8
# The keys that each sequence has before the step. All but the last decode one token.
_CONTEXTS = (700, 63, 150)


class PagedAttentionReference(Reference[PagedAttention]):
    is_tunable = False  # Its time depends on the lengths in its arguments, and not on their sizes.

    @staticmethod
    def make_typical(x: PagedAttention, symbols: list[int], inputs: Sequence[np.ndarray]) -> None:
        slots, table, starts, lengths = _integers(x, symbols, inputs)
        pages = np.random.default_rng(0).permutation(x.pages.value(symbols))
        used = min(len(_CONTEXTS), len(lengths), len(slots), len(pages))
        width = min(table.shape[1], len(pages) // used)
        slots[:], table[:], starts[:], lengths[:] = -1, 0, 0, 0
        for i, context in enumerate(_CONTEXTS[-used:]):
            count = min(1 if i < used - 1 else len(slots) - i, width * x.page_size)
            starts[i + 1 :], lengths[i] = i + count, min(context + count, width * x.page_size)
            table[i, :width] = pages[i * width : (i + 1) * width]
            page, row = np.divmod(np.arange(lengths[i] - count, lengths[i]), x.page_size)
            slots[i : i + count] = table[i, page] * x.page_size + row

    def __init__(self, x: PagedAttention, symbols: list[int], inputs: Sequence[np.ndarray]) -> None:
        super().__init__(x, symbols, inputs)
        self._x = x
        self._slots, self._table, self._starts, self._lengths = _integers(x, symbols, inputs)

    def accepts(self, outputs: Sequence[np.ndarray]) -> bool:
        """Attention is held to the pages as they were written, once those are found right."""
        x, count = self._x, self._starts[-1]
        after = dict(enumerate(self._inputs)) | dict(zip(x.signature.written, outputs, strict=True))
        keys, values, result = (
            after[operand.argument].reshape(shape)
            for operand, shape in (
                (x.key_pages, (-1, x.heads // x.group, x.page_size, x.head_dim)),
                (x.value_pages, (-1, x.heads // x.group, x.page_size, x.value_head_dim)),
                (x.output, (-1, x.heads, x.value_head_dim)),
            )
        )
        for token in {min(1, count - 1), *evenly_spaced(count, _SAMPLES)}:
            page, row = divmod(self._slots[token], x.page_size)
            for source, rotation, pages in (x.key, x.key_rotation, keys), (x.value, None, values):
                stored = pages[page, :, row]
                heads = source and self._heads(source, rotation, token, stored.shape)
                if heads and not heads.admits(stored, str(stored.dtype), 2**-14):
                    return False
            expected = self._applied(x.quantization, self._attended(token, keys, values))
            if not expected.admits(result[token], x.output.dtype, 0):
                return False
        filler = self._applied(x.quantization, Bounded(np.zeros(()), np.zeros(())))
        return filler.admits(result[count:], x.output.dtype, 0)

    def _heads(
        self, source: Operand, rotation: Expr[Operand] | None, token: int, shape: Sequence[int]
    ) -> Bounded:
        view = strided_view(
            self._inputs[source.argument], source, self._symbols, (len(self._slots), *shape)
        )
        heads = Bounded(view[token].astype(float), np.zeros(shape))
        if rotation is None:
            return heads
        index = np.array([(token, head) for head in range(shape[0])])

        def read(node: Expr[Operand]) -> np.ndarray:
            assert node.operand
            offsets = row_offsets(node, index, [1, shape[1]], self._symbols)
            return self._inputs[node.operand.argument].ravel()[offsets].astype(float)

        value, error = evaluate(rotation, read, [heads], shape[1])[id(rotation)]
        return Bounded(value, error + np.abs(value) * epsilon(source.dtype))

    def _per_head(self, operand: Operand | None, absent: float) -> np.ndarray:
        shape = (self._x.heads,)
        if operand is None:
            return np.full((*shape, 1), absent)
        view = strided_view(self._inputs[operand.argument], operand, self._symbols, shape)
        return view.astype(float)[:, None]

    def _attended(self, token: int, key_pages: np.ndarray, value_pages: np.ndarray) -> Bounded:
        x, sequence = self._x, np.searchsorted(self._starts, token, "right") - 1
        position = self._lengths[sequence] - (self._starts[sequence + 1] - token)
        first = max(0, position + 1 - (x.window or position + 1))
        first = max(first, position // x.chunk * x.chunk if x.chunk else 0)
        seen = np.arange(first, position + 1 if x.causal else self._lengths[sequence])
        keys, values = (
            pages[self._table[sequence, seen // x.page_size], :, seen % x.page_size]
            .astype(float)
            .repeat(x.group, 1)
            for pages in (key_pages, value_pages)
        )
        query, error = self._heads(x.query, x.query_rotation, token, (x.heads, x.head_dim))
        scores = np.einsum("hd,khd->hk", query, keys) * x.scale
        # The roundings of a rotated query are independent, so their squares add up.
        shift = 2 * abs(x.scale) * np.sqrt(np.einsum("hd,khd->hk", error**2, keys**2)).max(1)
        scores = x.cap * np.tanh(scores / x.cap) if x.cap else scores
        scores -= self._per_head(x.slopes, 0) * np.abs(position - seen)
        scores = np.concatenate([scores, self._per_head(x.sinks, -np.inf)], 1)
        weights = np.exp(scores - scores.max(1, keepdims=True))
        weights = (weights / weights.sum(1, keepdims=True))[:, :-1]
        # float32 rounds a score in proportion to its size, which ALiBi makes large.
        shift += 2**-16 + 2**-21 * np.abs(scores[:, :-1]).max(1)
        roundings = 3 * epsilon(x.query.dtype) + np.expm1(2 * shift)[:, None]
        mean, spread = (np.einsum("hk,khd->hd", weights, v) for v in (values, np.abs(values)))
        return Bounded(mean, roundings * spread + 2**-20)


def _integers(
    x: PagedAttention, symbols: list[int], inputs: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Views of the slots, the page table, the starts of the queries and the lengths."""
    tokens, sequences, width = (size.value(symbols) for size in (x.m, x.sequences, x.table_width))
    operands = x.slots, x.page_table, x.query_starts, x.lengths
    shapes = (tokens,), (sequences, width), (sequences + 1,), (sequences,)
    return [
        strided_view(inputs[operand.argument], operand, symbols, shape)
        for operand, shape in zip(operands, shapes, strict=True)
    ]
