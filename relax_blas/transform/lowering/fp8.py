"""Arithmetic on FP8 that no backend took, computed in float32 between our own casts.

On the CPU and before sm_89, TVM's emulation misreads zeros, subnormals and NaN. On any target it
would sum in FP8. An operator that only moves its elements needs no rule.
"""

from collections.abc import Callable

from tvm import relax

from ...descriptions.dtypes import FP8
from ...ir.convolution import CONVOLUTIONS, convolved
from ...ir.queries import dtype_of, has_shape, is_tensor
from ..rules import Rewrite, Rules

FP8_ARITHMETIC = Rules()


def _register(operators: list[str], rule: Callable[..., relax.Expr]) -> None:
    """`rule` also gets the call's operands, in float32."""

    @FP8_ARITHMETIC.on(*operators)
    def if_fp8(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
        tensors = [x for x in (call, *call.args) if is_tensor(x)]
        if not any(dtype_of(x) in FP8 for x in tensors) or not all(map(has_shape, tensors)):
            return None
        operands = [rewrite.cast(x, "float32") if is_tensor(x) else x for x in call.args]
        return rewrite.cast(rewrite.emit(rule(rewrite, call, *operands)), dtype_of(call))


def _same_operator(_: Rewrite, call: relax.Call, *operands: relax.Expr) -> relax.Expr:
    return relax.Call(call.op, operands, call.attrs)


def _quantization(
    rewrite: Rewrite, call: relax.Call, x: relax.Expr, scale: relax.Expr, zero: relax.Expr
) -> relax.Expr:
    """The scale and the zero point have one element, or one for each index of the axis."""
    if x.ty.ndim:
        shape = [-1] + [1] * (x.ty.ndim - 1 - call.attrs.axis % x.ty.ndim)
        scale, zero = (rewrite.emit(relax.op.reshape(each, shape)) for each in (scale, zero))
    if dtype_of(call.args[0]) in FP8:
        return relax.op.multiply(rewrite.emit(relax.op.subtract(x, zero)), scale)
    return relax.op.add(rewrite.emit(relax.op.divide(x, scale)), zero)


_register(
    [*vars(relax.op.unary), *vars(relax.op.binary), *vars(relax.op.statistical)], _same_operator
)
_register(["argmax", "argmin", "nn.relu", "nn.gelu", "nn.silu", "nn.softmax"], _same_operator)
_register(["matmul"], lambda _, _call, a, b: relax.op.matmul(a, b))
_register([*CONVOLUTIONS], lambda _, call, x, w: convolved(call, x, w, out_dtype="float32"))
_register(["quantize", "dequantize"], _quantization)
