"""What the attention kernels accept, the source that configures one, and its parameters."""

from __future__ import annotations

import numpy as np

from ....descriptions.attention import Attention
from ....descriptions.dtypes import HALF, itemsize
from ....descriptions.operands import Operand
from ....descriptions.sizes import ONE, ZERO, Size, ceil_div
from ....host.arch import ARCHITECTURES
from ....host.devices import Device
from ...base import Priority, Support, Verified
from ..compiler import Source
from ..generator import Generator, Parameters
from ..text import ELEMENTS, constant_members
from . import tactics

_DTYPES = (*HALF, "float32")
_MAX_DEPTH = 256

_TEMPLATE = """\
#ifdef __CUDACC__
#include "kernels/attention/{family}/kernel.cuh"
#else
#include "kernels/attention/{family}/launch.h"
#endif

using namespace relax_blas;
using namespace relax_blas::attention;
using namespace relax_blas::attention::{family};

// {tactic}
struct Config {{
{constants}
{mmas}}};

#ifdef __CUDACC__
extern "C" __global__ void __launch_bounds__(Layout<Config>::kThreads, 1)
    relax_blas_attention(const __grid_constant__ Params<Config> params) {{
  Run(params);
}}
#else
RELAX_BLAS_ENTRY(const abi::Call& call) {{ return Launch<Config>(call); }}
#endif
"""
_MMAS = """\
#ifdef __CUDACC__
  using KeyMma = gmma::MMA_64x{keys}x16_F32{element}{element}_SS<gmma::Major::K, gmma::Major::K>;
  using ValueMma =
      gmma::MMA_64x{width}x16_F32{element}{element}_RS<gmma::Major::K, gmma::Major::MN>;
#endif
"""


class AttentionGenerator(Generator[Attention]):
    support = {
        f"sm_{number}": Support(
            ("f16", "bf16", "f32"), Verified.HARDWARE if number == 90 else Verified.COMPILED
        )
        for number in ARCHITECTURES
        if number >= 80
    }

    def check_description(self, attention: Attention, device: Device) -> str | None:
        if not device.architectures:
            return "it needs to know the architecture; run RunCodegen inside `with target:`"
        depths, per_chunk = (
            (attention.depth, attention.value_depth),
            16 // itemsize(attention.query.dtype),
        )
        if any(depth > _MAX_DEPTH or depth % per_chunk for depth in depths):
            return f"the size of a head must be a multiple of {per_chunk}, up to {_MAX_DEPTH}"
        matrices = (attention.query, attention.key, attention.value, attention.output)
        if not all(x.strides[-1] == ONE and x.strides_aligned(16) for x in matrices):
            return "each head must be contiguous, and aligned to 16 bytes"
        floats = (attention.output, *attention.biases, attention.sinks or attention.output)
        if any(operand.dtype not in _DTYPES for operand in floats):
            return "its biases, sinks and output must be f16, bf16 or f32"
        if not all(
            abs(x or 0) < 3.5e38 for x in (attention.scale, attention.cap, attention.mask.fill)
        ):
            return "a constant is beyond the range of float32"
        return None

    def priority(self, attention: Attention, device: Device) -> Priority:
        is_decode = attention.m.static is not None and attention.m.factor <= 16
        if is_decode or all(tactics.has_prefill(attention, name) for name in device.architectures):
            # cuDNN reads one bias faster, but must first store any sum of biases and flags.
            is_one_bias = len(attention.biases) == 1 and not attention.mask.flags
            return Priority.IF_IT_FUSES_MORE if is_one_bias else Priority.FASTER_THAN_LIBRARY
        return Priority.IF_IT_FUSES_MORE

    def tactics(
        self, attention: Attention, architecture: str, m: int, batch: int, sm_count: int
    ) -> list[str]:
        return list(map(str, tactics.tactics(attention, architecture, m, batch, sm_count)))

    def source(self, attention: Attention, architecture: str, tactic: str) -> Source:
        chosen = tactics.parse(tactic)
        constants = _constants(attention) | {"kRows": chosen.rows, "kKeys": chosen.keys}
        if isinstance(chosen, tactics.Prefill):
            constants["kTakesTurns"] = chosen.takes_turns
            width, element = (
                ceil_div(attention.value_depth, 64) * 64,
                ELEMENTS[attention.query.dtype],
            )
            family, mmas = "hopper", _MMAS.format(keys=chosen.keys, width=width, element=element)
        else:
            constants |= {
                "kKeyWarps": chosen.key_warps,
                "kStages": chosen.stages,
                "kResidentBlocks": chosen.resident,
            }
            family, mmas = "portable", ""
        members = constant_members(constants)
        text = _TEMPLATE.format(family=family, tactic=chosen, constants=members, mmas=mmas)
        return Source(text, architecture, embeds_cubin=True)

    def parameters(self, attention: Attention) -> Parameters:
        """src/kernels/attention/problem.h specifies the order."""
        mask = attention.mask
        numbers = np.array([attention.scale, attention.cap or 0, mask.fill or 0], "float32")
        sizes = [*attention.batch, attention.m, attention.keys, Size(attention.group)]
        parameters = Parameters(sizes=[*sizes, *map(Size, numbers.view("uint32").tolist())])
        sizes = parameters.sizes

        def add(*operands: Operand | None) -> None:
            for operand in operands:
                sizes.append(Size(itemsize(operand.dtype) if operand else 0))
                if operand:
                    parameters.buffers.append(operand.argument)
                    sizes.extend([operand.offset, *operand.strides])

        add(attention.query, attention.key, attention.value, attention.output, attention.sinks)
        add(*attention.biases)
        for flag in mask.flags:
            add(flag.operand)
            sizes.append(Size(int(flag.hides)))
        for is_last, bounds in enumerate((mask.first, mask.last)):
            for bound in bounds:
                add(bound.positions, bound.key_positions)
                sizes.extend([Size(is_last), Size(len(bound.offset)), *bound.offset])
        return parameters


def _constants(attention: Attention) -> dict[str, object]:
    def element(dtype: str | None) -> str:
        return f"Element::k{ELEMENTS[dtype or 'float32']}"

    mask, dtype = attention.mask, attention.query.dtype
    bounds, biases = mask.first + mask.last, [*(x.dtype for x in attention.biases), None, None]
    is_shifted = attention.cap or attention.biases or mask.fill or attention.rounding
    has_positions = any(bound.positions or bound.key_positions for bound in bounds)
    hiding = "LeftOut" if mask.fill is None else "Replaced" if mask.replaces else "Added"
    zeroed = (
        "Invalid"
        if attention.zeroes_nan_rows
        else "Empty"
        if attention.zeroes_empty_rows
        else "None"
    )
    return {
        "kElement": element(dtype),
        "kOutput": element(attention.output.dtype),
        "kDepth": attention.depth,
        "kValueDepth": attention.value_depth,
        "kRaw": dtype in HALF and attention.scale > 1e-30 and not is_shifted,
        "kCapped": attention.cap is not None,
        "kBiases": len(attention.biases),
        "kFirstBias": element(biases[0]),
        "kSecondBias": element(biases[1]),
        "kBounds": len(bounds),
        "kFlags": len(mask.flags),
        "kSurveyed": has_positions
        or any(x.operand.strides[1:3] == (ZERO, ZERO) for x in mask.flags),
        "kHiding": f"Hiding::k{hiding}",
        "kRounding": element(attention.rounding),
        "kHasSinks": attention.sinks is not None,
        "kSinks": element(attention.sinks.dtype if attention.sinks else None),
        "kZeroed": f"Zeroed::k{zeroed}",
    }
