"""Matmuls and convolutions that stay with TVM. It would sum them in a narrow result's dtype."""

from typing import Any

from tvm import relax

from .... import tir
from ....descriptions.dtypes import HALF
from ....ir.convolution import CONVOLUTIONS, convolved
from ....ir.queries import compute_dtype, dtype_of, permutation, shape_of
from ....ir.shapes import same_size
from ...patterns import is_real
from ...rules import Rewrite
from .kernels import LAYERS


@LAYERS.on("matmul")
def _routed_matmul(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """TVM would first copy a whole weight for each row."""
    a, b = call.args
    swap = rewrite.graph.call(b, "permute_dims")
    take = rewrite.graph.call(b if swap is None else swap.args[0], "take")
    if take is None or take.attrs.mode != "wrap" or take.attrs.axis != 0:
        return None
    weights, routes = take.args
    if not is_real(a, weights, call) or [x.ty.ndim for x in (a, weights, routes)] != [3, 3, 1]:
        return None
    if swap is not None and permutation(swap) != [0, 2, 1]:
        return None
    if not same_size(shape_of(a)[0], shape_of(routes)[0]):
        return None
    wide = compute_dtype(dtype_of(call))

    def kernel(a: tir.Tensor, weights: tir.Tensor, routes: tir.Tensor) -> tir.Tensor:
        def element(row: Any, i: Any, j: Any) -> Any:
            def term(k: Any) -> Any:
                expert = routes(row).astype("int64") % weights.shape[0]
                weight = weights(expert, k, j) if swap is None else weights(expert, j, k)
                return a(row, i, k).astype(wide) * weight.astype(wide)

            return tir.reduce("sum", [a.shape[2]], term)

        columns = weights.shape[2 if swap is None else 1]
        return tir.compute("routed", [*a.shape[:2], columns], element)

    product = rewrite.kernel("routed", kernel, a, weights, routes)
    return rewrite.cast(product, dtype_of(call))


@LAYERS.on("matmul")
def _matmul(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    if dtype_of(call) not in HALF:
        return None
    return rewrite.cast(rewrite.emit(relax.op.matmul(*call.args, "float32")), dtype_of(call))


@LAYERS.on(*CONVOLUTIONS)
def _convolution(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    if dtype_of(call) not in HALF:
        return None
    wide = convolved(call, *map(rewrite.upcast, call.args), out_dtype="float32")
    return rewrite.cast(rewrite.emit(wide), dtype_of(call))
