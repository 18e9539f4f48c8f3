"""Makes large fills part of the fusions."""

import math

from tvm import relax

from .... import tir
from ....descriptions.dtypes import FP8
from ....ir.queries import compute_dtype, dtype_of, has_shape, op_name, shape_of
from ...rules import Rewrite
from ..primitives.kernels import scalar_value
from .kernels import LAYERS

_LARGEST_CONSTANT = 1 << 20


@LAYERS.on("broadcast_to", "full")
def _large_fill(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """TVM would fold it into a constant, which the library stores and every call reads."""
    value, dtype = scalar_value(rewrite, call.args[op_name(call) == "full"]), dtype_of(call)
    if value is None or not has_shape(call) or dtype in FP8:
        return None
    if not isinstance(count := math.prod(shape_of(call)), int) or count <= _LARGEST_CONSTANT:
        return None
    number = tir.const(value, compute_dtype(dtype))
    return rewrite.cast(rewrite.compute("full", shape_of(call), lambda _: number), dtype)
