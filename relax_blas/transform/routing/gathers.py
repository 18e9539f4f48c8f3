"""Turns the gathers of each row's weight and bias into the `take` that the GEMM finder absorbs."""

from tvm import relax

from ...ir.queries import compute_dtype, dtype_of, op_name, permutation, shape_of, values_read
from ...ir.shapes import same_shape
from ...matching.integers import is_within, range_of
from ...ops.experts import of_routes, routed_product
from ..patterns import is_real
from ..rules import Rewrite, Rules
from .rows import RowGather, emit_arange, emit_gather, row_gather

WEIGHT_GATHERS, BIAS_GATHERS = Rules(), Rules()


def _expert_gather(rewrite: Rewrite, x: relax.Expr) -> RowGather | None:
    """A gather with bounds checks, by a vector of routes, from a constant number of experts."""
    gathered = row_gather(rewrite.blocks.get(), rewrite.graph.value_of(x))
    if not gathered or gathered.mode != "fast" or gathered.ids.ty.ndim != 1:
        return None
    return gathered if isinstance(shape_of(gathered.source)[0], int) else None


def _is_in_range(rewrite: Rewrite, gathered: RowGather) -> bool:
    return is_within(range_of(rewrite.graph, gathered.ids), (0, shape_of(gathered.source)[0] - 1))


@WEIGHT_GATHERS.on("matmul")
def _weights(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """`x[:, None] @ w[routes]` or `w[routes] @ x[..., None]`. `w[routes]` may be transposed."""
    if not is_real(call, *call.args) or any(x.ty.ndim != 3 for x in call.args):
        return None
    if len({compute_dtype(dtype_of(x)) for x in (call, *call.args)}) > 1:
        return None
    for side in (1, 0):
        chosen, x = call.args[side], call.args[1 - side]
        rows, inner = shape_of(chosen)[0], shape_of(chosen)[2 - side]
        if not same_shape(shape_of(x), [rows, 1, inner] if side else [rows, inner, 1]):
            continue
        transpose = rewrite.graph.call(chosen, "permute_dims")
        is_transposed = False
        if transpose is not None and permutation(transpose) == [0, 2, 1]:
            chosen, is_transposed = transpose.args[0], True
        gathered = _expert_gather(rewrite, chosen)
        if not gathered:
            continue
        weights, routes = gathered[:2]
        if not _is_in_range(rewrite, gathered):  # A route out of range stays an error.
            every = emit_arange(rewrite, shape_of(weights)[0])
            routes = emit_gather(rewrite, every, routes, wrap=gathered.allows_negative)
        if bool(side) != is_transposed:
            weights = rewrite.transpose(weights)
        product = routed_product(rewrite.reshape(x, [rows, 1, inner]), weights, routes)
        result = rewrite.reshape(rewrite.blocks.emit(product, rewrite.var.name), shape_of(call))
        return rewrite.cast(result, dtype_of(call))
    return None


@BIAS_GATHERS.on("call_tir", "take")
def _biases(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """Any other gather by a GEMM's routes, if they are known to need no check."""
    graph = rewrite.graph
    beside = (y for x in values_read(call) for y in graph.users[x])
    takes = (graph.values[y] for y in beside if op_name(graph.values.get(y)) == "take")
    routes = {take.args[1] for take in takes if take.attrs.mode == "wrap"}
    gathered = _expert_gather(rewrite, call) if routes else None
    if not gathered or gathered.ids not in routes or not _is_in_range(rewrite, gathered):
        return None
    return of_routes(gathered.source, gathered.ids)
