"""The source of a GEMM kernel: its `Config`, which src/kernels/gemm/params.h specifies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ....descriptions.gemm import Gemm
from ..text import ALL_ELEMENTS as ELEMENTS
from ..text import constant_members
from ..wgmma import Wgmma
from . import epilogue, loading, problem

_CONFIG = """\
// {tactic}
struct Config : DefaultConfig {{
{constants}

  static constexpr Input GetInput(int index) {{
{inputs}    return {{}};
  }}
{formats}
#ifdef __CUDACC__
{mma}{apply}#endif
}};
"""
_KERNEL = """\
#ifdef __CUDACC__
#include "kernels/gemm/kernel/{header}.cuh"
#else
#include "kernels/gemm/kernel/{header}.h"
#include "kernels/gemm/launch.h"
#endif

namespace relax_blas::gemm {{

{config}using L = {name}Layout<Config>;

#ifdef __CUDACC__
extern "C" __global__ void __launch_bounds__(L::kThreads, L::kBlocksPerSm)
    relax_blas_gemm(const __grid_constant__ Params<L> params) {{
  Run{name}(params);
}}
#else
{entry}
#endif

}}  // namespace relax_blas::gemm
"""


def config(
    gemm: Gemm,
    tactic: str,
    constants: Mapping[str, object],
    accesses: Sequence[str],
    mma: Wgmma | None = None,
) -> str:
    """`constants` are the family's own, and `accesses` has an `Access` for each epilogue input."""
    inputs = (
        f"    if (index == {i}) return {{Access::k{access}, Element::k{ELEMENTS[x.dtype]}}};\n"
        for i, (access, x) in enumerate(zip(accesses, epilogue.inputs(gemm), strict=True))
    )
    members = {**constants, **loading.constants(gemm), **epilogue.constants(gemm)}
    return _CONFIG.format(
        tactic=tactic,
        constants=constant_members(members),
        inputs="".join(inputs),
        formats=loading.function(gemm),
        mma=mma.function("Mma") + "\n" if mma else "",
        apply=epilogue.function(gemm),
    )


def kernel(gemm: Gemm, name: str, config: str) -> str:
    """One of the kernels in src/kernels/gemm/kernel, with its entry."""
    entry = problem.entry(gemm, "Launch<L>")
    return _KERNEL.format(header=name.lower(), name=name, config=config, entry=entry)
