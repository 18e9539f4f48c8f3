"""Reductions and scans."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tvm import relax
from tvm.relax import op

from .... import tir
from ....ir.queries import compute_dtype, dtype_of, shape_of
from ....ir.reductions import extreme, summable
from ....ir.shapes import Dimension
from .registry import Site, lowers


def _axes(x: relax.Expr, axes: int | list[int] | None) -> list[int]:
    """To torch, an empty list of axes means all of them."""
    if axes is None or axes == [] or x.ty.ndim == 0:
        return list(range(x.ty.ndim))
    return sorted(axis % x.ty.ndim for axis in ([axes] if isinstance(axes, int) else axes))


def _count(x: relax.Expr, axes: list[int]) -> Dimension:
    return math.prod(shape_of(x)[axis] for axis in axes)


def _total(site: Site, x: relax.Expr, axes: list[int], keep: bool) -> relax.Expr:
    return site.emit(op.sum(summable(site, x, axes), axes, keep)) if axes else x


def _average(
    site: Site, x: relax.Expr, axes: list[int], keep: bool, count: Dimension
) -> relax.Expr:
    return site.emit(op.divide(_total(site, x, axes, keep), site.tensor(count, dtype_of(x))))


@lowers("sum.dim_IntList")
def _sum(site: Site, x: relax.Expr, axes: Any, keep: bool, _dtype: Any) -> relax.Expr:
    return _total(site, site.upcast(site.cast(x, site.dtype)), _axes(x, axes), keep)


@lowers("mean.dim")
def _mean(site: Site, x: relax.Expr, axes: Any, keep: bool, _dtype: Any) -> relax.Expr:
    axes = _axes(x, axes)
    return _average(site, site.cast(x, compute_dtype(site.dtype)), axes, keep, _count(x, axes))


lowers("mean")(lambda site, x, dtype: _mean(site, x, None, False, dtype))


@lowers("linalg_vector_norm")
def _norm(site: Site, x: relax.Expr, order: float, axes: Any, keep: bool, _dtype: Any) -> Any:
    dtype, axes = compute_dtype(site.dtype), _axes(x, axes)
    if order == 0:
        return _total(site, site.cast(site.cast(x, "bool"), dtype), axes, keep)
    sizes = site.emit(op.abs(site.cast(x, dtype)))
    if math.isinf(order):
        return _extreme(site, sizes, axes, order > 0)
    return site.power(_total(site, site.power(sizes, order, dtype), axes, keep), 1 / order, dtype)


@lowers("prod.dim_int")
def _product(site: Site, x: relax.Expr, axis: int | None, keep: bool, _dtype: Any) -> relax.Expr:
    x, axes = _comparable(site, site.cast(x, site.dtype)), _axes(x, axis)
    return site.emit(op.prod(x, axes, keep)) if axes else x


lowers("prod")(lambda site, x, dtype: _product(site, x, None, False, dtype))


@lowers("var_mean.correction")
def _variance_and_mean(site: Site, x: relax.Expr, axes: Any, correction: Any, keep: bool) -> Any:
    x, axes = site.upcast(x), _axes(x, axes)
    count = _count(x, axes)
    mean = _average(site, x, axes, True, count)
    squares = site.emit(op.square(op.subtract(x, mean)))
    freedom = count - (1 if correction is None else correction)
    freedom = max(freedom, 0) if isinstance(count, int) else tir.maximum(freedom, 0)
    return [_average(site, squares, axes, keep, freedom), site.reshape(mean, site.shape)]


lowers("var.correction")(lambda site, *arguments: _variance_and_mean(site, *arguments)[0])


@lowers("any", "any.dim", "any.dims")
def _any(site: Site, x: relax.Expr, axes: Any = None, keep: bool = False) -> relax.Expr:
    # Here alone, an empty list means no axis.
    axes = [] if axes == [] else _axes(x, axes)
    return site.cast(_total(site, site.cast(site.cast(x, "bool"), "int64"), axes, keep), "bool")


def _comparable(site: Site, x: relax.Expr) -> relax.Expr:
    return site.cast(x, "int32") if dtype_of(x) == "bool" else site.upcast(x)


def _extreme(site: Site, x: relax.Expr, axes: Any, largest: bool) -> relax.Expr:
    x, axes = _comparable(site, x), _axes(x, axes)
    return site.reshape(extreme(site, x, axes, largest), site.shape) if axes else x


def _register_extreme(name: str, locate: Callable[..., relax.Expr]) -> None:
    @lowers(f"a{name}", name)
    def _value(site: Site, x: relax.Expr, axes: Any = None, _keep: bool = False) -> relax.Expr:
        return _extreme(site, x, axes, name == "max")

    @lowers(f"arg{name}")
    def _position(site: Site, x: relax.Expr, axis: int | None, _keep: bool) -> relax.Expr:
        if axis is None or x.ty.ndim == 0:
            x, axis = site.reshape(x, [math.prod(shape_of(x))]), 0
        x = _comparable(site, x)
        return site.reshape(site.emit(locate(x, axis)), site.shape)

    lowers(f"{name}.dim")(lambda site, *args: [_value(site, *args), _position(site, *args)])


_register_extreme("max", op.argmax)
_register_extreme("min", op.argmin)


def _scan(function: Callable[..., relax.Expr], site: Site, x: Any, axis: int, _dtype: Any) -> Any:
    x = site.upcast(site.cast(x, site.dtype))
    return site.emit(function(x, axis % x.ty.ndim, dtype_of(x))) if x.ty.ndim else x


lowers("cumsum")(partial(_scan, op.cumsum))
lowers("cumprod")(partial(_scan, op.cumprod))
