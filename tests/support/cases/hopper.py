"""Ragged graphs for the Hopper GEMM and the sm80 one, with the tactics that each exercises."""

from functools import partial

from support.cases import int8
from support.cases.fp8 import scaled
from support.slices import split
from support.values import E4M3

BF16 = "bfloat16"


def bias_gelu_residual(g):
    y = g.tensor([2, "m", 520], BF16).matmul(
        g.operand([2, 520, 328], BF16, True, spread=0.05), "float32"
    )
    y = (y + g.tensor([328], BF16).astype("float32")).activate("gelu").astype(BF16)
    return y + g.tensor([2, "m", 328], BF16)


def gated_with_biases(g):
    x = g.tensor(["m", 328], "float16")
    gate, up = (x @ g.weight(328, 456, "float16", False) + g.tensor([456], "float16") for _ in "gu")
    return gate.activate("silu") * up * g.scale(["m", 1], "float16")


def qkv(g):
    x = g.tensor(["m", 392], BF16)
    return tuple(x @ g.weight(392, n, BF16) for n in (520, 136, 72))


def dense_operands_into_f32(g):
    y = g.linear("m", 138, 264, BF16, "float32") * g.tensor(["m", 138])
    return (y + g.tensor([138, "m"]).T).clip(-2.0, 3.0).activate("gelu")


def many_tiles(g):
    return g.tensor(["m", 8, 264], BF16) @ g.weight(264, 2056, BF16) + g.tensor([2056], BF16)


def odd_columns(g):
    y = g.linear("m", 333, 264, BF16) + g.tensor([333], BF16)
    return y.activate("relu") + g.tensor(["m", 333], BF16)


def odd_everything(g):
    x = g.tensor(["m", 203], "float16")
    gate, up = (x @ g.weight(203, 139, "float16", False) for _ in "gu")
    return (gate.activate("silu") * up).astype("float32")


def gated_blocks(g):
    gate, up = split(scaled(g, "block", n=768, k=1408), 2)
    return gate.activate("silu") * up


FP8_VECTORS = partial(scaled, mode="vector", batch=(2,), k=528)
FP8_BLOCKS = partial(scaled, mode="block", n=400, k=2432)
# A row's scales are then copied four at a time.
FP8_ALIGNED_BLOCKS = partial(scaled, mode="block", n=400, k=3584)
FP8_INTO_FP8 = partial(scaled, mode="vector", k=272, out=E4M3, out_scale=True)
TACTICS = {
    bias_gelu_residual: [
        "pingpong 128x128 cluster 2x1",
        "pingpong 192x128 cluster 1x2",
        "pingpong 64x256",
        "cooperative 128x256 cluster 2x1",
        "cooperative 128x64 split 4",
        "streaming 16x64 split 2",
    ],
    gated_with_biases: [
        "pingpong 128x128 cluster 2x1",
        "cooperative 128x256 cluster 1x2",
        "streaming 32x128",
    ],
    qkv: [
        "pingpong 128x192 cluster 1x2",
        "cooperative 256x192 cluster 2x1",
        "streaming 64x32 split 4",
    ],
    dense_operands_into_f32: ["pingpong 128x64", "cooperative 128x128 split 2", "streaming 16x32"],
    odd_columns: ["pingpong 128x128 cluster 2x1", "cooperative 128x64 split 2", "streaming 16x32"],
    odd_everything: ["pingpong 64x128", "cooperative 128x256"],
    many_tiles: [
        "pingpong 64x128 cluster 2x1",
        "pingpong 128x128",
        "cooperative 128x128 cluster 1x2",
    ],
    FP8_VECTORS: [
        "pingpong 64x128",
        "cooperative 256x128 cluster 1x2",
        "cooperative 128x192",
        "cooperative 128x256 cluster 2x1",
        "cooperative 128x96",
        "streaming 16x64",
    ],
    FP8_BLOCKS: [
        "cooperative 128x128 cluster 2x1",
        "cooperative 256x128",
        "cooperative 128x256 cluster 2x1",
        "cooperative 128x192 cluster 1x2",
        "pingpong 64x128",
        "streaming 64x64 split 4",
    ],
    FP8_ALIGNED_BLOCKS: [
        "cooperative 128x256 cluster 2x1",
        "pingpong 64x128",
        "streaming 16x64 split 2",
    ],
    gated_blocks: ["cooperative 128x256", "streaming 32x64 split 2"],
    FP8_INTO_FP8: ["cooperative 128x128"],
    int8.zero_points: ["pingpong 128x128 cluster 2x1", "streaming 16x64 split 2"],
    int8.gated: ["cooperative 128x256 cluster 1x2"],
    int8.exact_sums: ["cooperative 128x128 split 2"],
}


# One of each family of kernels.
FAMILIES = {
    "pingpong": (bias_gelu_residual, "pingpong 128x128 cluster 2x1"),
    "cooperative": (gated_with_biases, "cooperative 128x256 cluster 1x2"),
    "streaming": (FP8_VECTORS, "streaming 16x64"),
    "split K": (dense_operands_into_f32, "cooperative 128x128 split 2"),
    "streaming, split K": (qkv, "streaming 64x32 split 4"),
    "odd columns": (odd_columns, "pingpong 128x128"),
    "padded": (odd_everything, "pingpong 64x128"),
    "unaligned block scales": (FP8_BLOCKS, "cooperative 128x128 cluster 2x1"),
    "block scales": (FP8_ALIGNED_BLOCKS, "cooperative 128x128 cluster 2x1"),
}


def swiglu_with_odd_columns(g):
    x = g.tensor(["m", 2312], "float16")
    gate, up = (x @ g.weight(2312, 77, "float16") + g.tensor([77], "float16") for _ in "gu")
    return gate.activate("silu") * up * g.scale(["m", 1], "float16")


SM80_TACTICS = {
    bias_gelu_residual: ["sm80 16x16/8", "sm80 64x32/4"],
    swiglu_with_odd_columns: ["sm80 16x16/16", "sm80 16x32/8", "sm80 32x32/4"],
    qkv: ["sm80 16x8/8", "sm80 32x16/8"],
    dense_operands_into_f32: ["sm80 16x16/4"],
}
