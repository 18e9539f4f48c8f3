"""Questions about a Relax expression that has been emitted, and so has its type."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax

from .. import tir
from ..descriptions.dtypes import HALF
from ..frontends.errors import ModelError
from .shapes import Dimension

# The attribute that names a composite: see `composites.py`.
COMPOSITE = "relax_blas.composite"


def op_name(expr: relax.Expr | None) -> str | None:
    """The operator of a call, without its "relax." prefix, or the composite of a tagged call."""
    if not isinstance(expr, relax.Call):
        return None
    if isinstance(expr.op, tvm.ir.Op):
        return expr.op.name.removeprefix("relax.")
    return str(expr.attrs[COMPOSITE]) if is_tagged(expr) else None


def is_tagged(expr: relax.Expr | None) -> bool:
    """Whether it is a call that has the attributes of the composite that it calls."""
    attrs = expr.attrs if isinstance(expr, relax.Call) else None
    return isinstance(attrs, tvm.ir.DictAttrs) and COMPOSITE in attrs


def permutation(call: relax.Call) -> list[int]:
    """The axes of a `permute_dims`, counted from the start."""
    rank = call.args[0].ty.ndim
    return [int(axis) % rank for axis in call.attrs.axes or range(rank)[::-1]]


def bindings_of(function: relax.Function) -> list[relax.Binding]:
    return [binding for block in function.body.blocks for binding in block.bindings]


def values_read(expr: relax.Expr) -> list[relax.Var]:
    """Its free variables, without the symbolic sizes."""
    return [var for var in relax.analysis.free_vars(expr) if not tvm.ir.is_prim_expr(var)]


def dtype_of(expr: relax.Expr) -> str:
    return str(getattr(expr.ty, "dtype", None))


def is_constant(expr: relax.Expr) -> bool:
    return isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.ty, relax.TensorType)


def shape_of(x: relax.Expr) -> list[Dimension]:
    """The sizes of a tensor, with the static ones as Python ints."""
    if not isinstance(x.ty.shape, relax.ShapeExpr):
        raise ModelError("the shape of a tensor is not known before it is computed")
    return list(map(tir.as_size, x.ty.shape.values))


def is_tensor(value: object) -> bool:
    return isinstance(value, relax.Expr) and isinstance(value.ty, relax.TensorType)


def has_shape(value: Any) -> bool:
    return is_tensor(value) and isinstance(value.ty.shape, relax.ShapeExpr)


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_integer(dtype: str) -> bool:
    return dtype.removeprefix("u") in ("int8", "int16", "int32", "int64")


def compute_dtype(dtype: str) -> str:
    """The dtype in which arithmetic on `dtype` is done."""
    return "float32" if dtype in HALF else dtype


def sum_dtype(dtype: str) -> str:
    """The dtype in which elements of `dtype` are added up."""
    return "int32" if dtype == "bool" else compute_dtype(dtype)


def is_empty(shape: Sequence[Dimension]) -> bool:
    return any(isinstance(size, int) and size == 0 for size in shape)


def as_index(size: Dimension) -> Any:
    return tir.const(size) if isinstance(size, int) else size
