"""What the files in tests/fixtures/format_2 were made from.

They are never regenerated, so these graphs must keep their arguments, in their order, and the
weights their values. Together the graphs reach every kind of step of a format 2 description.
"""

from functools import partial

import numpy as np
import torch

from support import language_models
from support.cases import attention, fp8, rows, weight_only
from support.values import E4M3, Value, op

F16, BF16, F32 = "float16", "bfloat16", "float32"
# Each function runs at both. They name every symbolic size.
SIZES = [{"m": 37, "b": 2, "s": 5, "t": 70}, {"m": 3, "b": 1, "s": 19, "t": 33}]


def pattern(shape, dtype):
    """Stored values, which depend on no random number generator."""
    return ((np.arange(np.prod(shape)) ** 2 % 13 - 6) / 8).reshape(shape).astype(dtype)


def steps_with_operands(g):
    y = g.linear("m", 24, 32) * g.scale([24]) + g.tensor([24])
    return (y / g.scale(["m", 1]) - g.tensor([24])) * g.tensor(["m", 24]) + g.tensor(["m", 24])


def steps_with_constants(g):
    return (((g.linear("m", 24, 32) * 1.5 + 0.25).clip(-0.5, 2.0)) - 0.125) / 4


def activations(g):
    return [g.linear("m", 24, 32).activate(x) for x in ("relu", "gelu", "gelu_tanh", "silu")]


def bias_residual_relu(g):
    y = g.linear("m", 24, 32, F16) * 0.5 + g.tensor([24], F16) + g.tensor(["m", 24], F16)
    return y.activate("relu")


def bias_gelu_residual(g):
    y = g.linear("m", 72, 64, BF16) + g.tensor([72], BF16)
    return y.activate("gelu") + g.tensor(["m", 72], BF16)


def precise_gelu_tanh(g):
    """cuBLASLt's tanh is too coarse for float32, so this epilogue is staged."""
    return (g.linear("m", 24, 32) + g.tensor([24])).activate("gelu_tanh")


def constant_weight(g):
    weight, bias = (g.given(pattern(shape, F16), constant=True) for shape in ((32, 8), (8,)))
    return g.tensor(["m", 32], F16) @ weight + bias


def batched(g):
    return g.operand(["b", 3, "s", "t"], F32, transposed=True) @ g.tensor([3, "t", 8])


def int8_and_float64(g):
    return g.linear("m", 16, 32, "int8", "int32"), g.linear("m", 8, 16, "float64") * 0.1


def gated_pair(g):
    x = g.tensor(["m", 64], BF16)
    gate, up = (x @ g.weight(64, 40, BF16) + g.tensor([40], BF16) for _ in range(2))
    return gate.activate("silu") * up


def parallel_products(g):
    x = g.tensor(["m", 64], F16)
    return [x @ g.weight(64, n, F16) + g.tensor([n], F16) for n in (32, 16, 8)]


def fp8_scales(g):
    return [fp8.scaled(g, mode, n=144, k=256) for mode in ("tensor", "vector", "block")]


def fp8_staged(g):
    """Scales by batch and row, which cuBLASLt cannot apply, and then every other step."""
    y = g.tensor([2, "m", 64], E4M3).matmul(g.weight(64, 48, E4M3), F32) * g.scale([2, "m", 1])
    y = (y * 0.125 + g.tensor([48]) + 0.25).activate("silu") / g.scale([48]) - g.tensor([48])
    return (y.clip(-1.0, 6.0) + g.tensor([2, "m", 48])).astype(BF16)


def fp8_output(g):
    return fp8.scaled(g, "tensor", n=32, k=64, out=E4M3, out_scale=True)


def mxfp8(g):
    return fp8.mx(g, n=32, k=64)


def int4_weights(g):
    return g.tensor(["m", 1024], BF16) @ weight_only.weight(g, [72, 1024], BF16, zero="int8").T


def other_quantized_weights(g):
    forms = [{"zero": 8}, {"code": "int8"}, {"code": weight_only.E2M1, "scale": weight_only.E8M0}]
    return [g.tensor(["m", 64], F16) @ weight_only.weight(g, [8, 64], F16, **x).T for x in forms]


def shifted_weights(g):
    """`codes * scale + shift`, as GGUF stores them."""
    codes = g.tensor([8, 2, 32], "int8").astype(F32)
    weight = codes * g.scale([8, 2, 1]) + g.tensor([8, 2, 1])
    return g.tensor(["m", 64]) @ weight.reshape(8, 64).T


def experts(g):
    routes, weights = (
        weight_only.draw_routes(g, ["m", 2], 5),
        g.tensor([5, 80, 64], BF16, spread=0.1),
    )
    gate, up = weight_only.halves(weight_only.routed(g.tensor(["m", 64], BF16), weights, routes))
    return gate.activate("silu") * up


def experts_with_biases(g):
    routes, weights = weight_only.draw_routes(g, ["m"], 4), g.tensor([4, 24, 64], F16, spread=0.1)
    y = weight_only.routed(g.tensor(["m", 64], F16), weights, routes)
    return (y + weight_only.of_each(g.tensor([4, 24], F16), routes)) * g.scale(["m", 1], F16)


def _convolved(g, source, weight, transposed=False, stride=1, rescaled=False, **options):
    """Channels last, in f16. On a GPU a later scale is folded into the weight, which rounds it."""
    x, w = g.tensor(source, F16), g.tensor(weight, F16, spread=0.2)
    name, layout = ("conv2d_transpose", "IHWO") if transposed else ("conv2d", "OHWI")
    expr = getattr(op.nn, name)(
        x.expr, w.expr, strides=stride, data_layout="NHWC", kernel_layout=layout, **options
    )

    def convolve(*arrays):
        function = torch.conv_transpose2d if transposed else torch.conv2d
        tensors = (torch.tensor(each).permute(0, 3, 1, 2) for each in arrays)
        return function(*tensors, stride=stride, **options).permute(0, 2, 3, 1).numpy()

    step = np.finfo(F32).eps * (4 + np.prod(weight[1:]) / 16)
    step += rescaled * np.finfo(F16).eps / 2
    return Value(g, expr, convolve(x.exact, w.exact), step * convolve(abs(x.exact), abs(w.exact)))


def conv_with_residual(g):
    y = _convolved(g, ["b", 9, 7, 16], [24, 3, 3, 16], padding=1) + g.tensor([24], F16)
    return (y + g.tensor(["b", 9, 7, 24], F16)).activate("relu")


def conv_with_steps(g):
    """cuDNN applies the bias, and a second kernel the rest."""
    y = _convolved(g, ["b", 9, 8, 16], [16, 3, 2, 8], stride=2, rescaled=True, dilation=2, groups=2)
    y = ((y + g.tensor([16], F16)) * g.scale([16], F16) * 0.5 + 0.25).activate("silu")
    return (y / g.scale([16], F16) - g.tensor([16], F16)).clip(-1.0, 1.5)


def transposed_conv(g):
    y = _convolved(g, ["b", 5, 4, 8], [8, 3, 3, 16], True, 2, padding=1, output_padding=1)
    return y + g.tensor([16], F16)


def depthwise_conv(g):
    y = _convolved(g, ["b", 9, 7, 16], [16, 3, 3, 1], padding=1, groups=16)
    return (y + g.tensor([16], F16)).activate("relu")


def _sum(g, dtype):
    return g.tensor(["m", 96], dtype) + g.tensor(["m", 96], dtype)


def layer_norm_of_kept_sum(g):
    total = _sum(g, F16)
    return rows.wide_norm(total, *rows.vectors(g, 96, F16)), total


def rms_norm_of_kept_sum(g):
    total = _sum(g, BF16)
    normed = rows.norm(total.astype(F32), g.tensor([96], BF16).astype(F32) + 1, centre=False)
    return normed.astype(BF16), total


def softmax_of_kept_sum(g):
    total = g.tensor(["m", "t"], F16) * 0.5 + g.tensor(["m", "t"], F16)
    return rows.softmax(total.astype(F32)).astype(F16), total


def safe_softmax_of_kept_sum(g):
    masked = g.random.random((4, 40)) < [[0], [0.9], [1], [0.5]]
    with np.errstate(invalid="ignore"):
        total = g.tensor(["b", 4, 40], F16) + g.given(np.where(masked, -np.inf, 0).astype(F16))
    scores = total.astype(F32)
    plain, flags = rows.softmax(scores), op.equal(scores.expr, g.constant(-np.inf, F32).expr)
    empty = op.astype(op.min(op.astype(flags, "int32"), -1, keepdims=True), "bool")
    guarded = op.where(empty, g.constant(0, F32).expr, plain.expr)
    return Value(g, guarded, np.nan_to_num(plain.exact), np.nan_to_num(plain.error)), total


def norm_with_steps(g):
    x = (g.tensor(["m", 40]) / g.scale([40]) - g.tensor([40])) * 3 + 0.5
    y = (rows.norm(x, centre=False) * g.scale(["m", 1]) - g.tensor([40])).activate("gelu_tanh")
    return (y / g.scale([40]) + 0.25).clip(0.2, 1.5)


def norm_with_shifted_operands(g):
    """Each step has an operand and a constant, and applies their sum."""
    x = (g.tensor(["m", 40]) - (g.tensor([40]) + 2)) * (g.tensor([40]) + 1) - 0.75
    y = rows.norm(x / 3, centre=False) / (g.scale([40]) + 0.5)
    return y + (g.tensor([40]) + 3)


def group_norm(g):
    x = g.tensor(["b", 12, "s", 4], F16)
    return rows.group_norm(x, *rows.vectors(g, 12, F16), groups=4).activate("silu")


def rotary_halves(g):
    tables = [g.tensor(["b", "s", 32], BF16).reshape("b", 1, "s", 32) for _ in range(2)]
    heads = (rows.heads(g, count, 32) for count in (4, 2))
    normed = [g.tensor([32], BF16) * rows.wide_norm(x, centre=False) for x in heads]
    return [rows.rotate_halves(rows.heads_first(x), *tables) for x in normed]


def rotary_pairs(g):
    tables = [g.tensor(["s", 1, 8], F16).repeat(2, -1) for _ in range(2)]
    return [rows.on_part(rows.rotate_pairs, rows.heads(g, n, 24, F16), *tables) for n in (3, 1)]


def _causal_and_padded(g):
    return attention.both(attention.causal(g), attention.padding(g, "left"))


def _unless_flagged(g):
    return attention.lifted(op.logical_not, np.logical_not, attention.flags(g, "b", 1, "s", "t"))


ATTENTION = {
    "causal": partial(attention.operator, dtype=F16, corner="TopLeft"),
    "windowed": partial(attention.operator, corner="BottomRight", window=9),
    "biased": partial(attention.operator, bias=lambda g: g.tensor([1, 4, "s", "t"], BF16)),
    "masked_bias": attention.ATTENTION_CASES["masked_bias"],
    "padded": partial(
        attention.spelled, mask=_causal_and_padded, guard=True, biases=[([4, "s", "t"], F32)]
    ),
    "filled": partial(attention.spelled, mask=_causal_and_padded, fill=-65504, added=True),
    "masked_out": partial(attention.spelled, mask=_unless_flagged, fill=-1e9),
    "cached": partial(attention.spelled, mask=attention.cached, stale=True, guard=True),
    "packed": partial(attention.spelled, mask=partial(attention.packed, length=50)),
    "capped": partial(attention.spelled, mask=attention.causal, cap=2, dtype=F16),
    "sinks": partial(attention.spelled, mask=attention.causal, sinks=True),
}

_BUILDERS = [
    *(steps_with_operands, steps_with_constants, activations, bias_residual_relu),
    *(bias_gelu_residual, precise_gelu_tanh, constant_weight, batched, int8_and_float64),
    *(gated_pair, parallel_products, fp8_scales, fp8_staged, fp8_output, mxfp8, int4_weights),
    *(other_quantized_weights, shifted_weights, experts, experts_with_biases),
    *(conv_with_residual, conv_with_steps, transposed_conv, depthwise_conv),
    *(layer_norm_of_kept_sum, rms_norm_of_kept_sum, softmax_of_kept_sum, safe_softmax_of_kept_sum),
    *(norm_with_steps, norm_with_shifted_operands, group_norm, rotary_halves, rotary_pairs),
]
# The CPU's library has all of these, under these names.
GRAPHS = {build.__name__: build for build in _BUILDERS}
GRAPHS |= {f"{name}_attention": build for name, build in ATTENTION.items()}
# Hopper's library has these, each on the backend that is named.
ON_HOPPER = {
    **dict.fromkeys(["bias_residual_relu", "precise_gelu_tanh", "constant_weight"], "cublas"),
    **dict.fromkeys(["batched", "fp8_scales", "fp8_staged", "fp8_output", "mxfp8"], "cublas"),
    **dict.fromkeys(["conv_with_residual", "conv_with_steps", "transposed_conv"], "cudnn"),
    **dict.fromkeys(["windowed_attention", "masked_bias_attention", "padded_attention"], "cudnn"),
    **dict.fromkeys(["bias_gelu_residual", "int4_weights", "experts"], "cutlass"),
    **dict.fromkeys(["depthwise_conv", "rms_norm_of_kept_sum", "causal_attention"], "cutlass"),
}

# In neither the order of their names nor that of their sizes.
WEIGHTS = {
    "norm.weight": pattern((5,), F32),
    "linear.weight": pattern((4, 6), BF16),
    "codes": pattern((2, 8), E4M3),
    "step": np.array(7, "int64"),
    "empty": pattern((0, 3), F16),
    "bias": pattern((3,), F16),
}
# After these, each of the model's next 8 tokens leads by 0.35, ten times the error of float16.
PROMPTS = [[103, 35, 183, 70, 71, 164, 78, 164, 229], [110, 242, 61, 137]]


def language_model():
    """Its weights take four values, so they compress, and numpy never changes their stream."""
    sizes = {"hidden_size": 64, "intermediate_size": 32, "tie_word_embeddings": True}
    model = language_models.build("llama", num_attention_heads=2, num_key_value_heads=1, **sizes)
    random = np.random.RandomState(0)
    for name, parameter in sorted(model.named_parameters()):
        levels = [0.5, 0.75, 1, 1.25] if "norm" in name else [-0.375, -0.125, 0.125, 0.375]
        parameter.data = torch.tensor(random.choice(levels, parameter.shape), dtype=torch.float32)
    return model
