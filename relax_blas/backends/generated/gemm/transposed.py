"""The configurations of Hopper's transposed kernel for narrow weights, and their times."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ....descriptions.dtypes import NIBBLES
from ....descriptions.gemm import Gemm
from ..text import ELEMENTS

_TACTIC = re.compile(r"transposed (\d+)x(\d+)/(\d)(?: split (\d))?(?: o(\d))?")


@dataclass(frozen=True)
class TransposedTactic:
    """`tile_n` counts the rows of both weights of a gated pair."""

    tile_m: int
    tile_n: int
    warpgroups: int
    split_k: int = 1
    o: int = 0

    def __str__(self) -> str:
        text = f"transposed {self.tile_m}x{self.tile_n}/{self.warpgroups}"
        return f"{text} split {self.split_k}" if self.split_k > 1 else text

    @staticmethod
    def parse(text: str) -> TransposedTactic:
        if not (found := _TACTIC.fullmatch(text)):
            raise ValueError(f'"{text}" is not a tactic of the transposed kernel')
        return TransposedTactic(
            *(int(number or 0) for number in found.groups()[:3]),
            int(found[4] or 1),
            int(found[5] or 0),
        )

    def constants(self, gemm: Gemm) -> dict[str, object]:
        return {
            "kTileM": self.tile_m,
            "kTileN": self.tile_n,
            "kWarpgroups": self.warpgroups,
            "kClusterM": 1,
            "kClusterN": 1,
            "kSplitK": self.split_k,
            "kOrders": self.o != 1 and self.tile_m <= 64 and gemm.products[0].b.dtype in NIBBLES,
        }

    def mma(self, gemm: Gemm) -> str:
        element, major = ELEMENTS[gemm.a.dtype], "cute::SM90::GMMA::Major::K"
        return f"MMA_64x{self.tile_m}x16_F32{element}{element}_RS<{major}, {major}>"


def ranked(gemm: Gemm, m: int, batch: int, sm_count: int) -> list[TransposedTactic]:
    rows = next((n for n in (8, 16, 32, 64, 128) if n >= m), 128 if gemm.routing else 256)
    return [TransposedTactic(rows, 128, 2)]
