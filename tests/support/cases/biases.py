"""Attention whose bias is computed from smaller tensors. The one symbolic size is b."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from support.cases.attention import BF16, F16, F32, dot_products, flags, weighted, where
from support.values import Value, op, rounding

HEADS, HEAD_DIM = 2, 16


def image(g, height, width, dtype=BF16):
    """As SAM has it: a term for the key's row and one for its column, as matmuls left them."""
    rows = g.tensor([height, "b", HEADS, width, height], dtype).permute([1, 2, 0, 3, 4])
    columns = g.tensor([width, "b", HEADS, height, width], dtype).permute([1, 2, 3, 0, 4])
    queries, count = ("b", HEADS, height, width), height * width
    total = rows.reshape(*queries, height, 1) + columns.reshape(*queries, 1, width)
    return total.reshape("b", HEADS, count, count)


def gathered(table, ids, axis=-1):
    exact = np.take_along_axis(table.exact, ids.exact.astype(int), axis)
    return Value(table.graph, op.gather_elements(table.expr, ids.expr, axis), exact, rounds=False)


def clipped_indices(g, shape, length):
    """Some are beyond either end until they are clipped."""
    ids = g.random.integers(-2, length + 2, shape, np.int32)
    return g.given(ids).clip(0, length - 1)


def wrapped_indices(g, shape, length):
    return g.given(g.random.integers(-length, length, shape))


def disentangled(g, s, t, indices=clipped_indices):
    """As DeBERTa has it: each query has a table, and so has each key."""
    of_queries, of_keys = (
        gathered(
            g.tensor(["b", HEADS, m, 24], BF16), indices(g, [m, n], 24).broadcast("b", HEADS, m, n)
        ).astype(F32)
        for m, n in ((s, t), (t, s))
    )
    return of_queries / 3 + of_keys.T / 3


def looked_up(g, s, t, indices=clipped_indices):
    """As T5 has it, with buckets for each sequence."""
    table, ids = g.tensor([9, HEADS], F16), indices(g, [s, t], 9).broadcast("b", s, t)
    rows = table.exact[ids.exact.astype(int)]
    taken = Value(g, op.take(table.expr, ids.expr, 0), rows, rounds=False)
    return taken.permute([0, 3, 1, 2]).astype(F32) * g.tensor(["b", 1, 1, 1])


def alibi(g, s, t):
    return (g.tensor([HEADS, 1, 1]) * g.tensor(["b", 1, s, t])).astype(BF16)


def windows(g, s, t):
    """As Swin has it: a bias for each head, and a mask for each of an image's three windows."""
    mask = g.tensor([3, 1, s, t], BF16).broadcast("b", 3, 1, s, t).reshape(("b", 3), 1, s, t)
    return g.tensor([HEADS, s, t], BF16) + mask


def selected(g, s, t):
    return where(flags(g, "b", 1, s, t), g.tensor([HEADS, s, 1], F16), g.tensor([HEADS, 1, t], F16))


def three(g, s, t):
    return g.tensor(["b", 1, 1, t]) + g.tensor([HEADS, s, t]) + g.tensor(["b", HEADS, s, 1])


class Biased(NamedTuple):
    bias: Callable
    dtype: str = BF16

    def parts(self, g):
        """The result and the bias."""
        bias = self.bias(g)
        sequences, _, s, t = bias.exact.shape
        batch = ("b", max(sequences // g.sizes["b"], 1))
        query, key, value = (
            g.tensor([*batch, n, HEADS, HEAD_DIM], self.dtype).reshape(batch, n, HEADS, HEAD_DIM)
            for n in (s, t, t)
        )
        scores, error = dot_products(query, key, HEAD_DIM**-0.5)
        scores = scores + bias.exact
        error = error + bias.error + 3 * rounding(np.abs(scores) + np.abs(bias.exact), F32)
        exact, error = weighted(scores, error, value.exact.transpose(0, 2, 1, 3), self.dtype, 0)
        expr = op.nn.attention(query.expr, key.expr, value.expr, bias.expr)
        return Value(g, expr, exact.transpose(0, 2, 1, 3), error.transpose(0, 2, 1, 3)), bias

    def __call__(self, g):
        return self.parts(g)[0]


# 150 keys make a whole tile and a partial one. With 133, no pair of columns is aligned.
BIAS_CASES = {
    "wide_image": Biased(partial(image, height=3, width=64)),
    "even_image": Biased(partial(image, height=14, width=14)),
    "odd_image": Biased(partial(image, height=6, width=7, dtype=F32), F32),
    "disentangled": Biased(partial(disentangled, s=70, t=150)),
    "checked_indices": Biased(partial(disentangled, s=5, t=133, indices=wrapped_indices)),
    "looked_up": Biased(partial(looked_up, s=20, t=133), F16),
    "alibi": Biased(partial(alibi, s=70, t=150)),
    "windows": Biased(partial(windows, s=49, t=49)),
    "selected": Biased(partial(selected, s=70, t=150), F16),
    "three": Biased(partial(three, s=70, t=150)),
}
