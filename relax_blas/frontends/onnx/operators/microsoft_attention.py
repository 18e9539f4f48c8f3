"""onnxruntime's `Attention`, `MultiHeadAttention` and `GroupQueryAttention`.

Where its execution providers disagree, these compute what its CPU provider does.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from tvm import relax
from tvm.relax import op

from .... import tir
from ....ir.attention import HEADS_FIRST
from ....ir.builder import Builder
from ....ir.queries import as_index, compute_dtype, dtype_of, shape_of
from ....ir.shapes import Dimension, same_size, simplify
from ...common.normalization import normalize
from ...common.padding import padded
from ...common.slicing import replaced, window
from ...errors import ModelError
from . import scoring as heads
from .registry import OnnxNode, converts, in_range, validated
from .rotary import rotated
from .scoring import Scoring, with_rank


@converts("com.microsoft.Attention")
def _attention(node: OnnxNode) -> relax.Expr:
    builder, (x, weights, bias, mask, past, attention_bias) = node.builder, node.inputs[:6]
    _refuse(node, past_sequence_length=6)
    projected = builder.matmul(with_rank(x, "the input", 3), with_rank(weights, "weights", 2), bias)
    width, count = shape_of(projected)[2], node.attrs.get("num_heads", 0)
    widths = node.attrs.get("qkv_hidden_sizes") or [heads.head_dim_of(width, 3)] * 3
    parts = _columns(builder, builder.cast(projected, node.dtype), widths)
    query, key, value = (heads.split_heads(builder, part, count) for part in parts)
    pasts: list[Any] = [None, None]
    if past is not None:
        shape = shape_of(with_rank(past, "the past", 5))[1:]
        past = node.fitted(past, [2, *shape], "the past")
        pasts = [builder.reshape(window(builder, past, 0, i, 1, 1), shape) for i in (0, 1)]
    result, *present = _with_masks(node, query, key, value, pasts, mask, attention_bias)
    return node.outputs(result, *([op.stack(present)] if node.output_count > 1 else []))


@converts("com.microsoft.MultiHeadAttention")
def _multi_head(node: OnnxNode) -> relax.Expr:
    builder, (query, key, value, bias, mask, attention_bias, *pasts) = node.builder, node.inputs[:8]
    _refuse(node, past_sequence_length=8, cache_indirection=9)
    count = node.attrs.get("num_heads", 0)
    if with_rank(query, "the query", 3, 5).ty.ndim == 5:
        query, key, value = _unpacked(node, query, 3)
    elif with_rank(key, "the key", 3, 4, 5).ty.ndim == 5:
        key, value = _unpacked(node, key, 2)
    operands = [query, key, with_rank(value, "the value", key.ty.ndim)]
    if bias is not None:
        widths = [shape_of(x)[-1] * (1 if x.ty.ndim == 3 else count) for x in operands]
        # Keys and values of rank 4 come from a cache, and already include their bias.
        operands = [
            builder.emit(op.add(x, part)) if x.ty.ndim == 3 else x
            for x, part in zip(operands, _columns(builder, bias, widths), strict=True)
        ]
    query, key, value = (
        heads.split_heads(builder, x, count) if x.ty.ndim == 3 else x for x in operands
    )
    return node.outputs(*_with_masks(node, query, key, value, pasts, mask, attention_bias))


def _refuse(node: OnnxNode, **positions: int) -> None:
    for name, position in positions.items():
        if node.inputs[position] is not None:
            raise ModelError(f"its input {name} is not supported")


def _columns(builder: Builder, x: relax.Expr, widths: Sequence[Dimension]) -> list[relax.Expr]:
    """Splits the last axis into the parts for the query, the key and the value."""
    if len(widths) != 3 or not same_size(sum(widths), shape_of(x)[-1]):
        raise ModelError(f"a width of {shape_of(x)[-1]} cannot be split into {list(widths)}")
    starts = accumulate(widths, initial=0)
    return [window(builder, x, -1, next(starts), width, 1) for width in widths]


def _unpacked(node: OnnxNode, x: relax.Expr, parts: int) -> list[relax.Expr]:
    """Splits [batch, length, heads, parts, head_dim] into tensors of rank 3."""
    builder, (batch, length, count, _, size) = node.builder, shape_of(x)
    x = node.fitted(x, [batch, length, count, parts, size], "a packed operand")
    picked = (window(builder, x, 3, index, 1, 1) for index in range(parts))
    return [builder.reshape(each, [batch, length, count * size]) for each in picked]


def _with_masks(
    node: OnnxNode,
    query: relax.Expr,
    key: relax.Expr,
    value: relax.Expr,
    pasts: Sequence[relax.Expr | None],
    mask: relax.Expr | None,
    bias: relax.Expr | None,
) -> list[relax.Expr]:
    """Attends after the pasts. Gives the result, heads merged, and the present keys and values."""
    queries = shape_of(query)[2]
    is_causal = node.attrs.get("unidirectional") and not same_size(queries, 1)
    # With another number of keys, onnxruntime's providers align the mask differently.
    if is_causal:
        key = node.fitted(key, replaced(shape_of(key), 2, queries), "a unidirectional key")
    key, value = heads.agreeing(node, query, key, value)
    key, value = heads.appended(node, pasts[0], key), heads.appended(node, pasts[1], value)
    key, value = heads.agreeing(node, query, key, value)
    scores = [*shape_of(query)[:3], shape_of(key)[2]]
    scoring = Scoring(node.attrs.get("scale") or None)
    if is_causal:
        scoring.after, scoring.offset = 0, 0 if pasts[0] is None else shape_of(pasts[0])[2]
    if bias is not None:
        scoring.biases.append(heads.over_scores(node, bias, scores, "attention_bias"))
    # The mask adds a finite penalty, so a sequence that is all padding attends to every key.
    penalty, wide = node.attrs.get("mask_filter_value", -10000.0), compute_dtype(node.dtype)
    if mask is not None:
        attended = _unpadded(node, mask, scores)
        lowered = op.where(attended, relax.const(0, wide), relax.const(penalty, wide))
        scoring.biases.append(node.builder.emit(lowered))
    result = heads.attend(node, query, key, value, scoring)
    return [heads.merge_heads(node.builder, result), key, value]


def _unpadded(node: OnnxNode, mask: relax.Expr, scores: list[Dimension]) -> relax.Expr:
    """Any form of onnxruntime's padding mask, as flags that are true for the keys to attend to."""
    builder, shape = node.builder, shape_of(with_rank(mask, "the mask", 1, 2, 3))
    batch, _, _, keys = scores
    if len(shape) > 1:
        rows = [shape[0], 1, shape[1] if len(shape) == 3 else 1, shape[-1]]
        flags = builder.reshape(node.once(_positive, mask), rows)
        return heads.over_scores(node, flags, scores, "the mask")
    # A mask of rank 1 lists the end of each sequence, and may then list the start of each.
    has_starts = same_size(shape[0], 2 * batch)
    mask = mask if has_starts else node.fitted(mask, [batch], "a mask of lengths")
    if node.name == "com.microsoft.Attention":  # `MultiHeadAttention` clamps a negative one.
        mask = node.once(in_range, mask, 0, 2**31)
    positions = node.once(heads.key_positions, keys)

    def bound(start: Dimension) -> relax.Expr:
        return heads.per_sequence(builder, window(builder, mask, 0, start, batch, 1))

    attended = op.less(positions, bound(0))
    return (
        op.logical_and(attended, op.greater_equal(positions, bound(batch)))
        if has_starts
        else attended
    )


def _positive(builder: Builder, x: relax.Expr) -> relax.Expr:
    return builder.emit(op.greater(x, relax.const(0, dtype_of(x))))


@converts("com.microsoft.GroupQueryAttention")
def _grouped(node: OnnxNode) -> relax.Expr:
    builder, attrs = node.builder, node.attrs
    past_key, past_value, last_keys, total, cos, sin, positions, bias, sinks = node.inputs[3:12]
    _refuse(node, k_scale=12, v_scale=13, query_seqlens=16)
    if any(attrs.get(f"{x}_quant_type", b"NONE") != b"NONE" for x in "kv"):
        raise ModelError("a quantized cache is not supported")
    if (past_key is None) != (past_value is None):
        raise ModelError("past_key and past_value must be given together")
    with_rank(total, "total_sequence_length", 0, 1)
    query, key, value = _grouped_operands(node)
    batch, count, queries, _ = shape_of(query)
    last_keys = node.once(_flat, with_rank(last_keys, "seqlens_k", 1, 2))
    last_keys = node.fitted(last_keys, [batch], "seqlens_k")
    length = shape_of(key)[2]
    if past_key is not None:
        length = _present_length(node, shape_of(with_rank(past_key, "past_key", 4))[2], total)
    covered = length if bias is None else shape_of(with_rank(bias, "attention_bias", 4))[3]
    last_keys = node.once(_checked_last_keys, last_keys, total, queries, length, covered)
    cached = node.once(_cached_count, last_keys, queries)
    offset = 0 if past_key is None else cached

    interleaved = bool(attrs.get("rotary_interleaved"))
    if attrs.get("do_rotary"):
        if positions is None:
            positions = node.once(
                _token_positions, node.once(heads.query_positions, cached, queries)
            )
        else:
            positions = node.once(_given_positions, with_rank(positions, "position_ids", 2), total)
        width = 2 * shape_of(with_rank(cos, "cos_cache", 2))[1]
        query, key = (
            rotated(node, x, cos, sin, positions, width, interleaved) for x in (query, key)
        )
    if past_key is not None:
        key = _written(node, past_key, key, cached, length)
        value = _written(node, past_value, value, cached, length)

    scores = [batch, count, queries, shape_of(key)[2]]
    reach = attrs.get("local_window_size", -1)
    scoring = Scoring(attrs.get("scale") or None, max(attrs.get("softcap", 0), 0), offset=offset)
    scoring.before = reach - 1 if reach > 0 else None
    scoring.after = 0 if attrs.get("causal", 1) else None
    key_positions = node.once(heads.key_positions, scores[3])
    scoring.flags.append(op.less_equal(key_positions, heads.per_sequence(builder, last_keys)))
    if bias is not None:
        # The bias covers the total length. The rest of a cache that has room is masked out.
        bias = node.once(_extended, bias, length)
        scoring.biases.append(heads.over_scores(node, bias, scores, "attention_bias"))
    if attrs.get("smooth_softmax", 0) == 1 and sinks is None:
        sinks = builder.broadcast(relax.const(0, node.dtype), [count])
    scoring.sinks = None if sinks is None else node.fitted(sinks, [count], "head_sink")
    result = heads.attend(node, query, key, value, scoring)
    return node.outputs(heads.merge_heads(builder, result), key, value)


def _grouped_operands(node: OnnxNode) -> tuple[relax.Expr, relax.Expr, relax.Expr]:
    builder, attrs, operands = node.builder, node.attrs, node.inputs[:3]
    counts = [attrs.get("num_heads", 0), *[attrs.get("kv_num_heads", 0)] * 2]
    batch, length, width = shape_of(with_rank(node.x, "the query", 3))
    if operands[1] is None:
        size = heads.head_dim_of(width, sum(counts))
        operands = _columns(builder, node.x, [count * size for count in counts])
    split = []
    for x, count, name in zip(operands, counts, ("query", "key", "value"), strict=True):
        own = shape_of(with_rank(x, f"the {name}", 3))[2]
        x = node.fitted(x, [batch, length, own], f"the {name}")
        split.append(builder.reshape(x, [batch, length, count, heads.head_dim_of(own, count)]))
    for index, weight in enumerate(node.inputs[14:16]):
        epsilon = attrs.get(f"{'qk'[index]}_norm_epsilon", attrs.get("qk_norm_epsilon", 1e-6))
        if weight is not None:
            split[index] = normalize(builder, split[index], 1, weight, None, epsilon, centre=False)
    query, key, value = (builder.permute(x, HEADS_FIRST) for x in split)
    return query, *heads.agreeing(node, query, key, value)


def _flat(builder: Builder, x: relax.Expr) -> relax.Expr:
    return builder.cast(builder.reshape(x, [math.prod(shape_of(x))]), "int64")


def _checked_last_keys(
    builder: Builder,
    last_keys: relax.Expr,
    total: relax.Expr,
    queries: Dimension,
    *lengths: Dimension,
) -> relax.Expr:
    """Each sequence must end within all the `lengths`, and hold its queries unless it is padded."""

    def is_valid(last: Any, total: Any, queries: Any, *lengths: Any) -> Any:
        is_first_prompt = tir.equal(total(0), queries)
        holds_queries = tir.any_of(is_first_prompt, last + 1 >= queries)
        return tir.all_of(last >= 0, holds_queries, *(last < length for length in lengths))

    sizes = map(as_index, (queries, *lengths))
    error = "IndexError: seqlens_k is out of range"
    return validated(builder, last_keys, is_valid, error, _flat(builder, total), *sizes)


def _extended(builder: Builder, bias: relax.Expr, keys: Dimension) -> relax.Expr:
    """The bias with zeros after its last column, up to the number of keys."""
    margin = simplify(keys - shape_of(bias)[3])
    longer = padded(builder, bias, [(0, 0), (0, 0), (0, 0), (0, margin)])
    return builder.reshape(longer, replaced(shape_of(bias), 3, keys))


def _cached_count(builder: Builder, last_keys: relax.Expr, queries: Dimension) -> relax.Expr:
    """How many keys precede the queries. It is 0 for a first prompt that is padded on the right."""
    before = op.subtract(last_keys, builder.tensor(queries - 1, "int64"))
    return builder.emit(op.maximum(before, relax.const(0, "int64")))


def _token_positions(builder: Builder, positions: relax.Expr) -> relax.Expr:
    batch, _, queries, _ = shape_of(positions)
    return builder.reshape(positions, [batch, queries])


def _given_positions(builder: Builder, positions: relax.Expr, total: relax.Expr) -> relax.Expr:
    """The `position_ids`. For a first prompt, onnxruntime counts up from the first of them."""

    def element(i: list[Any], positions: Any, total: Any) -> Any:
        return tir.select(
            tir.equal(total(0), positions.shape[1]), positions(0, 0) + i[1], positions(*i)
        )

    return builder.compute(
        "positions", shape_of(positions), element, positions, _flat(builder, total)
    )


def _present_length(node: OnnxNode, past: Dimension, total: relax.Expr) -> Dimension:
    """The length of the present cache: the total length, or the past's if that has more room."""
    known = node.sizes.value(total)
    if known is None:
        return node.once(_read_length, total, past)
    return simplify(tir.maximum(known.item(), past))


def _read_length(builder: Builder, total: relax.Expr, least: Dimension) -> Dimension:
    length, wanted = tir.symbol("total"), builder.cast(builder.reshape(total, [1]), "int64")
    sizes = op.tensor_to_shape(builder.emit(op.maximum(wanted, builder.tensor(least, "int64"))))
    builder.blocks.match_cast(sizes, relax.ShapeType([length]))
    return length


def _written(
    node: OnnxNode,
    past: relax.Expr,
    new: relax.Expr,
    offset: relax.Expr,
    length: Dimension,
) -> relax.Expr:
    """The present cache: a sequence's first `offset` rows of the past, the new rows, then zeros."""

    def element(i: list[Any], past: Any, new: Any, offset: Any, zero: Any) -> Any:
        row = i[2] - offset(i[0])
        is_new, is_old = (
            tir.all_of(row >= 0, row < new.shape[2]),
            tir.all_of(row < 0, i[2] < past.shape[2]),
        )
        old = tir.if_then_else(is_old, past(*i), zero())
        return tir.if_then_else(is_new, new(*replaced(i, 2, row)), old)

    shape = shape_of(new)
    past = node.fitted(
        past, replaced(shape, 2, shape_of(with_rank(past, "the past", 4))[2]), "the past"
    )
    zero = relax.const(0, dtype_of(new))
    return node.builder.compute(
        "cache", replaced(shape, 2, length), element, past, new, offset, zero
    )
