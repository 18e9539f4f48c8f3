"""Moves into `nn.attention` what graphs spell around it.

That is repeated KV heads, a causal mask given as a bias, zeros for the rows that see no key, and
casts to float32 and back. From here on a row that sees no key is zero, and sums are float32.
"""

import math
from dataclasses import replace

from tvm import relax

from ...descriptions.dtypes import HALF
from ...ops.attention import ATTENTIONS, HEADS_FIRST, AttentionCall
from ...ops.expressions import dtype_of, has_shape, op_name, shape_of
from ...ops.shapes import same_shape, same_size
from ..patterns import (
    all_unwidened,
    either_order,
    is_real,
    keeps_shape,
    operand,
    permutation,
    source_of_hidden_rows,
    uniform_value,
    unwidened,
)
from ..rules import Rewrite
from .table import CANONICAL


def _read(rewrite: Rewrite, value: relax.Expr) -> AttentionCall | None:
    call = rewrite.graph.call(value, *ATTENTIONS)
    return AttentionCall.of(call) if call is not None and is_real(*call.args) else None


def _unrepeated(rewrite: Rewrite, x: relax.Expr, axis: int) -> relax.Expr | None:
    """The tensor each of whose slices along `axis` is repeated to give `x`."""
    if (call := rewrite.graph.call(x, "repeat")) is not None:
        along = call.attrs.axis is not None and int(call.attrs.axis) % x.ty.ndim == axis
        return call.args[0] if along else None
    if (call := rewrite.graph.call(x, "permute_dims")) is not None:
        order = permutation(call)
        source = _unrepeated(rewrite, call.args[0], order[axis])
        return None if source is None else rewrite.permute(source, order)
    if not (narrow := unwidened(rewrite, x)).same_as(x):
        source = _unrepeated(rewrite, narrow, axis)
        return None if source is None else rewrite.widen(source)
    spread = rewrite.graph.call(operand(rewrite, x, "reshape"), "broadcast_to")
    if spread is None or not is_real(spread, spread.args[0]) or spread.ty.ndim != x.ty.ndim + 1:
        return None
    source, shape = spread.args[0], shape_of(x)
    before, (groups, copies), after = (
        shape[:axis],
        shape_of(spread)[axis : axis + 2],
        shape[axis + 1 :],
    )
    if not same_shape(shape_of(spread), [*before, groups, copies, *after]):
        return None
    if not same_shape(shape_of(source), [*before, groups, 1, *after]):
        return None
    unsplit = operand(rewrite, source, "reshape", "expand_dims")
    return rewrite.reshape(unsplit if has_shape(unsplit) else source, [*before, groups, *after])


def _with_grouped_heads(rewrite: Rewrite, attention: AttentionCall) -> AttentionCall:
    key, value = (_unrepeated(rewrite, x, 2) for x in (attention.key, attention.value))
    if key is None or value is None or not same_size(shape_of(key)[2], shape_of(value)[2]):
        return attention
    return replace(attention, key=key, value=value)


def _corner(rewrite: Rewrite, attention: AttentionCall, bias: relax.Expr) -> str | None:
    """The causal mask that a bias amounts to."""
    matrix = operand(rewrite, bias, "reshape", "expand_dims")
    if has_shape(matrix) and same_shape(shape_of(matrix)[-2:], shape_of(bias)[-2:]):
        bias = matrix
    triangle = rewrite.graph.call(bias, "triu")
    queries, keys = shape_of(attention.query)[1], shape_of(attention.key)[1]
    if (
        triangle is None
        or not is_real(bias)
        or not same_shape(shape_of(bias)[-2:], [queries, keys])
    ):
        return None
    if uniform_value(rewrite, triangle.args[0]) != -math.inf:
        return None
    corners = {"TopLeft": 1, "BottomRight": keys - queries + 1}
    return next((name for name, k in corners.items() if same_size(triangle.args[1], k)), None)


def _with_causal_mask(rewrite: Rewrite, attention: AttentionCall) -> AttentionCall:
    bias = attention.bias
    if bias is None or attention.causal or attention.window:
        return attention
    if corner := _corner(rewrite, attention, bias):
        return replace(attention, bias=None, causal=corner)
    for rest, mask in either_order(rewrite.graph.call(bias, "add")):
        fits = is_real(rest, mask) and rest.ty.ndim == 4
        if fits and same_size(shape_of(rest)[-1], shape_of(bias)[-1]):
            if corner := _corner(rewrite, attention, mask):
                return replace(attention, bias=rest, causal=corner)
    return attention


def _simplified(rewrite: Rewrite, attention: AttentionCall) -> AttentionCall:
    return _with_causal_mask(rewrite, _with_grouped_heads(rewrite, attention))


@CANONICAL.on(*ATTENTIONS)
def _operands(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    attention = _read(rewrite, call)
    # `_hidden_rows` comes next, and must see the bias as it is.
    if attention is None or op_name(rewrite.graph.consumer(rewrite.var)) == "where":
        return None
    simpler = _simplified(rewrite, attention)
    return None if simpler is attention else simpler.call()


@CANONICAL.on("where")
def _hidden_rows(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    condition, zero, result = call.args
    attention = _read(rewrite, result)
    if attention is None or attention.bias is None or not keeps_shape(call, result):
        return None
    moved = rewrite.graph.call(condition, "permute_dims")
    if moved is None or permutation(moved) != HEADS_FIRST or uniform_value(rewrite, zero) != 0:
        return None
    rows = source_of_hidden_rows(rewrite, moved.args[0])
    if rows is None or not rows[0].same_as(attention.bias) or rows[1] != 3:
        return None
    return (
        None if rewrite.graph.sole_user(result) is None else _simplified(rewrite, attention).call()
    )


@CANONICAL.on("astype")
def _half_precision(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    attention = _read(rewrite, call.args[0]) if dtype_of(call) in HALF else None
    if attention is None or rewrite.graph.sole_user(call.args[0]) is None:
        return None
    query, key, value = all_unwidened(rewrite, attention.query, attention.key, attention.value)
    if dtype_of(query) != dtype_of(call):
        return None
    return replace(attention, query=query, key=key, value=value).call()
