"""Ragged graphs for the multistage GEMM, with the tactics that each exercises."""

from relax_blas import ops
from support.cases import hopper, weight_only
from support.cases.fp8 import built, scaled
from support.slices import leading
from support.values import E4M3, E5M2

BF16, F16 = "bfloat16", "float16"


def long_k(g):
    """Its few tiles are shared along K."""
    return g.linear("m", 136, 4136, BF16) + g.tensor(["m", 136], BF16)


def long_k_in_int4(g):
    w = weight_only.weight(g, [264, 4128], F16, group=96, zero="int8")
    return g.tensor(["m", 4128], F16) @ w.T


def groups_of_16(g):
    return weight_only.biased("NVFP4", k=288)(g)


def both_transposed(g):
    return g.operand(["m", 8, 104], F16).reshape(("m", 8), 104).T @ g.operand([("m", 8), 200], F16)


def ragged_k(g):
    return (
        leading(g.tensor(["m", 160], F16), "m", 149) @ leading(g.tensor([72, 152], F16), 72, 149).T
    )


def tf32(g):
    """Its operands are exact in TF32."""
    a, b = (g.random.normal(size=g.concrete([n, 172])).astype(F16) for n in ("m", 140))
    y = g.given(a.astype("float32"), ["m", 172]) @ g.given(b.astype("float32")).T
    return (y + g.tensor([140])).activate("gelu") + g.tensor(["m", 140])


def int8(g):
    return g.linear("m", 136, 8208, "int8", "int32")


def int8_with_scales(g):
    y = g.linear("m", 264, 336, "int8", "int32").astype("float32")
    return (y * g.scale(["m", 1]) * g.scale([264])).astype(BF16)


def fp8(g):
    return scaled(g, "vector", batch=(2,), k=528, dtypes=(E5M2, E4M3))


def fp8_into_fp8(g):
    return scaled(g, "tensor", k=144, out=E4M3, out_scale=True)


def fp8_blocks(g):
    return scaled(g, "block", n=400, k=592)


def qkv_with_constant_scales(g):
    """As in a checkpoint with one scale for each tensor. The scale of 1 must not be dropped."""
    x, x_scale = g.tensor(["m", 144], E4M3), g.constant(0.75, "float32")

    def projected(n, scale):
        w, w_scale = g.tensor([n, 144], E4M3), g.constant(scale, "float32")
        y = ops.mm_fp8(x.expr, w.expr, x_scale.expr, w_scale.expr, BF16)
        return built(g, y, x.exact * 0.75, w.exact * scale, BF16)

    return [projected(128, 0.5), projected(64, 3), projected(64, 1)]


def gated_fp8_blocks(g):
    gate, up = weight_only.halves(scaled(g, "block", n=512, k=256))
    return gate.activate("silu") * up


_TACTICS = {
    hopper.bias_gelu_residual: ["128x128x32/2x2 s3 r2", "32x128x64/1x4 s4 r2"],
    hopper.gated_with_biases: ["128x256x32/2x4 s4 r1", "16x128x64/1x4 s4 r2"],
    hopper.swiglu_with_odd_columns: ["64x128x32/1x4 s4 r2"],
    hopper.qkv: ["64x64x64/2x2 s3 r2"],
    hopper.dense_operands_into_f32: ["64x128x64/1x4 s3 r2"],
    hopper.many_tiles: ["128x128x32/2x2 s4 r2"],
    hopper.odd_everything: ["128x128x32/2x2 s3 r2"],
    long_k: ["128x256x32/2x4 s4 r1", "16x128x32/1x4 s4 r2"],
    both_transposed: ["128x128x32/2x2 s3 r2", "16x128x32/1x4 s4 r2"],
    ragged_k: ["64x64x32/2x2 s4 r2"],
    tf32: ["128x128x16/2x2 s3 r2"],
    int8: ["64x128x128/1x4 s3 r2"],
    int8_with_scales: ["128x256x64/2x4 s4 r1"],
    fp8: ["128x128x64/2x2 s3 r2"],
    fp8_into_fp8: ["32x128x64/1x4 s4 r2"],
    qkv_with_constant_scales: ["32x128x64/1x4 s4 r2"],
    fp8_blocks: ["128x128x128/4x2 s3 r1"],
    gated_fp8_blocks: ["64x128x64/2x2 s3 r2"],
    long_k_in_int4: ["64x256x128/1x8 s3 r1"],
    groups_of_16: ["32x128x128/1x4 s3 r2"],
    weight_only.merged_gate: ["128x256x64/1x8 s4 r1"],
    weight_only.quantized_qkv: ["16x128x128/1x4 s4 r2"],
    weight_only.quantized_residual: ["64x128x64/1x4 s3 r2"],
    weight_only.experts_swiglu: ["128x128x32/2x2 s3 r2"],
    weight_only.experts_with_biases: ["16x128x32/1x4 s4 r2"],
    weight_only.experts_along_n: ["64x64x64/2x2 s3 r2"],
    weight_only.experts_in_mxfp4: ["32x128x128/1x4 s3 r2"],
    weight_only.experts_in_int4: ["128x128x64/1x4 s3 r2"],
    weight_only.experts_in_fp8_blocks: ["32x128x64/1x4 s4 r2"],
}
CASES = [(build, f"multistage {each}") for build, tactics in _TACTICS.items() for each in tactics]
WITH_FP8 = {
    fp8,
    fp8_into_fp8,
    qkv_with_constant_scales,
    fp8_blocks,
    gated_fp8_blocks,
    weight_only.experts_in_fp8_blocks,
}
