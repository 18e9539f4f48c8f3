"""What the depthwise convolution accepts, and the source that configures it for one `Conv`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...descriptions.conv import Axis, Conv, channels_last
from ...descriptions.dtypes import itemsize
from ...descriptions.operands import Operand
from ...descriptions.sizes import ONE, ZERO, ceil_div
from ...host.arch import ARCHITECTURES
from ...host.devices import Device
from ..base import Priority, Support, verified_on
from . import printing
from .arguments import Fields
from .compiler import Source
from .frame import Kernel, Slot, slot_function
from .generator import Generator

# The most channels of a thread, and of a slab.
_MAX_WIDTH, _MAX_SLAB = 4, 96
_MAX_TAPS, _MAX_INPUTS, _MAX_FOOTPRINT = 121, 8, 256
# The input that a thread holds in registers at once.
_MAX_BYTES = 320
_TACTICS = {f"strips of {count}": count for count in (8, 7, 4, 2)}
_ONE_ROW = Axis(ONE, ONE, 1, 1, 1, 0, 0)

_KERNEL = Kernel("depthwise", "kThreads, kBlocksPerSm")
_MEMBERS = """
  static constexpr Axis AxisH() {{ return {{{axis_h}}}; }}
  static constexpr Axis AxisW() {{ return {{{axis_w}}}; }}

{slots}
#ifdef __CUDACC__
  __device__ static float Epilogue(float x, const float* in) {{
{epilogue}  }}
#endif
"""


class DepthwiseGenerator(Generator[Conv]):
    support = {
        f"sm_{number}": Support(("f16", "bf16", "f32"), verified_on(number))
        for number in ARCHITECTURES
        if number >= 80
    }

    def check_description(self, conv: Conv, device: Device) -> str | None:
        if not device.architectures:
            return "it needs to know the architecture; run RunCodegen inside `with target:`"
        if not conv.is_depthwise or conv.transposed or len(conv.axes) > 2:
            return "it takes only depthwise convolutions along one or two axes"
        for operand, shape in (conv.source, conv.source_shape), (conv.output, conv.output_shape):
            if operand.strides != channels_last(shape):
                return f"{conv.roles()[operand.argument]} must be dense, with the channels last"
        if math.prod(axis.window for axis in conv.axes) > _MAX_TAPS or not _fitting(conv):
            return "its window is too large"
        if len(conv.epilogue.operands) > _MAX_INPUTS or any(
            x.dtype == "float64" for x in _tensors(conv)
        ):
            return f"the epilogue takes at most {_MAX_INPUTS} tensors, and none in float64"
        return printing.check([conv.epilogue])

    def priority(self, conv: Conv, device: Device) -> Priority:
        is_faster = _width(conv) == _MAX_WIDTH
        return Priority.FASTER_THAN_LIBRARY if is_faster else Priority.IF_IT_FUSES_MORE

    def tactics(
        self, conv: Conv, architecture: str, m: int, batch: int, sm_count: int
    ) -> list[str]:
        axis_w = conv.axes[-1]

        def cost(name: str) -> float:
            """A row's FMAs and loads. Short strips load more pixels twice, long ones overhang."""
            count = _TACTICS[name]
            strips = ceil_div(axis_w.output.static or 1024, count)
            return strips * (count * axis_w.window + 2 * _loaded_pixels(axis_w, count))

        return sorted(_fitting(conv), key=cost)

    def source(self, conv: Conv, architecture: str, tactic: str) -> Source:
        width = _width(conv)
        # A slab is whole cache lines, unless that would leave threads without channels.
        slabs = (64, _MAX_SLAB, 32, *range(_MAX_SLAB, 31, -width))
        slab = next((n for n in slabs if conv.channels % n == 0), min(conv.channels, 64))
        constants = {
            "kChannels": conv.channels,
            "kWidth": width,
            "kChannelThreads": slab // width,
            "kPixels": _TACTICS[tactic],
            "kInputs": len(conv.epilogue.operands),
        }
        axis_h, axis_w = (f"{x.window}, {x.stride}, {x.dilation}, {x.padding}" for x in _axes(conv))
        members = _MEMBERS.format(
            axis_h=axis_h,
            axis_w=axis_w,
            slots=slot_function(_slot(x, width) for x in _tensors(conv)),
            epilogue=printing.body(conv.epilogue, conv.output.dtype),
        )
        text = _KERNEL.text(tactic, constants, members, self.arguments(conv))
        return Source(text, architecture, memory_bytes=256 << 20, embeds_cubin=True)

    def arguments(self, conv: Conv) -> Fields:
        axis_h, axis_w = _axes(conv)
        return {
            "images": conv.m,
            "height": axis_h.source,
            "width": axis_w.source,
            "output_height": axis_h.output,
            "output_width": axis_w.output,
            "tensors": _tensors(conv),
        }


def _axes(conv: Conv) -> Sequence[Axis]:
    return (_ONE_ROW, *conv.axes)[-2:]


def _tensors(conv: Conv) -> list[Operand]:
    return [conv.source, conv.weight, conv.output, *conv.epilogue.operands]


def _width(conv: Conv) -> int:
    """A thread's channels, which it loads and stores at once."""
    return math.gcd(conv.channels, conv.source.offset.factor, _MAX_WIDTH)


def _loaded_pixels(axis: Axis, count: int) -> int:
    taps = range(0, axis.window * axis.dilation, axis.dilation)
    return len({place * axis.stride + tap for place in range(count) for tap in taps})


def _fitting(conv: Conv) -> list[str]:
    axis_w, size = conv.axes[-1], _MAX_WIDTH * itemsize(conv.source.dtype)
    reach = (axis_w.window - 1) * axis_w.dilation
    return [
        name
        for name, count in _TACTICS.items()
        if _loaded_pixels(axis_w, count) * size <= _MAX_BYTES
        and count * axis_w.stride + reach <= _MAX_FOOTPRINT
    ]


def _slot(operand: Operand, width: int) -> Slot:
    image, channel, *pixels = operand.strides
    is_aligned = all(size.multiple_of(width) for size in (operand.offset, image, *pixels))
    access = {ZERO: "Broadcast", ONE: "Contiguous" if is_aligned else "Strided"}.get(
        channel, "Strided"
    )
    nest = "Flat" if set(pixels) == {ZERO} else "Nested"
    return Slot(operand.dtype, access, nest)
