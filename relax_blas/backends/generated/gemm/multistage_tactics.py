"""The multistage kernel's configurations, which follow each chip's shared memory."""

from __future__ import annotations

import re
from dataclasses import astuple, dataclass

from ....descriptions.dtypes import bits
from ....descriptions.gemm import Gemm
from ....descriptions.sizes import Size, ceil_div
from ....host import arch

_TACTIC = re.compile(r"multistage (\d+)x(\d+)x(\d+)/(\d)x(\d) s(\d) r(\d)")
# A tile's rows and columns, the warps along each, and the blocks for which an SM has registers.
_DENSE_TILES = (
    (128, 256, 2, 4, 1),
    (128, 128, 2, 2, 2),
    (64, 128, 1, 4, 2),
    (64, 64, 2, 2, 2),
    (32, 128, 1, 4, 2),
    (16, 128, 1, 4, 2),
)
# A warp takes all rows, so that each weight is dequantized once.
_QUANTIZED_TILES = (
    (128, 256, 1, 8, 1),
    (128, 128, 1, 4, 2),
    (64, 256, 1, 8, 1),
    (64, 128, 1, 4, 2),
    (32, 128, 1, 4, 2),
    (16, 128, 1, 4, 2),
)
# The products of the scales need registers, and a tile lies within one block of the weights.
_BLOCK_SCALED_TILES = ((128, 128, 4, 2, 1), (64, 128, 2, 2, 2), (32, 128, 1, 4, 2))
_LEAST_STAGES, _MOST_STAGES = 3, 4
# CUDA takes this much of an SM's shared memory for each block.
_RESERVED_BYTES = 1 << 10
_TYPICAL_SIZE = 2048


@dataclass(frozen=True)
class MultistageTactic:
    """`tile_n` counts the columns of both weights of a gated pair."""

    tile_m: int
    tile_n: int
    block_k: int
    warps_m: int
    warps_n: int
    stages: int
    blocks_per_sm: int

    def __str__(self) -> str:
        return "multistage {}x{}x{}/{}x{} s{} r{}".format(*astuple(self))

    @staticmethod
    def parse(text: str) -> MultistageTactic:
        if not (found := _TACTIC.fullmatch(text)):
            raise ValueError(f'"{text}" is not a tactic of the multistage kernel')
        return MultistageTactic(*map(int, found.groups()))

    def constants(self) -> dict[str, object]:
        names = ("kTileM", "kTileN", "kBlockK", "kWarpsM", "kWarpsN", "kStages", "kBlocksPerSm")
        return dict(zip(names, astuple(self), strict=True))


def fitting(gemm: Gemm, architecture: str) -> list[MultistageTactic]:
    """Each tile with the deepest k-blocks that leave room for enough stages."""
    is_block_scaled = gemm.is_fp8 and bool(gemm.scaling)
    tiles = _QUANTIZED_TILES if gemm.is_weight_only else _DENSE_TILES
    a_bits, b_bits = bits(gemm.a.dtype), bits(gemm.products[0].b.dtype)
    sm_bytes, found = arch.shared_memory_bytes(architecture) + _RESERVED_BYTES, []
    for rows, columns, along_m, along_n, blocks in (
        _BLOCK_SCALED_TILES if is_block_scaled else tiles
    ):
        # As in kernel/multistage.h.
        routes = 32 + 4 * rows + gemm.batch[0].factor if gemm.routing else 0
        room = sm_bytes // blocks - _RESERVED_BYTES - routes
        for block_k in (128, 64) if gemm.is_weight_only else (1024 // a_bits, 512 // a_bits):
            stage = block_k * (rows * a_bits + columns * b_bits) // 8
            stages = min(room // (stage + is_block_scaled * (4 * rows + 16)), _MOST_STAGES)
            if stages >= _LEAST_STAGES:
                found.append(
                    MultistageTactic(rows, columns, block_k, along_m, along_n, stages, blocks)
                )
                break
    return found


def _typical(size: Size) -> int:
    return max(size.factor, _TYPICAL_SIZE) if size.symbols else size.factor


def estimate(gemm: Gemm, tactic: MultistageTactic, m: int, batch: int, sm_count: int) -> float:
    """The time in arbitrary units."""
    rows, columns = tactic.tile_m, tactic.tile_n
    n_tiles = sum(
        ceil_div(_typical(x.n), columns >> gemm.is_gated) for x in gemm.products if x.output
    )
    tiles, k = batch * ceil_div(m, rows) * n_tiles, _typical(gemm.k) * bits(gemm.a.dtype) / 16
    whole = ceil_div(tiles, sm_count) * k
    shared = tiles / sm_count * k + 512 + 96 * sm_count / tiles
    return (rows * columns + 32 * (rows + columns)) * (
        whole if gemm.routing else min(whole, shared)
    )


def ranked(
    gemm: Gemm, architecture: str, m: int, batch: int, sm_count: int
) -> list[MultistageTactic]:
    return sorted(fitting(gemm, architecture), key=lambda x: estimate(gemm, x, m, batch, sm_count))
