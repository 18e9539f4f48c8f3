"""What the portable GEMM accepts, its tactics, and the source that configures it."""

from __future__ import annotations

import re

from ....descriptions.dtypes import HALF
from ....descriptions.gemm import Gemm
from ....descriptions.sizes import ceil_div
from ....host.arch import ARCHITECTURES
from ...base import Support, Verified
from ..compiler import Source
from ..text import ELEMENTS, constant_members
from . import epilogue, loading, problem

SUPPORT = {
    f"sm_{number}": Support(("f16", "bf16", *loading.FEATURES), Verified.COMPILED)
    for number in ARCHITECTURES
    if number >= 80
}
# With more rows, reading `a` again in every block takes longer than reading the weights.
MOST_ROWS = 64
# With few rows and narrow weights; portable/layout.h limits the registers to match.
_WARPS_PER_SM = 16
_TACTIC = re.compile(r"portable (\d+)x(\d+)/(\d+)")

_TEMPLATE = """\
#ifdef __CUDACC__
#include "kernels/gemm/portable/kernel.cuh"
#else
#include "kernels/gemm/portable/launch.h"
#endif

using namespace relax_blas;
using namespace relax_blas::gemm::portable;

// {tactic}
struct Config {{
{constants}

  static constexpr Element GetInput(int index) {{
{inputs}    return {{}};
  }}
{blocks}
#ifdef __CUDACC__
{apply}#endif
}};

#ifdef __CUDACC__
extern "C" __global__ void __launch_bounds__(Layout<Config>::kThreads,
                                             Layout<Config>::kBlocksPerSm)
    relax_blas_gemm(const __grid_constant__ Params<Config> params) {{
  Run(params);
}}
#else
{entry}
#endif
"""


def check(gemm: Gemm) -> str | None:
    dtype, output = gemm.a.dtype, gemm.products[-1].output
    assert output
    if gemm.accumulator != "float32" or dtype not in HALF:
        return "it multiplies only f16 or bf16, in f32"
    is_alike = not gemm.scaling and all(matrix.dtype == dtype for matrix in gemm.matrices)
    if not (is_alike or gemm.has_narrow_weights) or not all(x.k_major for x in gemm.matrices):
        return "its operands must be K-major, and of one dtype"
    if not all(size.static for size in (gemm.k, *(product.n for product in gemm.products))):
        return "it needs N and K that are constant and not zero"
    if max(gemm.k.factor, *(product.n.factor for product in gemm.products)) >= 2**29:
        return "its N and K must be below 2^29"
    if not gemm.k.multiple_of(8) or not all(x.operand.strides_aligned(16) for x in gemm.matrices):
        return "K and the operands' strides must be multiples of 16 bytes"
    if output.dtype not in (*HALF, "float32"):
        return f"it cannot write {output.dtype}"
    return loading.check(gemm) or epilogue.check(gemm)


def tactics(gemm: Gemm, m: int, batch: int, sm_count: int) -> list[str]:
    """Each is the rows, the weights' rows and the warps of a block."""
    if gemm.has_narrow_weights:
        return _narrow_tactics(gemm, m, batch, sm_count)
    if m > 16:
        return [f"portable {32 if m <= 32 else 64}x32/4", "portable 32x16/8"]
    blocks = batch * ceil_div(sum(product.n.factor for product in gemm.products), 16)
    # Sixteen warps have an SM to themselves, so a launch that starts early cannot crowd a few SMs.
    k = gemm.k.factor
    warps = 16 if k >= (2048 if blocks <= sm_count else 4096) else 8 if k > 512 else 4
    warps = min(warps, 4 if k <= 2048 else 8) if gemm.routing else warps
    shapes = [(16, warps), (16, 8), (16, 16), (16, 4), (32, 8), *[(8, 8)] * (not gemm.is_gated)]
    return [f"portable 16x{columns}/{warps}" for columns, warps in dict.fromkeys(shapes)]


def _narrow_tactics(gemm: Gemm, m: int, batch: int, sm_count: int) -> list[str]:
    """A block reads more bytes of `a` than of a few weights, so it takes more where it can."""
    if m > 16:
        return [f"portable {32 if m <= 32 else 64}x32/4", "portable 32x32/8"]
    weights, k = batch * sum(product.n.factor for product in gemm.products), gemm.k.factor
    columns = 32 if weights >= (64 if m <= 8 else 24) * sm_count else 16
    # A second wave costs more than fewer warps do.
    most_blocks = (_WARPS_PER_SM // 8 if m <= 8 else 4) * sm_count
    warps = 4 if k <= 1024 or weights > columns * most_blocks else 8
    shapes = [(columns, warps), (32, 8), (16, 8), (32, 4), (16, 16), (16, 4)]
    return [f"portable {8 if m <= 8 else 16}x{c}/{w}" for c, w in dict.fromkeys(shapes)]


def is_tactic(tactic: str) -> bool:
    return bool(_TACTIC.fullmatch(tactic))


def source(gemm: Gemm, architecture: str, tactic: str) -> Source:
    rows, columns, warps = map(int, re.findall(r"\d+", tactic))
    constants = {
        "kRows": rows,
        "kColumns": columns,
        "kWarps": warps,
        **loading.constants(gemm),
        **epilogue.constants(gemm),
    }
    inputs = (
        f"    if (index == {index}) return Element::k{ELEMENTS[operand.dtype]};\n"
        for index, operand in enumerate(epilogue.inputs(gemm))
    )
    text = _TEMPLATE.format(
        tactic=tactic,
        constants=constant_members(constants),
        inputs="".join(inputs),
        blocks=loading.function(gemm),
        entry=problem.entry(gemm, "Launch<Config>"),
        apply=epilogue.function(gemm),
    )
    return Source(text, architecture, memory_bytes=256 << 20, embeds_cubin=True)
