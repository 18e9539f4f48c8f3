"""Attention that every backend must get right or decline. Sizes are b, s and t."""

import math
from functools import partial

import ml_dtypes
import numpy as np
from tvm import relax, tirx

from support.values import Value, op, product, rounding

F16, BF16, F32 = "float16", "bfloat16", "float32"
# Below and above the tiles, decoding, enough keys to be split, and nothing.
SIZES = [
    {"b": b, "s": s, "t": t}
    for b, s, t in [(2, 64, 192), (3, 193, 65), (1, 1, 1), (2, 5, 700), (2, 257, 257), (1, 4, 0)]
]


def lifted(operator, function, *values):
    expr = operator(*(value.expr for value in values))
    with np.errstate(invalid="ignore"):
        exact = function(*(value.exact for value in values))
    return Value(values[0].graph, expr, exact, rounds=False)


at_most = partial(lifted, op.less_equal, np.less_equal)
below = partial(lifted, op.less, np.less)
equal = partial(lifted, op.equal, np.equal)
both = partial(lifted, op.logical_and, np.logical_and)
minus = partial(lifted, op.subtract, np.subtract)
where = partial(lifted, op.where, np.where)


def indices(g, size, *shape):
    (symbolic,), (concrete,) = g.symbolic([size]), g.concrete([size])
    whole = Value(g, op.arange(0, symbolic, 1, "int64"), np.arange(concrete), rounds=False)
    return whole.reshape(*shape)


def queries(g):
    return indices(g, "s", "s", 1)


def keys(g):
    return indices(g, "t", "t")


def given(g, shape, values):
    return g.given(np.ascontiguousarray(np.broadcast_to(values, g.concrete(shape))), shape)


def flags(g, *shape):
    return given(g, shape, g.random.random(g.concrete(shape)) < 0.7)


def padding(g, side):
    """The first sequence is padded by a third, and any third one whole."""
    b, t = g.concrete(["b", "t"])
    kept = np.arange(t) < np.array([t - t // 3, t, 0][:b])[:, None]
    return given(g, ["b", 1, 1, "t"], kept[:, None, None, :: -1 if side == "left" else 1])


def causal(g):
    return at_most(keys(g), queries(g))


def cached(g, dtype="int64"):
    """The queries are the last written of a cache that is two thirds full."""
    s, t = g.concrete(["s", "t"])
    positions = np.arange(s)[:, None] + 2 * t // 3 - s
    slots = keys(g) if dtype == "int64" else given(g, ["t"], np.arange(t, dtype=dtype))
    return at_most(slots, given(g, ["s", 1], positions.astype(dtype)))


def packed(g, length):
    """As `transformers` masks sequences that are packed into one."""
    s, t = g.concrete(["s", "t"])
    rows, columns = np.arange(s)[:, None], np.arange(t)
    pairs = [(rows % length, columns % length), (rows // length, columns // length)]
    (own, theirs), segments = ([given(g, ["s", 1], x), given(g, ["t"], y)] for x, y in pairs)
    return both(at_most(theirs, own), equal(*segments))


def nearby(g, reach):
    distance = lifted(op.abs, np.abs, minus(queries(g), keys(g)))
    return at_most(distance, g.constant(reach, "int64"))


def operands(g, dtype, heads, shared, head_dim, value_head_dim, t="t"):
    """As a projection leaves them: [batch, length, heads, size]."""
    shapes = [
        ("s", heads, head_dim),
        (t, shared, head_dim),
        (t, shared, value_head_dim or head_dim),
    ]
    return [g.tensor(["b", *shape], dtype) for shape in shapes]


def weighted(scores, score_error, value, dtype, empty):
    """softmax(scores) @ value, and the most that rounding can change it."""
    with np.errstate(invalid="ignore"):
        top = scores.max(-1, keepdims=True, initial=-np.inf)
        powers = np.exp(scores - top)
        weights = np.where(top == -np.inf, empty, powers / powers.sum(-1, keepdims=True))
    count = value.shape[-2]
    weights, score_error = weights[..., :count], np.where(np.isfinite(scores), score_error, 0)
    # Errors in the scores shift the weights, which are then rounded and summed in float32.
    shift = np.expm1(2 * np.where(powers > 0, score_error, 0).max(-1, keepdims=True, initial=0))
    slack = weights * (shift + 2.0**-23 * (16 + count / 16)) + rounding(weights, dtype)
    value = np.where(np.isnan(value) & ~(weights > 0).any(-2)[..., None], 0, value)
    return weights @ value, slack @ np.abs(value)


def dot_products(query, key, scale):
    group = query.exact.shape[2] // key.exact.shape[2]
    a, b = query.exact.transpose(0, 2, 1, 3), key.exact.repeat(group, 2).transpose(0, 2, 3, 1)
    exact, error = product(a, b)
    return exact * scale, error * abs(scale) + 4 * rounding(exact * scale, F32)


def operator(
    g, dtype=BF16, heads=4, shared=2, head_dim=64, value_head_dim=None, corner=None, window=None,
    scale=None, bias=None, shift=0,
):  # fmt: skip
    """`nn.attention`. With `shift`, every score is near that number."""
    query, key, value = operands(g, dtype, heads, shared, head_dim, value_head_dim)
    if shift:
        for x, first in ((query, 10), (key, shift / 10 * head_dim**0.5)):
            g.inputs[g.parameters.index(x.expr)][..., 0] = x.exact[..., 0] = first
    scores, error = dot_products(query, key, head_dim**-0.5 if scale is None else scale)
    added = bias and bias(g)
    scores = scores + added.exact if added else scores
    s, t = scores.shape[-2:]
    age = np.arange(s)[:, None] + (t - s if corner == "BottomRight" else 0) - np.arange(t)
    scores = (
        np.where((age >= 0) & (age < (window or np.inf)), scores, -np.inf) if corner else scores
    )
    values = value.exact.repeat(heads // shared, 2).transpose(0, 2, 1, 3)
    # The lowest number swallows a score whole, in float64 as in float32.
    error = np.where(scores > -1e30, error + rounding(scores, F32), 0)
    exact, error = weighted(scores, error, values, dtype, 0)
    scale = scale if scale is None else tirx.FloatImm(F32, scale)
    expr = op.nn.attention(
        query.expr, key.expr, value.expr, added and added.expr, scale, corner, window
    )
    return Value(g, expr, exact.transpose(0, 2, 1, 3), error.transpose(0, 2, 1, 3))


def spelled(
    g, mask=None, dtype=BF16, heads=4, shared=2, head_dim=64, fill=-math.inf, added=False, cap=None,
    biases=(), sinks=False, guard=False, stale=False, t="t",
):  # fmt: skip
    """Matmul, softmax, matmul. With `stale`, the slots that no query sees hold NaN."""
    query, key, value = operands(g, dtype, heads, shared, head_dim, None, t)
    seen = mask and mask(g)
    for x in (key, value) if stale else ():
        unseen = ~seen.exact.any(0)
        g.inputs[g.parameters.index(x.expr)][:, unseen] = x.exact[:, unseen] = np.nan
    key_heads, value_heads = (x.repeat(heads // shared, 2) for x in (key, value))
    dots = op.matmul(query.permute([0, 2, 1, 3]).expr, key_heads.permute([0, 2, 3, 1]).expr, F32)
    exact, error = dot_products(query, key, 0.125)
    scores = Value(g, op.multiply(dots, relax.const(0.125, F32)), exact, rounds=False)
    if cap:
        scores = lifted(op.tanh, np.tanh, scores / cap) * cap
        error = error + 8 * rounding(np.full_like(exact, cap), F32)
    for shape, own in biases:
        scores = scores + g.tensor(shape, own).astype(F32)
        error = error + rounding(scores.exact, F32)
    filler = g.constant(fill, F32)
    if seen and added:
        scores = lifted(op.add, np.add, scores, where(seen, g.constant(0, F32), filler))
        error = error + (rounding(scores.exact, F32) if fill > -1e30 else 0)
    elif seen:
        scores = where(seen, scores, filler)
    if sinks:
        column = g.tensor([heads, 1, 1], F32, spread=3).broadcast("b", heads, "s", 1)
        join = partial(lifted, lambda *x: op.concat(x, -1), lambda *x: np.concatenate(x, -1))
        scores, error = join(scores, column), np.pad(error, [(0, 0)] * 3 + [(0, 1)])
    weights = g.emit(op.nn.softmax(scores.expr))
    if sinks:
        weights = op.strided_slice(weights, [3], [0], g.symbolic([t]), assume_inbound=True)
    if guard:
        weights = op.where(op.isnan(weights), relax.const(0, F32), weights)
    values = value_heads.permute([0, 2, 1, 3])
    result = op.astype(op.matmul(op.astype(weights, dtype), values.expr, F32), dtype)
    exact, error = weighted(scores.exact, error, values.exact, dtype, 0 if guard else np.nan)
    return Value(g, result, exact, error).permute([0, 2, 1, 3]).reshape("b", "s", heads * head_dim)


def _hidden_rows(g, dtype):
    return where(
        flags(g, "b", 1, "s", 1), g.tensor(["b", 1, "s", "t"], dtype), g.constant(-np.inf, dtype)
    )


def _masked_bias(g):
    """As T5 has it. What the mask replaces may be anything."""
    seen, bias = both(causal(g), padding(g, "left")), g.tensor([1, 4, "s", "t"], BF16)
    future = np.triu(np.ones(bias.exact.shape, bool), 1)
    g.inputs[g.parameters.index(bias.expr)][future] = bias.exact[future] = np.nan
    return where(seen, bias, g.constant(LOWEST, BF16))


LOWEST = float(ml_dtypes.finfo(BF16).min)
ATTENTION_CASES = {
    "plain": operator,
    "f16": partial(operator, dtype=F16, heads=6, head_dim=128, corner="TopLeft"),
    "f32": partial(operator, dtype=F32, corner="BottomRight"),
    "f32_wide": partial(operator, dtype=F32, heads=2, head_dim=256, value_head_dim=36),
    "top_left": partial(operator, corner="TopLeft", heads=7, shared=1),
    "bottom_right": partial(operator, corner="BottomRight", shared=4),
    "window_of_one": partial(operator, corner="BottomRight", window=1),
    "window": partial(operator, corner="TopLeft", window=100),
    "window_beyond": partial(operator, corner="BottomRight", window=1000),
    "low_scores": partial(operator, corner="TopLeft", shift=-200),
    "high_scores": partial(operator, shift=200),
    "negative_scale": partial(operator, scale=-0.3),
    "head_dim_32": partial(operator, head_dim=32),
    "head_dim_72": partial(operator, head_dim=72),
    "head_dim_80_96": partial(operator, head_dim=80, value_head_dim=96),
    "head_dim_192_128": partial(operator, head_dim=192, value_head_dim=128, corner="TopLeft"),
    "head_dim_256": partial(operator, head_dim=256, heads=2, shared=1, corner="TopLeft"),
    "position_bias": partial(operator, bias=lambda g: g.tensor([1, 4, "s", "t"], BF16)),
    "key_bias": partial(operator, bias=lambda g: g.tensor(["b", 1, 1, "t"], BF16)),
    "hidden_rows": partial(operator, bias=partial(_hidden_rows, dtype=BF16)),
    "masked_bias": partial(operator, bias=_masked_bias),
    "right_padding": partial(spelled, mask=partial(padding, side="right")),
    "left_padding": partial(
        spelled, mask=lambda g: both(causal(g), padding(g, "left")), guard=True
    ),
    "lowest": partial(
        spelled, mask=lambda g: both(causal(g), padding(g, "left")), fill=LOWEST, added=True
    ),
    "lowest_causal": partial(spelled, mask=causal, fill=LOWEST, added=True),
    "f16_lowest": partial(spelled, mask=causal, fill=-65504, added=True),
    "small_penalty": partial(spelled, mask=causal, fill=-2, added=True),
    "replaced": partial(spelled, mask=lambda g: flags(g, "b", 1, "s", "t"), fill=-1e9),
    "holes": partial(spelled, mask=lambda g: flags(g, "t")),
    "dense": partial(spelled, mask=lambda g: both(flags(g, "s", "t"), flags(g, 4, 1, "t"))),
    "cache": partial(spelled, mask=cached, stale=True, guard=True),
    "cache_int32": partial(spelled, mask=partial(cached, dtype="int32"), stale=True, guard=True),
    "one_sequence": partial(spelled, mask=partial(packed, length=1000)),
    "packed": partial(spelled, mask=partial(packed, length=50)),
    "nearby": partial(spelled, mask=partial(nearby, reach=20), guard=True),
    "cap": partial(spelled, mask=causal, cap=2, dtype=F16),
    "two_biases": partial(spelled, mask=causal, biases=[([4, "s", "t"], F32), (["t"], F16)]),
    "sinks": partial(spelled, mask=lambda g: below(keys(g), queries(g)), sinks=True),
}

# A case and a tactic for each family of generated kernels.
ATTENTION_FAMILIES = {
    "prefill": ("f16", "prefill 128x128 turns"),
    "prefill, scanned": ("left_padding", "prefill 192x128 turns"),
    "sm80": ("masked_bias", "sm80 64x64/1 s3 r2"),
    "sm80, many queries": ("f16", "sm80 128x64/1 s1.5 r2 w32"),
    "sm80, cache": ("cache", "sm80 16x64/4 s3 r1"),
    "sm80, f32": ("f32", "sm80 32x32/2 s2 r2"),
}
