"""The causal depthwise convolution before a recurrence, on packed sequences with a history each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import relax

from .. import tir
from .builder import Builder
from .composites import Composite
from .queries import compute_dtype, shape_of
from .sequences import Sequences, Span, Spread
from .shapes import same_size

_CHUNK = 16


@dataclass(frozen=True)
class PackedConvolution(Composite):
    """It gives the output, and the histories, which it has updated in place.

    It takes x [1, tokens, channels], histories [rows, (taps - 1) * dilation, channels], the
    starts, rows and positions of `Sequences`, a weight [channels, taps], and optionally a bias.
    A history is a ring, which has the input of position p at p modulo its length.
    """

    name: ClassVar[str] = "packed_convolution"
    dilation: int

    def body(self, builder: Builder, label: str, *arguments: relax.Expr) -> relax.Expr:
        return self.sequential(builder, arguments, tir.independent, is_scheduled=False)

    def sequential(
        self,
        builder: Builder,
        arguments: Sequence[relax.Expr],
        spread: Spread,
        columns: int = 1,
        is_scheduled: bool = True,
    ) -> relax.Expr:
        """A thread takes some `columns` of a chunk. Only a sequence's first touches the history."""
        x, histories, _, rows = arguments[:4]
        is_decoding = same_size(shape_of(x)[1], shape_of(rows)[0])
        size = max(_CHUNK, shape_of(histories)[1])

        def kernel(buffers: list[Any]) -> None:
            sequences, (weight, *bias), output = Sequences(*buffers[:5]), buffers[5:-1], buffers[-1]
            shape = [sequences.total, int(output.shape[2]) // columns]
            shape[0] += 0 if is_decoding else output.shape[1] // size

            def chunk(number: Any, tile: Any) -> None:
                span, done = (
                    (sequences.span(number), 0) if is_decoding else sequences.locate(number, size)
                )
                count = span.length if is_decoding else tir.clamp(span.length - done, 0, size)
                with tir.serial(count) as step, tir.serial(columns) as column:
                    channel, offset = tile * columns + column, done + step
                    terms = self._terms(sequences, span, weight, offset, channel)
                    total = tir.total(
                        [*terms, *(x[channel].astype(compute_dtype(x.dtype)) for x in bias)]
                    )
                    output[0, span.first + offset, channel] = total.astype(output.dtype)
                ring = sequences.states.shape[1]
                kept = tir.select(tir.equal(done, 0), tir.minimum(span.length, ring), 0)
                with tir.serial(kept) as age, tir.serial(columns) as column:
                    channel, offset = tile * columns + column, span.length - 1 - age
                    place = [span.row, (span.position + offset) % ring, channel]
                    sequences.states[place] = sequences.tokens[0, span.first + offset, channel]

            spread(math.prod(shape), lambda i: chunk(*tir.unflatten(i, shape)))

        return tir.call_opaque(
            builder.blocks, self.name, kernel, arguments, [x.ty, 1], is_scheduled
        )

    def _terms(
        self, sequences: Sequences, span: Span, weight: Any, offset: Any, channel: Any
    ) -> list[Any]:
        """The products for the token that is `offset` into its span."""
        dtype, taps, terms = compute_dtype(weight.dtype), int(weight.shape[1]), []
        for tap in range(taps):
            earlier = offset - (taps - 1 - tap) * self.dilation
            position = span.position + earlier
            kept = sequences.states[span.row, position % sequences.states.shape[1], channel]
            before = tir.if_then_else(position >= 0, kept.astype(dtype), 0)
            given = sequences.tokens[0, span.first + earlier, channel].astype(dtype)
            terms.append(
                tir.if_then_else(earlier >= 0, given, before) * weight[channel, tap].astype(dtype)
            )
        return terms
