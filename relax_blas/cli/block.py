"""The transformer block that `relax-blas run` builds when it is given no file."""

import numpy as np
from tvm import relax

from ..frontends.common.normalization import normalize, softmax
from ..ir.builder import Builder
from ..ir.queries import dtype_of, shape_of
from .models import Example

_HEAD_DIM = 64
_EPSILON = 1e-5

# A layer's weight, [out, in], and its bias.
Layers = dict[str, tuple[np.ndarray, np.ndarray]]


def transformer_block(on_gpu: bool) -> Example:
    # Small on a CPU, where stock TVM manages about one GFLOP a second.
    batch, tokens, width, dtype = (8, 256, 1024, "float16") if on_gpu else (1, 128, 256, "float32")
    generator = np.random.default_rng(0)

    def layer(outputs: int, inputs: int) -> tuple[np.ndarray, np.ndarray]:
        weight = generator.standard_normal((outputs, inputs)) / np.sqrt(inputs)
        return weight.astype(dtype), generator.standard_normal(outputs).astype(dtype)

    layers = {name: layer(width, width) for name in ("query", "key", "value", "out")}
    layers |= {"up": layer(4 * width, width), "down": layer(width, 4 * width)}
    x = generator.standard_normal((batch, tokens, width)).astype(dtype)

    blocks = relax.BlockBuilder()
    parameter = relax.Var("x", relax.TensorType(x.shape, dtype))
    with blocks.function("main", [parameter]):
        with blocks.dataflow():
            result = blocks.emit_output(_in_relax(Builder(blocks), parameter, layers))
        blocks.emit_func_output(result)
    expected = _in_numpy(x.astype("float64"), layers)
    return Example("a transformer block", blocks.get(), [x], "numpy in float64", [expected])


def _in_relax(builder: Builder, x: relax.Expr, layers: Layers) -> relax.Expr:
    (batch, tokens, width), dtype = shape_of(x), dtype_of(x)

    def linear(name: str, x: relax.Expr) -> relax.Expr:
        weight, bias = (relax.const(each, dtype) for each in layers[name])
        return builder.cast(builder.matmul(x, builder.transpose(weight), bias), dtype)

    def norm(x: relax.Expr) -> relax.Expr:
        return normalize(builder, x, 1, None, None, _EPSILON, centre=True)

    def heads(x: relax.Expr) -> relax.Expr:
        split = builder.reshape(x, [batch, tokens, width // _HEAD_DIM, _HEAD_DIM])
        return builder.permute(split, [0, 2, 1, 3])

    normed = norm(x)
    query, key, value = (heads(linear(name, normed)) for name in ("query", "key", "value"))
    scores = builder.matmul(query, builder.transpose(key))
    weights = softmax(builder, builder.scale(scores, _HEAD_DIM**-0.5), dtype)
    context = builder.permute(builder.cast(builder.matmul(weights, value), dtype), [0, 2, 1, 3])
    x = builder.emit(x + linear("out", builder.reshape(context, [batch, tokens, width])))
    hidden = builder.emit(relax.op.nn.gelu_tanh(builder.upcast(linear("up", norm(x)))))
    return builder.emit(x + linear("down", builder.cast(hidden, dtype)))


def _in_numpy(x: np.ndarray, layers: Layers) -> np.ndarray:
    def linear(name: str, x: np.ndarray) -> np.ndarray:
        weight, bias = (each.astype("float64") for each in layers[name])
        return x @ weight.T + bias

    def norm(x: np.ndarray) -> np.ndarray:
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + _EPSILON)

    def heads(x: np.ndarray) -> np.ndarray:
        return x.reshape(*x.shape[:2], -1, _HEAD_DIM).swapaxes(1, 2)

    query, key, value = (heads(linear(name, norm(x))) for name in ("query", "key", "value"))
    exponentials = np.exp(query @ key.swapaxes(2, 3) / np.sqrt(_HEAD_DIM))
    context = exponentials / exponentials.sum(-1, keepdims=True) @ value
    x = x + linear("out", context.swapaxes(1, 2).reshape(x.shape))
    up = linear("up", norm(x))
    gelu = 0.5 * up * (1 + np.tanh(np.sqrt(2 / np.pi) * (up + 0.044715 * up * up * up)))
    return x + linear("down", gelu)
