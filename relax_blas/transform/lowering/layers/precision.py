"""Shortens the forms that the importers spell out so as to be right under stock TVM too."""

from tvm import relax

from .... import tir
from ....descriptions.dtypes import HALF, OCP_FP8
from ....host import arch
from ....ir import formulas, fp8_codes
from ....ir.queries import dtype_of, has_shape, shape_of
from ....tir.scalars import FROM_LIBM
from ...rules import Rewrite
from ..primitives.kernels import device_kind, scalar_value, scalars_for
from .kernels import LAYERS

_NARROW = (*HALF, "float32")


@LAYERS.on("astype")
def _in_float32(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """Functions in float64, out of reach of fast math. Ours are precise in float32, and faster."""
    inner = rewrite.graph.call(call.args[0], "sin", "cos", "tanh", "power", *FROM_LIBM)
    if inner is None or dtype_of(inner) != "float64" or dtype_of(call) not in _NARROW:
        return None
    operands = []
    for x in inner.args:
        upcast, number = rewrite.graph.call(x, "astype"), scalar_value(rewrite, x)
        is_upcast = upcast is not None and dtype_of(x := upcast.args[0]) in _NARROW
        if number is None and not is_upcast:
            return None
        operands.append(rewrite.tensor(x if is_upcast else number, "float32"))
    return rewrite.cast(rewrite.emit(relax.Call(inner.op, operands)), dtype_of(call))


@LAYERS.on("astype")
def _log1p(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    if dtype_of(call) != "float32" or dtype_of(call.args[0]) != "float64" or not has_shape(call):
        return None
    hole = relax.Var("x", call.args[0].ty)
    found = rewrite.graph.unify(call.args[0], formulas.log1p(hole), hole)
    upcast = rewrite.graph.call(found[0], "astype") if found else None
    if upcast is None or dtype_of(upcast.args[0]) != "float32":
        return None
    function = scalars_for(rewrite).function
    return rewrite.compute(
        "log1p", shape_of(call), lambda i, x: function("log1p", x(*i)), upcast.args[0]
    )


@LAYERS.on("memory.view")
def _fp8_codes(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """From sm_89 on, one instruction does the work of the table."""
    dtype, target = dtype_of(call), rewrite.target
    if dtype not in OCP_FP8 or not has_shape(call) or device_kind(rewrite) != "cuda":
        return None
    hole = relax.Var("x", relax.TensorType(call.ty.shape, "float32"))
    found = rewrite.graph.unify(call.args[0], fp8_codes.encode(hole, dtype).args[0], hole)
    if not found or arch.parse(str(target.attrs["arch"]))[0] < 89:
        return None
    codes = rewrite.compute(
        "quantize", shape_of(call), lambda i, x: tir.to_fp8(x(*i), dtype), found[0]
    )
    return fp8_codes.reinterpret(codes, dtype)
