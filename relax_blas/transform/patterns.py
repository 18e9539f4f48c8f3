"""Questions that rules ask about how a value was computed."""

from collections.abc import Iterator

from tvm import relax

from ..descriptions.dtypes import HALF
from ..ir.convolution import logical_axes
from ..ir.queries import compute_dtype, dtype_of, has_shape, shape_of
from ..ir.reductions import ROW_MAXIMUM
from ..ir.shapes import same_shape, same_size
from .rules import Rewrite


def is_known(*tensors: relax.Expr) -> bool:
    """Whether each has a known shape and dtype."""
    return all(has_shape(x) and dtype_of(x) != "None" for x in tensors)


def is_real(*tensors: relax.Expr) -> bool:
    """Whether each has a known shape and a float dtype of 16 bits or more."""
    return is_known(*tensors) and all(
        compute_dtype(dtype_of(x)) in ("float32", "float64") for x in tensors
    )


def operand(rewrite: Rewrite, x: relax.Expr | None, *operators: str) -> relax.Expr | None:
    """The first argument of the call that computes `x`, if it is to one of these operators."""
    call = rewrite.graph.call(x, *operators)
    return None if call is None else call.args[0]


def uniform_value(rewrite: Rewrite, x: relax.Expr) -> float | None:
    """The value that all elements have, as a float."""
    found = rewrite.graph.uniform(x)
    return float(found[0]) if found else None


def before_upcast(rewrite: Rewrite, x: relax.Expr) -> relax.Expr:
    """The half-precision tensor that `x` is the float32 copy of, or else `x`."""
    source = operand(rewrite, x, "astype")
    is_upcast = source is not None and dtype_of(x) == "float32" and dtype_of(source) in HALF
    return source if is_upcast else x


def all_before_upcast(rewrite: Rewrite, *tensors: relax.Expr) -> list[relax.Expr]:
    """The sources of tensors that are all upcast from one dtype, or else the tensors."""
    sources = [before_upcast(rewrite, x) for x in tensors]
    return sources if len({dtype_of(x) for x in sources}) == 1 else list(tensors)


def either_order(call: relax.Call | None) -> Iterator[tuple[relax.Expr, relax.Expr]]:
    if call is not None:
        yield call.args[0], call.args[1]
        yield call.args[1], call.args[0]


def keeps_shape(result: relax.Expr, x: relax.Expr) -> bool:
    return has_shape(result) and has_shape(x) and same_shape(shape_of(result), shape_of(x))


def by_filter(step: relax.Call, conv: relax.Call) -> relax.Expr | None:
    """The operand of a step that has one value for each of the convolution's filters."""
    axis = (logical_axes(conv) or [])[2][1]
    wanted = [size if each == axis else 1 for each, size in enumerate(shape_of(conv))]
    vector = step.args[keeps_shape(step, step.args[0])]
    shape = [*[1] * (len(wanted) - vector.ty.ndim), *shape_of(vector)]
    return vector if len(shape) == len(wanted) and all(map(same_size, shape, wanted)) else None


def reduced_axes(call: relax.Call) -> list[int]:
    rank, axes = call.args[0].ty.ndim, call.attrs.axis
    axes = range(rank) if axes is None else [axes] if isinstance(axes, int) else axes
    return sorted(int(axis) % rank for axis in axes)


def source_of_row_maxima(rewrite: Rewrite, top: relax.Expr) -> relax.Expr | None:
    """The tensor, before any widening, if `top` holds the maximum of each of its rows."""
    inner = operand(rewrite, top, "astype")
    if inner is not None:
        x = source_of_row_maxima(rewrite, inner)
        return (
            x
            if x is not None and dtype_of(top) in (dtype_of(x), compute_dtype(dtype_of(x)))
            else None
        )
    x, reduction = None, rewrite.graph.call(top, "max")
    kernel = rewrite.graph.call(operand(rewrite, top, "reshape"), "call_tir")
    if reduction is not None and reduced_axes(reduction) == [top.ty.ndim - 1]:
        x = reduction.args[0]
    elif kernel is not None and ROW_MAXIMUM in rewrite.blocks.get()[kernel.args[0]].attrs:
        x = kernel.args[1].fields[0]
    if x is None or not is_real(x, top) or not same_shape(shape_of(top), [*shape_of(x)[:-1], 1]):
        return None
    return before_upcast(rewrite, x)
