"""The attention composite."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tvm import relax
from tvm.relax import op

from .builder import Builder
from .composites import Composite
from .layers import safe_softmax
from .queries import as_index, compute_dtype, dtype_of, is_empty, shape_of
from .shapes import Dimension, same_size

# From [batch, length, heads, head_dim] to [batch, heads, length, head_dim], and back.
HEADS_FIRST = [0, 2, 1, 3]


@dataclass(frozen=True)
class AttentionComposite(Composite):
    """Takes the query, the key, the value, any number of masks, and then the sinks if it has them.

    The first three and the result are [batch, heads, length, head_dim], of one dtype. A KV head may
    serve several consecutive query heads. A mask broadcasts to [batch, heads, queries, keys]: a
    boolean one is true for the keys to attend to, and any other is added to the scores. The scores
    and the softmax are float32 or wider. A query whose keys are all masked out gives zero.
    """

    name = "attention"

    # By default, 1 / sqrt(head_dim).
    scale: float | None = None
    # A score s becomes cap * tanh(s / cap), before the masks.
    cap: float | None = None
    # With "TopLeft", query i attends to the keys up to i. With "BottomRight", the last query
    # attends to those up to the last key.
    causal: str | None = None
    # A query attends to only this many of the keys that `causal` leaves it, the last ones.
    window: int | None = None
    # Attention sinks, of shape [heads]: one more logit in each softmax, which weighs no value.
    has_sinks: bool = False

    def masks(self, arguments: tuple[relax.Expr, ...]) -> tuple[relax.Expr, ...]:
        return arguments[3 : len(arguments) - self.has_sinks]

    def diagonals(self, queries: Dimension, keys: Dimension) -> tuple[Dimension, Dimension]:
        """Query i attends to the keys from i + the first to i + the second. None is no limit."""
        last = {None: None, "TopLeft": 0, "BottomRight": keys - queries}[self.causal]
        return None if self.window is None else last - self.window + 1, last

    def body(self, builder: Builder, label: str, *arguments: relax.Expr) -> relax.Expr:
        return self.stages(builder, label, *arguments)[-1]

    def stock_body(self, builder: Builder, *arguments: relax.Expr) -> relax.Expr:
        return self.stages(builder, self.name, *arguments, is_for_stock_tvm=True)[-1]

    def stages(
        self,
        builder: Builder,
        label: str,
        *arguments: relax.Expr,
        softmax_dtype: str | None = None,
        is_for_stock_tvm: bool = False,
    ) -> list[relax.Expr]:
        """The scores when scaled, capped and masked, then the probabilities and the result."""
        query, key, value = arguments[:3]
        dtype, head_dim, scale = dtype_of(query), shape_of(query)[-1], self.scale
        if scale is None and isinstance(head_dim, int):
            scale = max(head_dim, 1) ** -0.5
        elif scale is None:
            scale = builder.emit(op.rsqrt(builder.tensor(head_dim, "float64")))
        products = _grouped_matmul(builder, query, builder.transpose(key), f"{label}_scores")
        scaled = capped = builder.scale(products, scale)
        if cap := self.cap:
            capped = builder.scale(builder.tanh(builder.scale(scaled, 1 / cap), dtype), cap)
        masked = capped
        for mask in (*self.masks(arguments), *self._band(builder, *shape_of(scaled)[2:])):
            if dtype_of(mask) == "bool":
                if is_for_stock_tvm:
                    # On CUDA, TVM misreads a tensor of bools in a matmul's epilogue. The
                    # view keeps it from fusing the mask there.
                    masked = builder.emit(op.memory.view(masked, masked.ty.shape))
                masked = builder.emit(
                    op.where(mask, masked, relax.const(-math.inf, compute_dtype(dtype)))
                )
            else:
                masked = builder.emit(op.add(masked, builder.cast(mask, compute_dtype(dtype))))
        logits = builder.cast(masked, softmax_dtype or compute_dtype(dtype))
        if self.has_sinks:
            weights = softmax_with_sinks(builder, logits, arguments[-1], label)
        else:
            weights = safe_softmax(builder, logits, -1, label)
        result = _grouped_matmul(builder, builder.cast(weights, dtype), value, f"{label}_values")
        return [scaled, capped, masked, weights, builder.cast(result, dtype)]

    def _band(self, builder: Builder, queries: Dimension, keys: Dimension) -> list[relax.Expr]:
        first, last = self.diagonals(queries, keys)
        if last is None:
            return []
        band = builder.emit(op.tril(builder.broadcast(relax.const(True), [queries, keys]), last))
        return [band if first is None else builder.emit(op.triu(band, first))]


def _grouped_matmul(builder: Builder, a: relax.Expr, b: relax.Expr, name: str) -> relax.Expr:
    """`a @ b`, where each head of `b` may serve several consecutive heads of `a`."""
    batch, heads, rows, inner = shape_of(a)
    _, groups, _, columns = shape_of(b)
    b = builder.with_shape(b, [batch, groups, inner, columns])
    if not same_size(heads, groups):
        # Stacking the rows of a group's heads spares a repeated copy of the keys and values.
        a = builder.reshape(a, [batch, groups, heads // groups * rows, inner])
    if is_empty([*shape_of(a), *shape_of(b)]):
        product = builder.matmul(a, b)
    else:
        product = builder.blocks.emit(op.matmul(a, b, out_dtype=compute_dtype(dtype_of(a))), name)
    return builder.reshape(product, [batch, heads, rows, columns])


def softmax_with_sinks(
    builder: Builder, scores: relax.Expr, sinks: relax.Expr, name: str
) -> relax.Expr:
    *rows, keys = shape_of(scores)
    column = builder.reshape(builder.cast(sinks, dtype_of(scores)), [rows[1], 1, 1])
    joined = builder.emit(op.concat([scores, builder.broadcast(column, [*rows, 1])], 3))
    weights = builder.blocks.emit(op.nn.softmax(joined), name)
    return builder.emit(op.strided_slice(weights, [3], [0], [as_index(keys)], assume_inbound=True))
