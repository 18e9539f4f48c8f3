"""The family for sm_90: the Hopper GEMM, and the transposed one for quantized weights."""

from __future__ import annotations

import re

from ....descriptions.gemm import REQUANTIZATION, Gemm
from ...base import Priority, Support, Verified
from ..compiler import Source
from . import configs, epilogue, hopper_model, loading, problem, transposed
from .hopper_tactics import (
    HopperTactic,
    has_aligned_rows,
    has_even_rows,
    is_promoted,
    may_need_padding,
    tile_operand,
)
from .transposed import TransposedTactic

_FEATURES = (
    "f16",
    "bf16",
    "e4m3",
    "e5m2",
    "int8",
    "block scales",
    REQUANTIZATION,
    *loading.FEATURES,
)
SUPPORT = {"sm_90": Support(_FEATURES, Verified.HARDWARE)}
TACTIC = re.compile("pingpong|cooperative|streaming|transposed")


def check(gemm: Gemm, architecture: str) -> str | None:
    if reason := problem.check(gemm):
        return reason
    a, first = gemm.a, gemm.products[0]
    has_bytes = gemm.is_fp8 or a.dtype == "int8"
    if has_bytes and not all(matrix.k_major for matrix in gemm.matrices):
        return "8-bit operands must be K-major: store the right one as [N, K] and transpose it"
    if gemm.is_weight_only and not a.k_major:
        return "with quantized weights the left operand must be K-major"
    is_plain = not (has_bytes or gemm.is_weight_only or gemm.batch)
    if may_need_padding(gemm) and not is_plain:
        return "it needs a constant K, and operands whose strides are multiples of 16 bytes"
    if gemm.is_weight_only and not (has_even_rows(gemm) and first.n.static):
        return "with quantized weights N must be constant, and it and the outputs' strides even"
    outputs = [product.output for product in gemm.products if product.output]
    if not all(output.offset.multiple_of(16) for output in outputs):
        return "an output must start a multiple of 16 elements into its tensor"
    return loading.check(gemm) or epilogue.check(gemm)


def priority(gemm: Gemm, architecture: str) -> Priority:
    is_faster = hopper_model.beats_library(gemm)
    return Priority.FASTER_THAN_LIBRARY if is_faster else Priority.IF_IT_FUSES_MORE


def tactics(gemm: Gemm, architecture: str, m: int, batch: int, sm_count: int) -> list[str]:
    """Those that fit, fastest first by the kernel's model."""
    kernel = transposed if gemm.is_weight_only else hopper_model
    return [str(tactic) for tactic in kernel.ranked(gemm, m, batch, sm_count)]


def source(gemm: Gemm, architecture: str, tactic: str) -> Source:
    chosen = (TransposedTactic if gemm.is_weight_only else HopperTactic).parse(tactic)
    tile = tile_operand(gemm) if isinstance(chosen, HopperTactic) and chosen.loads_tiles() else None
    accesses = ["Tile" if x is tile else epilogue.access(x) for x in epilogue.inputs(gemm)]
    constants = {
        **chosen.constants(),
        "kAKMajor": gemm.a.k_major,
        "kBKMajor": gemm.products[0].b.k_major,
        "kPromoted": is_promoted(gemm),
        "kBlockScaled": gemm.is_fp8 and gemm.scaling == "block",
        "kMayPad": may_need_padding(gemm),
        "kEvenOutput": has_even_rows(gemm),
        "kAlignedOutput": all(map(has_aligned_rows, gemm.products)),
    }
    config = configs.config(gemm, tactic, constants, accesses, chosen.mma(gemm))
    text = configs.kernel(gemm, "Transposed" if gemm.is_weight_only else "Hopper", config)
    return Source(text, architecture, embeds_cubin=True)
