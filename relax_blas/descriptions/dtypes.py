"""Facts about element types, which are named as TVM and numpy name them."""

from functools import cache

import ml_dtypes
import numpy as np

OCP_FP8 = ("float8_e4m3fn", "float8_e5m2")
FNUZ_FP8 = ("float8_e4m3fnuz", "float8_e5m2fnuz")
FP8 = OCP_FP8 + FNUZ_FP8
HALF = ("float16", "bfloat16")
FLOAT = (*HALF, "float32", "float64")
E8M0 = "float8_e8m0fnu"
E2M1 = "float4_e2m1fn"
# Two of these share a byte, the first in its low half.
NIBBLES = ("uint4", "int4", E2M1)
BYTES = ("int8", "uint8")
# The dtypes of weight-only quantized weights.
CODES = (*NIBBLES, *BYTES, *FP8)
READABLE = (*FLOAT, *FP8, E8M0, "int8")
# The names of dtypes in a backend's `Support`.
SHORT_NAMES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
    "int8": "int8",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float8_e4m3fnuz": "e4m3fnuz",
    "float8_e5m2fnuz": "e5m2fnuz",
}


@cache
def itemsize(dtype: str) -> int:
    return np.dtype(dtype).itemsize


def bits(dtype: str) -> int:
    return 4 if dtype in NIBBLES else 8 * itemsize(dtype)


def largest(dtype: str) -> float:
    return float(ml_dtypes.finfo(dtype).max)


def epsilon(dtype: str) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def is_exact_upcast(source: str, destination: str) -> bool:
    """Whether a cast is an upcast that keeps every value exactly."""
    if source == destination or (source, destination) == ("int8", "int32"):
        return True
    if source not in READABLE or destination not in FLOAT:
        return False
    return itemsize(source) < itemsize(destination) and (source, destination) != (E8M0, "float16")
