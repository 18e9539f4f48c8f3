"""Softmax as one kernel that reads half precision as it is, and computes in float32."""

from tvm import relax

from ....descriptions.dtypes import HALF
from ....descriptions.expressions import load
from ....ir.queries import dtype_of, op_name
from ....matching.softmax_guard import guard_bindings
from ...patterns import before_upcast
from ...rules import Rewrite
from .kernels import LAYERS, along_last_axes, has_rows, result_dtype, row_kernel


def _lowered(rewrite: Rewrite, call: relax.Call, op: str) -> relax.Expr:
    def kernel(rows: relax.Expr) -> relax.Expr:
        expression = load(rows).then(op).then("store", operand=dtype_of(call))
        name, precise = op.removeprefix("safe_"), result_dtype(rewrite) not in HALF
        return row_kernel(rewrite, name, expression, precise=precise)

    return along_last_axes(rewrite, before_upcast(rewrite, call.args[0]), [call.attrs.axis], kernel)


@LAYERS.on("nn.softmax", "nn.log_softmax")
def lower_softmax(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    graph, var = rewrite.graph, rewrite.var
    if not has_rows(call.args[0]) or guard_bindings(graph, graph.consumer(var), var):
        return None
    return _lowered(rewrite, call, str(op_name(call)).removeprefix("nn."))


@LAYERS.on("where")
def _guarded_softmax(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    softmax = rewrite.graph.call(call.args[2], "nn.softmax")
    if softmax is None or not guard_bindings(rewrite.graph, call, call.args[2]):
        return None
    return _lowered(rewrite, softmax, "safe_softmax") if has_rows(softmax.args[0]) else None
