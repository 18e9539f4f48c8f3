"""The matmuls that the expansions emit."""

from tvm import relax

from ...ir.queries import compute_dtype, dtype_of, is_empty, shape_of
from ..rules import Rewrite


def product(
    rewrite: Rewrite, a: relax.Expr, b: relax.Expr, part: str, dtype: str | None = None
) -> relax.Expr:
    """`a @ b`, in float32 for half precision. Reports name it after the call and `part`."""
    if is_empty([*shape_of(a), *shape_of(b)]) and dtype in (None, compute_dtype(dtype_of(a))):
        return rewrite.matmul(a, b)
    call = relax.op.matmul(a, b, out_dtype=dtype or compute_dtype(dtype_of(a)))
    return rewrite.blocks.emit(call, f"{rewrite.var.name}_{part}")
