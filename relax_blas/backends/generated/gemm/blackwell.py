"""FP8 and MXFP8 kernels for Blackwell: what they accept, their tactics, and their source."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from ....descriptions.dtypes import HALF
from ....descriptions.expressions import Expr
from ....descriptions.gemm import Gemm, Matrix, label
from ....descriptions.operands import Operand
from ....descriptions.sizes import ONE, ZERO, Size
from ...base import Priority, Support, Verified
from .. import printing
from ..compiler import Source
from . import configs, epilogue, problem

_ALL = Support(("e4m3", "e5m2", "MXFP8"), Verified.COMPILED)
SUPPORT = {
    "sm_100": _ALL,
    "sm_103": _ALL,
    "sm_110": Support(("e4m3", "MXFP8"), Verified.COMPILED),
    "sm_120": _ALL,
    "sm_121": _ALL,
}
TACTIC = re.compile(r"\d+x\d+x\d+")


@dataclass(frozen=True)
class BlackwellTactic:
    """A tile, and how many SMs work on it together."""

    m: int
    n: int
    k: int
    sms: int = 1
    # Whether MXFP8's scales also fit in shared memory. The kernel asserts that all it needs does.
    fits_mx: bool = True

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k}" + (f" on {self.sms} SMs" if self.sms > 1 else "")


# By the kernel family that serves them, as blackwell/matmul.cuh names it.
_TACTICS = {
    "Sm100": (BlackwellTactic(128, 128, 128), BlackwellTactic(256, 256, 128, sms=2)),
    "Sm120": (
        BlackwellTactic(128, 128, 128),
        BlackwellTactic(256, 128, 128, fits_mx=False),
        BlackwellTactic(128, 256, 128, fits_mx=False),
    ),
}

_OPERAND_TYPES = {"float8_e4m3fn": "E4m3", "float8_e5m2": "E5m2"}
_FLOATS = (*HALF, "float32")
_OPERATORS = ("multiply", "divide", "add")
_MAX_STEPS = 6  # Within gemm::kMaxInputs.
# By an input's strides along rows and columns.
_ACCESSES: dict[tuple[Size, ...], str] = {
    (ZERO, ZERO): "PerBatch",
    (ONE, ZERO): "PerRow",
    (ZERO, ONE): "PerColumn",
}
_TMA_ALIGNMENT = 16
_SCALE_TILE_BYTES = 512
# A grid has at most 65535 tiles along N. K is held to the same, well within its 32-bit index.
_MAX_SIZE = 65535 * 128
_COMPILER_BYTES = 6 << 30
_SOURCE = """\
#include "kernels/gemm/blackwell/matmul.cuh"

namespace relax_blas::gemm::blackwell {{

{config}
{entry}

}}  // namespace relax_blas::gemm::blackwell
"""


def check(gemm: Gemm, architecture: str) -> str | None:
    """None if the kernels can run `gemm`, whose features are in `SUPPORT`; else why not."""
    reason = _refusal(gemm)
    return reason and f"on {architecture} {reason}"


def _refusal(gemm: Gemm) -> str | None:
    product = gemm.products[0]
    output = product.output
    if len(gemm.products) > 1 or output is None:
        return "it computes one product at a time"
    if gemm.accumulator != "float32":
        return f"it cannot accumulate in {gemm.accumulator}"
    if output.dtype not in _FLOATS:
        return f"it cannot write {output.dtype}"
    if not all(0 < (size.static or 0) <= _MAX_SIZE for size in (product.n, gemm.k)):
        return f"N and K must be static and between 1 and {_MAX_SIZE}"
    if not all(matrix.k_major for matrix in gemm.matrices):
        return "both operands must be contiguous along K"
    operands = [matrix.operand for matrix in gemm.matrices]
    if not gemm.k.multiple_of(_TMA_ALIGNMENT) or not all(map(_suits_tma, operands)):
        return f"K and the operands' strides must be multiples of {_TMA_ALIGNMENT}"
    if not _suits_tma(output):
        return f"each row of the output must be a multiple of {_TMA_ALIGNMENT} bytes"
    if gemm.scaling and not all(_has_mx_layout(matrix, gemm.k) for matrix in gemm.matrices):
        return "MXFP8 needs a scale for each row and each 32 along K, in the 128x4 layout"
    if gemm.scaling and not gemm.k.multiple_of(128):
        # The MMA would read the padding of the scales, and 255 there is NaN even beside zeros.
        return "MXFP8 needs K to be a multiple of 128"
    if len(product.epilogue.spine) > _MAX_STEPS or not product.epilogue.is_chain:
        return f"the epilogue has at most {_MAX_STEPS} steps"
    reasons = (*map(_step_refusal, product.epilogue.spine), printing.check([product.epilogue]))
    return next(filter(None, reasons), None)


def _suits_tma(operand: Operand) -> bool:
    return operand.strides[-1] == ONE and operand.strides_aligned(_TMA_ALIGNMENT)


def _has_mx_layout(matrix: Matrix, k: Size) -> bool:
    scale = matrix.scale
    if scale is None or not scale.swizzled or (scale.rows, scale.columns) != (1, 32):
        return False
    *batch, along_rows, along_k = scale.operand.strides
    packed = Size(math.ceil(k.factor / 128) * _SCALE_TILE_BYTES), Size(_SCALE_TILE_BYTES)
    starts = (scale.operand.offset, *batch)
    return (along_rows, along_k) == packed and all(s.multiple_of(_TMA_ALIGNMENT) for s in starts)


def _step_refusal(step: Expr[Operand]) -> str | None:
    if step.op not in _OPERATORS:
        return f"it does not fuse {label(step)}"
    if step.other.operand is None:
        return None
    if step.other.operand.dtype not in _FLOATS:
        return f"the epilogue cannot read {step.other.operand.dtype}"
    if step.other.operand.strides[-2:] not in _ACCESSES:
        return "the epilogue reads only scalars and contiguous vectors"
    return None


def _family(architecture: str) -> str:
    return "Sm120" if architecture.startswith("sm_12") else "Sm100"


def offered(architecture: str, is_mx: bool) -> dict[str, BlackwellTactic]:
    listed = _TACTICS[_family(architecture)]
    return {tactic.name: tactic for tactic in listed if tactic.fits_mx or not is_mx}


def priority(gemm: Gemm, architecture: str) -> Priority:
    return Priority.LAST_RESORT  # These kernels have never been run.


def tactics(gemm: Gemm, architecture: str, m: int, batch: int, sm_count: int) -> list[str]:
    """Every tactic that can run `gemm`, with the untuned choice first.

    That is a tile shared by two SMs, which halves the loads, if the problem fills such tiles and
    has one for every pair. Otherwise it is the first listed.
    """
    choices, n = offered(architecture, bool(gemm.scaling)), gemm.products[0].n.static or 0

    def pairs_well(tactic: BlackwellTactic) -> bool:
        tiles = batch * math.ceil(m / tactic.m) * math.ceil(n / tactic.n)
        return tactic.sms > 1 and m >= tactic.m and n >= tactic.n and tiles * tactic.sms >= sm_count

    return sorted(choices, key=lambda name: not pairs_well(choices[name]))


def source(gemm: Gemm, architecture: str, tactic: str) -> Source:
    """The kernel for `gemm`, which `check` has accepted."""
    choices, family = offered(architecture, bool(gemm.scaling)), _family(architecture)
    if tactic not in choices:
        raise ValueError(
            f'"{tactic}" is not a tactic for {gemm} on {architecture}; '
            f"choose from {', '.join(choices)}"
        )
    chosen = choices[tactic]
    sizes = [chosen.m, chosen.n, chosen.k, *([chosen.sms] if family == "Sm100" else [])]
    a, b = (_OPERAND_TYPES[matrix.dtype] for matrix in gemm.matrices)
    operands = f"{'Mxfp8' if gemm.scaling else 'Fp8'}<{a}, {b}>"
    matmul = f"Matmul<{family}<{', '.join(map(str, sizes))}>, {operands}, Config>"
    accesses = [_ACCESSES[x.strides[-2:]] for x in epilogue.inputs(gemm)]
    text = _SOURCE.format(
        config=configs.config(gemm, tactic, {}, accesses),
        entry=problem.entry(gemm, f"{matmul}::Launch"),
    )
    return Source(text, architecture, _COMPILER_BYTES)
