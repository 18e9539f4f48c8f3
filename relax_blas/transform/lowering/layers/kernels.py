"""What the rules share: their table, and the kernel of a reduction along rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax

from .... import tir
from ....descriptions.dtypes import HALF
from ....descriptions.expressions import Expr
from ....ir.queries import compute_dtype, dtype_of, is_empty, op_name, shape_of
from ....ir.shapes import inverse_order
from ...patterns import is_real
from ...rules import Rewrite, Rules
from ..primitives.kernels import device_kind
from ..primitives.reductions import accumulator_dtype

LAYERS = Rules()


def has_rows(*tensors: relax.Expr) -> bool:
    return is_real(*tensors) and not is_empty(shape_of(tensors[0]))


def result_dtype(rewrite: Rewrite) -> str:
    """The dtype in which the call's result is used: its own, or that of the cast that follows."""
    user = rewrite.graph.consumer(rewrite.var)
    return dtype_of(user if op_name(user) == "astype" and dtype_of(user) in HALF else rewrite.var)


def row_kernel(
    rewrite: Rewrite, name: str, expression: Expr[Any], rank: int = 1, *, precise: bool = True
) -> relax.Expr:
    """The kernel of an expression over the last `rank` axes of its first operand."""
    x, kind = expression.operands[0], device_kind(rewrite)
    wide = compute_dtype(dtype_of(x))
    summed = accumulator_dtype(wide, math.prod(shape_of(x)[-rank:]), kind)
    scalars, shape = tir.Scalars(kind, precise), shape_of(x)
    call = tir.call_expression(
        rewrite.blocks, name, expression, shape, scalars, rank=rank, dtype=wide, sum_dtype=summed
    )
    return rewrite.blocks.emit(call)


def along_last_axes(
    rewrite: Rewrite, x: relax.Expr, axes: Sequence[int], apply: Callable[[relax.Expr], relax.Expr]
) -> relax.Expr:
    """Applies a function of rows to `axes`. A fusion inlines the permutes."""
    axes = [int(axis) % x.ty.ndim for axis in axes]
    order = [*(axis for axis in range(x.ty.ndim) if axis not in axes), *axes]
    result = apply(rewrite.permute(x, order))
    return rewrite.permute(result, inverse_order(order))
