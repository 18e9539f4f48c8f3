"""The epilogue of the Hopper GEMM and the portable one: what it can be, and its source."""

from __future__ import annotations

from collections.abc import Iterator

from ....descriptions.activations import ACTIVATIONS
from ....descriptions.dtypes import HALF
from ....descriptions.gemm import Gemm, Product, Step
from ....descriptions.operands import Operand
from ..text import ELEMENTS

_STATEMENTS = {
    "multiply": "{x} *= {y};",
    "gate": "{x} *= first;",
    "divide": "{x} /= {y};",
    "add": "{x} += {y};",
    "subtract": "{x} -= {y};",
    "max": "{x} = Max({x}, {y});",
    "min": "{x} = Min({x}, {y});",
}
_MAX_INPUTS = 6
_FUNCTION = """\
  // `first` is the other sum of a gated pair.
  __device__ static float Apply(float first, float x, const float* in) {{
{statements}    return x;
  }}
"""


def check(gemm: Gemm) -> str | None:
    first = gemm.products[0]
    for product in gemm.products:
        operands = list(_operands(product))
        if len(operands) > _MAX_INPUTS:
            return f"its epilogue reads at most {_MAX_INPUTS} tensors"
        if any(operand.dtype not in (*HALF, "float32") for operand in operands):
            return "its epilogue reads f16, bf16 and f32 only"
        if (product.b.dtype, product.b.k_major) != (first.b.dtype, first.b.k_major):
            return "weights that share a launch must have one dtype and layout"
        if not gemm.is_gated and _form(product) != _form(first):
            return "outputs that share a launch must have the same epilogue"
    if any(abs(step.constant or 0) > 3e38 for step in gemm.steps()):
        return "a constant is beyond the range of float32"
    return None


def inputs(gemm: Gemm) -> list[Operand]:
    return [operand for product in _distinct(gemm) for operand in _operands(product)]


def constants(gemm: Gemm) -> dict[str, object]:
    return {
        "kProducts": len(gemm.products),
        "kGated": gemm.is_gated,
        "kInputs": len(inputs(gemm)),
        "kHeldInputs": len(list(_operands(gemm.products[0]))) if gemm.is_gated else 0,
        "kOutput": f"Element::k{ELEMENTS[_output_dtype(gemm)]}",
    }


def function(gemm: Gemm) -> str:
    return _FUNCTION.format(statements="".join(f"    {line}\n" for line in _statements(gemm)))


def _distinct(gemm: Gemm) -> tuple[Product, ...]:
    """Parallel products have one form, so the first stands for all."""
    return gemm.products if gemm.is_gated else gemm.products[:1]


def _output_dtype(gemm: Gemm) -> str:
    return next(product.output.dtype for product in gemm.products if product.output)


def _operands(product: Product) -> Iterator[Operand]:
    return (step.operand for step in product.epilogue if step.operand)


def access(operand: Operand) -> str:
    if not operand.varies_by_column:
        return "Row"
    return "Dense" if operand.varies_by_row else "Column"


def _form(product: Product) -> object:
    def form(step: Step) -> object:
        operand = step.operand
        return step.op, step.constant, operand and (operand.dtype, access(operand))

    return product.output and product.output.dtype, [form(step) for step in product.epilogue]


def _statements(gemm: Gemm) -> Iterator[str]:
    form = "Fast" if _output_dtype(gemm) == "float32" else "Narrow"
    index = 0
    for product in _distinct(gemm):
        x = "x" if product.output else "first"
        for step in product.epilogue:
            if step.op in ACTIVATIONS:
                yield f"{x} = {step.op.title().replace('_', '')}::{form}({x});"
                continue
            y = f"in[{index}]" if step.operand else f"float({float(step.constant or 0)!r})"
            index += step.operand is not None
            yield _STATEMENTS[step.op].format(x=x, y=y)
