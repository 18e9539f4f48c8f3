"""Estimates the time of each tactic, to choose without tuning and to shortlist for it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ....descriptions.activations import ACTIVATIONS
from ....descriptions.dtypes import itemsize
from ....descriptions.gemm import Gemm, is_scale, label
from ....descriptions.sizes import Size, ceil_div
from .. import printing
from .hopper_tactics import HopperTactic, fitting, has_aligned_rows, is_promoted, may_need_padding

_TYPICAL_SIZE = 2048


def _typical(size: Size) -> int:
    return max(size.factor, _TYPICAL_SIZE) if size.symbols else size.factor


@dataclass(frozen=True)
class Costs:
    """In SM cycles, fitted to an H100's times. benchmarks/cost_model.py fits them again."""

    # For each 128-byte line that is read from shared memory by MMAs.
    line_read: float = 0.044
    # For each line that a block receives: alone, and more with every SM loading.
    line_loaded: float = 0.17
    line_contended: float = 1.9
    # What multicast leaves of the cost of a weight's line. For A it saves nothing measurable.
    multicast: float = 0.96
    # And of all loads, in a long int8 launch whose warpgroups take turns.
    integer_loads: float = 0.6
    # The least that a k-block takes.
    block: float = 180
    # Waiting for an FP8 k-block, and adding each of its columns in float32.
    promotion: float = 72
    promotion_column: float = 0.26
    # The epilogue of a tile, of each column of a row block, and more with an activation or matrix.
    tile: float = 490
    column: float = 4.5
    activation: float = 11
    matrix: float = 4.9
    direct_store: float = 23
    launch: float = 5800
    cluster: float = 98
    # Adding two parts of K, and more for each row of the tile.
    split: float = 1400
    split_row: float = 40
    # Streaming launches start while the previous one runs, if they leave it room.
    overlap: float = 1100
    # For 16 rows of bytes: to cut strips of 64 columns finer, into more than there are SMs.
    fine_strips: float = 1.3
    dram_bytes_per_cycle: float = 1800
    # How softly the slowest of several overlapping things bounds the time.
    sharpness: float = 3.9


def cycles(
    gemm: Gemm, tactic: HopperTactic, m: int, batch: int, sm_count: int, costs: Costs = Costs()
) -> float:
    def slowest(*times: float) -> float:
        return sum(time**costs.sharpness for time in times) ** (1 / costs.sharpness)

    cooperative, streaming = tactic.schedule == "cooperative", tactic.schedule == "streaming"
    output_n = tactic.output_n(gemm)
    pair = tactic.cluster_m * tactic.cluster_n
    n_tiles = sum(ceil_div(_typical(p.n), output_n) for p in gemm.products if p.output)
    units = ceil_div(m, tactic.tile_m * tactic.cluster_m) * ceil_div(n_tiles, tactic.cluster_n)
    blocks = batch * units * pair * tactic.split_k
    # A cluster stays within a group of 16 or 18 SMs, so larger ones leave some SMs idle.
    waves = ceil_div(blocks, sm_count * 10 // 11 if tactic.split_k > 2 else sm_count)
    busy = blocks / waves / sm_count
    k_bytes = _typical(gemm.k) * itemsize(gemm.a.dtype)
    k_blocks = ceil_div(ceil_div(k_bytes, 128), tactic.split_k)
    row_blocks = ceil_div(tactic.tile_m, 64)
    groups = 2 if cooperative or (streaming and waves > 1) else 1

    mma = row_blocks * (2 * tactic.tile_n + costs.line_read * (64 + tactic.tile_n))
    if is_promoted(gemm):
        promotion = row_blocks * (costs.promotion + costs.promotion_column * tactic.tile_n)
        mma = slowest(mma, (mma + promotion) / groups)
    lines = min(tactic.tile_m, m) + tactic.tile_n * (costs.multicast if tactic.cluster_m > 1 else 1)
    loads = lines * (costs.line_loaded + costs.line_contended * busy)
    if gemm.a.dtype == "int8" and tactic.schedule == "pingpong" and pair > 1 and waves > 2:
        loads *= costs.integer_loads
    main = k_blocks * slowest(mma, loads, costs.block / groups)

    matrices = sum(label(x) == "residual" for x in gemm.epilogue_operators())
    is_direct = streaming or bool(gemm.routing) or not has_aligned_rows(gemm.products[-1])
    column = costs.column + costs.matrix * matrices + costs.direct_store * is_direct
    column += costs.activation * _activations(gemm)
    epilogue = costs.tile + row_blocks * output_n * column / (1.5 if cooperative else 1)
    epilogue += (costs.split + costs.split_row * tactic.tile_m) * math.log2(tactic.split_k)
    if tactic.schedule == "pingpong":
        compute = main + epilogue + (waves - 1) * slowest(main, (main + epilogue) / 2)
    else:
        compute = waves * (main + epilogue)

    columns = sum(_typical(product.n) for product in gemm.products)
    traffic = batch * ((m + columns) * k_bytes + m * columns * 2 * (1 + matrices))
    start = costs.launch + costs.cluster * (pair > 1) - costs.overlap * (streaming and waves == 1)
    is_fine = columns > 32 * sm_count and (tactic.tile_n < 64 or tactic.split_k > 1)
    is_fine &= tactic.tile_m == 16 and itemsize(gemm.a.dtype) == 1
    time = slowest(compute, traffic / costs.dram_bytes_per_cycle)
    return start + time * (costs.fine_strips if is_fine else 1)


def _activations(gemm: Gemm) -> int:
    """The epilogue's arithmetic, in units of what an activation with its bias takes."""
    instructions = max(printing.instruction_count(x.epilogue) for x in gemm.products)
    return max(any(x.op in ACTIVATIONS for x in gemm.epilogue_operators()), instructions // 12)


def ranked(gemm: Gemm, m: int, batch: int, sm_count: int) -> list[HopperTactic]:
    def rank(tactic: HopperTactic) -> tuple[bool, float]:
        # Experts with a few rows each only stream weights, which the widest tiles do more slowly.
        is_too_wide = bool(gemm.routing) and m <= 16 and tactic.tile_n > 128
        return is_too_wide, cycles(gemm, tactic, m, batch, sm_count)

    return sorted(fitting(gemm, m), key=rank)


def beats_library(gemm: Gemm) -> bool:
    """Whether the untuned kernel is faster than cuBLASLt even where both fuse the same."""
    m, weight = gemm.m.static, gemm.products[0]
    weight_bytes = weight.n.factor * gemm.k.factor * itemsize(weight.b.dtype)
    if gemm.k.symbols or weight.n.symbols:
        return False
    # cuBLASLt has only slow kernels for these. Padding pays where the operands are read often.
    if may_need_padding(gemm):
        return (m or 0) >= 256 and weight_bytes >= 1 << 20
    if (
        itemsize(gemm.a.dtype) == 2
        and not has_aligned_rows(gemm.products[-1])
        and weight_bytes >= 1 << 20
    ):
        return True
    if m is not None and m <= 32 and weight_bytes >= 4 << 20:
        return True
    if gemm.scaling or (gemm.is_fp8 and gemm.batch):
        return True
    scales = (x.other.operand for x in gemm.epilogue_operators() if is_scale(x) and x.other.operand)
    return gemm.is_fp8 and not all(scale.is_scalar for scale in scales)
