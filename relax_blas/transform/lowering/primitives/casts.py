"""Casts: each one rounds or wraps as in torch."""

from typing import Any

import numpy as np
from tvm import relax

from ....descriptions.dtypes import E8M0, FLOAT, FP8, HALF, itemsize
from ....ir.queries import compute_dtype, dtype_of, is_integer
from ....tir import Scalars, intrinsic, like, select
from ...rules import Rewrite
from .kernels import device_kind, mapped, rule, scalars_for


@rule("astype")
def _fp8(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    (x,), dtype = call.args, dtype_of(call)
    if dtype == dtype_of(x) or (dtype_of(x) not in (*FP8, E8M0) and dtype not in FP8):
        return None
    if dtype in FP8:
        return rewrite.cast(x, dtype)
    wide = rewrite.cast(x, "float32")
    if dtype == "float32":
        return wide
    return _mended_cast(rewrite, call, wide) or rewrite.emit(relax.op.astype(wide, dtype))


@rule("astype")
def _cast(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    return _mended_cast(rewrite, call, call.args[0])


def _mended_cast(rewrite: Rewrite, call: relax.Call, x: relax.Expr) -> relax.Expr | None:
    source, dtype, scalars = dtype_of(x), dtype_of(call), scalars_for(rewrite)
    known = all(each in (*FLOAT, "bool") or is_integer(each) for each in (source, dtype))
    if source == dtype or not known or not _is_faulty(rewrite, call, x):
        return None

    def element(value: Any) -> Any:
        value = value.astype(compute_dtype(source))
        return _scalar_cast(scalars, value, compute_dtype(dtype)).astype(dtype)

    return mapped(rewrite, call, element, [x])


def _is_faulty(rewrite: Rewrite, call: relax.Call, x: relax.Expr) -> bool:
    source, dtype, kind = dtype_of(x), dtype_of(call), device_kind(rewrite)
    if source in FLOAT and (dtype == "bool" or (is_integer(dtype) and itemsize(dtype) < 4)):
        return True
    if kind == "llvm":
        return False
    if is_integer(source) and is_integer(dtype):
        # The simplifier assumes that the cast keeps the value.
        return not np.can_cast(source, dtype)
    if source in HALF or dtype in HALF:
        # CUDA's half types convert to and from float32, but not to every other type.
        return "float32" not in (source, dtype)
    return kind == "cuda" and {source, dtype} == {"float32", "float64"}


def _scalar_cast(scalars: Scalars, x: Any, dtype: str) -> Any:
    from_float = dtype_of(x) in FLOAT
    if from_float and dtype == "bool":
        return scalars.compare("not_equal", x, like(x, 0))
    if from_float and is_integer(dtype):
        # As in torch and numpy, a value that a narrow type cannot hold wraps around.
        if scalars.is_vectorized and dtype_of(x) == "float32" and itemsize(dtype) == 1:
            # AVX2 has no conversion to int64. A float32 beyond int32 is a multiple of 256.
            fits = scalars.compare("less", intrinsic("abs", x), like(x, 2**31))
            return scalars.cast(select(fits, x, 0).astype("int32"), dtype)
        return scalars.cast(x.astype("int64"), dtype)
    alike = from_float == (dtype in FLOAT) and "bool" not in (dtype_of(x), dtype)
    return scalars.cast(x, dtype) if alike else x.astype(dtype)
