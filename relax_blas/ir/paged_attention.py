"""The composite for attention over a paged KV cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from tvm import relax

from .. import tir
from ..descriptions.paged_attention import FP8_CACHE
from .attention import softmax_with_sinks
from .builder import Builder
from .composites import Composite
from .fp8_codes import reinterpret
from .layers import safe_softmax
from .queries import as_index, dtype_of, shape_of


class PagedArguments(NamedTuple):
    """A call passes those that are present, in this order."""

    # [tokens, heads, head_dim]
    query: Any
    # [pages, KV heads, page_size, head_dim], in the query's dtype or in FP8.
    key_pages: Any
    value_pages: Any
    # int32, of the shapes [tokens], [sequences, width], [sequences + 1] and [sequences].
    slots: Any
    page_table: Any
    query_starts: Any
    lengths: Any
    # [tokens, KV heads, head_dim]
    key: Any = None
    value: Any = None
    # [heads]
    sinks: Any = None
    slopes: Any = None


@dataclass(frozen=True)
class PagedAttentionComposite(Composite):
    """What descriptions/paged_attention.py defines. Its result is [tokens, heads, head_dim].

    The pages are overwritten, though a call is pure to Relax. So nothing else may use them, and
    calls that share pages must depend on one another, as the layers of a model do.
    """

    name = "paged_attention"

    scale: float
    # A query attends to the keys up to its own position, or else to all of its sequence.
    causal: bool = True
    # Of those, only to the last `window`, and only to those in its own `chunk` of positions.
    window: int | None = None
    chunk: int | None = None
    # A score s becomes cap * tanh(s / cap).
    cap: float | None = None
    writes: bool = True
    # One more logit in each softmax, which weighs no value.
    has_sinks: bool = False
    # ALiBi: a head's slope times the distance to the key is then subtracted from each score.
    has_slopes: bool = False

    def named(self, arguments: Sequence[Any]) -> PagedArguments:
        present = [*[True] * 7, self.writes, self.writes, self.has_sinks, self.has_slopes]
        given = iter(arguments)
        return PagedArguments(*(next(given) if each else None for each in present))

    def body(self, builder: Builder, label: str, *arguments: relax.Expr) -> relax.Expr:
        """It stores the scores of every token with every key that the table has room for."""
        x = self.named(arguments)
        pages, decoded = [x.key_pages, x.value_pages], None
        if dtype_of(x.key_pages) == FP8_CACHE:  # TVM's llvm kernels misread FP8.
            pages = [builder.emit(reinterpret(each, "uint8")) for each in pages]
            decoded = relax.const(np.arange(256, dtype="uint8").view(FP8_CACHE).astype("float32"))
        if self.writes:
            pages = [
                _written(builder, x, *each) for each in zip(pages, (x.key, x.value), strict=True)
            ]
        keys, values = ([each, x.page_table, decoded] for each in pages)
        spans, (tokens, heads, _) = self._spans(builder, x), shape_of(x.query)
        shape = [tokens, heads, 1, shape_of(x.page_table)[1] * shape_of(x.key_pages)[2]]

        def product(index: list[Any], query: Any, keys: Any, spans: Any) -> Any:
            token, head, _, key = index

            def term(column: Any) -> Any:
                own = query(token, head, column).astype("float32")
                return own * _cached(keys, spans, heads, token, head, key, column)

            return tir.reduce("sum", query.shape[2:], term)

        def logit(index: list[Any], scores: Any, spans: Any, slopes: Any) -> Any:
            (token, head, _, key), score = index, scores(*index)
            if slopes is not None:
                distance = tir.intrinsic("abs", (spans[1](token) - key).astype("float32"))
                score -= slopes(head).astype("float32") * distance
            return tir.select(_attends(spans, token, key), score, -math.inf)

        def output(index: list[Any], weights: Any, values: Any, spans: Any) -> Any:
            token, head, column = index

            def term(key: Any) -> Any:
                value = _cached(values, spans, heads, token, head, key, column)
                return weights(token, head, 0, key) * value

            return tir.reduce("sum", weights.shape[3:], term)

        products = builder.compute("paged_scores", shape, product, x.query, keys, spans)
        scores = builder.scale(products, self.scale)
        if cap := self.cap:
            scores = builder.tanh(builder.scale(scores, 1 / cap), dtype_of(x.query))
            scores = builder.scale(scores, cap)
        logits = builder.compute("paged_logits", shape, logit, scores, spans, x.slopes)
        if self.has_sinks:
            weights = softmax_with_sinks(builder, logits, x.sinks, f"{label}_weights")
        else:
            weights = safe_softmax(builder, logits, -1, f"{label}_weights")
        shape = [tokens, heads, shape_of(x.value_pages)[3]]
        result = builder.compute("paged_output", shape, output, weights, values, spans)
        return builder.cast(result, dtype_of(x.query))

    def _spans(self, builder: Builder, x: PagedArguments) -> list[relax.Expr]:
        """For each token its sequence, its position, and the keys [begin, end) it attends to."""

        def define(slots: Any, starts: Any, lengths: Any) -> list[tir.Tensor]:
            count = lengths.shape[0]

            def each(name: str, element: Any) -> tir.Tensor:
                return tir.compute(name, slots.shape, lambda t: element(t).astype("int64"))

            def ended_before(t: Any) -> Any:
                return tir.reduce("sum", [count], lambda s: (starts(s + 1) <= t).astype("int64"))

            def begin(t: Any) -> Any:
                first = position(t) - self.window + 1 if self.window else 0
                return tir.maximum(
                    position(t) // self.chunk * self.chunk if self.chunk else 0, first
                )

            def end(t: Any) -> Any:
                last = position(t) + 1 if self.causal else lengths(sequence(t)).astype("int64")
                return tir.select(tir.all_of(slots(t) >= 0, ended(t) < count), last, 0)

            ended = tir.compute("ended", slots.shape, ended_before)
            sequence = each("sequence", lambda t: tir.minimum(ended(t), count - 1))
            position = each(
                "position", lambda t: lengths(sequence(t)) - starts(sequence(t) + 1) + t
            )
            return [sequence, position, each("begin", begin), each("end", end)]

        spans = builder.kernel("paged_spans", define, x.slots, x.query_starts, x.lengths)
        return [builder.emit(relax.TupleGetItem(spans, i)) for i in range(4)]


def _attends(spans: Any, token: Any, key: Any) -> Any:
    return tir.all_of(spans[2](token) <= key, key < spans[3](token))


def _cached(
    cache: Any, spans: Any, heads: int, token: Any, head: Any, key: Any, column: Any
) -> Any:
    """An element of a key or a value. It is zero, and not read, unless the token attends to it."""
    pages, table, decoded = cache
    count, kv_heads, page_size, _ = pages.shape
    page = tir.clamp(table(spans[0](token), key // page_size).astype("int64"), 0, count - 1)
    element = pages(page, head // (heads // kv_heads), key % page_size, column)
    value = element.astype("float32") if decoded is None else decoded(element.astype("int64"))
    return tir.if_then_else(_attends(spans, token, key), value, 0)


def _written(builder: Builder, x: PagedArguments, pages: relax.Expr, new: relax.Expr) -> relax.Expr:
    if dtype_of(pages) == "uint8":
        new = builder.emit(reinterpret(builder.cast(new, FP8_CACHE), "uint8"))

    def stores(index: Any, targets: Any, new: Any, slots: Any, starts: Any) -> Any:
        (token, head, column), (pages,) = index, targets
        slot, page_size = slots(token).astype("int64"), pages.shape[2]
        is_real = token < starts(starts.shape[0] - 1)
        is_real = tir.all_of(is_real, slot >= 0, slot < pages.shape[0] * page_size)
        yield is_real, pages(slot // page_size, head, slot % page_size, column), new(*index)

    shape, read = [as_index(size) for size in shape_of(new)], (new, x.slots, x.query_starts)
    call = tir.call_scatter(builder.blocks, "paged_write", stores, shape, [pages], *read, attrs={})
    return builder.blocks.emit(call)
