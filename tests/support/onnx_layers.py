"""Single nodes of attention and of onnxruntime's fused layers, each with inputs to run it on."""

from dataclasses import dataclass, field

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

_RANDOM = np.random.default_rng(0)
# The sizes of the named axes.
SIZES = {"batch": 2, "length": 5, "past": 3, "total": 8, "keys": 7, "room": 12}


@dataclass
class Given:
    """An input of the model whose axes may have names, or with no `shape` a weight."""

    value: np.ndarray
    shape: tuple | None = None


def floats(*shape):
    return Given(_RANDOM.standard_normal([SIZES.get(n, n) for n in shape], "float32"), shape)


def weight(*shape, spread=1.0):
    return Given(floats(*shape).value * np.float32(spread))


def integers(values, *shape, dtype="int32"):
    return Given(np.array(values, dtype), shape or np.shape(values))


def flags(*shape):
    return Given(floats(*shape).value > -0.5, shape)


@dataclass
class Layer:
    operator: str
    inputs: list
    attributes: dict = field(default_factory=dict)
    # Which of its outputs the model returns.
    outputs: tuple = (0,)

    def _named(self, dtype):
        return {
            f"x{i}": Given(
                x.value.astype(dtype) if x.value.dtype == "float32" else x.value, x.shape
            )
            for i, x in enumerate(self.inputs)
            if x is not None
        }

    def feeds(self, dtype="float32"):
        return {name: x.value for name, x in self._named(dtype).items() if x.shape is not None}

    def model(self, dtype="float32", dynamic=True):
        domain, _, name = self.operator.rpartition(".")
        named = self._named(dtype)
        inputs = [f"x{i}" if x else "" for i, x in enumerate(self.inputs)]
        outputs = [f"y{i}" * (i in self.outputs) for i in range(self.outputs[-1] + 1)]
        declared = [
            helper.make_tensor_value_info(
                key,
                helper.np_dtype_to_tensor_dtype(x.value.dtype),
                x.shape if dynamic else x.value.shape,
            )
            for key, x in named.items()
            if x.shape is not None
        ]
        graph = helper.make_graph(
            [helper.make_node(name, inputs, outputs, domain=domain, **self.attributes)],
            "layer",
            declared,
            [helper.make_empty_tensor_value_info(key) for key in outputs if key],
            [numpy_helper.from_array(x.value, key) for key, x in named.items() if x.shape is None],
        )
        opsets = [helper.make_opsetid("", 24), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def expected(self, dtype="float32"):
        """What onnxruntime computes in float32, from operands that are rounded to `dtype`."""
        rounded = [self._named(dtype).get(f"x{i}") for i in range(len(self.inputs))]
        wide = [
            x and Given(x.value.astype("float32") if x.value.dtype == dtype else x.value, x.shape)
            for x in rounded
        ]
        layer = Layer(self.operator, wide, self.attributes, self.outputs)
        session = onnxruntime.InferenceSession(layer.model().SerializeToString())
        return session.run(None, layer.feeds())


def _tokens(*widths, length="length", batch="batch"):
    return [floats(batch, length, width) for width in widths]


def _pasts(length="past", heads=2, batch="batch"):
    return [floats(batch, heads, length, 16) for _ in "kv"]


def _tables(pairs):
    angles = weight(16, pairs).value
    return [Given(np.cos(angles)), Given(np.sin(angles))]


def _standard(*inputs, outputs=(0,), **attributes):
    return Layer("Attention", list(inputs), attributes, outputs)


def _merged(*inputs, outputs=(0,), width=96, **attributes):
    operands = [*_tokens(24), weight(24, width, spread=0.2), weight(width), *inputs]
    return Layer("com.microsoft.Attention", operands, {"num_heads": 2, **attributes}, outputs)


def _multi_head(*inputs, outputs=(0,), **attributes):
    attributes["num_heads"] = 2
    return Layer("com.microsoft.MultiHeadAttention", list(inputs), attributes, outputs)


def _grouped(operands, pasts, lengths, total, *rest, **attributes):
    last_keys = integers(np.array(lengths) - 1, operands[0].shape[0])
    inputs = [*operands, *pasts, last_keys, total, *rest]
    attributes |= {"num_heads": 6, "kv_num_heads": 2}
    return Layer("com.microsoft.GroupQueryAttention", inputs, attributes, (0, 1, 2))


def _total(length):
    return Given(np.array(length, "int32"))


_PADDING = integers([[1, 1, 1, 1, 1], [0, 1, 1, 0, 0]], "batch", "length")
_POSITIONS = integers([[0, 1, 2, 3, 4], [9, 3, 3, 15, 0]], "batch", "length", dtype="int64")
_NO_PAST = [None, None]
_HEADS = {"q_num_heads": 6, "kv_num_heads": 2}


def _by_heads(keys="keys"):
    return floats("batch", 6, "length", 16), *_pasts(keys)


ATTENTIONS = {
    "causal, after a past": _standard(
        *_tokens(96, 32, 32), None, *_pasts(), outputs=(0, 1, 2), is_causal=1, **_HEADS
    ),
    "causal, on more keys": _standard(*_by_heads(), is_causal=1, scale=0.4),
    "boolean mask": _standard(*_by_heads(), flags("batch", 1, "length", "keys")),
    "capped, with a bias": _standard(*_by_heads(), floats("length", "keys"), softcap=1.5),
    "lengths": _standard(*_by_heads(), None, *_NO_PAST, integers([7, 2], "batch", dtype="int64")),
    "causal, with lengths": _standard(
        *_by_heads(), None, *_NO_PAST, integers([7, 6], "batch", dtype="int64"), is_causal=1
    ),
    "merged, padded": _merged(_PADDING),
    "merged, with lengths": _merged(
        integers([5, 0], "batch"), qkv_hidden_sizes=[32, 32, 16], width=80
    ),
    "merged, with ends and starts": _merged(integers([5, 4, 1, 2], "2 * batch"), scale=0.3),
    "merged, after a past": _merged(
        None, floats(2, "batch", 2, "past", 16), outputs=(0, 1), unidirectional=1
    ),
    "multi-head, across": _multi_head(
        *_tokens(32), *_tokens(32, 48, length="keys"), weight(112), integers([7, 3], "batch")
    ),
    "multi-head, on cached heads": _multi_head(*_tokens(32), *_pasts("keys"), weight(96)),
    "multi-head, after a past": _multi_head(
        *_tokens(32, 32, 32),
        None,
        integers([[1] * 8, [0, 0] + [1] * 6], "batch", "total"),
        floats(1, 2, "length", "total"),
        *_pasts(),
        outputs=(0, 1, 2),
        unidirectional=1,
        mask_filter_value=-3.0,
    ),
    "grouped, a prompt": _grouped(_tokens(96, 32, 32), _NO_PAST, [5, 5], _total(5)),
    "grouped, a padded prompt": _grouped(
        _tokens(96, 32, 32), _pasts(0), [5, 3], _total(5), *_tables(8), do_rotary=1
    ),
    "grouped, packed, a window": _grouped(
        [*_tokens(160, batch=1), None, None],
        _pasts(batch=1),
        [8],
        integers([8]),
        *_tables(8),
        do_rotary=1,
        rotary_interleaved=1,
        local_window_size=3,
    ),
    "grouped, a step in a cache with room": _grouped(
        _tokens(96, 32, 32, length=1), _pasts("room"), [9, 4], _total(9), *_tables(8), do_rotary=1
    ),
    "grouped, a bias and a cache with room": _grouped(
        _tokens(96, 32, 32, length=1),
        _pasts("room"),
        [8, 4],
        _total(8),
        *[None] * 3,
        floats("batch", 1, 1, 8),
    ),
    "grouped, a prompt with positions": _grouped(
        _tokens(96, 32, 32),
        _NO_PAST,
        [5, 2],
        _total(5),
        *_tables(8),
        _POSITIONS,
        do_rotary=1,
        local_window_size=2,
    ),
    "grouped, both ways": _grouped(_tokens(96, 32, 32), _NO_PAST, [5, 3], _total(5), causal=0),
    "grouped, capped, with sinks": _grouped(
        _tokens(96, 32, 32), _NO_PAST, [5, 5], _total(5), *[None] * 4, weight(6), softcap=2.0
    ),
    "grouped, smooth, with a bias": _grouped(
        _tokens(96, 32, 32, length=1),
        _pasts(7),
        [8, 5],
        _total(8),
        *_tables(8),
        integers([[2], [11]], "batch", 1, dtype="int64"),
        floats("batch", 1, 1, 8),
        do_rotary=1,
        smooth_softmax=1,
    ),
}

_IDS = integers([[0, 1, 2, 3, 4], [9, 3, 3, 15, 0]], "batch", "length")
OTHERS = {
    "rotary, on part of each head": Layer(
        "com.microsoft.RotaryEmbedding",
        [*_tokens(48), _POSITIONS, *_tables(4)],
        {"num_heads": 3, "rotary_embedding_dim": 8, "interleaved": 1},
    ),
    "rotary, from a first position": Layer(
        "com.microsoft.RotaryEmbedding",
        [*_tokens(48), integers([6], dtype="int64"), *_tables(8)],
    ),
    "skip norm": Layer(
        "com.microsoft.SkipLayerNormalization",
        [*_tokens(24), floats(1, "length", 24), weight(24), weight(24), weight(24)],
        outputs=(0, 3),
    ),
    "skip RMS norm": Layer(
        "com.microsoft.SkipSimplifiedLayerNormalization",
        [*_tokens(24, 24), weight(24)],
        {"epsilon": 0.5},
        (0, 3),
    ),
    "RMS norm": Layer("SimplifiedLayerNormalization", [*_tokens(24), weight(24)], {"axis": -1}),
    "embedding": Layer(
        "com.microsoft.EmbedLayerNormalization",
        [_IDS, _PADDING, *(weight(n, 24) for n in (16, 8, 2)), weight(24), weight(24), _PADDING],
        outputs=(0, 1, 2),
    ),
    **{
        name: Layer(f"com.microsoft.{name}", [*_tokens(24), weight(24)][:count])
        for name, count in (("Gelu", 1), ("BiasGelu", 2), ("FastGelu", 2), ("QuickGelu", 1))
    },
    "fused matmul": Layer(
        "com.microsoft.FusedMatMul",
        [floats(5, 3, 8), floats(3, 7, 8)],
        {"transBatchA": 1, "transB": 1, "alpha": 0.5},
    ),
}
