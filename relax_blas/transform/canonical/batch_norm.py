"""Rewrites an inference `nn.batch_norm` as steps that fold into a weight or an epilogue."""

from tvm import relax

from ...ir.queries import compute_dtype, dtype_of, shape_of
from ..patterns import is_real
from ..rules import Rewrite
from .table import CANONICAL


@CANONICAL.on("nn.batch_norm")
def _spelled_out(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    (x, *parameters), attrs = call.args, call.attrs
    if attrs.training or not is_real(*call.args) or not (attrs.center and attrs.scale):
        return None
    axis, wide = int(attrs.axis) % x.ty.ndim, compute_dtype(dtype_of(x))
    shape = [shape_of(x)[axis], *[1] * (x.ty.ndim - 1 - axis)]
    gamma, beta, mean, variance = (
        rewrite.reshape(rewrite.cast(y, wide), shape) for y in parameters
    )
    factor = gamma / relax.op.sqrt(variance + relax.const(attrs.epsilon, wide))
    result = rewrite.emit((rewrite.upcast(x) - mean) * factor + beta)
    return relax.Tuple([rewrite.cast(result, dtype_of(x)), *parameters[2:]])
