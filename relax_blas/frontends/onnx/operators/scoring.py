"""What ONNX's and onnxruntime's attention operators share: heads, caches, masks and the scores.

Operands are [batch, heads, length, head_dim]. A mask is emitted as comparisons of positions, or as
one flag for each key. The attention finder knows those forms, and stores no [queries, keys] tensor.
"""

from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from tvm import relax
from tvm.relax import op

from ....ir.attention import HEADS_FIRST, AttentionComposite
from ....ir.builder import Builder
from ....ir.queries import is_tensor, shape_of
from ....ir.shapes import Dimension, same_size
from ...common.attention import attention
from ...common.slicing import arange, concatenate, replaced
from ...errors import ModelError
from .registry import OnnxNode


@dataclass
class Scoring:
    """How the scores are scaled and masked. Tensors broadcast to [batch, heads, queries, keys]."""

    scale: float | None = None
    # A score s becomes cap * tanh(s / cap), before the biases.
    cap: float = 0
    biases: list[relax.Expr] = field(default_factory=list)
    # Booleans, all of which must hold for a query to attend to a key.
    flags: list[relax.Expr] = field(default_factory=list)
    # The first query's position among the keys: a size, or a tensor with one for each sequence.
    offset: Any = 0
    # The sliding window: how many keys before and after its own position a query attends to.
    before: int | None = None
    after: int | None = None
    # Attention sinks: for each head, one more logit in the softmax, which weighs no value.
    sinks: relax.Expr | None = None


def with_rank(x: relax.Expr, name: str, *ranks: int) -> relax.Expr:
    if x is None or x.ty.ndim not in ranks:
        found = "is absent" if x is None else f"has rank {x.ty.ndim}"
        raise ModelError(f"{name} must have rank {' or '.join(map(str, ranks))}, but {found}")
    return x


def head_dim_of(width: Dimension, heads: int) -> int:
    if not isinstance(width, int):
        raise ModelError("the size of a head must be static")
    if heads < 1 or width % heads:
        raise ModelError(f"a width of {width} cannot be split into {heads} heads")
    return width // heads


def split_heads(builder: Builder, x: relax.Expr, heads: int) -> relax.Expr:
    """From [batch, length, heads * head_dim] to [batch, heads, length, head_dim]."""
    batch, length, width = shape_of(x)
    split = builder.reshape(x, [batch, length, heads, head_dim_of(width, heads)])
    return builder.permute(split, HEADS_FIRST)


def merge_heads(builder: Builder, x: relax.Expr) -> relax.Expr:
    batch, heads, length, size = shape_of(x)
    return builder.reshape(builder.permute(x, HEADS_FIRST), [batch, length, heads * size])


def agreeing(
    node: OnnxNode, query: relax.Expr, key: relax.Expr, value: relax.Expr
) -> tuple[relax.Expr, relax.Expr]:
    """Checks the keys and values against the query, and gives them the query's symbolic sizes."""
    (batch, heads, _, size), (_, groups, keys, _) = shape_of(query), shape_of(key)
    if not all(isinstance(each, int) for each in (heads, groups, size)):
        raise ModelError("the number and the size of its heads must be static")
    if not groups or heads % groups:
        raise ModelError(f"{heads} heads cannot share {groups} KV heads")
    key = node.fitted(key, [batch, groups, keys, size], "the key")
    return key, node.fitted(value, [batch, groups, keys, shape_of(value)[3]], "the value")


def appended(node: OnnxNode, past: relax.Expr | None, new: relax.Expr) -> relax.Expr:
    if past is None:
        return new
    shape, length = shape_of(new), shape_of(with_rank(past, "the past", 4))[2]
    past = node.fitted(past, replaced(shape, 2, length), "the past")
    if same_size(length, 0):
        return new
    return concatenate(node.builder, [past, new], 2, replaced(shape, 2, length + shape[2]))


def over_scores(node: OnnxNode, x: relax.Expr, scores: list[Dimension], name: str) -> relax.Expr:
    """A mask or a bias as a tensor of rank 4 that broadcasts to the shape of the `scores`."""
    own = [1, 1, 1, 1, *shape_of(with_rank(x, name, 0, 1, 2, 3, 4))][-4:]
    wanted = [1 if same_size(size, 1) else full for size, full in zip(own, scores, strict=True)]
    return node.fitted(node.builder.reshape(x, own), wanted, name)


def per_sequence(builder: Builder, x: relax.Expr) -> relax.Expr:
    return builder.reshape(builder.cast(x, "int64"), [*shape_of(x), 1, 1, 1])


def key_positions(builder: Builder, keys: Dimension) -> relax.Expr:
    return arange(builder, 0, 1, keys, "int64")


def query_positions(builder: Builder, offset: relax.Expr, queries: Dimension) -> relax.Expr:
    steps = builder.reshape(arange(builder, 0, 1, queries, "int64"), [queries, 1])
    return builder.emit(op.add(per_sequence(builder, offset), steps))


def attend(
    node: OnnxNode, query: relax.Expr, key: relax.Expr, value: relax.Expr, scoring: Scoring
) -> relax.Expr:
    composite, masks, sinks = _composite(node, scoring, shape_of(query)[2], shape_of(key)[2])
    return attention(node.builder, composite, (query, key, value), masks, sinks)


def in_steps(
    node: OnnxNode,
    query: relax.Expr,
    key: relax.Expr,
    value: relax.Expr,
    scoring: Scoring,
    precision: str | None = None,
) -> list[relax.Expr]:
    """The composite's `stages`, for a node that exposes one or sets the softmax's precision."""
    composite, masks, sinks = _composite(node, scoring, shape_of(query)[2], shape_of(key)[2])
    arguments = query, key, value, *masks, *sinks
    return composite.stages(node.builder, composite.name, *arguments, softmax_dtype=precision)


def _composite(
    node: OnnxNode, scoring: Scoring, queries: Dimension, keys: Dimension
) -> tuple[AttentionComposite, list[relax.Expr], list[relax.Expr]]:
    """With its masks and its sinks."""
    corner = None
    if (scoring.before, scoring.after) == (None, 0) and not is_tensor(scoring.offset):
        corners = {"TopLeft": 0, "BottomRight": keys - queries}
        corner = next((name for name, at in corners.items() if same_size(scoring.offset, at)), None)
    flags = scoring.flags + ([] if corner else _band(node, scoring, queries, keys))
    masks = scoring.biases + ([node.builder.emit(reduce(op.logical_and, flags))] if flags else [])
    sinks = [] if scoring.sinks is None else [scoring.sinks]
    composite = AttentionComposite(
        scoring.scale, scoring.cap or None, corner, has_sinks=bool(sinks)
    )
    return composite, masks, sinks


def _band(node: OnnxNode, scoring: Scoring, queries: Dimension, keys: Dimension) -> list[Any]:
    """The masks of the causal limit and of the sliding window."""
    builder, offset = node.builder, scoring.offset
    limits = [(scoring.after, 1, op.tril, op.less_equal)]
    limits += [(scoring.before, -1, op.triu, op.greater_equal)]
    flags = []
    for reach, sign, triangle, compare in limits:
        if reach is None:
            continue
        if is_tensor(offset):
            own = node.once(query_positions, offset, queries)
            limit = op.add(own, relax.const(sign * reach, "int64")) if reach else own
            flags.append(builder.emit(compare(node.once(key_positions, keys), limit)))
        else:
            everything = builder.broadcast(relax.const(True), [queries, keys])
            flags.append(builder.emit(triangle(everything, offset + sign * reach)))
    return flags
