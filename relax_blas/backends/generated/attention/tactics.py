"""The tile shapes of the two attention kernels, and the order in which to try them."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ....descriptions.attention import Attention
from ....descriptions.dtypes import HALF, itemsize
from ....descriptions.sizes import ONE, ZERO, ceil_div

# The shared memory of a CTA, in KiB. The other architectures allow 99.
_SHARED_MEMORY = {"sm_80": 163, "sm_87": 163, "sm_90": 227, "sm_100": 227, "sm_103": 227}
_DECODE_QUERIES = 16


@dataclass(frozen=True)
class Prefill:
    """The Hopper kernel. With `pingpong`, its warpgroups take turns at the tensor cores."""

    rows: int
    keys: int
    pingpong: bool

    def __str__(self) -> str:
        return f"prefill {self.rows}x{self.keys}{' turns' * self.pingpong}"


@dataclass(frozen=True)
class Sm80:
    """The split-KV kernel. `key_warps` warps divide the keys of each tile."""

    rows: int
    keys: int
    key_warps: int
    stages: int
    # The keys are split until each SM has this many CTAs.
    resident: int

    def __str__(self) -> str:
        return f"sm80 {self.rows}x{self.keys}/{self.key_warps} s{self.stages} r{self.resident}"

    def shared_bytes(self, attention: Attention) -> int:
        """As src/kernels/attention/sm80/layout.h lays it out."""
        key, value = (
            ceil_div(head_dim, 16) * 16 * itemsize(attention.query.dtype) + 16
            for head_dim in (attention.head_dim, attention.value_head_dim)
        )
        partials = self.rows * self.key_warps * (attention.value_head_dim + 4) * 4
        return max(self.rows * key + self.stages * self.keys * (key + value), partials)


def parse(tactic: str) -> Prefill | Sm80:
    numbers = list(map(int, re.findall(r"\d+", tactic.removeprefix("sm80"))))
    if tactic.startswith("prefill"):
        return Prefill(numbers[0], numbers[1], tactic.endswith("turns"))
    return Sm80(*numbers)


def tactics(
    attention: Attention, architecture: str, m: int, batch: int, sm_count: int
) -> list[Prefill | Sm80]:
    sm80 = _sm80(attention, architecture, m)
    prefill = (
        _prefill(attention, m, batch, sm_count) if has_prefill(attention, architecture) else []
    )
    # Only the sm80 kernel has split-KV, without which few queries leave most SMs idle.
    is_starved = 4 * batch * ceil_div(m, 128) <= sm_count and attention.keys.factor >= max(
        2048, 4 * m
    )
    if m <= _DECODE_QUERIES or is_starved:
        return [*sm80, *prefill[:1]]
    return [*prefill, *sm80[: 1 if prefill else None]]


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


def _sm80(attention: Attention, architecture: str, m: int) -> list[Sm80]:
    room = _SHARED_MEMORY.get(architecture, 99) * 1024
    wanted = next(rows for rows in (16, 32, 64) if rows >= min(m * attention.group, 64))
    found = []
    for rows in (rows for rows in (64, 32, 16) if rows <= wanted):
        for key_warps in dict.fromkeys([64 // rows, max(32 // rows, 1), 1]):
            for keys in (keys for keys in (64, 32, 16) if keys >= 16 * key_warps):
                for stages in (3, 2):
                    size = Sm80(rows, keys, key_warps, stages, 1).shared_bytes(attention) + 512
                    counts = [count for count in (2, 1) if count * size <= room]
                    found += [Sm80(rows, keys, key_warps, stages, count) for count in counts]
    found.sort(key=lambda tactic: (tactic.rows * tactic.key_warps < 64, tactic.rows != wanted))
    # Beyond 16 rows, two CTAs on an SM overlap loads and MMAs, which is worth smaller tiles.
    first = [tactic for tactic in found[:8] if tactic.resident == (1 if wanted == 16 else 2)]
    return list(dict.fromkeys([*first[:1], *found]))[:6]
