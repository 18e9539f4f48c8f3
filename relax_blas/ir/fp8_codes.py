"""FP8 casts as table lookups on the bits.

TVM's own FP8 casts are wrong on llvm; these are right on every target. The matcher knows their
form, so an offloaded graph never runs them.
"""

from functools import cache

import numpy as np
from tvm import relax

from ..descriptions.dtypes import largest

# A float32's sign, exponent and first five mantissa bits, with any later bit folded into the
# last of them, decide how it rounds to FP8.
_DROPPED_BITS = 18


def reinterpret(x: relax.Expr, dtype: str) -> relax.Expr:
    return relax.op.memory.view(x, dtype=dtype)


def lookup(codes: relax.Expr, dtype: str) -> relax.Expr:
    """The float32 values of uint8 `codes` of an 8-bit float type."""
    return relax.op.take(_values(dtype), relax.op.astype(codes, "int32"), axis=0, mode="clip")


def encode(x: relax.Expr, dtype: str) -> relax.Expr:
    """Rounds float32 `x` to nearest, saturating."""
    bits = reinterpret(x, "uint32")
    dropped = relax.op.bitwise_and(bits, relax.const(2**_DROPPED_BITS - 1, "uint32"))
    index = relax.op.bitwise_or(
        relax.op.right_shift(bits, relax.const(_DROPPED_BITS, "uint32")),
        relax.op.minimum(dropped, relax.const(1, "uint32")),
    )
    return reinterpret(
        relax.op.take(_codes(dtype), relax.op.astype(index, "int32"), axis=0, mode="clip"), dtype
    )


def saturate(x: np.ndarray, dtype: str) -> np.ndarray:
    """`encode` for numpy arrays."""
    with np.errstate(invalid="ignore"):
        return np.clip(x, -largest(dtype), largest(dtype)).astype(dtype)


@cache
def _values(dtype: str) -> relax.Expr:
    return relax.const(np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32))


@cache
def _codes(dtype: str) -> relax.Expr:
    bits = np.arange(2 ** (32 - _DROPPED_BITS), dtype=np.uint32) << _DROPPED_BITS
    return relax.const(saturate(bits.view("float32"), dtype).view(np.uint8))
