"""Matrix products, FP8 ones included."""

import math
from functools import reduce
from typing import Any

import torch
from tvm import relax

from .... import ops
from ....descriptions.dtypes import E8M0
from ....ir.queries import dtype_of, is_float, shape_of
from ....ir.shapes import is_single, is_static
from ...errors import ModelError
from .registry import LOWERINGS, Site, lowers


@lowers("mm", "bmm", "matmul", "mm.dtype", "bmm.dtype")
def _matmul(site: Site, a: relax.Expr, b: relax.Expr, _out_dtype: Any = None) -> relax.Expr:
    if dtype_of(a).startswith("float8"):
        a, b = site.cast(a, "float32"), site.cast(b, "float32")
    return site.matmul(a, b)


@lowers("_int_mm")
def _integer_matmul(site: Site, a: relax.Expr, b: relax.Expr) -> relax.Expr:
    return site.emit(relax.op.matmul(a, b, "int32"))


def _with_out_dtype(site: Site, operator: Any, _dtype: Any, *operands: relax.Expr) -> relax.Expr:
    """`torch.ops.higher_order.out_dtype`, with which torchao multiplies int8 on a GPU."""
    if str(operator) != "aten.mm.default":
        raise ModelError(f"out_dtype of {operator} is not supported")
    names = (site.dtype, *map(dtype_of, operands))
    if names == ("int32", "int8", "int8"):
        return _integer_matmul(site, *operands)
    wide = reduce(torch.promote_types, (getattr(torch, name) for name in names))
    a, b = (site.cast(x, str(wide).removeprefix("torch.")) for x in operands)
    return site.cast(site.emit(relax.op.matmul(a, b)), site.dtype)


LOWERINGS["out_dtype"] = _with_out_dtype


@lowers("linear")
def _linear(site: Site, x: relax.Expr, weight: relax.Expr, bias: relax.Expr | None) -> relax.Expr:
    return site.matmul(x, site.transpose(weight) if weight.ty.ndim == 2 else weight, bias)


@lowers("addmm", "baddbmm", "addmv")
def _addmm(site: Site, addend: Any, a: Any, b: Any, beta: float, alpha: float) -> relax.Expr:
    """As in BLAS, a term whose factor is 0 is not read, and may hold NaN."""
    if alpha != 0:
        return site.matmul(a, b, addend, alpha, beta)
    term = site.scale(site.upcast(addend), beta) if beta != 0 else relax.const(0, site.dtype)
    return site.broadcast(term, site.shape)


@lowers("addbmm")
def _sum_of_products(site: Site, addend: Any, a: Any, b: Any, *factors: float) -> relax.Expr:
    """One matmul along all the batch's depths, unless the products are less to store than that."""
    (batch, rows, depth), columns = shape_of(a), shape_of(b)[-1]
    (beta, alpha), sizes = factors, [batch, rows, depth, columns]
    if is_static(sizes) and is_float(site.dtype) and alpha != 0:
        if 0 < 2 * batch * rows * columns < batch * depth * (rows + columns):
            total = site.scale(site.emit(relax.op.sum(site.matmul(a, b), 0)), alpha)
            return site.add_scaled(total, addend, beta)
    a = site.reshape(site.permute(a, [1, 0, 2]), [rows, batch * depth])
    return _addmm(site, addend, a, site.reshape(b, [batch * depth, columns]), *factors)


def _scale_by_row(site: Site, scale: relax.Expr, transposed: bool) -> relax.Expr:
    """A scale as `mm_fp8` takes it: a scalar, or a matrix whose rows follow its operand's."""
    if is_single(shape_of(scale)):
        return site.reshape(scale, [])
    return site.transpose(scale) if transposed else scale


@lowers("_scaled_mm")
def _scaled_matmul(
    site: Site,
    a: relax.Expr,
    b: relax.Expr,
    a_scale: relax.Expr,
    b_scale: relax.Expr,
    bias: relax.Expr | None,
    result_scale: relax.Expr | None,
    _out_dtype: Any,
    _fast_accumulation: bool,
) -> relax.Expr:
    to_fp8 = site.dtype.startswith("float8")
    if result_scale is not None and to_fp8:
        raise ModelError("scale_result is not supported: scale a float32 result, then cast it")
    dtype = "float32" if to_fp8 or bias is not None else site.dtype
    if dtype_of(a_scale) == E8M0:
        build = ops.mm_mxfp8
        scales = [site.reshape(each, [math.prod(shape_of(each))]) for each in (a_scale, b_scale)]
    else:
        build = ops.mm_fp8
        scales = [_scale_by_row(site, a_scale, False), _scale_by_row(site, b_scale, True)]
    product = site.emit(build(a, site.transpose(b), scales[0], scales[1], dtype))
    return product if bias is None else site.emit(relax.op.add(product, site.cast(bias, dtype)))


def asked_precision(graph: torch.fx.Graph) -> dict[str, bool]:
    """The options of `Offload`: FP8 accumulates fast if every `_scaled_mm` asks for that."""
    calls = graph.find_nodes(op="call_function", target=torch.ops.aten._scaled_mm.default)
    asked = [x.args[7] if len(x.args) > 7 else x.kwargs.get("use_fast_accum") for x in calls]
    return {"fast_accumulation": True} if asked and all(asked) else {}


@lowers("ao.blockwise_fp8_gemm.default")
def _torchao_blocks(site: Site, a: Any, a_scale: Any, b: Any, b_scale: Any, block: int) -> Any:
    """`b` is [N, K]. The scales are for blocks of 1 x 128 and of 128 x 128."""
    if block != 128:
        raise ModelError(f"blocks of {block} are not supported")
    rows = math.prod(shape_of(a)[:-1])
    a = site.reshape(a, [rows, k := shape_of(a)[-1]])
    a_scale = site.reshape(a_scale, [rows, (k + block - 1) // block])
    return site.reshape(site.emit(ops.mm_fp8(a, b, a_scale, b_scale, site.dtype)), site.shape)
