"""Rotary embedding, as `x * cos + rotate_half(x) * sin`.

`rotate_half` maps each pair (a, b) of a head to (-b, a).
"""

from typing import Any

from tvm import relax
from tvm.relax import op

from ....ir.attention import HEADS_FIRST
from ....ir.builder import Builder
from ....ir.gathering import gather
from ....ir.queries import dtype_of, shape_of
from ....ir.shapes import same_size
from ...common.slicing import window
from ...errors import ModelError
from .registry import OnnxNode, converts
from .scoring import merge_heads, query_positions, split_heads, with_rank


@converts("RotaryEmbedding")
def _rotary(node: OnnxNode) -> relax.Expr:
    cos, sin, positions = node.inputs[1:4]
    return _rotated_input(node, node.attrs.get("num_heads", 0), cos, sin, positions)


@converts("com.microsoft.RotaryEmbedding")
def _microsoft_rotary(node: OnnxNode) -> relax.Expr:
    x, positions, cos, sin = node.inputs[:4]
    if node.attrs.get("scale", 1) != 1:
        raise ModelError("a scale is not supported")
    shape, heads = shape_of(with_rank(x, "the input", 3, 4)), node.attrs.get("num_heads", 0)
    if not heads and len(shape) == 3:  # All of a head is then rotated, so the table gives its size.
        width, pairs = shape[2], shape_of(with_rank(cos, "cos_cache", 2))[1]
        heads = width // max(2 * pairs, 1) if all(isinstance(n, int) for n in (width, pairs)) else 0
    if with_rank(positions, "position_ids", 0, 1, 2).ty.ndim < 2:  # The first token's position.
        positions = node.once(_consecutive, positions, shape[-2])
    return _rotated_input(node, heads, cos, sin, positions)


def _consecutive(builder: Builder, first: relax.Expr, length: Any) -> relax.Expr:
    positions = query_positions(builder, builder.reshape(first, [1]), length)
    return builder.reshape(positions, [1, length])


def _rotated_input(
    node: OnnxNode, heads: int, cos: relax.Expr, sin: relax.Expr, positions: relax.Expr | None
) -> relax.Expr:
    x = with_rank(node.x, "the input", 3, 4)
    x = x if x.ty.ndim == 4 else split_heads(node.builder, x, heads)
    width = node.attrs.get("rotary_embedding_dim") or shape_of(x)[3]
    result = rotated(node, x, cos, sin, positions, width, bool(node.attrs.get("interleaved")))
    return result if node.x.ty.ndim == 4 else merge_heads(node.builder, result)


def rotated(
    node: OnnxNode,
    x: relax.Expr,
    cos: relax.Expr,
    sin: relax.Expr,
    positions: relax.Expr | None,
    width: int,
    interleaved: bool,
) -> relax.Expr:
    """Rotates the first `width` elements of each head of `x`: [batch, heads, length, head_dim].

    With `positions` of [batch, length], the tables are [positions, pairs] and a row is looked up
    for each token. Without, they are [batch, length, pairs].
    """
    builder, (batch, _, length, size) = node.builder, shape_of(x)
    if not all(isinstance(n, int) for n in (width, size)) or width % 2 or not 0 < width <= size:
        raise ModelError(f"{width} elements of a head of {size} cannot be rotated in pairs")

    def by_token(tensor: relax.Expr, name: str, *columns: int) -> relax.Expr:
        rows = shape_of(with_rank(tensor, name, 2 + len(columns)))[0]
        return node.fitted(tensor, [1 if same_size(rows, 1) else batch, length, *columns], name)

    def angles(table: relax.Expr, name: str) -> relax.Expr:
        if positions is None:
            return node.once(_doubled, by_token(table, name, width // 2), interleaved)
        pairs = shape_of(with_rank(table, name, 2))[1]
        if not isinstance(pairs, int) or pairs < width // 2:
            raise ModelError(f"{name} needs {width // 2} columns, but has {pairs}")
        ids = by_token(positions, "position_ids")
        return node.once(_looked_up, table, ids, width, interleaved)

    # Computed in [batch, length, heads, head_dim], so a result of rank 3 needs no transpose.
    tokens = builder.permute(x, HEADS_FIRST)
    part = builder.upcast(window(builder, tokens, 3, 0, width, 1))
    cosines, sines = (
        builder.upcast(angles(cos, "cos_cache")),
        builder.upcast(angles(sin, "sin_cache")),
    )
    turned = op.multiply(_rotate_half(builder, part, interleaved), sines)
    result = builder.cast(builder.emit(op.add(op.multiply(part, cosines), turned)), dtype_of(x))
    if width < size:
        rest = window(builder, tokens, 3, width, size - width, 1)
        result = builder.emit(op.concat([result, rest], 3))
    return builder.permute(result, HEADS_FIRST)


def _rotate_half(builder: Builder, x: relax.Expr, interleaved: bool) -> relax.Expr:
    pairs = shape_of(x)[3] // 2
    second, step = (1, 2) if interleaved else (pairs, 1)
    a, b = (window(builder, x, 3, start, pairs, step) for start in (0, second))
    halves = [builder.emit(op.negative(b)), a]
    if interleaved:
        halves = [builder.reshape(half, [*shape_of(half), 1]) for half in halves]
    return builder.reshape(builder.emit(op.concat(halves, -1)), shape_of(x))


def _doubled(builder: Builder, table: relax.Expr, interleaved: bool) -> relax.Expr:
    """A table of [batch, length, pairs], with each column repeated for both elements of a pair."""
    batch, length, pairs = shape_of(table)
    doubled = builder.emit(op.repeat(table, 2, 2) if interleaved else op.concat([table] * 2, 2))
    return builder.reshape(doubled, [batch, length, 1, 2 * pairs])


def _looked_up(
    builder: Builder, table: relax.Expr, positions: relax.Expr, width: int, interleaved: bool
) -> relax.Expr:
    def locate(i: list[Any], positions: Any) -> list[Any]:
        return [positions(i[0], i[1]), i[3] // 2 if interleaved else i[3] % (width // 2)]

    return gather(builder, table, positions, [*shape_of(positions), 1, width], locate, wrap=False)
