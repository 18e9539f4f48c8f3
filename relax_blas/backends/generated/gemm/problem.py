"""The values for `gemm::Arguments` of src/kernels/gemm/problem.h."""

from __future__ import annotations

from dataclasses import replace

from ....descriptions.dtypes import NIBBLES
from ....descriptions.gemm import Gemm, Product
from ....descriptions.operands import Operand
from ....descriptions.sizes import ONE
from ..arguments import Fields, entry_source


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
