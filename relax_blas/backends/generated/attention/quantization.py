"""The quantization of the output, as src/kernels/attention/encoder.cuh takes it."""

from __future__ import annotations

from dataclasses import replace

from ....descriptions.attention import Attention
from ....descriptions.dtypes import BYTES, OCP_FP8
from ....descriptions.expressions import INPUT, Expr, load
from ....descriptions.operands import Operand
from ....host import arch
from ....host.devices import Device
from .. import printing
from ..arguments import Fields
from ..text import ELEMENTS

_MEMBERS = """\
  static constexpr int kScalars = {count};
  static constexpr Element ScalarElement(int index) {{
{elements}    return Element::kF32;
  }}
#ifdef __CUDACC__
  __device__ static float Quantize(float x, const float* in) {{
{body}  }}
#endif
"""


def check(attention: Attention, device: Device) -> str | None:
    if not attention.quantization:
        return None
    if (dtype := attention.output.dtype) not in BYTES + OCP_FP8:
        return f"it cannot quantize to {dtype}"
    if dtype in OCP_FP8 and any(arch.parse(name)[0] < 89 for name in device.architectures):
        return "an FP8 output needs sm_89"
    if attention.value_head_dim % 16:
        return "the size of a quantized head must be a multiple of 16"
    return printing.check([attention.quantization], ["round"])


def scalars(attention: Attention) -> list[Fields]:
    """Constants are arguments too, so that layers with different scales share a kernel."""
    leaves = _leaves(_function(attention))
    return [{"tensor": x.operand, "constant": float(x.value or 0)} for x in leaves]


def members(attention: Attention) -> str:
    """Of the kernel's `Config`."""
    function = _function(attention)
    leaves = _leaves(function)
    of_loads = function.rewritten(
        lambda x, args: load(attention.output) if x.op == "constant" else replace(x, args=args)
    )
    elements = (
        f"    if (index == {index}) return Element::k{ELEMENTS[x.operand.dtype]};\n"
        for index, x in enumerate(leaves)
        if x.operand
    )
    body = printing.body(of_loads, attention.output.dtype)
    return _MEMBERS.format(count=len(leaves), elements="".join(elements), body=body)


def _function(attention: Attention) -> Expr[Operand]:
    return printing.before_packing(attention.quantization or INPUT, attention.output.dtype)


def _leaves(function: Expr[Operand]) -> list[Expr[Operand]]:
    return [x for x in function.nodes if x.op in ("load", "constant")]
