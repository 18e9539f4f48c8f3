"""What the Hopper kernels accept, and the source that configures one for one `Gemm`."""

from __future__ import annotations

from ....descriptions.dtypes import HALF, OCP_FP8, itemsize
from ....descriptions.gemm import Gemm
from ....descriptions.sizes import ZERO
from ...base import Support, Verified
from ..compiler import Source
from ..text import ELEMENTS, constant_members
from . import epilogue, hopper_model, loading, problem, transposed
from .hopper_model import beats_library
from .hopper_tactics import (
    HopperTactic,
    has_aligned_rows,
    has_even_rows,
    is_promoted,
    may_need_padding,
    tile_operand,
)
from .transposed import TransposedTactic

__all__ = ["SUPPORT", "beats_library", "check", "source", "tactics"]

_FEATURES = ("f16", "bf16", "e4m3", "e5m2", "block scales", *loading.FEATURES)
SUPPORT = {"sm_90": Support(_FEATURES, Verified.HARDWARE)}

_LARGEST_SIZE = 2**31 - 1024

_TEMPLATE = """\
#ifdef __CUDACC__
#include "kernels/gemm/{folder}/kernel.cuh"
#else
#include "kernels/gemm/hopper/launch.h"
#include "kernels/gemm/{folder}/layout.h"
#endif

using namespace relax_blas;
using namespace relax_blas::hopper;

// {tactic}
struct Config {{
{constants}

  static constexpr Input GetInput(int index) {{
{inputs}    return {{}};
  }}
{blocks}
#ifdef __CUDACC__
  using Mma = cute::SM90::GMMA::{mma};

{apply}#endif
}};
using L = {folder}::Layout<Config>;

#ifdef __CUDACC__
extern "C" __global__ void __launch_bounds__(L::kThreads, L::kBlocksPerSm)
    relax_blas_gemm(const __grid_constant__ Params<L> params) {{
  {folder}::Run(params);
}}
#else
{entry}
#endif
"""


def check(gemm: Gemm, architecture: str) -> str | None:
    a, first, last = gemm.a, gemm.products[0], gemm.products[-1]
    is_alike = gemm.is_fp8 or gemm.has_narrow_weights or first.b.dtype == a.dtype
    if gemm.accumulator != "float32" or not is_alike:
        return f"it cannot multiply {a.dtype} by {first.b.dtype} in {gemm.accumulator}"
    if gemm.scaling and not (gemm.is_fp8 or gemm.has_narrow_weights):
        return "its block scales are for FP8 only"
    if ZERO in (gemm.k, *(product.n for product in gemm.products)):
        return "it needs N and K that are not zero"
    if len(gemm.signature.written) > 1 and any(product.n.symbols for product in gemm.products):
        return "outputs that share a launch need a constant N"
    sizes = (gemm.m, gemm.k, *(product.n for product in gemm.products))
    if any(size.factor > _LARGEST_SIZE for size in sizes):
        return "its M, N and K must be below 2^31"
    if gemm.is_fp8 and not all(matrix.k_major for matrix in gemm.matrices):
        return "FP8 operands must be K-major: store the right one as [N, K] and transpose it"
    if gemm.has_narrow_weights and not a.k_major:
        return "with narrow weights the left operand must be K-major"
    is_plain = not (gemm.is_fp8 or gemm.has_narrow_weights or gemm.batch)
    if may_need_padding(gemm) and not is_plain:
        return "it needs a constant K, and operands whose strides are multiples of 16 bytes"
    if gemm.has_narrow_weights and not (has_even_rows(gemm) and first.n.static):
        return "with narrow weights N must be constant, and it and the outputs' strides even"
    outputs = [product.output for product in gemm.products if product.output]
    if not all(output.offset.multiple_of(16) for output in outputs):
        return "an output must start a multiple of 16 elements into its tensor"
    assert last.output
    if last.output.dtype not in (*HALF, "float32", *OCP_FP8):
        return f"it cannot write {last.output.dtype}"
    return loading.check(gemm) or epilogue.check(gemm)


def tactics(gemm: Gemm, architecture: str, m: int, batch: int, sm_count: int) -> list[str]:
    """Those that fit, fastest first by the kernel's model."""
    kernel = transposed if gemm.has_narrow_weights else hopper_model
    return [str(tactic) for tactic in kernel.ranked(gemm, m, batch, sm_count)]


def source(gemm: Gemm, architecture: str, tactic: str) -> Source:
    chosen = (TransposedTactic if gemm.has_narrow_weights else HopperTactic).parse(tactic)
    a, b, operands = gemm.a, gemm.products[0].b, epilogue.inputs(gemm)
    tile = tile_operand(gemm) if isinstance(chosen, HopperTactic) and chosen.loads_tiles() else None
    inputs = [
        f"{{Access::k{'Tile' if operand is tile else epilogue.access(operand)}, "
        f"Element::k{ELEMENTS[operand.dtype]}}}"
        for operand in operands
    ]
    constants = {
        **chosen.constants(gemm),
        "kOperandBytes": itemsize(a.dtype),
        "kAKMajor": a.k_major,
        "kBKMajor": b.k_major,
        "kPromoted": is_promoted(gemm),
        "kBlockScaled": gemm.is_fp8 and gemm.scaling == "block",
        **loading.constants(gemm),
        **epilogue.constants(gemm),
        "kMayPad": may_need_padding(gemm),
        "kEvenOutput": has_even_rows(gemm),
        "kAlignedOutput": all(map(has_aligned_rows, gemm.products)),
    }
    text = _TEMPLATE.format(
        folder="transposed" if gemm.has_narrow_weights else "hopper",
        tactic=chosen,
        constants=constant_members(constants),
        inputs="".join(f"    if (index == {i}) return {x};\n" for i, x in enumerate(inputs)),
        blocks=loading.function(gemm),
        mma=chosen.mma(gemm),
        entry=problem.entry(gemm, "Launch<L>"),
        apply=epilogue.function(gemm),
    )
    return Source(text, architecture, embeds_cubin=True)
