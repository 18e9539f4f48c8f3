"""The sm80 GEMM, on mma.sync with no stages. It relieves any family of a few rows."""

from __future__ import annotations

import re

from ....descriptions.dtypes import HALF
from ....descriptions.gemm import FEWEST_ROWS, Gemm
from ....descriptions.sizes import ceil_div
from ...base import Priority
from ..compiler import Source
from . import configs, epilogue

# With more rows, reading `a` again in every block takes longer than reading the weights.
_MOST_ROWS = 16
_MEMORY_BOUND_ROWS = 64
# With few rows and quantized weights; kernel/sm80.h limits the registers to match.
_WARPS_PER_SM = 16
TACTIC = re.compile(r"sm80 (\d+)x(\d+)/(\d+)")
# On Hopper it is the fastest up to so many rows, or routes.
_LEADING_ROWS, _LEADING_QUANTIZED_ROWS, _LEADING_ROUTES = 16, 8, 32
# Over all routes. Hopper's own kernel streams more weights than these faster, but starts slower.
_LEADING_ROUTED_WEIGHTS = 64 << 20
# With so large an N and K, Hopper's streaming kernel is faster even for one row.
_STREAMED_SIDE = 4096
# Below this a GEMM is over too soon to be worth the seconds that its kernel takes to compile.
_LEAST_WEIGHTS = 1 << 18


def accepts(gemm: Gemm) -> bool:
    """Whether it can run a GEMM that one of the families accepts."""
    sizes, output = (gemm.k, *(product.n for product in gemm.products)), gemm.products[-1].output
    return (
        gemm.a.dtype in HALF
        and all(x.k_major and x.operand.strides_aligned(16) for x in gemm.matrices)
        and all(size.static and size.factor < 2**29 for size in sizes)
        and gemm.k.multiple_of(8)
        and bool(output and output.dtype in (*HALF, "float32"))
    )


def leading_rows(gemm: Gemm, architecture: str) -> int:
    if gemm.routing and architecture == "sm_90" and not gemm.is_weight_only:
        return min(_LEADING_ROUTES, _LEADING_ROUTED_WEIGHTS // max(gemm.total_n * gemm.k.factor, 1))
    if gemm.routing:
        return _LEADING_ROUTES
    if gemm.is_weight_only:
        return _LEADING_QUANTIZED_ROWS
    if not gemm.has_large_halves:
        return _LEADING_ROWS
    # Its short start counts for less there than the loads of `a` that take L2's bandwidth.
    side = min(gemm.k.factor, gemm.total_n)
    return 0 if architecture == "sm_90" and side >= _STREAMED_SIDE else FEWEST_ROWS


def is_memory_bound(gemm: Gemm) -> bool:
    """Whether M is known to be so small that the speed of the MMA does not matter."""
    return accepts(gemm) and gemm.most_rows is not None and gemm.most_rows <= _MEMORY_BOUND_ROWS


def priority(gemm: Gemm, architecture: str) -> Priority:
    """It has been timed against cuBLASLt only on Hopper, where it wins at decoding."""
    is_decode = bool(gemm.m.symbols) or gemm.m.factor <= _LEADING_ROWS
    is_large = gemm.products[0].n.factor * gemm.k.factor >= _LEAST_WEIGHTS
    is_faster = architecture == "sm_90" and accepts(gemm) and is_decode and is_large
    return Priority.FASTER_THAN_LIBRARY if is_faster else Priority.IF_IT_FUSES_MORE


def tactics(gemm: Gemm, m: int, batch: int, sm_count: int) -> list[str]:
    """Each is the rows, the weights' rows and the warps of a block."""
    if m > _MOST_ROWS or not accepts(gemm):
        return []
    if gemm.is_weight_only:
        return _quantized_tactics(gemm, m, batch, sm_count)
    blocks = batch * ceil_div(gemm.total_n, 16)
    # Sixteen warps have an SM to themselves, so a launch that starts early cannot crowd a few SMs.
    k = gemm.k.factor
    warps = 16 if k >= (2048 if blocks <= sm_count else 4096) else 8 if k > 512 else 4
    warps = min(warps, 4 if k <= 2048 else 8) if gemm.routing else warps
    shapes = [(16, warps), (16, 8), (16, 16), (16, 4), (32, 8), *[(8, 8)] * (not gemm.is_gated)]
    return [f"sm80 16x{columns}/{warps}" for columns, warps in dict.fromkeys(shapes)]


def _quantized_tactics(gemm: Gemm, m: int, batch: int, sm_count: int) -> list[str]:
    """A block reads more bytes of `a` than of a few weights, so it takes more where it can."""
    weights, k = batch * gemm.total_n, gemm.k.factor
    columns = 32 if weights >= (64 if m <= 8 else 24) * sm_count else 16
    # A second wave costs more than fewer warps do.
    most_blocks = (_WARPS_PER_SM // 8 if m <= 8 else 4) * sm_count
    warps = 4 if k <= 1024 or weights > columns * most_blocks else 8
    shapes = [(columns, warps), (32, 8), (16, 8), (32, 4), (16, 16), (16, 4)]
    return [f"sm80 {8 if m <= 8 else 16}x{c}/{w}" for c, w in dict.fromkeys(shapes)]


def source(gemm: Gemm, architecture: str, tactic: str) -> Source:
    if not (found := TACTIC.fullmatch(tactic)):
        raise ValueError(f'"{tactic}" is not a tactic of the sm80 kernel')
    constants = dict(zip(("kTileM", "kTileN", "kWarps"), found.groups(), strict=True))
    # Every input is read by its strides, so that one binary serves vectors and matrices.
    config = configs.config(gemm, tactic, constants, ["Dense"] * len(epilogue.inputs(gemm)))
    text = configs.kernel(gemm, "Sm80", config)
    return Source(text, architecture, memory_bytes=256 << 20, embeds_cubin=True)
