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


def _register(operators: list[str], rule: Callable[[Rewrite, relax.Call], relax.Expr]) -> None:
    @FP8_ARITHMETIC.on(*operators)
    def if_fp8(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
        tensors = [x for x in (call, *call.args) if is_tensor(x)]
        if not any(dtype_of(x) in FP8 for x in tensors) or not all(map(has_shape, tensors)):
            return None
        return rewrite.cast(rewrite.emit(rule(rewrite, call)), dtype_of(call))


def _same_operator(rewrite: Rewrite, call: relax.Call) -> relax.Expr:
    operands = [rewrite.cast(x, "float32") if is_tensor(x) else x for x in call.args]
    return relax.Call(call.op, operands, call.attrs)


def _matmul(rewrite: Rewrite, call: relax.Call) -> relax.Expr:
    return relax.op.matmul(*(rewrite.cast(x, "float32") for x in call.args))


def _convolution(rewrite: Rewrite, call: relax.Call) -> relax.Expr:
    return convolved(call, *(rewrite.cast(x, "float32") for x in call.args), out_dtype="float32")


def _quantization(rewrite: Rewrite, call: relax.Call) -> relax.Expr:
    """The scale and the zero point have one element, or one for each index of the axis."""
    x, scale, zero = (rewrite.cast(each, "float32") for each in call.args)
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
_register(["matmul"], _matmul)
_register([*CONVOLUTIONS], _convolution)
_register(["quantize", "dequantize"], _quantization)
