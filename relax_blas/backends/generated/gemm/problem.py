"""The values for `gemm::Arguments` of src/kernels/gemm/problem.h, and their limits."""

from __future__ import annotations

from dataclasses import replace

from ....descriptions.dtypes import NIBBLES
from ....descriptions.gemm import Gemm, Product
from ....descriptions.operands import Operand
from ....descriptions.sizes import ONE, ZERO
from ..arguments import Fields, entry_source
from .epilogue import OUTPUTS

_LARGEST_SIZE = 2**31 - 1024


def fields(gemm: Gemm) -> Fields:
    return {
        "batch": gemm.batch,
        "m": gemm.m,
        "k": gemm.k,
        "a": gemm.a.operand,
        "a_scale": gemm.a.scale and gemm.a.scale.operand,
        "routes": gemm.routing and gemm.routing.routes,
        "repeats": gemm.routing.repeats if gemm.routing else 1,
        "products": [_product_fields(product) for product in gemm.products],
    }


def entry(gemm: Gemm, launch: str) -> str:
    """The kernel's entry, which calls `launch` with each `gemm::Problem`."""
    return entry_source("Arguments", f"ForEachProblem<{launch}>", fields(gemm))


def _product_fields(product: Product) -> Fields:
    b = product.b
    return {
        "n": product.n,
        "b": _in_bytes(b.operand) if b.dtype in NIBBLES else b.operand,
        "scale": b.scale and b.scale.operand,
        "zero": b.zero and b.zero.operand,
        "shift": b.shift and b.shift.operand,
        "output": product.output,
        "inputs": product.epilogue.operands,
    }


def _in_bytes(codes: Operand) -> Operand:
    """Kernels address 4-bit codes as bytes of two."""
    offset, *strides = (
        replace(size, factor=size.factor // 2) for size in (codes.offset, *codes.strides[:-1])
    )
    return replace(codes, offset=offset, strides=(*strides, ONE))


def check(gemm: Gemm) -> str | None:
    """What the kernels that share src/kernels/gemm/params.h all need."""
    a, b, output = gemm.a, gemm.products[0].b, gemm.products[-1].output
    assert output
    is_alike = gemm.is_fp8 or gemm.is_weight_only or b.dtype == a.dtype
    if gemm.accumulator != ("int32" if a.dtype == "int8" else "float32") or not is_alike:
        return f"it cannot multiply {a.dtype} by {b.dtype} in {gemm.accumulator}"
    if gemm.scaling and not (gemm.is_fp8 or gemm.is_weight_only):
        return "its block scales are for FP8 only"
    columns = [product.n for product in gemm.products]
    if ZERO in (gemm.k, *columns):
        return "it needs N and K that are not zero"
    if len(gemm.signature.written) > 1 and any(n.symbols for n in columns):
        return "outputs that share a launch need a constant N"
    if any(size.factor > _LARGEST_SIZE for size in (gemm.m, gemm.k, *columns)):
        return "its M, N and K must be below 2^31"
    return None if output.dtype in OUTPUTS else f"it cannot write {output.dtype}"
