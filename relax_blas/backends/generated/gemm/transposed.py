"""The configurations of Hopper's transposed kernel for quantized weights, and their times."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import product

from ....descriptions.dtypes import bits
from ....descriptions.gemm import Gemm
from ....descriptions.sizes import ceil_div
from ..wgmma import Wgmma

_TACTIC = re.compile(r"transposed (\d+)x(\d+)/(\d)(?: split (\d))?")
# For each height of a tile, its widths with their warpgroups.
_TILES = {
    **dict.fromkeys((8, 16, 32), ((64, 1), (128, 2), (192, 3), (256, 4))),
    64: ((128, 2), (192, 3), (256, 4)),
    128: ((128, 2), (192, 3), (256, 2)),
    256: ((128, 2),),
}
# Clusters of 4, 7 or 8 blocks leave many SMs idle.
_SPLITS = (1, 2, 3, 5, 6)


@dataclass(frozen=True)
class TransposedTactic:
    """`tile_n` counts the rows of both weights of a gated pair."""

    tile_m: int
    tile_n: int
    warpgroups: int
    split_k: int = 1

    def __str__(self) -> str:
        text = f"transposed {self.tile_m}x{self.tile_n}/{self.warpgroups}"
        return f"{text} split {self.split_k}" if self.split_k > 1 else text

    @staticmethod
    def parse(text: str) -> TransposedTactic:
        if not (found := _TACTIC.fullmatch(text)):
            raise ValueError(f'"{text}" is not a tactic of the transposed kernel')
        return TransposedTactic(*(int(number or 1) for number in found.groups()))

    def constants(self) -> dict[str, object]:
        return {
            "kTileM": self.tile_m,
            "kTileN": self.tile_n,
            "kWarpgroups": self.warpgroups,
            "kSplitK": self.split_k,
        }

    def mma(self, gemm: Gemm) -> Wgmma:
        return Wgmma(self.tile_m, gemm.a.dtype, gemm.a.dtype, a_in_registers=True)


@dataclass(frozen=True)
class TransposedCosts:
    """In nanoseconds, fitted to an H100's times with weights of 4 bits."""

    # An MMA of 64 weights takes a soft maximum of the times to dequantize and to multiply.
    dequantize: float = 16
    row: float = 0.34
    launch: float = 4000
    # A launch that leaves room starts early, but then some SMs get two of its blocks.
    overlap: float = 490
    crowding: float = 1.5
    # Each element of a tile, more with split-K, and each further split.
    element: float = 0.023
    split_element: float = 0.11
    part: float = 560
    bytes_per_nanosecond: float = 2400


def nanoseconds(
    gemm: Gemm,
    tactic: TransposedTactic,
    m: int,
    batch: int,
    sm_count: int,
    costs: TransposedCosts = TransposedCosts(),
) -> float:
    def slowest(*times: float) -> float:
        return sum(time**4 for time in times) ** 0.25

    output_n = tactic.tile_n // 2 if gemm.is_gated else tactic.tile_n
    n_tiles = sum(ceil_div(p.n.factor, output_n) for p in gemm.products if p.output)
    blocks = batch * ceil_div(m, tactic.tile_m) * n_tiles * tactic.split_k
    has_room = tactic.tile_n <= 128 and tactic.tile_m <= 64
    # Large clusters do not fill an SM's group, and are packed onto as few SMs as can hold them.
    is_packed = tactic.split_k > 2
    usable = sm_count * 7 // 8 if is_packed else sm_count
    together = 1 if not has_room else 2 if is_packed or blocks > usable else costs.crowding
    waves = ceil_div(blocks, usable * (1 + has_room))

    mma = (costs.dequantize**2 + (costs.row * tactic.tile_m) ** 2) ** 0.5
    step = mma * tactic.tile_n / 64 * together
    area = min(m, tactic.tile_m) * tactic.tile_n
    finish = area * (costs.element + costs.split_element * (tactic.split_k > 1))
    finish += costs.part * (tactic.split_k - 1)
    compute = waves * (gemm.k.factor / 16 / tactic.split_k * step + finish)
    weights = batch * sum(p.n.factor * gemm.k.factor * bits(p.b.dtype) / 8 for p in gemm.products)
    return (
        costs.launch
        - costs.overlap * has_room
        + slowest(compute, weights / costs.bytes_per_nanosecond)
    )


def ranked(gemm: Gemm, m: int, batch: int, sm_count: int) -> list[TransposedTactic]:
    # A producer thread keeps the address of each routed row that it copies.
    tallest = 128 if gemm.routing else 256
    least = next((rows for rows in _TILES if rows >= m), tallest)
    heights = {min(least, tallest), *(rows for rows in (64, 128) if rows < m)}
    fitting = [
        TransposedTactic(rows, *tile, split_k)
        for rows in sorted(heights)
        for tile, split_k in product(_TILES[rows], _SPLITS)
        if 256 * (split_k - 1) < gemm.k.factor
        and not (gemm.routing and rows > 64 and tile[0] < 256)
    ]
    return sorted(fitting, key=lambda tactic: nanoseconds(gemm, tactic, m, batch, sm_count))
