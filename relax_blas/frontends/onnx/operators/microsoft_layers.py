"""The fused layers, besides attention, that onnxruntime's optimizer leaves in a file."""

from functools import reduce

from tvm import relax
from tvm.relax import op

from ....ir.gathering import gather
from ....ir.queries import dtype_of, shape_of
from ....ir.shapes import same_size
from ...common.normalization import normalize
from ...common.slicing import arange
from ..broadcasting import with_equal_sizes
from .registry import OnnxNode, converts
from .scoring import with_rank


def _sum(node: OnnxNode, *addends: relax.Expr | None) -> relax.Expr:
    """The sum of the addends that are not None, in float32 or wider."""
    terms = [node.builder.upcast(x) for x in addends if x is not None]
    return node.builder.emit(reduce(op.add, terms))


@converts("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def _gelu(node: OnnxNode) -> relax.Expr:
    return node.result(op.nn.gelu(_sum(node, *node.inputs)))


@converts("com.microsoft.FastGelu")
def _fast_gelu(node: OnnxNode) -> relax.Expr:
    result = node.builder.gelu_tanh(_sum(node, *node.inputs), node.dtype)
    return node.builder.cast(result, node.dtype)


@converts("com.microsoft.QuickGelu")
def _quick_gelu(node: OnnxNode) -> relax.Expr:
    x = node.builder.upcast(node.x)
    return node.result(x * op.sigmoid(node.builder.scale(x, node.attrs.get("alpha", 1.702))))


@converts("com.microsoft.FusedMatMul")
def _fused_matmul(node: OnnxNode) -> relax.Expr:
    builder, operands = node.builder, []
    for x, side in zip(node.inputs, "AB", strict=True):
        if node.attrs.get(f"transBatch{side}") and x.ty.ndim > 2:
            x = builder.permute(x, [*range(1, x.ty.ndim - 1), 0, -1])
        is_transposed = node.attrs.get(f"trans{side}") and x.ty.ndim > 1
        operands.append(builder.transpose(x) if is_transposed else x)
    a, b = with_equal_sizes("MatMul", operands, node.attrs, node.sizes)
    return builder.cast(builder.matmul(a, b, alpha=node.attrs.get("alpha", 1)), node.dtype)


@converts("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_norm(node: OnnxNode) -> relax.Expr:
    builder, (x, skip, weight) = node.builder, node.inputs[:3]
    centre = "Simplified" not in node.name
    shift, bias = node.inputs[3:5] if centre else (None, node.inputs[3])
    x = node.fitted(x, [*shape_of(x)[:-1], *shape_of(weight)], "the input")
    shape = shape_of(x)[x.ty.ndim - with_rank(skip, "skip", *range(1, x.ty.ndim + 1)).ty.ndim :]
    shape[0] = 1 if same_size(shape_of(skip)[0], 1) else shape[0]
    total = builder.cast(_sum(node, x, bias, node.fitted(skip, shape, "skip")), node.dtype)
    epsilon = node.attrs.get("epsilon", 1e-12)
    result = normalize(builder, total, 1, weight, shift, epsilon, centre=centre)
    # Outputs 1 and 2 are the mean and the deviation. `check_graph` refuses a model that reads them.
    return node.outputs(result, result, result, total)


@converts("com.microsoft.EmbedLayerNormalization")
def _embed_and_normalize(node: OnnxNode) -> relax.Expr:
    builder = node.builder
    ids, segments, *tables, weight, shift, mask, positions = node.inputs[:9]
    word_table, position_table, segment_table = tables
    batch, length = shape_of(with_rank(ids, "input_ids", 2))
    if positions is None:
        positions = builder.reshape(arange(builder, 0, 1, length, "int64"), [1, length])

    def rows(table: relax.Expr, ids: relax.Expr, name: str) -> relax.Expr:
        is_shared = same_size(shape_of(with_rank(ids, name, 2))[0], 1)
        ids = node.fitted(ids, [1 if is_shared else batch, length], name)
        shape = [*shape_of(ids), shape_of(with_rank(table, f"the table of {name}", 2))[1]]
        return gather(builder, table, ids, shape, lambda i, ids: [ids(*i[:2]), i[2]], wrap=False)

    parts = [rows(word_table, ids, "input_ids"), rows(position_table, positions, "position_ids")]
    parts += [] if segments is None else [rows(segment_table, segments, "segment_ids")]
    total = builder.cast(_sum(node, *parts), dtype_of(word_table))
    epsilon = node.attrs.get("epsilon", 1e-12)
    result = normalize(builder, total, 1, weight, shift, epsilon, centre=True)
    node.attrs.get("mask_index_type")  # Only onnxruntime's shape inference reads it.
    if mask is None:
        return node.outputs(result, builder.broadcast(relax.const(0, "int32"), [batch]), total)
    is_token = op.equal(node.fitted(mask, [batch, length], "mask"), relax.const(1, dtype_of(mask)))
    return node.outputs(result, op.sum(op.astype(is_token, "int32"), 1), total)
