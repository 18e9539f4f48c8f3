"""Softmax as one kernel that reads half precision as it is, and computes in float32."""

from tvm import relax

from ....descriptions.dtypes import HALF
from ....descriptions.expressions import load
from ....ops.expressions import dtype_of, op_name
from ...patterns import source_of_hidden_rows, uniform_value, unwidened
from ...rules import Rewrite
from .rows import along_last_axes, has_rows, result_dtype, row_kernel
from .table import LAYERS


def _lowered(rewrite: Rewrite, call: relax.Call, op: str) -> relax.Expr:
    def kernel(rows: relax.Expr) -> relax.Expr:
        expression = load(rows).then(op).then("store", operand=dtype_of(call))
        name, precise = op.removeprefix("safe_"), result_dtype(rewrite) not in HALF
        return row_kernel(rewrite, name, expression, precise=precise)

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
    return _lowered(rewrite, call, str(op_name(call)).removeprefix("nn."))


@LAYERS.on("where")
def _guarded_softmax(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    softmax = rewrite.graph.call(call.args[2], "nn.softmax")
    if softmax is None or not has_rows(softmax.args[0]) or not _guarded(rewrite, call, softmax):
        return None
    return _lowered(rewrite, softmax, "safe_softmax")
