"""Refuses the parts of ONNX for which TVM's importer would silently give a wrong result."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
import tvm
from tvm.relax.frontend.onnx import onnx_frontend

from ...ops.expressions import dtype_of, has_shape, is_empty, is_float, is_tensor, op_name, shape_of
from ..errors import ModelError
from .operators import CONVERTERS, constant

STANDARD_DOMAINS = ("", "ai.onnx")
# onnxruntime's operators that TVM converts for us, under their bare names.
_LEFT_TO_TVM = {"com.microsoft.MatMulInteger16"}
# TVM's gives NaN for a constant input.
_MISMATCHED = {"MeanVarianceNormalization"}
# The outputs that are not computed, by the end of an operator's name; the first that fits counts.
_PLACEHOLDERS = {
    "EmbedLayerNormalization": slice(0),
    "SkipLayerNormalization": slice(1, 3),
    "SkipSimplifiedLayerNormalization": slice(1, 3),
    "Normalization": slice(1, None),
    "Dropout": slice(1, None),
    "MultiHeadAttention": slice(3, None),
    "GroupQueryAttention": slice(3, None),
}
_TYPES = {
    *("BOOL", "INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64"),
    *("FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE", "FLOAT8E8M0"),
    *("FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ"),
}
_SIZED_AT_RUN_TIME = {"dynamic_strided_slice", "nonzero", "unique"}
# Attributes that repeat what the node's inputs and outputs show, or do not bear on inference.
_HARMLESS = {
    *("kernel_shape", "num_outputs"),
    *("momentum", "seed", "stash_type", "is_test", "consumed_inputs"),
}


def _graphs(graph: Any) -> Iterator[Any]:
    """A graph and its branches."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _nodes(graph: Any) -> Iterator[Any]:
    return (node for each in _graphs(graph) for node in each.node)


def _declared_types(graph: Any) -> Iterator[tuple[str, int]]:
    """Each place that brings an element type into the graph, with that type."""
    for value in graph.input:
        if value.type.HasField("tensor_type"):
            yield f"the input {value.name}", value.type.tensor_type.elem_type
    for each in _graphs(graph):
        yield from ((f"the weight {x.name}", x.data_type) for x in each.initializer)
    for node in _nodes(graph):
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield f"the value of {node.op_type}", attribute.t.data_type
            elif attribute.name in ("to", "dtype", "output_dtype") and attribute.i:
                yield f"the result of {node.op_type}", attribute.i


def _full_name(node: Any) -> str:
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def qualify_names(graph: Any) -> None:
    """TVM's importer passes on no domain, and two of them have an `Attention`."""
    for node in _nodes(graph):
        if _full_name(node) not in _LEFT_TO_TVM:
            node.op_type = _full_name(node)


def check_graph(graph: Any, given: Iterable[str]) -> None:
    """`given` names the initialisers that have been taken out."""
    converted = {*onnx_frontend._get_convert_map(), *CONVERTERS, *_LEFT_TO_TVM, "If"} - _MISMATCHED
    if unsupported := set(map(_full_name, _nodes(graph))) - converted:
        raise ModelError(f"unsupported operator: {', '.join(sorted(unsupported))}")
    for where, code in _declared_types(graph):
        if (name := onnx.TensorProto.DataType.Name(code)) not in _TYPES:
            raise ModelError(f"{where} has the type {name.lower()}, which is not supported")
    outputs = {x.name for each in _graphs(graph) for x in each.output}
    read = {name for node in _nodes(graph) for name in node.input} | outputs
    for node in _nodes(graph):
        absent = next((at for end, at in _PLACEHOLDERS.items() if node.op_type.endswith(end)), None)
        if absent and (used := read.intersection(filter(None, node.output[absent]))):
            if absent == slice(1, None):
                raise ModelError(f"only the first output of {node.op_type} is supported")
            raise ModelError(f"the output {min(used)} of {node.op_type} is not supported")
    read = {name for node in graph.node for name in node.input} | {x.name for x in graph.output}
    defined = {"", *given, *(x.name for x in [*graph.input, *graph.initializer])}
    if undefined := read - defined.union(*(node.output for node in graph.node)):
        raise ModelError(f"the model reads {min(undefined)}, which nothing defines")


class Attributes(dict[str, Any]):
    """A node's attributes, which note whether its converter has looked at them."""

    def __init__(self, attrs: dict[str, Any]) -> None:
        super().__init__(attrs)
        self._unread = {key: attrs[key] for key in attrs.keys() - _HARMLESS - {"tvm_custom"}}

    def __getitem__(self, key: str) -> Any:
        self._unread.pop(key, None)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._unread.pop(key, None)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self._unread.pop(key, None)
        return super().pop(key, *default)

    def check_all_read(self, name: str, opset: int) -> None:
        """A converter may ignore only an attribute that has its default value."""
        for key, value in sorted(self._unread.items()):
            if not np.array_equal(value, _default(name, opset, key)):
                shown = value.decode() if isinstance(value, bytes) else value
                raise ModelError(f"{key}={shown} is not supported")


def _default(name: str, opset: int, key: str) -> Any:
    known = onnx.defs.get_schema(name, opset).attributes if onnx.defs.has(name, opset) else {}
    return onnx.helper.get_attribute_value(known[key].default_value) if key in known else 0


def check_shape(expr: Any) -> None:
    """TVM compiles only a few operators without knowing the shape of their result."""
    name = op_name(expr)
    if name and name not in _SIZED_AT_RUN_TIME and is_tensor(expr) and not has_shape(expr):
        raise ModelError(
            f"the shape of a call of {name} cannot be inferred; fix the axes with `sizes`"
        )


def check_node(name: str, inputs: Any, attrs: dict[str, Any]) -> None:
    """Check a node that is about to go to TVM's converter."""
    if reason := _refusal(name, inputs, attrs):
        raise ModelError(reason)


def _refusal(name: str, inputs: Any, attrs: dict[str, Any]) -> str | None:
    x = inputs[0]
    if name.startswith("Reduce") and has_shape(x) and is_empty(shape_of(x)):
        return "a reduction of an empty tensor is not supported"
    if name == "Dropout" and inputs[2] is not None:
        training = constant(inputs[2])
        if training is None or training.any():
            return "training mode is not supported"
    if name in ("Expand", "Reshape") and not isinstance(inputs[1].ty, tvm.relax.ShapeType):
        if constant(inputs[1]) is None:
            return "its shape depends on a tensor's values"
    if name == "Mod" and is_float(dtype_of(x)) and not attrs.get("fmod"):
        return "floats need fmod=1"
    if name == "NonMaxSuppression":
        if any(limit is not None and constant(limit) is None for limit in inputs[2:]):
            return "its limit and thresholds must be constants"
    if name == "LRN" and attrs["size"] % 2 == 0:
        return "an even size is not supported"
    if name == "RoiAlign" and attrs.get("mode") == b"max":
        return "mode=max is not supported"
    if name == "Pad" and attrs.get("mode") == b"wrap":
        pads = constant(inputs[1])
        if pads is None or (pads < 0).any():
            return "mode=wrap needs constant pads that are not negative"
    if name == "AveragePool" and attrs.get("ceil_mode") and attrs.get("count_include_pad"):
        if any(dilation != 1 for dilation in attrs.get("dilations", ())):
            return "dilations with ceil_mode and count_include_pad are not supported"
    return _resize_refusal(shape_of(x), inputs) if name == "Resize" else None


def _resize_refusal(shape: list[Any], inputs: Any) -> str | None:
    """TVM leaves the first two axes alone, and derives each scale from the rounded size."""
    scales, sizes = constant(inputs[2]), constant(inputs[3])
    if scales is not None and scales.size:
        scaled = zip(scales.tolist(), shape, strict=False)
        if any(scale * (size if isinstance(size, int) else 1) % 1 for scale, size in scaled):
            return "scales that give a fractional size are not supported; give sizes instead"
        resized = [scale != 1 for scale in scales[:2]]
    else:
        wanted = [] if sizes is None else sizes[:2].tolist()
        resized = [isinstance(a, int) and a != b for a, b in zip(shape, wanted, strict=False)]
    return "the batch and channel axes cannot be resized" if any(resized) else None
