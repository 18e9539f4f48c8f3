"""Brings `nn.attention` to the attention composite, and tags the calls of every composite.

KV heads that the graph repeats are passed as they were before. If the composite is inlined, its
matmuls then need no repeated copy.
"""

from collections.abc import Sequence

from tvm import relax

from ...ir.attention import HEADS_FIRST, AttentionComposite
from ...ir.composites import Composite, is_composite
from ...ir.queries import dtype_of, has_shape, is_empty, permutation, shape_of
from ...ir.shapes import same_shape, same_size
from ..patterns import is_real, operand
from ..rules import Rewrite
from .table import CANONICAL


def _unrepeated(rewrite: Rewrite, x: relax.Expr, axis: int) -> relax.Expr | None:
    """The tensor each of whose slices along `axis` is repeated to give `x`."""
    if (call := rewrite.graph.call(x, "repeat")) is not None:
        along = call.attrs.axis is not None and int(call.attrs.axis) % x.ty.ndim == axis
        return call.args[0] if along else None
    if (call := rewrite.graph.call(x, "permute_dims")) is not None:
        order = permutation(call)
        source = _unrepeated(rewrite, call.args[0], order[axis])
        return None if source is None else rewrite.permute(source, order)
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


def _tagged_call(
    rewrite: Rewrite, composite: AttentionComposite, arguments: Sequence[relax.Expr]
) -> relax.Call:
    key, value = (_unrepeated(rewrite, x, 1) for x in arguments[1:3])
    if key is not None and value is not None and same_size(shape_of(key)[1], shape_of(value)[1]):
        arguments = [arguments[0], key, value, *arguments[3:]]
    return composite.call(rewrite, arguments, tagged=True)


@CANONICAL.on("")
def _imported(rewrite: Rewrite, call: relax.Expr) -> relax.Expr | None:
    if not isinstance(call, relax.Call) or not isinstance(call.op, relax.GlobalVar):
        return None
    function = rewrite.blocks.get()[call.op]
    if not is_composite(function):
        return None
    if isinstance(composite := Composite.of(function), AttentionComposite):
        return _tagged_call(rewrite, composite, list(call.args))
    return composite.call(rewrite, list(call.args), tagged=True)


@CANONICAL.on("nn.attention", "nn.attention_bias")
def _relax_operator(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    """Its operands are [batch, length, heads, head_dim]."""
    if not is_real(call, *call.args):
        return None
    name, attrs = rewrite.var.name, call.attrs
    causal, window = (
        attrs.causal_mask,
        None if attrs.window_size is None else int(attrs.window_size),
    )
    if causal not in (None, "TopLeft", "BottomRight"):
        raise ValueError(f'{name}: causal_mask must be "TopLeft" or "BottomRight", not "{causal}"')
    if window is not None and (causal is None or window < 1):
        raise ValueError(f"{name}: window_size must be positive, and needs a causal_mask")
    if is_empty([shape_of(call.args[1])[1], *shape_of(call)]):
        return rewrite.broadcast(relax.const(0, dtype_of(call)), shape_of(call))
    scale = None if attrs.scale is None else float(attrs.scale.value)
    arguments = [*(rewrite.permute(x, HEADS_FIRST) for x in call.args[:3]), *call.args[3:]]
    result = _tagged_call(rewrite, AttentionComposite(scale, None, causal, window), arguments)
    return rewrite.permute(rewrite.blocks.emit(result, name), HEADS_FIRST)
