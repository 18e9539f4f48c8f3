"""Graphs with quantized weights, and with experts."""

import numpy as np
from tvm import relax

from relax_blas import ops
from relax_blas.ops.experts import of_routes
from support.values import E4M3, E5M2, Value

BF16, F16, E8M0, E2M1 = "bfloat16", "float16", "float8_e8m0fnu", "float4_e2m1fn"


def packed(nibbles):
    return (nibbles[..., ::2] & 15 | nibbles[..., 1::2] << 4).astype("uint8")


def draw_codes(g, shape, code):
    """Every finite code, as it is stored, and its values."""
    bits = g.random.integers(
        0, 16 if "4" in code.removeprefix("float8_e4") else 256, shape, "uint8"
    )
    values = bits.view(code).astype(float)
    bits, values = (np.where(np.abs(values) < 500, x, 0) for x in (bits, values))
    return (packed(bits) if code in ("uint4", "int4", E2M1) else bits.view(code)), values


def spread(blocks, group, shape):
    rows, columns = group if isinstance(group, tuple) else (1, group or shape[-1])
    return blocks.repeat(rows, -2).repeat(columns, -1)[..., : shape[-2], : shape[-1]]


def weight(
    g,
    shape,
    dtype,
    code="uint4",
    group=32,
    scale=None,
    zero=None,
    whole=False,
    magnitude=1,
    **options,
):
    """[..., N, K] in `dtype`. `zero` is a number or a dtype. One scale is 0."""
    stored, values = draw_codes(g, shape, code)
    rows, columns = group if isinstance(group, tuple) else (1, group or shape[-1])
    blocks = [*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns)]
    typical = magnitude / (values.std() * shape[-1] ** 0.5)
    scales = 2 ** g.random.uniform(-1, 1, blocks) * (1 if whole else typical)
    scales.flat[-1] *= scale == E8M0 or scales.size == 1
    scales = g.given(scales.astype(scale or dtype), **options)
    if isinstance(zero, str):
        zeros = g.random.integers(0, 16, blocks) + ("float" in zero) * g.random.random(blocks)
        zeros.flat[:2] = [0, 15][: zeros.size]
        given = g.given(zeros.astype(zero), **options)
        zero, values = given.expr, values - spread(given.exact, group, shape)
    else:
        values = values - (zero or 0)
    values = values * spread(scales.exact, group, shape)
    whole = whole and g.given(np.float32(typical * 2 ** g.random.random(shape[:-2])), **options)
    expr = ops.dequantize_weight(
        g.given(stored, **options).expr,
        scales.expr,
        zero,
        code=code if stored.shape != values.shape else None,
        group_size=group,
        tensor_scale=whole.expr if whole else None,
        dtype=dtype,
    )
    g.fp8 = False  # The tensor cores see no FP8.
    values = values * whole.exact[..., None, None] if whole else values
    return Value(g, expr, values, np.abs(values) * 2.0**-22)


# The options of `weight`, and the activations' dtype.
FORMATS = {
    "int4 about 8": (BF16, {"group": 128, "zero": 8}),
    "int4 with zero points": (BF16, {"zero": "int8"}),
    "int4 in f16": (F16, {"group": 64, "zero": "uint8"}),
    "signed int4 in sixteens": (F16, {"code": "int4", "group": 16}),
    "int4 with wide scales": (BF16, {"group": 48, "scale": "float32", "zero": F16}),
    "int4 in one group": (BF16, {"group": None, "zero": "int32"}),
    "int8 by channel": (BF16, {"code": "int8", "group": None}),
    "uint8 in groups": (F16, {"code": "uint8", "zero": "uint8"}),
    "e4m3 in blocks": (BF16, {"code": E4M3, "group": (128, 128), "scale": "float32"}),
    "e5m2 by channel": (F16, {"code": E5M2, "group": None, "scale": "float32"}),
    "MXFP4": (BF16, {"code": E2M1, "scale": E8M0}),
    "MXFP4 in f16": (F16, {"code": E2M1, "scale": E8M0}),
    "NVFP4": (BF16, {"code": E2M1, "group": 16, "scale": E4M3, "whole": True}),
}


def biased(name, n=136, k=1120):
    dtype, options = FORMATS[name]

    def build(g):
        y = g.tensor(["m", k], dtype).matmul(weight(g, [n, k], dtype, **options).T, "float32")
        return ((y + g.tensor([n], dtype).astype("float32")).astype(dtype),)

    return build


def halves(y, step=1):
    """Of the last axis. With a step of 2 they are interleaved."""
    n = y.exact.shape[-1]
    for start, end in [(0, n // 2), (n // 2, n)] if step == 1 else [(0, n), (1, n)]:
        expr = relax.op.strided_slice(y.expr, [y.exact.ndim - 1], [start], [end], [step])
        yield y._moved(expr, lambda x, part=slice(start, end, step): x[..., part])


def merged_gate(g):
    x = g.tensor(["m", 800], BF16)
    gate, up = halves(x @ weight(g, [2 * 200, 800], BF16, zero="int8").T)
    return (gate.activate("silu") * up,)


def quantized_qkv(g):
    x = g.tensor(["m", 416], F16)
    return tuple(x @ weight(g, [n, 416], F16, zero=8).T for n in (264, 72, 8))


def quantized_residual(g):
    y = g.tensor([2, "m", 544], BF16) @ weight(g, [2, 328, 544], BF16, "int8", 32).T
    return (y.activate("gelu") + g.tensor([2, "m", 328], BF16),)


def draw_routes(g, shape, experts, dtype="int64"):
    """Expert 1 has no row, a token may name one expert twice, and some routes wrap around."""
    routes = g.random.choice([0, 0, *range(2, experts), -1, experts], g.concrete(shape))
    return g.given(routes.astype(dtype), shape)


def routed(a, weights, routes, out_dtype=None):
    g, chosen = a.graph, routes.exact.astype(int) % len(weights.exact)
    extra = (slice(None),) * (a.exact.ndim - 1) + (None,) * (chosen.ndim + 1 - a.exact.ndim)
    exact, error = np.zeros((2, *chosen.shape, weights.exact.shape[1]))
    x, x_error = (
        np.broadcast_to(v[extra], (*chosen.shape, v.shape[-1])) for v in (a.exact, a.error)
    )
    step = 2.0**-23 * (4 + x.shape[-1] / 16) + g.fp8 * 2.0**-11
    for expert, (w, w_error) in enumerate(zip(weights.exact, weights.error, strict=True)):
        own = chosen == expert
        exact[own] = x[own] @ w.T
        error[own] = np.abs(x[own]) @ (np.abs(w) * step + w_error).T
        error[own] += x_error[own] @ (np.abs(w) + w_error).T
    return Value(g, ops.mm_routed(a.expr, weights.expr, routes.expr, out_dtype), exact, error)


def of_each(bias, routes):
    chosen = routes.exact.astype(int) % len(bias.exact)
    return bias._moved(of_routes(bias.expr, routes.expr), lambda x: x[chosen])


def experts_swiglu(g):
    weights = g.tensor([5, 2 * 136, 264], BF16, spread=0.06)
    gate, up = halves(routed(g.tensor(["m", 264], BF16), weights, draw_routes(g, ["m", 2], 5)))
    return (gate.activate("silu") * up,)


def experts_with_biases(g):
    routes = draw_routes(g, ["m"], 40, "int32")
    y = routed(g.tensor(["m", 200], F16), g.tensor([40, 138, 200], F16, spread=0.07), routes)
    return ((y + of_each(g.tensor([40, 138], F16), routes)) * g.scale(["m", 1], F16),)


def experts_along_n(g):
    weights = g.tensor([3, 136, 200], BF16, spread=0.08).T
    return (routed(g.tensor(["m", 136], BF16), weights, draw_routes(g, ["m"], 3)),)


def experts_in_mxfp4(g):
    routes, weights = draw_routes(g, ["m"], 4), weight(g, [4, 144, 288], BF16, E2M1, scale=E8M0)
    y = routed(g.tensor(["m", 288], BF16), weights, routes)
    gate, up = halves(y + of_each(g.tensor([4, 144], BF16), routes), step=2)
    return (gate.activate("silu") * (up.clip(-7.0, 7.0) + 1),)


def experts_in_int4(g):
    weights = weight(g, [6, 136, 384], F16, group=128, zero="int8")
    return (routed(g.tensor(["m", 384], F16), weights, draw_routes(g, ["m", 3], 6)),)


def experts_in_fp8_blocks(g):
    weights = weight(g, [3, 272, 384], "float32", E4M3, (128, 128))
    codes, scales = g.tensor(["m", 384], E4M3), g.scale(["m", 3])
    a = Value(g, ops.decode_fp8(codes.expr), codes.exact, rounds=False) * scales.repeat(128, 1)
    return (routed(a, weights, draw_routes(g, ["m"], 3), BF16),)


# Each with the tactics that it exercises.
WEIGHT_ONLY_TACTICS = {
    merged_gate: [
        "sm80 8x16/8",
        "sm80 16x32/4",
        "transposed 8x64/1",
        "transposed 32x192/3 split 3",
        "transposed 128x256/2 split 2",
    ],
    quantized_qkv: ["sm80 8x32/4", "sm80 32x32/8", "transposed 64x256/4 split 2"],
    quantized_residual: ["sm80 64x32/4", "transposed 256x128/2"],
    experts_swiglu: [
        "sm80 16x16/4",
        "pingpong 64x128",
        "pingpong 128x192",
        "cooperative 128x256",
    ],
    experts_with_biases: ["sm80 32x32/4", "pingpong 128x128", "pingpong 128x192"],
    experts_along_n: ["pingpong 64x64"],
    experts_in_mxfp4: ["sm80 8x32/4", "transposed 16x128/2"],
    experts_in_int4: ["sm80 16x16/8", "transposed 8x64/1 split 2", "transposed 128x256/2"],
    experts_in_fp8_blocks: ["cooperative 128x128", "cooperative 128x256", "pingpong 64x128"],
}
