"""The epilogue of the generated GEMMs: what it can be, and its source."""

from __future__ import annotations

from ....descriptions.dtypes import BYTES, HALF, OCP_FP8
from ....descriptions.expressions import INTEGER_ARITHMETIC, Expr
from ....descriptions.gemm import Gemm, Product
from ....descriptions.operands import Operand
from .. import printing
from ..text import ALL_ELEMENTS as ELEMENTS

# The dtypes that it can store.
OUTPUTS = (*HALF, "float32", *OCP_FP8, *BYTES, "int32")
_MAX_INPUTS = 8
# Beyond these a kernel of its own is faster. The epilogue is unrolled for up to 192 elements of a
# thread, so it outgrows the instruction cache; and TMA loads only one matrix, in whole lines.
_MAX_INSTRUCTIONS, _MAX_MATRICES = 64, 2
_FUNCTION = """\
  // `x` is an accumulator. In a gated pair, `first` is the other product's. Integers
  // come as the bits of an int32.
  __device__ static float Apply(float first, float x, const float* in) {{
{body}  }}
"""


def check(gemm: Gemm) -> str | None:
    first = gemm.products[0]
    for product in gemm.products:
        operands = product.epilogue.operands
        if len(operands) > _MAX_INPUTS:
            return f"its epilogue reads at most {_MAX_INPUTS} tensors"
        loads = (x.operand for x in product.epilogue.nodes if x.op == "load" and x.operand)
        if any(operand.dtype not in (*HALF, "float32") for operand in loads):
            return "its epilogue reads f16, bf16 and f32 only"
        if _mixes_integers_and_floats(product):
            return "it has no int32 arithmetic after that in floats"
        if (product.b.dtype, product.b.k_major) != (first.b.dtype, first.b.k_major):
            return "weights that share a launch must have one dtype and layout"
        if not gemm.is_gated and _form(product) != _form(first):
            return "outputs that share a launch must have the same epilogue"
    epilogues = [product.epilogue for product in gemm.products]
    reason = printing.check(epilogues, ("round", "load_index", *INTEGER_ARITHMETIC))
    return reason or next(filter(None, map(_check_cost, epilogues)), None)


def _mixes_integers_and_floats(product: Product) -> bool:
    x = product.epilogue
    integers = [each.args[0] for each in x.spine if each.op in INTEGER_ARITHMETIC]
    integers += [x] if product.output and product.output.dtype == "int32" else []
    return any(each.op not in ("input", *INTEGER_ARITHMETIC) for each in integers)


def _check_cost(x: Expr[Operand]) -> str | None:
    matrices = sum(access(operand) == "Dense" for operand in x.operands)
    if matrices > _MAX_MATRICES and None in x.steps:
        return f"a formula in its epilogue reads at most {_MAX_MATRICES} whole matrices"
    if printing.instruction_count(x) > _MAX_INSTRUCTIONS:
        return "so much arithmetic is faster in a kernel of its own"
    return None


def inputs(gemm: Gemm) -> list[Operand]:
    return [operand for product in _distinct(gemm) for operand in product.epilogue.operands]


def constants(gemm: Gemm) -> dict[str, object]:
    stored = "float32" if _output_dtype(gemm) == "int32" else _output_dtype(gemm)
    return {
        "kProducts": len(gemm.products),
        "kGated": gemm.is_gated,
        "kInputs": len(inputs(gemm)),
        "kGateInputs": len(gemm.products[0].epilogue.operands) if gemm.is_gated else 0,
        "kOutput": f"Element::k{ELEMENTS[stored]}",
    }


def function(gemm: Gemm) -> str:
    dtype, (*held, last) = _output_dtype(gemm), (x.epilogue for x in _distinct(gemm))
    is_integer, first_load = gemm.accumulator == "int32", sum(len(x.operands) for x in held)
    body = printing.body(last, dtype, ("x", "first"), first_load, is_integer)
    for x in held:
        own = printing.body(x, dtype, ["first"], 0, is_integer)
        body = f"    first = [&] {{\n{own}    }}();\n{body}"
    return _FUNCTION.format(body=body)


def _distinct(gemm: Gemm) -> tuple[Product, ...]:
    """Parallel products have one form, so the first stands for all."""
    return gemm.products if gemm.is_gated else gemm.products[:1]


def _output_dtype(gemm: Gemm) -> str:
    return next(product.output.dtype for product in gemm.products if product.output)


def access(operand: Operand) -> str:
    if not operand.varies_by_column:
        return "PerRow"
    return "Dense" if operand.varies_by_row else "PerColumn"


def _form(product: Product) -> object:
    epilogue = product.epilogue.with_operands(lambda operand: (operand.dtype, access(operand)))
    return product.output and product.output.dtype, epilogue
