"""What the depthwise convolution accepts, and the source that configures it for one `Conv`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...descriptions.conv import Axis, Conv, channels_last
from ...descriptions.dtypes import itemsize
from ...descriptions.operands import Operand
from ...descriptions.sizes import ONE, ZERO, Size, ceil_div
from ...host.arch import ARCHITECTURES
from ...host.devices import Device
from ..base import Priority, Support, Verified
from . import printing
from .compiler import Source
from .generator import Generator, Parameters
from .text import ELEMENTS, constant_members

# A thread's channels, and the most threads side by side on one pixel.
_WIDTH, _MOST_UNITS = 4, 24
_MOST_TAPS, _MOST_INPUTS, _MOST_SPAN = 121, 4, 256
# Of the source's pixels that a thread holds at once.
_MOST_BYTES = 320
_TACTICS = {f"strips of {count}": count for count in (8, 7, 4, 2)}
_ONE_LINE = Axis(ONE, ONE, 1, 1, 1, 0, 0)

_TEMPLATE = """\
#ifdef __CUDACC__
#include "kernels/depthwise/kernel.cuh"
#else
#include "kernels/depthwise/launch.h"
#endif

using namespace relax_blas;
using namespace relax_blas::depthwise;

struct Config {{
{constants}

  static constexpr Axis Down() {{ return {{{down}}}; }}
  static constexpr Axis Across() {{ return {{{across}}}; }}

  static constexpr Slot GetSlot(int index) {{
{slots}    return {{}};
  }}

#ifdef __CUDACC__
  __device__ static float After(float x, const float* in) {{
{after}  }}
#endif
}};

#ifdef __CUDACC__
extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    relax_blas_depthwise(const __grid_constant__ Params<Config> params) {{
  Run(params);
}}
#else
RELAX_BLAS_ENTRY(const abi::Call& call) {{ return Launch<Config>(call); }}
#endif
"""


class DepthwiseGenerator(Generator[Conv]):
    support = {
        f"sm_{number}": Support(
            ("f16", "bf16", "f32"), Verified.HARDWARE if number == 90 else Verified.COMPILED
        )
        for number in ARCHITECTURES
        if number >= 80
    }

    def check_description(self, conv: Conv, device: Device) -> str | None:
        if not device.architectures:
            return "it needs to know the architecture; run RunCodegen inside `with target:`"
        if not conv.is_depthwise or conv.transposed or len(conv.axes) > 2:
            return "it takes only depthwise convolutions along one or two axes"
        if conv.channels % _WIDTH or not conv.source.offset.multiple_of(_WIDTH):
            return f"the channels must be a multiple of {_WIDTH}"
        for operand, shape in (conv.source, conv.source_shape), (conv.output, conv.output_shape):
            if operand.strides != channels_last(shape):
                return f"{conv.roles()[operand.argument]} must be dense, with the channels last"
        if math.prod(axis.window for axis in conv.axes) > _MOST_TAPS or not _fitting(conv):
            return "its window is too large"
        if len(conv.epilogue.operands) > _MOST_INPUTS or any(
            x.dtype == "float64" for x in _tensors(conv)
        ):
            return f"the epilogue takes at most {_MOST_INPUTS} tensors, and none in float64"
        return printing.check([conv.epilogue])

    def priority(self, conv: Conv, device: Device) -> Priority:
        return Priority.FASTER_THAN_LIBRARY

    def tactics(
        self, conv: Conv, architecture: str, m: int, batch: int, sm_count: int
    ) -> list[str]:
        across = conv.axes[-1]

        def cost(name: str) -> float:
            """A line's sums, and the pixels that neighbouring strips both load."""
            count = _TACTICS[name]
            strips = ceil_div(across.output.static or 1024, count)
            return strips * (count * across.window + 2 * _held(across, count))

        return sorted(_fitting(conv), key=cost)

    def source(self, conv: Conv, architecture: str, tactic: str) -> Source:
        units = conv.channels // _WIDTH
        # Whole lines of the cache, unless that would leave threads without channels.
        fitting = (n for n in (16, _MOST_UNITS, 8, *range(_MOST_UNITS, 7, -1)) if units % n == 0)
        constants = {
            "kChannels": conv.channels,
            "kUnits": next(fitting, min(units, 16)),
            "kPixels": _TACTICS[tactic],
            "kInputs": len(conv.epilogue.operands),
        }
        down, across = (f"{x.window}, {x.stride}, {x.dilation}, {x.padding}" for x in _axes(conv))
        slots = (
            f"    if (index == {index}) return {{{_slot(operand)}}};\n"
            for index, operand in enumerate(_tensors(conv))
        )
        text = _TEMPLATE.format(
            constants=constant_members(constants),
            down=down,
            across=across,
            slots="".join(slots),
            after=printing.body(conv.epilogue, conv.output.dtype),
        )
        return Source(text, architecture, memory_bytes=256 << 20, embeds_cubin=True)

    def parameters(self, conv: Conv) -> Parameters:
        """src/kernels/depthwise/launch.h specifies the order."""
        axes = _axes(conv)
        sizes: list[Size] = [conv.m, *(x.source for x in axes), *(x.output for x in axes)]
        for operand in _tensors(conv):
            image, channel, *pixels = operand.strides
            sizes += [operand.offset, image, channel, *[ZERO, *pixels][-2:]]
        return Parameters([operand.argument for operand in _tensors(conv)], sizes)


def _axes(conv: Conv) -> Sequence[Axis]:
    return (_ONE_LINE, *conv.axes)[-2:]


def _tensors(conv: Conv) -> list[Operand]:
    return [conv.source, conv.weight, conv.output, *conv.epilogue.operands]


def _held(axis: Axis, count: int) -> int:
    taps = range(0, axis.window * axis.dilation, axis.dilation)
    return len({place * axis.stride + tap for place in range(count) for tap in taps})


def _fitting(conv: Conv) -> list[str]:
    across, size = conv.axes[-1], _WIDTH * itemsize(conv.source.dtype)
    reach = (across.window - 1) * across.dilation
    return [
        name
        for name, count in _TACTICS.items()
        if _held(across, count) * size <= _MOST_BYTES
        and count * across.stride + reach <= _MOST_SPAN
    ]


def _slot(operand: Operand) -> str:
    image, channel, *pixels = operand.strides
    is_aligned = all(size.multiple_of(_WIDTH) for size in (operand.offset, image, *pixels))
    access = {ZERO: "Repeated", ONE: "Adjacent" if is_aligned else "Strided"}.get(
        channel, "Strided"
    )
    nest = "Flat" if set(pixels) == {ZERO} else "Nested"
    return f"Element::k{ELEMENTS[operand.dtype]}, Access::k{access}, Nest::k{nest}"
