"""ONNX's own `Attention`, and the `TensorScatter` that updates its cache."""

import math
from typing import Any

import onnx
from tvm import relax
from tvm.relax import op

from .... import tir
from ....ir.builder import Builder
from ....ir.queries import as_index, dtype_of, shape_of
from ....ir.shapes import Dimension
from ....ir.writing import Write
from ...common.slicing import concatenate, replaced
from ...errors import ModelError
from . import scoring as heads
from .registry import OnnxNode, converts, in_range
from .scoring import Scoring


@converts("Attention")
def _attention(node: OnnxNode) -> relax.Expr:
    builder, attrs = node.builder, node.attrs
    mask, past_key, past_value, lengths = node.inputs[3:7]
    if (past_key is None) != (past_value is None):
        raise ModelError("past_key and past_value must be given together")
    query, key, value = (_operand(node, index) for index in range(3))
    key, value = heads.agreeing(node, query, key, value)
    key, value = heads.appended(node, past_key, key), heads.appended(node, past_value, value)
    key, value = heads.agreeing(node, query, key, value)
    batch, _, queries, _ = shape_of(query)
    scores = [*shape_of(query)[:3], shape_of(key)[2]]

    before, after = (attrs.get(f"{side}_window_size", -1) for side in ("left", "right"))
    scoring = Scoring(attrs.get("scale"), max(attrs.get("softcap", 0), 0))
    scoring.before = before if before >= 0 else None
    scoring.after = 0 if attrs.get("is_causal") else after if after >= 0 else None
    if mask is not None:
        mask = heads.over_scores(node, _padded(node, mask, scores[3]), scores, "attn_mask")
        (scoring.flags if dtype_of(mask) == "bool" else scoring.biases).append(mask)
    if lengths is not None:
        lengths = node.fitted(lengths, [batch], "nonpad_kv_seqlen")
        lengths = node.once(in_range, lengths, 0, scores[3] + 1)
        scoring.offset = node.once(_less, lengths, queries)
        # Without a past, a causal mask at that offset already masks out the padding.
        if scoring.after != 0 or past_key is not None:
            positions = node.once(heads.key_positions, scores[3])
            scoring.flags.append(op.less(positions, heads.per_sequence(builder, lengths)))
    if past_key is not None:
        scoring.offset = shape_of(past_key)[2]

    stage = attrs.get("qk_matmul_output_mode", 0)
    if stage not in range(4):
        raise ModelError(f"qk_matmul_output_mode={stage} is not supported")
    precision = "float64" if attrs.get("softmax_precision") == onnx.TensorProto.DOUBLE else None
    if node.output_count > 3 or precision:
        *stages, result = heads.in_steps(node, query, key, value, scoring, precision)
        exposed = [builder.cast(stages[stage], node.dtype)]
    else:
        result, exposed = heads.attend(node, query, key, value, scoring), []
    result = heads.merge_heads(builder, result) if node.x.ty.ndim == 3 else result
    return node.outputs(result, key, value, *exposed)


def _operand(node: OnnxNode, index: int) -> relax.Expr:
    x = heads.with_rank(node.inputs[index], "QKV"[index], 3, 4)
    name = "kv_num_heads" if index else "q_num_heads"
    count = node.attrs.get(name)
    if x.ty.ndim == 3 and count is None:
        raise ModelError(f"operands of rank 3 need {name}")
    return x if x.ty.ndim == 4 else heads.split_heads(node.builder, x, count)


def _less(builder: Builder, x: relax.Expr, size: Dimension) -> relax.Expr:
    return builder.emit(op.subtract(x, builder.tensor(size, dtype_of(x))))


def _padded(node: OnnxNode, mask: relax.Expr, keys: Dimension) -> relax.Expr:
    """Extends a short mask so that it masks out the other keys. Opset 23 broadcasts length 1."""
    shape = shape_of(mask)
    if not shape or not isinstance(shape[-1], int) or not isinstance(keys, int):
        return mask
    if shape[-1] >= keys or (shape[-1] == 1 and node.opset < 24):
        return mask
    masked = relax.const(False if dtype_of(mask) == "bool" else -math.inf, dtype_of(mask))
    padding = node.builder.broadcast(masked, replaced(shape, -1, keys - shape[-1]))
    return concatenate(node.builder, [mask, padding], -1, replaced(shape, -1, keys))


@converts("TensorScatter")
def _scatter_into_cache(node: OnnxNode) -> relax.Expr:
    builder, (cache, update, starts) = node.builder, node.inputs[:3]
    shape, axis, mode = shape_of(cache), node.axis(-2), node.attrs.get("mode", b"linear")
    if axis == 0 or mode not in (b"linear", b"circular"):
        raise ModelError("its axis cannot be the batch, and its mode must be linear or circular")
    length = shape_of(heads.with_rank(update, "update", len(shape)))[axis]
    update = node.fitted(update, replaced(shape, axis, length), "update")
    node.sizes.require(length <= shape[axis], f"{length} <= {shape[axis]}")
    if starts is None:
        starts = builder.broadcast(relax.const(0, "int64"), shape[:1])

    def locate(index: list[Any], given: Any) -> list[Any]:
        start = given[0](index[0])
        row = start + index[axis]
        if mode == b"circular":  # A negative start stays out of range, which is an error.
            row = tir.select(start < 0, start, row % given[1])
        return replaced(index, axis, row)

    indices = [node.fitted(starts, shape[:1], "write_indices"), as_index(shape[axis])]
    return node.writes.emit(builder, Write(cache, update, shape, indices, locate))
