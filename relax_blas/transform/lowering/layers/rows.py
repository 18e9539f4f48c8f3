"""What the kernels that work on one row at a time share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax

from .... import tir
from ....descriptions.dtypes import HALF
from ....ops.expressions import dtype_of, is_empty, op_name, shape_of, widened
from ....ops.shapes import inverse_order, is_single
from ...patterns import is_real
from ...rules import Rewrite

# A GPU spreads a row over 256 threads, so up to this length no thread adds more than 256 terms.
_LONG_ROW = 2**16


def has_rows(*tensors: relax.Expr) -> bool:
    return is_real(*tensors) and not is_empty(shape_of(tensors[0]))


def result_dtype(rewrite: Rewrite) -> str:
    """The dtype in which the call's result is used: its own, or that of the cast that follows."""
    user = rewrite.graph.consumer(rewrite.var)
    narrowed = user is not None and op_name(user) == "astype" and dtype_of(user) in HALF
    return dtype_of(user if user is not None and narrowed else rewrite.var)


def sum_dtype(rewrite: Rewrite, x: relax.Expr, rank: int) -> str:
    """The dtype in which to add up the last `rank` axes. A CPU does so one term after another."""
    count = math.prod(shape_of(x)[-rank:])
    short = count <= _LONG_ROW if isinstance(count, int) else rank == 1
    return widened(dtype_of(x)) if short and rewrite.target.kind.name != "llvm" else "float64"


def reduce_rows(
    name: str, reducer: str, x: tir.Tensor, rank: int, term: Callable[..., Any]
) -> tir.Tensor:
    """Reduces `term(row, column)` over the last `rank` axes of `x`."""
    if is_single(x.shape[-rank:]):  # On CUDA, TVM runs what follows such a reduction twice.
        return tir.compute(name, x.shape[:-rank], lambda *row: term(row, [0] * rank))
    axes = range(len(x.shape))[-rank:]
    return tir.reduce_axes(name, reducer, x, axes, lambda index, row: term(row, index[-rank:]))


def along_last_axes(
    rewrite: Rewrite, x: relax.Expr, axes: Sequence[int], apply: Callable[[relax.Expr], relax.Expr]
) -> relax.Expr:
    """Applies a function of rows to `axes`. TVM's GPU scheduler wants the reduced axes last."""
    axes = [int(axis) % x.ty.ndim for axis in axes]
    order = [*(axis for axis in range(x.ty.ndim) if axis not in axes), *axes]
    result = apply(rewrite.permute(x, order))
    return rewrite.permute(result, inverse_order(order))
