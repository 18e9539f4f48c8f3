"""The family for sm_80 and later: a GEMM on mma.sync and cp.async, for any M."""

from __future__ import annotations

import re

from ....descriptions.dtypes import HALF, bits, itemsize
from ....descriptions.gemm import REQUANTIZATION, Gemm
from ....descriptions.operands import Operand
from ....descriptions.sizes import ONE
from ....host.arch import ARCHITECTURES
from ...base import Priority, Support, verified_on
from ..compiler import Source
from ..text import ALL_ELEMENTS
from . import configs, epilogue, loading, problem
from .hopper_tactics import is_promoted
from .multistage_tactics import MultistageTactic, ranked


def _features(capability: int) -> tuple[str, ...]:
    # cuBLASLt has no e5m2 on sm_110, so the hardware's support is in doubt.
    fp8 = ("e4m3", *["e5m2"] * (capability != 110), "block scales") if capability >= 89 else ()
    return ("f16", "bf16", "f32", "int8", *fp8, REQUANTIZATION, *loading.FEATURES)


SUPPORT = {
    f"sm_{number}": Support(_features(number), verified_on(number))
    for number in ARCHITECTURES
    if number >= 80
}
TACTIC = re.compile("multistage")
# These have wgmma or tcgen05, of whose speed mma.sync reaches only a part.
_WITH_FASTER_MMA = ("sm_90", "sm_100", "sm_103", "sm_110")


def check(gemm: Gemm, architecture: str) -> str | None:
    if reason := problem.check(gemm):
        return reason
    if gemm.a.dtype == "float32" and not (gemm.tf32 or gemm.is_weight_only):
        return "it has f32 only as TF32, which needs the option tf32"
    return loading.check(gemm) or _check_layouts(gemm) or epilogue.check(gemm)


def _check_layouts(gemm: Gemm) -> str | None:
    has_halves = all(x.dtype in HALF for x in gemm.matrices)
    if not all(x.k_major for x in gemm.matrices) and not has_halves:
        return "only halves need not be K-major: store the right operand as [N, K] and transpose it"
    if gemm.routing and not gemm.a.k_major:
        return "routed rows must be K-major"
    if gemm.is_weight_only and not all(x.static for x in (gemm.k, gemm.products[0].n)):
        return "with quantized weights N and K must be constant"
    if _may_need_padding(gemm) and (gemm.batch or not has_halves):
        return "the operands' strides must be multiples of 16 bytes"
    return None


def _may_need_padding(gemm: Gemm) -> bool:
    return not all(x.operand.strides_aligned(16) for x in gemm.matrices)


def priority(gemm: Gemm, architecture: str) -> Priority:
    """It has not been timed against cuBLASLt on any GPU that lacks a faster MMA."""
    is_outrun = architecture in _WITH_FASTER_MMA
    return Priority.LAST_RESORT if is_outrun else Priority.IF_IT_FUSES_MORE


def tactics(gemm: Gemm, architecture: str, m: int, batch: int, sm_count: int) -> list[str]:
    return [str(tactic) for tactic in ranked(gemm, architecture, m, batch, sm_count)]


def source(gemm: Gemm, architecture: str, tactic: str) -> Source:
    width, b = _store_width(gemm), gemm.products[0].b
    constants = {
        **MultistageTactic.parse(tactic).constants(),
        "kAKMajor": gemm.a.k_major,
        "kBKMajor": b.k_major,
        "kWeightElement": f"Element::k{ALL_ELEMENTS[(b if gemm.is_fp8 else gemm.a).dtype]}",
        "kRaggedK": not gemm.k.multiple_of(128 // bits(gemm.a.dtype)),
        "kMayPad": _may_need_padding(gemm),
        "kPromoted": is_promoted(gemm),
        "kBlockScaled": gemm.is_fp8 and gemm.scaling == "block",
        "kStoreWidth": width,
    }
    # Products that share a launch also share the code that reads their inputs.
    whole = all(
        _is_aligned(x, 4) for p in gemm.products for x in p.epilogue.operands if _is_matrix(x)
    )
    accesses = [
        "Tile" if width == 4 and whole and _is_matrix(x) else epilogue.access(x)
        for x in epilogue.inputs(gemm)
    ]
    text = configs.kernel(gemm, "Multistage", configs.config(gemm, tactic, constants, accesses))
    return Source(text, architecture, memory_bytes=512 << 20, embeds_cubin=True)


def _is_matrix(x: Operand) -> bool:
    return epilogue.access(x) == "Dense"


def _is_aligned(x: Operand, width: int) -> bool:
    return x.strides[-1] == ONE and x.strides_aligned(width * itemsize(x.dtype))


def _store_width(gemm: Gemm) -> int:
    stored = [(x.n, x.output) for x in gemm.products if x.output]
    fitting = (w for w in (4, 2) if all(n.multiple_of(w) and _is_aligned(x, w) for n, x in stored))
    return next(fitting, 1)
