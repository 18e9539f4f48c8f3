"""The Hopper kernel's configurations."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from ....descriptions.dtypes import HALF, itemsize
from ....descriptions.gemm import Gemm, Product
from ....descriptions.operands import Operand
from ....descriptions.sizes import ONE, ceil_div
from ..wgmma import Wgmma
from . import epilogue

_TILES = {
    "pingpong": ((128, 128), (192, 128), (128, 192), (64, 256), (64, 128), (128, 64), (64, 64)),
    "cooperative": ((128, 256), (256, 128), (256, 192), (128, 192), (128, 128), (128, 64)),
}
_SCHEDULES = {"pingpong": "kPingPong", "cooperative": "kCooperative", "streaming": "kStreaming"}
_TACTIC = re.compile(
    r"(pingpong|cooperative|streaming) (\d+)x(\d+)(?: cluster (\d)x(\d))?(?: split (\d))?"
)
_ACCUMULATOR_REGISTERS = 192
_STREAMING_ROWS = 64
# The parts of a tile's columns that may lie in different blocks of a weight's scales.
_MOST_SEGMENTS = 4


@dataclass(frozen=True)
class HopperTactic:
    """`tile_n` counts the columns of both weights of a gated pair."""

    schedule: str
    tile_m: int
    tile_n: int
    cluster_m: int = 1
    cluster_n: int = 1
    split_k: int = 1

    def __str__(self) -> str:
        text = f"{self.schedule} {self.tile_m}x{self.tile_n}"
        if self.cluster_m * self.cluster_n > 1:
            text += f" cluster {self.cluster_m}x{self.cluster_n}"
        return f"{text} split {self.split_k}" if self.split_k > 1 else text

    @staticmethod
    def parse(text: str) -> HopperTactic:
        if not (found := _TACTIC.fullmatch(text)):
            raise ValueError(f'"{text}" is not a tactic of the Hopper kernel')
        return HopperTactic(found[1], *(int(number or 1) for number in found.groups()[1:]))

    def loads_tiles(self) -> bool:
        return self.schedule != "streaming" and self.split_k == 1

    def output_n(self, gemm: Gemm) -> int:
        return self.tile_n // 2 if gemm.is_gated else self.tile_n

    def mma_n(self, gemm: Gemm) -> int:
        """A promoted MMA has accumulators of its own, which leave room for only half of 256."""
        return 128 if is_promoted(gemm) and self.tile_n == 256 else self.tile_n

    def constants(self) -> dict[str, object]:
        return {
            "kSchedule": f"Schedule::{_SCHEDULES[self.schedule]}",
            "kTileM": self.tile_m,
            "kTileN": self.tile_n,
            "kClusterM": self.cluster_m,
            "kClusterN": self.cluster_n,
            "kSplitK": self.split_k,
        }

    def mma(self, gemm: Gemm) -> Wgmma:
        a, b = gemm.a, gemm.products[0].b
        b_dtype = b.dtype if gemm.is_fp8 else a.dtype
        return Wgmma(self.mma_n(gemm), a.dtype, b_dtype, a.k_major, b.k_major)


def is_promoted(gemm: Gemm) -> bool:
    """Whether each k-block's sum moves out of the tensor cores, to be added in float32."""
    return gemm.is_fp8 and not gemm.fast_accumulation


def has_aligned_rows(product: Product) -> bool:
    """Whether TMA can store it, if its elements have 16 bits."""
    strides = product.output.strides[:-1] if product.output else ()
    return all(size.multiple_of(8) for size in (product.n, *strides))


def has_even_rows(gemm: Gemm) -> bool:
    """Whether two adjacent elements of each output can be stored at once."""
    outputs = [(x.n, *x.output.strides[:-1]) for x in gemm.products if x.output]
    return all(size.multiple_of(2) for sizes in outputs for size in sizes)


def may_need_padding(gemm: Gemm) -> bool:
    """Whether TMA may be unable to read an operand in place, as also if K turns out to be zero."""
    return bool(gemm.k.symbols) or not all(x.operand.strides_aligned(16) for x in gemm.matrices)


def tile_operand(gemm: Gemm) -> Operand | None:
    """The residual that TMA can bring in through the output's buffers."""
    last = gemm.products[-1]
    if len(gemm.signature.written) > 1 or not last.output or not has_aligned_rows(last):
        return None
    for operand in () if gemm.routing else epilogue.inputs(gemm):
        if operand.dtype == last.output.dtype and operand.dtype in HALF:
            if operand.varies_by_row and operand.strides[-1] == ONE and operand.strides_aligned(16):
                return operand
    return None


def _fits(gemm: Gemm, tactic: HopperTactic) -> bool:
    """Whether the kernel can be built and run like this; kernel/hopper.h asserts the same."""
    output_n = tactic.output_n(gemm)
    row_blocks = ceil_div(tactic.tile_m, 128 if tactic.schedule == "cooperative" else 64)
    k_blocks = ceil_div(gemm.k.factor * itemsize(gemm.a.dtype), 128)
    columns = row_blocks * tactic.tile_n + is_promoted(gemm) * tactic.mma_n(gemm)
    segments = tactic.tile_n // math.gcd(output_n, 128)
    return (
        columns // 2 <= _ACCUMULATOR_REGISTERS
        and (gemm.a.k_major or tactic.tile_m % 64 == 0)
        and (gemm.products[0].b.k_major or output_n % 64 == 0)
        and (not (gemm.is_fp8 and gemm.scaling) or segments <= _MOST_SEGMENTS)
        and k_blocks >= tactic.split_k
        and _fits_gather(gemm, tactic)
    )


def _fits_gather(gemm: Gemm, tactic: HopperTactic) -> bool:
    """Producers that gather routed rows take registers from the consumers."""
    if not gemm.routing:
        return True
    is_alone = tactic.cluster_m * tactic.cluster_n * tactic.split_k == 1
    if tactic.schedule == "streaming" or not is_alone:
        return False
    return tactic.tile_m <= 128


def _all_tactics(gemm: Gemm, m: int) -> Iterator[HopperTactic]:
    if m <= _STREAMING_ROWS:
        rows = next(n for n in (16, 32, 64) if n >= m and (gemm.a.k_major or n == 64))
        for columns, split_k in product((32, 64, 128), (1, 2, 4)):
            yield HopperTactic("streaming", rows, columns, split_k=split_k)
    for schedule, tiles in _TILES.items():
        for tile, cluster in product(tiles, ((1, 1), (2, 1), (1, 2))):
            if (cluster[0] == 1 or m > tile[0]) and tile[0] <= max(2 * m - 1, 64):
                yield HopperTactic(schedule, *tile, *cluster)
    if _STREAMING_ROWS < m <= 512:
        if itemsize(gemm.a.dtype) == 1 and not (gemm.is_gated or gemm.routing):
            yield HopperTactic("cooperative", 128, 96)
        for columns, split_k in product((64, 128), (2, 4)):
            yield HopperTactic("cooperative", 128, columns, split_k=split_k)


def fitting(gemm: Gemm, m: int) -> list[HopperTactic]:
    return [tactic for tactic in _all_tactics(gemm, m) if _fits(gemm, tactic)]
