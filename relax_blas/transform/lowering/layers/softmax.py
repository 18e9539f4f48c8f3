"""Softmax as one kernel that reads half precision as it is, and computes in float32."""

from collections.abc import Callable
from typing import Any

from tvm import relax

from .... import tir
from ....descriptions.dtypes import HALF
from ....ops.expressions import dtype_of, op_name, widened
from ....tir import Scalars, like
from ...patterns import source_of_hidden_rows, uniform_value, unwidened
from ...rules import Rewrite
from .rows import along_last_axes, has_rows, reduce_rows, result_dtype, sum_dtype
from .table import LAYERS


def _log1p(scalars: Scalars, x: Any) -> Any:
    """It runs for each element, and on CUDA the library's would be float64's."""
    if dtype_of(x) == "float64":
        return scalars.function("log1p", x)
    series = like(x, 0)
    for n in range(7, 0, -1):
        series = x * (like(x, 1 / n) - series)
    return tir.select(
        tir.intrinsic("abs", x) < like(x, 1 / 8), series, scalars.function("log", x + like(x, 1))
    )


def _softmax_kernel(
    rewrite: Rewrite,
    x: relax.Expr,
    dtype: str,
    *,
    used_as: str | None = None,
    log: bool = False,
    zero_masked_rows: bool = False,
) -> relax.Expr:
    """Softmax over the last axis.

    `used_as` is the dtype that the result will be rounded to, if that is not `dtype`.
    """
    wide, summed = widened(dtype_of(x)), sum_dtype(rewrite, x, 1)
    zero = tir.const(0, wide)
    scalars = Scalars(rewrite.target.kind.name, precise=(used_as or dtype) not in HALF)
    name = "log_softmax" if log else "softmax"

    def kernel(x: tir.Tensor) -> tir.Tensor:
        scores = tir.compute("scores", x.shape, lambda *index: x(*index).astype(wide))
        # The maximum starts from the lowest finite number, so a row of -inf sums to 0, not NaN.
        row_max = reduce_rows("row_max", "max", x, 1, lambda row, k: scores(*row, *k))
        powers = tir.compute(
            "powers", x.shape, lambda *i: scalars.function("exp", scores(*i) - row_max(*i[:-1]))
        )

        def total_of(name: str, term: Callable[..., Any]) -> tir.Tensor:
            return reduce_rows(name, "sum", x, 1, lambda row, k: term(*row, *k).astype(summed))

        if log:
            # The maxima are summed apart: each adds exp(0) = 1, which would swallow small terms.
            def is_max(*index: Any) -> Any:
                return tir.equal(scores(*index), row_max(*index[:-1]))

            ties = total_of("ties", lambda *i: tir.select(is_max(*i), powers(*i), zero))
            rest = total_of("rest", lambda *i: tir.select(is_max(*i), zero, powers(*i)))

            def logarithm(*index: Any) -> Any:
                row = index[:-1]
                # The opaque product keeps TVM from reordering this as (ties + rest) - 1.
                excess = scalars.multiply(ties(*row).astype(wide) - 1, like(zero, 1))
                log_total = _log1p(scalars, excess + rest(*row).astype(wide))
                return scalars.subtract(scores(*index) - row_max(*row), log_total).astype(dtype)

            return tir.compute(name, x.shape, logarithm)

        row_sum = total_of("row_sum", powers)

        def element(*index: Any) -> Any:
            divisor = row_sum(*index[:-1]).astype(wide)
            value = scalars.divide(powers(*index), divisor)
            if zero_masked_rows:
                value = tir.select(tir.equal(divisor, zero), zero, value)
            return value.astype(dtype)

        return tir.compute(name, x.shape, element)

    return rewrite.kernel(name, kernel, x)


def _lowered(rewrite: Rewrite, call: relax.Call, zero_masked_rows: bool) -> relax.Expr:
    def kernel(rows: relax.Expr) -> relax.Expr:
        return _softmax_kernel(
            rewrite,
            rows,
            dtype_of(call),
            used_as=result_dtype(rewrite),
            log=op_name(call) == "nn.log_softmax",
            zero_masked_rows=zero_masked_rows,
        )

    return along_last_axes(rewrite, unwidened(rewrite, call.args[0]), [call.attrs.axis], kernel)


def _guarded(rewrite: Rewrite, guard: relax.Expr | None, softmax: relax.Call) -> bool:
    """Whether `guard` puts zeros in the rows of the softmax that are -inf throughout."""
    if guard is None or op_name(guard) != "where" or op_name(softmax) != "nn.softmax":
        return False
    (x,), rows = softmax.args, source_of_hidden_rows(rewrite, guard.args[0])
    if rows is None or not rows[0].same_as(x) or rows[1] != softmax.attrs.axis % x.ty.ndim:
        return False
    return guard.args[1].ty.ndim == 0 and uniform_value(rewrite, guard.args[1]) == 0


@LAYERS.on("nn.softmax", "nn.log_softmax")
def lower_softmax(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    if not has_rows(call.args[0]) or _guarded(rewrite, rewrite.graph.consumer(rewrite.var), call):
        return None
    return _lowered(rewrite, call, zero_masked_rows=False)


@LAYERS.on("where")
def _guarded_softmax(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    softmax = rewrite.graph.call(call.args[2], "nn.softmax")
    if softmax is None or not has_rows(softmax.args[0]) or not _guarded(rewrite, call, softmax):
        return None
    return _lowered(rewrite, softmax, zero_masked_rows=True)
