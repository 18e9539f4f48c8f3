"""Finds the int8 matmul where both operands are dequantized, as in an ONNX file's QDQ form."""

from typing import NamedTuple

from tvm import relax

from ...ir.integer_products import integer_product
from ...ir.queries import dtype_of, is_constant, shape_of
from ...ir.shapes import same_size
from ..patterns import is_known, keeps_shape, operand
from ..rules import Rewrite
from .table import CANONICAL

_BYTES = ("int8", "uint8")
# The largest K for which int32 accumulators cannot overflow.
_LONGEST = 1 << 15


class _Dequantized(NamedTuple):
    codes: relax.Expr
    zero: relax.Expr | None
    scale: relax.Expr


@CANONICAL.on("matmul")
def _quantized_matmul(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """The CPU backend is faster in float32, and a GPU's library needs K in fours."""
    if rewrite.target.kind.name == "llvm" or not is_known(call, *call.args):
        return None
    a, b = _dequantized(rewrite, call.args[0], -1), _dequantized(rewrite, call.args[1], -2)
    if a is None or b is None:
        return None
    k = shape_of(a.codes)[-1]
    if not isinstance(k, int) or k % 4 or k > _LONGEST:
        return None
    product = rewrite.cast(integer_product(rewrite, a.codes, b.codes, a.zero, b.zero), "float32")
    return rewrite.cast(rewrite.emit(product * a.scale * b.scale), dtype_of(call))


def _dequantized(rewrite: Rewrite, x: relax.Expr, axis: int) -> _Dequantized | None:
    """`(codes - zero) * scale` in float32, or its transpose, if neither varies along `axis`."""
    if x.ty.ndim == 2 and (swap := rewrite.graph.call(x, "permute_dims")) is not None:
        is_swap = swap.attrs.axes is None or int(swap.attrs.axes[0]) % 2 == 1
        if not is_swap or not (inner := _dequantized(rewrite, swap.args[0], -3 - axis)):
            return None
        codes, zero, scale = (y if y is None else _transposed(rewrite, y) for y in inner)
        return _Dequantized(codes, zero, scale)
    scaled = rewrite.graph.call(x, "multiply")
    if scaled is None or dtype_of(x) != "float32" or x.ty.ndim < 2:
        return None
    (values, scale), zero = scaled.args, None
    if (centred := rewrite.graph.call(values, "subtract")) is not None:
        values, given = centred.args
        if (zero := _whole_numbers(rewrite, given)) is None:
            return None
    codes = operand(rewrite, values, "astype")
    if codes is None or dtype_of(codes) not in _BYTES or not keeps_shape(x, codes):
        return None
    shapes = [shape_of(each) for each in (zero, scale) if each is not None]
    is_shared = all(len(shape) < -axis or same_size(shape[axis], 1) for shape in shapes)
    return _Dequantized(codes, zero, scale) if is_shared else None


def _transposed(rewrite: Rewrite, x: relax.Expr) -> relax.Expr:
    return rewrite.transpose(rewrite.reshape(x, [1, *shape_of(x)][-2:])) if x.ty.ndim else x


def _whole_numbers(rewrite: Rewrite, zero: relax.Expr) -> relax.Expr | None:
    """A zero point, if it is a cast of bytes."""
    inner = operand(rewrite, zero, "reshape")
    codes = operand(rewrite, zero if inner is None else inner, "astype")
    if codes is None or dtype_of(codes) not in _BYTES:
        return None
    if is_constant(codes):
        return relax.const(codes.value.numpy().reshape(shape_of(zero)), dtype_of(codes))
    return rewrite.reshape(codes, shape_of(zero))
