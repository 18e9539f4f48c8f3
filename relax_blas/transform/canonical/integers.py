"""Brings products of 8-bit integers to the form that the target's backends take.

That of the importers, a matmul or a convolution of `codes - zero` in int32, is the CPU's. A GPU
has a plain int8 matmul, whose epilogue takes the zero points. Operands that are both
dequantized, as in an ONNX file's QDQ form, are multiplied as integers too.
"""

import math
from typing import Any, NamedTuple

from tvm import relax

from ...descriptions.dtypes import BYTES
from ...ir.convolution import convolved, logical_axes, read_window
from ...ir.integer_products import centered, int8_product
from ...ir.queries import dtype_of, is_constant, is_empty, shape_of
from ...ir.shapes import inverse_order, is_static, same_size
from ..patterns import is_known, keeps_shape, operand
from ..rules import Rewrite
from .table import CANONICAL

# The largest K for which int32 accumulators cannot overflow.
_LONGEST = 1 << 15
_CONVOLUTIONS = ("nn.conv1d", "nn.conv2d", "nn.conv3d")


class _Codes(NamedTuple):
    """`(codes - zero) * scale`"""

    codes: relax.Expr
    zero: relax.Expr | None
    scale: relax.Expr | None = None

    def varies_along(self, axis: int) -> bool:
        """`axis` counts from the end."""
        shapes = [shape_of(each) for each in (self.zero, self.scale) if each is not None]
        return any(len(shape) >= -axis and not same_size(shape[axis], 1) for shape in shapes)

    def varies_only_along(self, *axes: int) -> bool:
        rank = self.codes.ty.ndim
        return not any(self.varies_along(axis - rank) for axis in range(rank) if axis not in axes)


@CANONICAL.on("matmul")
def _quantized_matmul(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    if not is_known(call, *call.args) or min(x.ty.ndim for x in call.args) < 2:
        return None
    a, b = (_dequantized(rewrite, x) for x in call.args)
    if a is None or b is None or a.varies_along(-1) or b.varies_along(-2):
        return None
    k, is_cpu = shape_of(a.codes)[-1], rewrite.target.kind.name == "llvm"
    # A GPU's library needs K in fours.
    if not isinstance(k, int) or k > _LONGEST or (k % 4 and not is_cpu):
        return None
    if is_cpu:
        left, right = (centered(rewrite, x.codes, x.zero) for x in (a, b))
        product = rewrite.emit(relax.op.matmul(left, right, "int32"))
    else:
        product = int8_product(rewrite, a.codes, b.codes, a.zero, b.zero)
    scaled = rewrite.cast(product, "float32") * a.scale * b.scale
    return rewrite.cast(rewrite.emit(scaled), dtype_of(call))


@CANONICAL.on("matmul")
def _without_zero_points(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    if not (pair := _integers_on_gpu(rewrite, call)):
        return None
    a, b = pair
    is_plain = all(x.zero is None and dtype_of(x.codes) == "int8" for x in pair)
    is_plain &= not is_constant(b.codes)  # That is to be stored K-major.
    if is_plain or a.varies_along(-1) or b.varies_along(-min(2, b.codes.ty.ndim)):
        return None
    return int8_product(rewrite, a.codes, b.codes, a.zero, b.zero)


@CANONICAL.on(*_CONVOLUTIONS)
def _quantized_convolution(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """On a GPU it stays in floats, for which cuDNN needs no im2col."""
    if rewrite.target.kind.name != "llvm" or not is_known(call, *call.args):
        return None
    (x, weight), orders = (_dequantized(rewrite, each) for each in call.args), logical_axes(call)
    if x is None or weight is None or orders is None or not is_static(shape_of(weight.codes)):
        return None
    depth = math.prod(shape_of(weight.codes)[axis] for axis in orders[1][1:])
    if depth > _LONGEST or not (x.varies_only_along() and weight.varies_only_along(orders[1][0])):
        return None
    images, filters = (centered(rewrite, each.codes, each.zero) for each in (x, weight))
    product = rewrite.emit(convolved(call, images, filters, out_dtype="int32"))
    along = [1] * len(orders[2])
    along[orders[2][1]] = math.prod(shape_of(weight.scale))
    scaled = rewrite.cast(product, "float32") * _reshaped(rewrite, x.scale, [])
    scaled = scaled * _reshaped(rewrite, weight.scale, along)
    return rewrite.cast(rewrite.emit(scaled), dtype_of(call))


@CANONICAL.on(*_CONVOLUTIONS)
def _as_int8_matmul(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """One GEMM for each of several groups would be too small, so those stay a plain reduction."""
    if not (pair := _integers_on_gpu(rewrite, call)):
        return None
    (x, weight), orders, attrs = pair, logical_axes(call), call.attrs
    if orders is None or attrs.groups != 1 or is_empty([*shape_of(x.codes), *shape_of(call)]):
        return None
    if not (x.varies_only_along() and weight.varies_only_along(orders[1][0])):
        return None
    images, filters = map(rewrite.permute, (x.codes, weight.codes), orders)
    batch, features, *grid = (shape_of(call)[axis] for axis in orders[2])
    _, channels, *window = shape_of(filters)
    rank, depth = len(window), channels * math.prod(window)
    zero = relax.const(0, dtype_of(images)) if x.zero is None else _reshaped(rewrite, x.zero, [])

    def element(index: list[Any], images: Any, zero: Any) -> Any:
        at = [index[0], index[1 + rank], *index[1 : 1 + rank]]
        return read_window(images, at, index[2 + rank :], attrs, zero())

    windows = rewrite.compute("im2col", [batch, *grid, channels, *window], element, images, zero)
    rows = rewrite.reshape(windows, [batch, *grid, depth])
    columns = rewrite.transpose(rewrite.reshape(filters, [features, depth]))
    by_filter = weight.zero
    if by_filter is not None:
        by_filter = _reshaped(rewrite, by_filter, [math.prod(shape_of(by_filter))])
    product = int8_product(rewrite, rows, columns, zero, by_filter)
    first = [0, rank + 1, *range(1, rank + 1)]
    return rewrite.permute(product, [first[axis] for axis in inverse_order(orders[2])])


def _integers_on_gpu(rewrite: Rewrite, call: relax.Call) -> tuple[_Codes, _Codes] | None:
    """The operands of a product in int32."""
    if rewrite.target.kind.name == "llvm" or not is_known(call, *call.args):
        return None
    if any(dtype_of(x) != "int32" for x in (call, *call.args)):
        return None
    a, b = (_centered(rewrite, x) for x in call.args)
    return None if a is None or b is None else (a, b)


def _dequantized(rewrite: Rewrite, x: relax.Expr) -> _Codes | None:
    """`(codes - zero) * scale` in float32, or the transpose of such a matrix."""
    if x.ty.ndim == 2 and (swap := rewrite.graph.call(x, "permute_dims")) is not None:
        is_swap = swap.attrs.axes is None or int(swap.attrs.axes[0]) % 2 == 1
        if not is_swap or not (inner := _dequantized(rewrite, swap.args[0])):
            return None
        codes, zero, scale = (y if y is None else _transposed(rewrite, y) for y in inner)
        return _Codes(codes, zero, scale)
    scaled = rewrite.graph.call(x, "multiply")
    if scaled is None or dtype_of(x) != "float32" or not keeps_shape(x, scaled.args[0]):
        return None
    found = _centered(rewrite, scaled.args[0])
    return found and found._replace(scale=scaled.args[1])


def _centered(rewrite: Rewrite, x: relax.Expr) -> _Codes | None:
    """A cast of bytes, perhaps less a cast of their zero points."""
    values, zero = x, None
    if (difference := rewrite.graph.call(x, "subtract")) is not None:
        values, given = difference.args
        if (zero := _whole_numbers(rewrite, given)) is None:
            return None
    codes = operand(rewrite, values, "astype")
    if codes is None or dtype_of(codes) not in BYTES or not keeps_shape(x, codes):
        return None
    return _Codes(codes, zero) if zero is None or dtype_of(zero) == dtype_of(codes) else None


def _transposed(rewrite: Rewrite, x: relax.Expr) -> relax.Expr:
    return rewrite.transpose(rewrite.reshape(x, [1, *shape_of(x)][-2:])) if x.ty.ndim else x


def _whole_numbers(rewrite: Rewrite, zero: relax.Expr) -> relax.Expr | None:
    """A zero point, if it is a cast of bytes."""
    inner = operand(rewrite, zero, "reshape")
    codes = operand(rewrite, zero if inner is None else inner, "astype")
    is_bytes = codes is not None and dtype_of(codes) in BYTES
    return _reshaped(rewrite, codes, shape_of(zero)) if is_bytes else None


def _reshaped(rewrite: Rewrite, x: relax.Expr, shape: list[Any]) -> relax.Expr:
    """A constant stays one, so that its values can still be seen."""
    if is_constant(x):
        return relax.const(x.value.numpy().reshape(shape), dtype_of(x))
    return rewrite.reshape(x, shape)
