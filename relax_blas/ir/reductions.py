"""Reductions that both the importers and the lowering pass emit, since TVM's own fail."""

from collections.abc import Sequence

from tvm import relax

from .. import tir
from .builder import Builder
from .queries import dtype_of, has_shape, is_empty, is_float, op_name, shape_of
from .shapes import Dimension, same_shape, same_size

# Marks the kernel of a maximum over the last axis, for the passes.
ROW_MAXIMUM = "relax_blas.row_maximum"
_MOST_PRODUCERS = 32
_NOT_FUSED = {"matmul", "sum", "mean", "max", "min", "variance", "take", "concat", "nn.softmax"}


def extreme(builder: Builder, x: relax.Expr, axes: Sequence[int], largest: bool) -> relax.Expr:
    """A maximum or minimum that keeps NaN and the infinities. It drops the sorted `axes`.

    `x` is not in half precision, for which TVM cannot write an infinity in CUDA.
    """
    dtype, name = dtype_of(x), "max" if largest else "min"
    if not is_float(dtype):
        return builder.emit(getattr(relax.op, name)(x, list(axes)))

    def kernel(x: tir.Tensor) -> tir.Tensor:
        return tir.reduce_axes(
            name, "maximum" if largest else "minimum", x, axes, lambda i, _: x(*i)
        )

    attrs = {ROW_MAXIMUM: True} if largest and list(axes) == [x.ty.ndim - 1] else None
    return builder.kernel(name, kernel, x, attrs=attrs)


def summable(builder: Builder, x: relax.Expr, axes: Sequence[int]) -> relax.Expr:
    """`x`, behind a view if a sum must not be fused with what computes it.

    TVM's GPU scheduler crashes on a sum that reads no tensor, as that of an `arange`, or reads one
    that is broadcast along the sum, as in `(y - mean) ** 2`.
    """
    seen: set[relax.Expr] = set()
    pending, reads_tensor = [x], False
    while pending and len(seen) < _MOST_PRODUCERS:
        if (value := pending.pop(0)) in seen:
            continue
        seen.add(value)
        call = builder.blocks.lookup_binding(value) if isinstance(value, relax.Var) else None
        if call is None or not _is_fused(call):
            reads_tensor = True
            continue
        shape = shape_of(value)
        summed = axes if same_shape(shape, shape_of(x)) else [len(shape) - 1]
        operands = _operands(call)
        broadcasts = len(operands) > 1 or op_name(call) == "broadcast_to"
        if broadcasts and any(_is_broadcast(shape_of(each), shape, summed) for each in operands):
            break
        pending += operands
    else:
        if reads_tensor or pending:
            return x
    return builder.blocks.emit(relax.op.memory.view(x, x.ty.shape))


def _is_broadcast(own: list[Dimension], shape: list[Dimension], axes: Sequence[int]) -> bool:
    own = [1] * (len(shape) - len(own)) + own
    return any(same_size(own[axis], 1) and not same_size(shape[axis], 1) for axis in axes)


def _operands(call: relax.Call) -> list[relax.Expr]:
    arguments = call.args[1].fields if op_name(call) == "call_tir" else call.args
    return [x for x in arguments if has_shape(x) and x.ty.ndim and not is_empty(shape_of(x))]


def _is_fused(call: relax.Expr) -> bool:
    name = op_name(call)
    if name is None or not has_shape(call):
        return False
    if name == "call_tir":
        return str(call.args[0].name_hint).startswith("tir_") or len(_operands(call)) < 2
    return not name.startswith(("call_", "memory.", "nn.conv")) and name not in _NOT_FUSED
