"""The tile shapes of the two attention kernels, and the order in which to try them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

from ....descriptions.attention import Attention
from ....descriptions.dtypes import HALF, itemsize
from ....descriptions.sizes import ONE, ZERO, ceil_div
from ....host.arch import shared_memory_bytes

_DECODE_QUERIES = 16
# What a CTA takes of an SM's shared memory besides its tiles: the driver's share, and variables.
_RESERVED_BYTES, _STATIC_BYTES = 1024, 512


@dataclass(frozen=True)
class Prefill:
    """The Hopper kernel. With `pingpong`, its warpgroups take turns at the tensor cores."""

    folder: ClassVar[str] = "hopper"

    rows: int
    keys: int
    pingpong: bool

    def __str__(self) -> str:
        return f"prefill {self.rows}x{self.keys}{' turns' * self.pingpong}"


@dataclass(frozen=True)
class Sm80:
    """The kernel on mma.sync. Each warp has `warp_rows`, and `key_warps` divide a tile's keys."""

    folder: ClassVar[str] = "sm80"

    rows: int
    keys: int
    key_warps: int
    # A tile of K, or one of V, is half a stage.
    stages: float
    # The CTAs on each SM. The keys are split until there are so many.
    resident: int
    warp_rows: int = 16

    def __str__(self) -> str:
        tile = f"sm80 {self.rows}x{self.keys}/{self.key_warps} s{self.stages:g} r{self.resident}"
        return tile if self.warp_rows == 16 else f"{tile} w{self.warp_rows}"

    def fits(self, attention: Attention, architecture: str) -> bool:
        """As src/kernels/attention/sm80/layout.h lays out its shared memory."""

        def pitch(columns: int, dtype: str) -> int:
            padded = ceil_div(ceil_div(columns, 16) * 16 * itemsize(dtype), 32) * 32
            return padded if dtype != "float32" and padded % 128 == 0 else padded + 16

        widths = attention.head_dim, attention.value_head_dim
        slot = self.keys * max(pitch(width, attention.key.dtype) for width in widths)
        loaded = self.rows * pitch(widths[0], attention.query.dtype) + 2 * self.stages * slot
        partials = self.rows * self.key_warps * (widths[1] + 4) * 4 * (self.key_warps > 1)
        size = max(loaded, partials) + _RESERVED_BYTES + _STATIC_BYTES
        return self.resident * size <= shared_memory_bytes(architecture) + _RESERVED_BYTES


def parse(tactic: str) -> Prefill | Sm80:
    rows, keys, *rest = re.findall(r"[\d.]+", tactic.removeprefix("sm80"))
    if tactic.startswith("prefill"):
        return Prefill(int(rows), int(keys), tactic.endswith("turns"))
    return Sm80(int(rows), int(keys), int(rest[0]), float(rest[1]), *map(int, rest[2:]))


def tactics(
    attention: Attention, architecture: str, m: int, batch: int, sm_count: int
) -> list[Prefill | Sm80]:
    sm80 = sm80_split(attention, architecture, m)
    prefill = (
        _prefill(attention, m, batch, sm_count) if has_prefill(attention, architecture) else []
    )
    # Only the sm80 kernel has split-KV, without which few queries leave most SMs idle.
    is_starved = 4 * batch * ceil_div(m, 128) <= sm_count and attention.keys.factor >= max(
        2048, 4 * m
    )
    if m <= _DECODE_QUERIES or is_starved:
        return [*sm80, *prefill[:1]]
    if prefill:
        return [*prefill, sm80[0]]
    tall = sm80_prefill(attention, architecture)
    # Half as many CTAs of twice the size pay only if they still fill the GPU.
    is_large = m * attention.group > 64 and batch * m >= 128 * sm_count
    return list(dict.fromkeys([*tall, *sm80] if is_large else [*sm80[:2], *tall]))


def has_prefill(attention: Attention, architecture: str) -> bool:
    lengths = (attention.m, attention.keys, attention.keys)
    operands = (attention.query, attention.key, attention.value)
    # TMA cannot broadcast along the sequence.
    is_strided = all(
        x.strides[2] != ZERO or n == ONE for x, n in zip(operands, lengths, strict=True)
    )
    return architecture == "sm_90" and attention.query.dtype in HALF and is_strided


def _prefill(attention: Attention, m: int, batch: int, sm_count: int) -> list[Prefill]:
    head_dim = max(attention.head_dim, attention.value_head_dim)
    if head_dim > 128:
        keys = 64 if attention.head_dim > 192 or attention.value_head_dim > 128 else 96
        return [Prefill(128, keys, turns) for turns in (True, False)]
    found = [Prefill(128, 128, True), Prefill(128, 128, False)]
    if head_dim <= 64 and not attention.biases:
        tall = [Prefill(192, 128, True), Prefill(192, 128, False)]

        def cost(rows: int) -> int:
            return ceil_div(batch * ceil_div(m, rows), sm_count) * rows

        # A third warpgroup hides more of the softmax, which at this size takes as long as the MMAs.
        # But a causal mask or a window wastes more of its tiles, unless the sequence is long.
        is_masked = bool(attention.mask.first + attention.mask.last) and (
            m <= 4096 or any(not bound.key_positions for bound in attention.mask.first)
        )
        found = tall + found if cost(192) < 1.15 * cost(128) and not is_masked else found + tall
    return [*found, Prefill(128, 64, True)]


def sm80_prefill(attention: Attention, architecture: str) -> list[Sm80]:
    """For many queries in half precision. Each shape has the most stages that fit and pay.

    A warp with 32 rows reads K and V from shared memory half as often. Two CTAs on an SM fall out
    of step, so that the softmax of one overlaps the MMAs of the other.
    """
    shapes = [(128, 64, 1, 16), (64, 64, 2, 16), (64, 32, 2, 16)]
    if itemsize(attention.key.dtype) == 1:  # Decoding, for which FP8 pays, is faster with 64 rows.
        shapes = shapes[1:]
    # Biases and boolean masks need registers of their own.
    elif attention.value_head_dim <= 128 and not attention.biases and not attention.mask.flags:
        shapes = [(128, 64, 2, 32), (128, 32, 2, 32), *shapes]
        if attention.head_dim + attention.value_head_dim <= 128:
            shapes.insert(0, (128, 64, 3, 32))
    found: list[Sm80] = []
    for rows, keys, resident, warp_rows in shapes if attention.query.dtype in HALF else ():
        # An FP8 cache needs twice the stages to keep as many bytes in flight.
        most = 3 if resident == 3 else 8 // itemsize(attention.key.dtype)
        deepest_first = (
            Sm80(rows, keys, 1, x / 2, resident, warp_rows) for x in range(most, 1, -1)
        )
        found += [x for x in deepest_first if x.fits(attention, architecture)][:1]
    return found


def sm80_split(attention: Attention, architecture: str, m: int) -> list[Sm80]:
    """For few queries, and for float32."""
    wanted = next(rows for rows in (16, 32, 64) if rows >= min(m * attention.group, 64))
    every = (
        Sm80(rows, keys, key_warps, stages, resident)
        for rows in (64, 32, 16)
        for key_warps in dict.fromkeys([64 // rows, max(32 // rows, 1), 1])
        for keys, stages, resident in product((64, 32, 16), (3, 2), (2, 1))
        if rows <= wanted and keys >= 16 * key_warps
    )
    found = [tactic for tactic in every if tactic.fits(attention, architecture)]
    found.sort(key=lambda tactic: (tactic.rows * tactic.key_warps < 64, tactic.rows != wanted))
    # Beyond 16 rows, two CTAs on an SM overlap loads and MMAs, which is worth smaller tiles.
    first = [tactic for tactic in found[:8] if tactic.resident == (1 if wanted == 16 else 2)]
    return list(dict.fromkeys([*first[:1], *found]))[:6]
