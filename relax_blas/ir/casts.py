"""Casts to and from FP8 that, unlike TVM's own on llvm, are right."""

from tvm import relax

from ..descriptions.dtypes import E8M0, FP8
from . import fp8_codes
from .shapes import type_of


def decode_fp8(x: relax.Expr) -> relax.Expr:
    """An FP8 or float8_e8m0fnu tensor as float32."""
    dtype, _ = type_of(x, "x")
    if dtype not in (*FP8, E8M0):
        raise TypeError(f"expected an FP8 tensor, but got {dtype}")
    return fp8_codes.lookup(fp8_codes.reinterpret(x, "uint8"), dtype)


def encode_fp8(x: relax.Expr, dtype: str = "float8_e4m3fn") -> relax.Expr:
    """Rounds to the nearest FP8 value. Values out of range saturate, and NaN stays NaN."""
    if str(dtype) not in FP8:
        raise TypeError(f"dtype must be one of {', '.join(FP8)}, but is {dtype}")
    return fp8_codes.encode(as_float32(x, "x"), str(dtype))


def as_float32(x: relax.Expr, name: str) -> relax.Expr:
    dtype, _ = type_of(x, name)
    if dtype in (*FP8, E8M0):
        return decode_fp8(x)
    return x if dtype == "float32" else relax.op.astype(x, "float32")
