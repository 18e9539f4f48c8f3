"""What the attention kernels accept, the source that configures one, and its arguments."""

from __future__ import annotations

from ....descriptions.attention import MAX_HEAD_DIM, Attention, head_multiple
from ....descriptions.dtypes import HALF
from ....descriptions.sizes import ONE, ZERO, ceil_div
from ....host.arch import ARCHITECTURES
from ....host.devices import Device
from ...base import Priority, Support, verified_on
from ..arguments import Fields
from ..compiler import Source
from ..frame import Kernel
from ..generator import Generator
from ..text import ALL_ELEMENTS
from ..wgmma import Wgmma
from . import biases, quantization, tactics

_DTYPES = (*HALF, "float32")

LAUNCH_BOUNDS = "Layout<Config>::kThreads, Config::kResidentBlocks"


class AttentionGenerator(Generator[Attention]):
    support = {
        f"sm_{number}": Support(("f16", "bf16", "f32"), verified_on(number))
        for number in ARCHITECTURES
        if number >= 80
    }

    def check_description(self, attention: Attention, device: Device) -> str | None:
        if not device.architectures:
            return "it needs to know the architecture; run RunCodegen inside `with target:`"
        head_dims = attention.head_dim, attention.value_head_dim
        multiple = head_multiple(attention.key.dtype)
        if any(size > MAX_HEAD_DIM or size % multiple for size in head_dims):
            return f"the size of a head must be a multiple of {multiple}, up to {MAX_HEAD_DIM}"
        matrices = (attention.query, attention.key, attention.value, attention.output)
        if not all(x.strides[-1] == ONE and x.strides_aligned(16) for x in matrices):
            return "each head must be contiguous, and aligned to 16 bytes"
        floats = (attention.sinks, None if attention.quantization else attention.output)
        if any(operand.dtype not in _DTYPES for operand in floats if operand):
            return "its sinks and output must be f16, bf16 or f32"
        if not all(
            abs(x or 0) < 3.5e38 for x in (attention.scale, attention.cap, attention.mask.fill)
        ):
            return "a constant is beyond the range of float32"
        return biases.check(attention) or quantization.check(attention, device)

    def priority(self, attention: Attention, device: Device) -> Priority:
        is_decode = attention.m.static is not None and attention.m.factor <= 16
        if is_decode or all(tactics.has_prefill(attention, name) for name in device.architectures):
            # cuDNN reads one bias faster, but must first store any sum of biases and flags.
            is_one_bias = len(attention.biases) == 1 and attention.has_only_stored_biases
            if not is_one_bias or attention.mask.flags:
                return Priority.FASTER_THAN_LIBRARY
        # A pass over the output is linear in the length, and so no reason for a slower attention.
        is_only_gain = attention.quantization and attention.has_only_stored_biases
        return Priority.LAST_RESORT if is_only_gain else Priority.IF_IT_FUSES_MORE

    def tactics(
        self, attention: Attention, architecture: str, m: int, batch: int, sm_count: int
    ) -> list[str]:
        return list(map(str, tactics.tactics(attention, architecture, m, batch, sm_count)))

    def source(self, attention: Attention, architecture: str, tactic: str) -> Source:
        chosen = tactics.parse(tactic)
        kernel = Kernel(f"attention/{chosen.folder}", LAUNCH_BOUNDS)
        text = kernel.text(tactic, *config(attention, chosen), fields(attention))
        return Source(text, architecture, embeds_cubin=True)

    def arguments(self, attention: Attention) -> Fields:
        return fields(attention)


def fields(attention: Attention, **more: object) -> Fields:
    """Those of `Arguments` in src/kernels/attention/problem.h, with `more` in its `problem`."""
    mask = attention.mask
    bounds = [*((x, False) for x in mask.first), *((x, True) for x in mask.last)]
    problem = {
        "scale": float(attention.scale),
        "softcap": float(attention.cap or 0),
        "fill": float(mask.fill or 0),
        "query": attention.query,
        "key": attention.key,
        "value": attention.value,
        "output": attention.output,
        "sinks": attention.sinks,
        "scalars": quantization.scalars(attention),
        "biases": biases.operands(attention),
        "bool_masks": [{"values": x.operand, "inverted": x.hides} for x in mask.flags],
        "bounds": [
            {"query_positions": x.positions, "key_positions": x.key_positions, "is_upper": up}
            for x, up in bounds
        ],
    }
    return {
        "sequences": attention.batch[0],
        "heads": attention.batch[1],
        "queries": attention.m,
        "keys": attention.keys,
        "group": attention.group,
        "offset_terms": [bound.offset for bound, _ in bounds],
        "problem": problem | more,
    }


def config(
    attention: Attention, tactic: tactics.Prefill | tactics.Sm80
) -> tuple[dict[str, object], str]:
    """The constants of a kernel's `Config`, and the C++ of its other members."""
    constants = _constants(attention) | {"kBlockM": tactic.rows, "kBlockN": tactic.keys}
    members = biases.members(attention) + quantization.members(attention)
    if isinstance(tactic, tactics.Prefill):
        constants |= {"kPingpong": tactic.pingpong, "kResidentBlocks": 1}
        return constants, members + _mmas(attention, tactic)
    constants |= {
        "kWarpRows": tactic.warp_rows,
        "kKeyWarps": tactic.key_warps,
        "kSlots": int(2 * tactic.stages),
        "kResidentBlocks": tactic.resident,
    }
    return constants, members


def _mmas(attention: Attention, tactic: tactics.Prefill) -> str:
    dtype, width = attention.query.dtype, ceil_div(attention.value_head_dim, 64) * 64
    qk = Wgmma(tactic.keys, dtype, dtype)
    pv = Wgmma(width, dtype, dtype, b_k_major=False, a_in_registers=True)
    return f"#ifdef __CUDACC__\n{qk.function('MmaQK')}{pv.function('MmaPV')}#endif\n"


def _constants(attention: Attention) -> dict[str, object]:
    def element(dtype: str | None) -> str:
        return f"Element::k{ALL_ELEMENTS[dtype or 'float32']}"

    mask, dtype = attention.mask, attention.query.dtype
    bounds = mask.first + mask.last
    modifies_scores = attention.cap or attention.biases or mask.fill or attention.rounding
    has_positions = any(bound.positions or bound.key_positions for bound in bounds)
    has_key_padding = any(x.operand.strides[1:3] == (ZERO, ZERO) for x in mask.flags)
    mask_mode = "Exclude" if mask.fill is None else "Replace" if mask.replaces else "AddFill"
    zero_rows = "FullyMasked" if attention.zeroes_empty_rows else "None"
    return {
        "kElement": element(dtype),
        "kCache": element(attention.key.dtype),
        "kTf32": attention.tf32,
        "kPaged": False,
        "kHasSlopes": False,
        "kOutput": element(attention.output.dtype),
        "kHeadDim": attention.head_dim,
        "kHeadDimV": attention.value_head_dim,
        # The scale is folded into the softmax's exponent, where it costs no instruction.
        "kScaleInSoftmax": dtype in HALF and attention.scale > 1e-30 and not modifies_scores,
        "kHasSoftcap": attention.cap is not None,
        "kBiases": len(attention.biases),
        "kBiasTensors": sum(len(bias.operands) for bias in attention.biases),
        "kBounds": len(bounds),
        "kBoolMasks": len(mask.flags),
        # Which tiles of keys to skip depends on tensors; see src/kernels/attention/span.cuh.
        "kScansMask": has_positions or has_key_padding,
        "kMaskMode": f"MaskMode::k{mask_mode}",
        "kRounding": element(attention.rounding),
        "kHasSinks": attention.sinks is not None,
        "kSinks": element(attention.sinks.dtype if attention.sinks else None),
        "kZeroRows": f"ZeroRows::k{'AnyNaN' if attention.zeroes_nan_rows else zero_rows}",
    }
