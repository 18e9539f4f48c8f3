"""The biases as src/kernels/attention/bias.cuh takes them: functions, and the tensors they read."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate

from ....descriptions.attention import Attention, BiasStrides
from ....descriptions.dtypes import HALF
from ....descriptions.expressions import Expr, load
from ....descriptions.operands import Operand
from ....descriptions.sizes import ONE, ZERO
from .. import printing
from ..text import ELEMENTS, literal

_ELEMENTS = {x: ELEMENTS[x] for x in (*HALF, "float32")} | {"bool": "U8", "int32": "I32"}

_MEMBERS = """\
  static constexpr int Split(int axis) {{
{splits}    return 0;
  }}
  static constexpr int FirstTensor(int bias) {{
{firsts}    return 0;
  }}
  static constexpr BiasSlot GetSlot(int tensor) {{
{slots}    return {{}};
  }}
#ifdef __CUDACC__
  template <int kBias>
  __device__ static float Bias(const float* in) {{
{bodies}    return 0;
  }}
#endif
"""


def check(attention: Attention) -> str | None:
    for node, operand in _tensors(attention):
        if operand.dtype not in _ELEMENTS or (operand.dtype == "int32") != (node.dtype == "int64"):
            return f"it cannot read {operand.dtype} in a bias"
    return printing.check(map(_of_loads, attention.biases))


def operands(attention: Attention) -> list[Operand]:
    """Each with the nine strides of a `BiasTensor`."""
    found = []
    for node, operand in _tensors(attention):
        inner, outer, entry = BiasStrides.of(node)
        found.append(replace(operand, strides=(*inner, *outer, entry)))
    return found


def members(attention: Attention) -> str:
    """Of the kernel's `Config`."""

    def cases(name: str, values: list[object]) -> str:
        return "".join(f"    if ({name} == {i}) return {x};\n" for i, x in enumerate(values))

    bodies = (printing.body(_of_loads(bias), "float32") for bias in attention.biases)
    return _MEMBERS.format(
        splits=cases("axis", [*attention.splits]),
        firsts=cases("bias", [0, *accumulate(len(bias.operands) for bias in attention.biases)]),
        slots=cases("tensor", [_slot(*each) for each in _tensors(attention)]),
        bodies="".join(f"    if (kBias == {i}) {{\n{x}    }}\n" for i, x in enumerate(bodies)),
    )


def _tensors(attention: Attention) -> list[tuple[Expr[Operand], Operand]]:
    """A table comes right after its indices."""
    return [(x, x.operand) for bias in attention.biases for x in bias.nodes if x.operand]


def _of_loads(bias: Expr[Operand]) -> Expr[Operand]:
    """The kernel hands a gathered element to the function as it does a loaded one."""
    return bias.rewritten(
        lambda x, args: load(x.operand) if x.op == "gather" and x.operand else replace(x, args=args)
    )


def _slot(node: Expr[Operand], operand: Operand) -> str:
    inner, outer, entry = BiasStrides.of(node)
    step = {ZERO: "Zero", ONE: "One"}.get(inner[3], "Any")
    rest = ", ".join(map(literal, (outer[3] != ZERO, int(node.value or 0), entry == ONE)))
    return f"{{Element::k{_ELEMENTS[operand.dtype]}, Step::k{step}, {rest}}}"
