"""TVM's CUDA codegen writes a float64 literal with 15 decimals, so that 1e-20 becomes 0."""

import math
import struct

import tvm_ffi
from tvm import tirx

from .kernels import Kernel
from .values import Value, const, dtype_of, reinterpret


def with_exact_doubles(kernel: Kernel) -> Kernel:
    """The kernel with each literal that would change given by its bits instead."""

    def exact(literal: tirx.FloatImm) -> Value:
        x = literal.value
        if dtype_of(literal) != "float64" or math.isnan(x) or float(f"{x:.15f}") == x:
            return literal
        return reinterpret(const(*struct.unpack("q", struct.pack("d", x))), "float64")

    return kernel.with_body(tvm_ffi.structural_map(kernel.body, (tirx.FloatImm, exact)))
