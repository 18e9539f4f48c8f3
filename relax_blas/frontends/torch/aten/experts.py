"""Grouped matmuls, as matmuls in which each row names its expert."""

from typing import Any

from tvm import relax
from tvm.relax import op

from ....ir.queries import shape_of
from ....ir.shapes import same_shape
from ....ops.experts import of_routes, routed_product, routes_from_ends
from ...errors import ModelError
from .registry import Site, lowers


def _routed(site: Site, x: relax.Expr, weights: relax.Expr, routes: relax.Expr) -> relax.Expr:
    rows = site.reshape(x, [site.shape[0], 1, shape_of(x)[1]])
    return site.reshape(
        site.emit(routed_product(rows, site.transpose(weights), routes)), site.shape
    )


def _routes(site: Site, a: relax.Expr, b: relax.Expr, ends: relax.Expr | None) -> relax.Expr | None:
    """None for a batch of whole matrices."""
    ranks = a.ty.ndim, b.ty.ndim
    if ranks != ((3, 3) if ends is None else (2, 3)):
        raise ModelError("only the rows of the left operand can be grouped")
    return None if ends is None else site.emit(routes_from_ends(ends, site.shape[0]))


@lowers("_grouped_mm", "transformers.grouped_mm_fallback.default")
def _grouped(site: Site, a: Any, b: Any, ends: Any, bias: Any = None, _dtype: Any = None) -> Any:
    if bias is not None:
        raise ModelError("a bias is not supported")
    routes = _routes(site, a, b, ends)
    return site.matmul(a, b) if routes is None else _routed(site, a, b, routes)


@lowers("_scaled_grouped_mm")
def _scaled_grouped(
    site: Site, a: Any, b: Any, a_scale: Any, b_scale: Any, ends: Any, bias: Any, *rest: Any
) -> relax.Expr:
    if bias is not None or rest[0] is not None:
        raise ModelError("a bias and scale_result are not supported")
    routes, (experts, _, n) = _routes(site, a, b, ends), shape_of(b)
    if not same_shape(shape_of(a_scale) + shape_of(b_scale), [*site.shape[:-1], experts, n]):
        raise ModelError("the scales must be one for each row and one for each column")
    a, b = site.cast(a, "float32"), site.cast(b, "float32")
    if routes is None:
        product, columns = site.matmul(a, b), op.expand_dims(b_scale, 1)
    else:
        product, columns = _routed(site, a, b, routes), of_routes(b_scale, routes)
    return site.emit(product * op.expand_dims(a_scale, -1) * columns)
