"""`RNN`, `GRU`, `LSTM` and `LinearAttention`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from tvm import relax
from tvm.relax import op

from .... import tir
from ....ir.linear_attention import Operands, linear_attention
from ....ir.queries import as_index, compute_dtype, dtype_of, is_constant, is_empty, shape_of
from ....ir.shapes import equals
from ....ir.writing import copy_of
from ...common.recurrent import GRU, LSTM, Activation, Elman, recurrent_layer
from ...common.slicing import window
from ...errors import ModelError
from .registry import CONVERTERS, OnnxNode, converts, validated

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
# Each activation with the defaults of the parameters that it takes, which are alpha and then beta.
_ACTIVATIONS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    **{"LeakyRelu": (0.01,), "ThresholdedRelu": (1.0,), "Elu": (1.0,)},
    **{"Affine": (1.0, 0.0), "ScaledTanh": (1.0, 1.0), "HardSigmoid": (0.2, 0.5)},
}


@converts(*_GATES)
def _recurrent(node: OnnxNode) -> relax.Expr:
    builder, x = node.builder, node.x
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    reversals = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    time_axis, sides = int(bool(node.attrs.get("layout", 0))), len(reversals)
    node.attrs.get("output_sequence")  # Before opset 7 it let the first output be left out.
    steps, batch = shape_of(x)[time_axis], shape_of(x)[1 - time_axis]
    size = node.attrs.get("hidden_size") or shape_of(node.inputs[2])[-1]
    rows, width = _GATES[node.name] * size, shape_of(node.inputs[1])[-1]
    x = node.fitted(x, [*shape_of(x)[:2], width], "X")

    def given(position: int, name: str, shape: list[Any]) -> Any:
        value = node.inputs[position]
        return None if value is None else node.fitted(value, shape, name)

    w, r = given(1, "W", [sides, rows, width]), given(2, "R", [sides, rows, size])
    biases, peepholes = given(3, "B", [sides, 2 * rows]), given(7, "P", [sides, 3 * size])
    if (lengths := given(4, "sequence_lens", [batch])) is not None:
        error = "ValueError: a sequence's length is negative, or exceeds the input's"
        lengths = validated(builder, lengths, _is_within, error, as_index(steps))
    state_shape = [batch, sides, size] if time_axis else [sides, batch, size]
    names = ["initial_h", "initial_c"][: 1 + (node.name == "LSTM")]
    initial = [given(5 + i, name, state_shape) for i, name in enumerate(names)]

    activations, results = _activations(node, sides), []
    for side, is_reversed in enumerate(reversals):
        of_side = partial(_slice, node, start=side)
        own = [next(activations) for _ in _DEFAULTS[node.name]]
        cell, bias = _cell(node, of_side(r), of_side(biases), of_side(peepholes), own)
        zeros = builder.broadcast(relax.const(0, node.dtype), [batch, size])
        first = [zeros if each is None else of_side(each, axis=time_axis) for each in initial]
        options = {"is_reversed": is_reversed, "time_axis": time_axis, "lengths": lengths}
        outputs, last = recurrent_layer(builder, cell, x, of_side(w), bias, first, **options)
        if lengths is not None:  # As in onnxruntime, an empty sequence ends in zeros.
            has_steps = builder.reshape(lengths, [batch, 1]) > relax.const(0, "int32")
            last = [builder.emit(op.where(has_steps, each, zeros)) for each in last]
        results.append([outputs, *last])

    def stacked(parts: Any, axis: int) -> relax.Expr:
        parts = [builder.emit(op.expand_dims(part, axis)) for part in parts]
        return builder.emit(op.concat(parts, axis)) if sides > 1 else parts[0]

    outputs, *states = zip(*results, strict=True)
    y = builder.permute(stacked(outputs, 1), [2, 0, 1, 3] if time_axis else range(4))
    # After no steps, a state would be the caller's own tensor.
    return node.outputs(y, *(copy_of(builder, stacked(each, time_axis)) for each in states))


def _is_within(length: Any, steps: Any) -> Any:
    return tir.all_of(length >= 0, length <= steps)


def _slice(node: OnnxNode, x: Any, start: int, length: int | None = None, axis: int = 0) -> Any:
    """Without a `length` the axis is dropped. A weight stays a constant, so that it is packed."""
    if x is None:
        return None
    if is_constant(x):
        at = start if length is None else range(start, start + length)
        return relax.const(x.value.numpy().take(at, axis), str(x.ty.dtype))
    part = window(node.builder, x, axis, start, length or 1, 1)
    return part if length else node.builder.emit(op.squeeze(part, [axis]))


def _cell(
    node: OnnxNode, r: relax.Expr, biases: Any, peepholes: Any, activations: list[Activation]
) -> tuple[Any, relax.Expr | None]:
    """The cell, and the bias of the inputs' projection."""
    builder, (rows, size) = node.builder, shape_of(r)
    bias, own_bias = (_slice(node, biases, start, rows) for start in (0, rows))
    clip = node.attrs.get("clip")

    def clipped(activation: Activation) -> Activation:
        return activation if clip is None else lambda x: activation(op.clip(x, -clip, clip))

    # As in onnxruntime, an LSTM's cell state is not clipped.
    activations = [*map(clipped, activations[:2]), *activations[2:]]
    if node.name == "GRU" and node.attrs.get("linear_before_reset"):
        return GRU(r, own_bias, "zr", activations), bias
    if biases is not None:
        bias = builder.emit(builder.upcast(bias) + builder.upcast(own_bias))
    if node.name == "GRU":
        gates, new = _slice(node, r, 0, 2 * size), _slice(node, r, 2 * size, size)
        return GRU(gates, None, "zr", activations, new), bias
    if node.name == "RNN":
        return Elman(r, *activations), bias
    return LSTM(r, "iofc", activations, peepholes, bool(node.attrs.get("input_forget"))), bias


def _activations(node: OnnxNode, sides: int) -> Iterator[Activation]:
    """Those of the first direction, and then those of the second."""
    known = {name.lower(): name for name in _ACTIVATIONS}
    names = [each.decode() for each in node.attrs.get("activations", ())]
    names, count = names or _DEFAULTS[node.name] * sides, len(_DEFAULTS[node.name]) * sides
    if len(names) < count:
        raise ModelError(f"it needs {count} activations, and has {len(names)}")
    # An activation consumes only the parameters that it takes.
    listed = [iter(node.attrs.get(f"activation_{key}", ())) for key in ("alpha", "beta")]
    for name in names:
        if name.lower() not in known:
            raise ModelError(f"the activation {name} is not supported")
        defaults = _ACTIVATIONS[known[name.lower()]]
        yield partial(_activate, node, known[name.lower()], list(map(next, listed, defaults)))


def _activate(node: OnnxNode, name: str, parameters: list[float], x: relax.Expr) -> relax.Expr:
    dtype, x = compute_dtype(node.dtype), node.builder.emit(x)
    numbers = [relax.const(each, dtype) for each in parameters]
    match name:
        case "Relu" | "Tanh" | "Sigmoid":
            return {"Relu": op.nn.relu, "Tanh": op.tanh, "Sigmoid": op.sigmoid}[name](x)
        case "Softsign":
            return x / (op.abs(x) + relax.const(1, dtype))
        case "Affine":
            return x * numbers[0] + numbers[1]
        case "HardSigmoid":
            return op.clip(x * numbers[0] + numbers[1], 0, 1)
        case "ScaledTanh":
            return op.tanh(x * numbers[1]) * numbers[0]
    attrs = dict(zip(["alpha"], parameters, strict=False))
    return CONVERTERS[name](replace(node, name=name, inputs=[x], attrs=attrs))


@converts("LinearAttention")
def _linear_attention(node: OnnxNode) -> relax.Expr:
    """Several queries for one state, and the states after each token, are left to ONNX's loop."""
    builder, attrs, (query, key, value, state, decay, beta) = (
        node.builder,
        node.attrs,
        (node.inputs[i] for i in range(6)),
    )
    rule = node.choice("update_rule", "gated_delta", "linear", "gated", "delta")
    key_heads, tokens = attrs["kv_num_heads"], shape_of(query)[:2]
    heads = attrs.get("v_num_heads") or key_heads
    if attrs["q_num_heads"] != key_heads or node.output_count > 2 or is_empty(tokens):
        return NotImplemented
    if (decay is not None, beta is not None) != ("gated" in rule, "delta" in rule):
        raise ModelError(f"its decay and beta do not fit update_rule={rule}")
    attrs.get("chunk_size")  # Only a hint.

    def by_heads(x: relax.Expr, count: int) -> relax.Expr:
        return node.sizes.reshaped(x, [*tokens, count, shape_of(x)[2] // count])

    def gate(x: relax.Expr | None, default: float) -> relax.Expr:
        if x is None:
            return builder.broadcast(relax.const(default, "float32"), [*tokens, heads])
        x = node.fitted(x, [*tokens, width := shape_of(x)[2]], "a gate")
        is_by_head = equals(width, 1) or equals(width, heads)
        return builder.broadcast(x, [*tokens, heads]) if is_by_head else by_heads(x, heads)

    query, key, value = map(by_heads, (query, key, value), (key_heads, key_heads, heads))
    if state is not None:
        state = node.fitted(state, [tokens[0], *shape_of(state)[1:]], "past_state")
    operands = Operands(query, key, value, gate(decay, 0), gate(beta, 1), None, state)
    scale = attrs.get("scale") or int(shape_of(key)[3]) ** -0.5
    output, last = linear_attention(builder, operands, scale=scale, delta="delta" in rule)
    output = builder.reshape(
        builder.cast(output, node.dtype), [*tokens, heads * shape_of(value)[3]]
    )
    return node.outputs(
        output, builder.cast(last, node.dtype if state is None else dtype_of(state))
    )
