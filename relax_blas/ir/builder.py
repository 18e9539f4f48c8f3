"""Emits Relax for the importers and the passes, in the forms that the matcher absorbs."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from .. import tir
from ..descriptions.dtypes import HALF
from ..frontends.errors import ModelError
from .casts import decode_fp8, encode_fp8
from .queries import (
    as_index,
    compute_dtype,
    dtype_of,
    has_shape,
    is_empty,
    is_float,
    is_tensor,
    op_name,
    permutation,
    shape_of,
)
from .shapes import Dimension, reshaped, same_shape

ERROR_ATTRIBUTE = "relax_blas.error"


@contextlib.contextmanager
def closed_on_error(blocks: relax.BlockBuilder) -> Iterator[None]:
    """Clean up after a failure: a builder abandoned with a block open complains on stderr."""
    try:
        yield
    except Exception:
        with contextlib.suppress(tvm.error.InternalError):  # None was open yet.
            blocks._end_block()
        raise


class Builder:
    """A `BlockBuilder` that leaves out the casts, reshapes and permutes that do nothing."""

    def __init__(self, blocks: relax.BlockBuilder) -> None:
        self.blocks = blocks

    def emit(self, expr: relax.Expr) -> relax.Expr:
        result = self.blocks.emit(expr)
        if has_shape(result) and is_empty(shape_of(result)):
            return self.empty(shape_of(result), dtype_of(result))
        return result

    def empty(self, shape: Sequence[Dimension], dtype: str) -> relax.Expr:
        """Needs no kernel. TVM's CUDA kernel for an axis of size 0 writes out of bounds."""
        sizes = relax.ShapeExpr([as_index(size) for size in shape])
        return self.blocks.emit(relax.op.memory.view(relax.const(np.zeros(1, dtype), dtype), sizes))

    def cast(self, x: relax.Expr, dtype: str) -> relax.Expr:
        source = dtype_of(x)
        if source == dtype:
            return x
        if source.startswith("float8") or dtype.startswith("float8"):
            return self._cast_fp8(x, dtype)
        if dtype == "bool":
            x = self.upcast(x)
            return self.emit(relax.op.logical_not(relax.op.equal(x, relax.const(0, dtype_of(x)))))
        # CUDA's half types convert to and from float32, but not to every other type.
        if "float32" not in (source, dtype) and (source in HALF or dtype in HALF):
            x = self.emit(relax.op.astype(x, "float32"))
        return self.emit(relax.op.astype(x, dtype))

    def _cast_fp8(self, x: relax.Expr, dtype: str) -> relax.Expr:
        # TVM's own FP8 casts are wrong on llvm.
        if dtype_of(x).startswith("float8"):
            return self.cast(self.emit(decode_fp8(x)), dtype)
        return self.emit(encode_fp8(self.cast(x, "float32"), dtype))

    def upcast(self, x: relax.Expr) -> relax.Expr:
        return self.cast(x, compute_dtype(dtype_of(x)))

    def tensor(self, value: Any, dtype: str) -> relax.Expr:
        """A tensor, a Python number or a symbolic size, as a tensor of `dtype`."""
        if is_tensor(value):
            return self.cast(value, dtype)
        if isinstance(value, bool | int | float):
            # A number beyond the dtype's range wraps around, or becomes infinite.
            with np.errstate(over="ignore", invalid="ignore"):
                return relax.const(np.array(value).astype(dtype), dtype)
        return self.cast(self.compute("size", [], lambda _, size: size, value), dtype)

    def reshape(self, x: relax.Expr, shape: Sequence[Dimension]) -> relax.Expr:
        if same_shape(shape_of(x), shape):
            return x
        return self.emit(reshaped(x, shape))

    def with_shape(self, x: relax.Expr, shape: Sequence[Dimension]) -> relax.Expr:
        """`x` with its sizes spelled as in `shape`. Any that may differ are checked as it runs."""
        if same_shape(shape_of(x), shape):
            return x
        # TVM drops a check between two sizes that it knows by name, so the copy forgets its sizes.
        dtype, vdevice = dtype_of(x), x.ty.vdevice
        unknown = relax.TensorType(ndim=len(shape), dtype=dtype, vdevice=vdevice)
        same = self.blocks.emit(relax.op.call_pure_packed("vm.builtin.copy", x, ty_args=unknown))
        known = relax.TensorType([*map(as_index, shape)], dtype, vdevice)
        return self.blocks.match_cast(same, known)

    def permute(self, x: relax.Expr, axes: Sequence[int]) -> relax.Expr:
        order = [axis % len(axes) for axis in axes]
        source = self.blocks.lookup_binding(x) if isinstance(x, relax.Var) else None
        if source is not None and op_name(source) == "permute_dims":
            x, order = source.args[0], [permutation(source)[axis] for axis in order]
        return x if order == sorted(order) else self.emit(relax.op.permute_dims(x, order))

    def transpose(self, x: relax.Expr) -> relax.Expr:
        """Swap the last two axes."""
        return self.permute(x, [*range(x.ty.ndim - 2), -1, -2])

    def broadcast(self, x: relax.Expr, shape: Sequence[Dimension]) -> relax.Expr:
        if same_shape(shape_of(x), shape):
            return x
        return self.emit(relax.op.broadcast_to(x, [as_index(size) for size in shape]))

    def pad_to_multiple(self, x: relax.Expr, axis: int, multiple: int) -> relax.Expr:
        """With zeros at the end of a static axis."""
        widths = [0, 0] * x.ty.ndim
        widths[2 * axis + 1] = -shape_of(x)[axis] % multiple
        return self.emit(relax.op.nn.pad(x, widths)) if any(widths) else x

    def scale(self, x: relax.Expr, factor: Any) -> relax.Expr:
        if isinstance(factor, int | float) and factor == 1:
            return x
        return self.emit(relax.op.multiply(x, self.tensor(factor, dtype_of(x))))

    def precisely(self, function: Callable[..., relax.Expr], *operands: Any) -> relax.Expr:
        """Apply a function in float64, out of reach of the fast math that TVM turns on for CUDA.

        There the float32 sine of a large angle is coarse, and a power of a negative number is NaN.
        """
        return self.emit(function(*(self.tensor(x, "float64") for x in operands)))

    def tanh(self, x: relax.Expr, dtype: str) -> relax.Expr:
        """For a result of `dtype`: the GPU's fast tanh is good enough for half precision only."""
        if dtype in HALF:
            return self.emit(relax.op.tanh(self.cast(x, "float32")))
        return self.cast(self.precisely(relax.op.tanh, x), dtype)

    def gelu_tanh(self, x: relax.Expr, dtype: str) -> relax.Expr:
        if dtype != "float32":
            return self.emit(relax.op.nn.gelu_tanh(self.upcast(x)))
        cubic = self.emit(relax.op.add(x, self.scale(self.power(x, 3, dtype), 0.044715)))
        tanh = self.tanh(self.scale(cubic, math.sqrt(2 / math.pi)), dtype)
        return self.emit(relax.op.multiply(self.scale(x, 0.5), tanh + relax.const(1, dtype)))

    def power(self, base: Any, exponent: Any, dtype: str) -> relax.Expr:
        known = isinstance(exponent, int | float)
        if known and exponent in range(1, 9 if is_float(dtype) else 65):
            result = base = self.tensor(base, dtype)
            for _ in range(int(exponent) - 1):
                result = self.emit(relax.op.multiply(result, base))
            return result
        if known and exponent == 0:
            return self.broadcast(relax.const(1, dtype), shape_of(self.tensor(base, dtype)))
        if not is_float(dtype):
            raise ModelError("an integer can be raised only to a constant power from 0 to 64")
        operands = (self.cast(x, dtype) if is_tensor(x) else x for x in (base, exponent))
        return self.cast(self.precisely(relax.op.power, *operands), dtype)

    def matmul(
        self,
        a: relax.Expr,
        b: relax.Expr,
        addend: relax.Expr | None = None,
        alpha: float = 1,
        beta: float = 1,
    ) -> relax.Expr:
        """`alpha * a @ b + beta * addend`, left in float32 if the operands are half precision.

        TVM accumulates in a matmul's output dtype, so this is accurate even when it is declined.
        """
        dtype = compute_dtype(dtype_of(a))
        product = self.scale(self.emit(relax.op.matmul(a, b, out_dtype=dtype)), alpha)
        if is_empty(shape_of(a)):  # TVM's own kernel cannot take an empty operand.
            product = self.broadcast(relax.const(0, dtype), shape_of(product))
        return self.add_scaled(product, addend, beta)

    def add_scaled(self, x: relax.Expr, addend: relax.Expr | None, beta: float) -> relax.Expr:
        """`x + beta * addend`. With beta = 0 the addend is not read, and may hold NaN."""
        if addend is None or beta == 0:
            return x
        return self.emit(relax.op.add(x, self.scale(self.cast(addend, dtype_of(x)), beta)))

    def compute(
        self,
        name: str,
        shape: Sequence[Dimension],
        element: Callable[..., Any],
        *args: Any,
        error: str | None = None,
    ) -> relax.Expr:
        """The tensor whose element at `index`, a list, is `element(index, *args)`.

        Tensors and symbolic sizes must come through `args`, which renames them for the kernel.
        With an `error`, such as "IndexError: why", the element is an `if_then_else`, and the
        lowering pass has the kernel raise that error where its condition is false.
        """

        def kernel(shape: Sequence[Dimension], _carrier: Any, *args: Any) -> tir.Tensor:
            return tir.compute(name, shape, lambda *index: element(list(index), *args))

        sizes = [as_index(size) for size in shape]
        # TVM's fusion crashes on a symbol that is in no shape, so an empty tensor carries those.
        loose = _loose_symbols(sizes, args)
        carrier = self.empty([0, *loose], "int32") if loose else None
        attrs = {ERROR_ATTRIBUTE: error} if error else None
        return self.emit(tir.call(self.blocks, name, kernel, sizes, carrier, *args, attrs=attrs))

    def kernel(self, name: str, definition: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Emits `tir.call`, a kernel of several stages or with a reduction."""
        return self.blocks.emit(tir.call(self.blocks, name, definition, *args, **options))

    def launch(self, name: str, body: Callable[..., None], *args: Any, **options: Any) -> Any:
        """Emits `tir.call_scheduled`, a kernel with its own loops and threads."""
        return self.blocks.emit(tir.call_scheduled(self.blocks, name, body, *args, **options))


def _loose_symbols(shape: Sequence[Dimension], args: Sequence[Any]) -> list[tir.Variable]:
    """The symbols in a kernel's arguments that are in none of its tensors' shapes."""
    leaves = [x for each in args for x in (each if isinstance(each, list) else [each])]
    sizes = [*shape, *(size for x in leaves if is_tensor(x) for size in x.ty.shape.values)]
    used = tir.symbols_in(*leaves)
    bound = set(tir.symbols_in(*sizes) if used else ())
    return [var for var in used if var not in bound and dtype_of(var) == "int64"]
