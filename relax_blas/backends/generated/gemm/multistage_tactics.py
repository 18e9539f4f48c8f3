"""The multistage kernel's configurations, which follow each chip's shared memory."""

from __future__ import annotations

import re
from dataclasses import astuple, dataclass
from math import ceil

from ....descriptions.dtypes import bits
from ....descriptions.gemm import Gemm
from ....descriptions.sizes import Size, ceil_div
from ....host import arch

_TACTIC = re.compile(r"multistage (\d+)x(\d+)x(\d+)/(\d)x(\d) s(\d) r(\d)")
# A tile's rows and columns, the warps along each, and the blocks for which an SM has registers.
_DENSE_TILES = (
    (128, 256, 2, 4, 1),
    (128, 128, 2, 2, 2),
    (128, 128, 2, 4, 1),
    (64, 128, 1, 4, 2),
    (64, 64, 2, 2, 2),
    *((rows, columns, 1, 4, 2) for rows in (32, 16) for columns in (128, 64)),
)
# A warp takes all rows, so that each weight is dequantized once.
_QUANTIZED_TILES = (
    (128, 256, 1, 8, 1),
    (64, 128, 1, 4, 2),
    (32, 128, 1, 4, 3),
    (32, 64, 1, 4, 3),
    (16, 128, 1, 4, 2),
    (16, 64, 1, 4, 3),
)
# The products of the scales need registers, and a tile lies within one block of the weights.
_BLOCK_SCALED_TILES = ((128, 128, 4, 2, 1), (64, 128, 2, 2, 2), (32, 128, 1, 4, 2))
_LEAST_STAGES = 3
# Beyond four, more stages pay only while all are this small.
_ENOUGH_BYTES, _MOST_STAGES = 72 << 10, 6
# CUDA takes this much of an SM's shared memory for each block.
_RESERVED_BYTES = 1 << 10
_TYPICAL_SIZE, _MOST_PARTIALS = 2048, 16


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
        depths = (128, 64) if gemm.is_weight_only else (1024 // a_bits, 512 // a_bits)
        # The tallest quantized tile has no registers for the addresses of a deeper k-block.
        for block_k in depths[gemm.is_weight_only and rows > 64 :]:
            stage = block_k * (rows * a_bits + columns * b_bits) // 8
            wanted = min(max(4, _ENOUGH_BYTES // stage), _MOST_STAGES)
            stages = min(room // (stage + is_block_scaled * (4 * rows + 16)), wanted)
            if stages >= _LEAST_STAGES:
                found.append(
                    MultistageTactic(rows, columns, block_k, along_m, along_n, stages, blocks)
                )
                break
    return found


def _typical(size: Size) -> int:
    return max(size.factor, _TYPICAL_SIZE) if size.symbols else size.factor


@dataclass(frozen=True)
class MultistageCosts:
    """In nanoseconds, fitted to the times of sm_80's code on an H200. K counts halves."""

    # For each step along K: an element of the tile, a row or column, and a column to dequantize.
    element: float = 0.000356
    line: float = 0.0151
    quantized_element: float = 0.00052
    quantized_line: float = 0.0144
    # The least that a k-block takes, and how much slower four warps are that have an SM alone.
    block: float = 58.8
    alone: float = 1.1
    # The prologue and epilogue of a tile, and more for each of its elements.
    tile: float = 1060
    tile_element: float = 0.101
    # Sharing a tile along K, and more for each partial sum and each of its elements.
    sharing: float = 1200
    partial: float = 77.4
    partial_element: float = 0.0299
    launch: float = 3010
    bytes_per_sm: float = 25


def nanoseconds(
    gemm: Gemm,
    tactic: MultistageTactic,
    m: int,
    batch: int,
    sm_count: int,
    costs: MultistageCosts = MultistageCosts(),
) -> float:
    def slowest(*times: float) -> float:
        return sum(time**4 for time in times) ** 0.25

    rows, columns, halves = tactic.tile_m, tactic.tile_n, bits(gemm.a.dtype) / 16
    area, k, slots = rows * columns, _typical(gemm.k), sm_count * tactic.blocks_per_sm
    step = area * costs.element + (rows + columns) * costs.line
    if gemm.is_weight_only:
        step = area * costs.quantized_element + columns * costs.quantized_line

    def wave(tiles: int, blocks: int) -> float:
        together, parts = ceil_div(blocks, sm_count), blocks / tiles
        is_alone = together * tactic.warps_m * tactic.warps_n <= 4
        each = step * halves * (costs.alone if is_alone else together)
        time = k / parts * slowest(each, costs.block / tactic.block_k)
        time += costs.tile + costs.tile_element * area * together
        time += costs.sharing * ((parts > 1) + (blocks % tiles > 0))
        return time + ceil(parts - 1) * (costs.partial + costs.partial_element * area * together)

    stored = [_typical(product.n) for product in gemm.products if product.output]
    n_tiles = sum(ceil_div(n, columns >> gemm.is_gated) for n in stored)
    whole, rest = divmod(batch * ceil_div(m, rows) * n_tiles, slots)
    # The launcher chooses among these too; see scheduler/stream_k.h.
    shared = {*range(rest, slots + 1, rest or slots), *range(sm_count, slots + 1, sm_count)}
    counts = [x for x in shared if rest <= x <= rest * (1 if gemm.routing else _MOST_PARTIALS)]
    compute = whole * wave(slots, slots) + (rest and min(wave(rest, x) for x in counts))
    weights = batch * k * sum(_typical(x.n) * bits(x.b.dtype) / 8 for x in gemm.products)
    return costs.launch + slowest(compute, weights / (costs.bytes_per_sm * sm_count))


def ranked(
    gemm: Gemm, architecture: str, m: int, batch: int, sm_count: int
) -> list[MultistageTactic]:
    return sorted(
        fitting(gemm, architecture), key=lambda x: nanoseconds(gemm, x, m, batch, sm_count)
    )
