"""Matmuls, softmax and the normalizations."""

from tvm import relax
from tvm.relax import op

from ....ir.queries import dtype_of, is_empty, is_float, shape_of
from ...common.normalization import normalize, softmax
from ...common.slicing import replaced
from ...errors import ModelError
from ..protos import dtype_named
from .registry import OnnxNode, converts, in_float32

converts("BatchNormalization", "LRN")(in_float32)


@converts("LogSoftmax")
def _log_softmax(node: OnnxNode) -> relax.Expr:
    node.axis(-1)  # Refuses an axis that is out of range.
    # Before opset 13 TVM's converter reshapes its input, which fails for an empty one.
    return node.x if is_empty(shape_of(node.x)) else in_float32(node)


@converts("MatMul")
def _matmul(node: OnnxNode) -> relax.Expr:
    return node.builder.cast(node.builder.matmul(*node.inputs), node.dtype)


@converts("Gemm")
def _gemm(node: OnnxNode) -> relax.Expr:
    """TVM's converter scales A before the product, which costs a pass over A and rounds it."""
    builder, (a, b, addend), attrs = node.builder, node.inputs[:3], node.attrs
    alpha, beta = attrs.get("alpha", 1), attrs.get("beta", 1)
    if not is_float(node.dtype) and (alpha % 1 or beta % 1):
        raise ModelError("integers need a whole alpha and beta")
    a = builder.transpose(a) if attrs.get("transA") else a
    b = builder.transpose(b) if attrs.get("transB") else b
    return builder.cast(builder.matmul(a, b, addend, alpha, beta), node.dtype)


@converts("Einsum")
def _einsum(node: OnnxNode) -> relax.Expr:
    return op.einsum(list(node.inputs), node.attrs["equation"].decode().replace(" ", ""))


@converts("Softmax")
def _softmax(node: OnnxNode) -> relax.Expr:
    if node.opset >= 13 and node.axis(-1) == node.x.ty.ndim - 1:
        return softmax(node.builder, node.x, node.dtype)
    return in_float32(node)


@converts("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _normalize(node: OnnxNode) -> relax.Expr:
    builder, (x, weight, bias) = node.builder, node.inputs[:3]
    rank, epsilon = x.ty.ndim - node.axis(-1), node.attrs.get("epsilon", 1e-5)
    centre = node.name == "LayerNormalization"
    result = normalize(builder, x, rank, weight, bias, epsilon, centre=centre)
    if not centre or node.output_count == 1:
        return node.outputs(builder.cast(result, dtype_of(weight)))
    wide, axes = builder.upcast(x), list(range(-rank, 0))
    variance = op.variance(wide, axes, keepdims=True) + relax.const(epsilon, dtype_of(wide))
    statistics = map(builder.emit, (op.mean(wide, axes, keepdims=True), op.rsqrt(variance)))
    stashed = (builder.cast(x, dtype_named(node.attrs.get("stash_type", 1))) for x in statistics)
    return node.outputs(builder.cast(result, dtype_of(weight)), *stashed)


@converts("LpNormalization")
def _normalize_length(node: OnnxNode) -> relax.Expr:
    x, axis, power = node.builder.upcast(node.x), node.axis(-1), node.attrs.get("p", 2)
    if power not in (1, 2):
        raise ModelError("p must be 1 or 2")
    total = op.sum(op.abs(x) if power == 1 else x * x, axis, keepdims=True)
    length = node.builder.emit(total if power == 1 else op.sqrt(total))
    zero = relax.const(0, dtype_of(x))
    return node.result(op.where(op.equal(length, zero), zero, x / length))


@converts("GroupNormalization")
def _normalize_groups(node: OnnxNode) -> relax.Expr:
    (x, *parameters), groups = node.inputs, node.attrs["num_groups"]
    # Before opset 21 the scale and the bias had one value for each group.
    count = groups if node.opset < 21 else shape_of(parameters[0])[0]
    parameters = [node.fitted(each, [count], "the scale or the bias") for each in parameters]
    if node.opset >= 21:
        x = node.fitted(x, replaced(shape_of(x), 1, count), "the input")
    elif not isinstance(shape_of(x)[1], int):
        raise ModelError("the number of channels must be static; fix the axes with `sizes`")
    node.sizes.require_multiple(shape_of(x)[1], groups)
    return in_float32(node, [x, *parameters])


@converts("InstanceNormalization")
def _normalize_instances(node: OnnxNode) -> relax.Expr:
    builder, rank, epsilon = node.builder, node.x.ty.ndim - 2, node.attrs.get("epsilon", 1e-5)
    x, weight, bias = map(builder.upcast, node.inputs)
    weight, bias = (builder.reshape(p, [*shape_of(p), *[1] * rank]) for p in (weight, bias))
    normalized = normalize(builder, x, rank, None, None, epsilon, centre=True)
    return node.result(normalized * weight + bias)


@converts("Dropout")
def _dropout(node: OnnxNode) -> relax.Expr:
    node.attrs.get("ratio")  # It affects only training, which `check_node` has refused.
    kept = relax.const(1, "bool" if node.opset >= 10 else node.dtype)
    return node.outputs(node.x, node.builder.broadcast(kept, shape_of(node.x)))
