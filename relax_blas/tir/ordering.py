"""Floats as integer keys in the same order, with NaN above all.

TVM's cross-thread reductions take only its own reducers, whose maximum drops NaN and -inf. The
maximum of the keys keeps both.
"""

import math

import numpy as np

from ..descriptions.dtypes import itemsize
from .values import Value, bits_of, const, dtype_of, like, limit, reinterpret, select


def _bits(number: float, dtype: str) -> Value:
    integers = dtype.replace("float", "int")
    return const(np.array(number, dtype).view(integers).item(), integers)


def _flipped(bits: Value) -> Value:
    """Maps a float's bits to its key, and back."""
    sign = bits >> like(bits, 8 * itemsize(dtype_of(bits)) - 1)
    return bits ^ (sign & limit(dtype_of(bits), highest=True))


def key_of(x: Value) -> Value:
    bits = bits_of(x)
    top = limit(dtype_of(bits), highest=True)
    return select((bits & top) > _bits(math.inf, dtype_of(x)), top, _flipped(bits))


def lowest_key(dtype: str) -> Value:
    return _flipped(_bits(-math.inf, dtype))


def float_of(key: Value) -> Value:
    return reinterpret(_flipped(key), dtype_of(key).replace("int", "float"))
