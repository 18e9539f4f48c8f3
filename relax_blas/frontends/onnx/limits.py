"""Refuses the parts of ONNX that are not implemented, before they can give a wrong result."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from tvm.relax.frontend.onnx import onnx_frontend

from ...ir.queries import is_float
from ..errors import ModelError
from .definitions import has_definition
from .operators.registry import CONVERTERS, OnnxNode
from .protos import graphs_in, label_of, nodes_in, operator_of
from .sizes import constant

TVM_CONVERTERS = onnx_frontend._get_convert_map()
TVM_CONVERTERS["com.microsoft.MatMulInteger16"] = TVM_CONVERTERS["MatMulInteger16"]
_CONTROL_FLOW = ("If", "Loop", "Scan")
# TVM's `MeanVarianceNormalization` gives NaN for an input whose elements are all equal.
CONVERTED = {*TVM_CONVERTERS, *CONVERTERS, *_CONTROL_FLOW} - {"MeanVarianceNormalization"}
WITHOUT_GPU_KERNELS = ("Compress", "NonMaxSuppression", "NonZero", "RoiAlign", "Unique")
# The outputs that we do not compute, by the suffix of an operator's name. The first match counts.
_MISSING_OUTPUTS = {
    "EmbedLayerNormalization": slice(0),
    "SkipLayerNormalization": slice(1, 3),
    "SkipSimplifiedLayerNormalization": slice(1, 3),
    "SimplifiedLayerNormalization": slice(1, None),
    "LayerNormalization": slice(0),
    "Normalization": slice(1, None),
    "MaxPool": slice(1, None),
    "MultiHeadAttention": slice(3, None),
    "GroupQueryAttention": slice(3, None),
}
_TYPES = {
    *("BOOL", "INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64"),
    *("FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE", "FLOAT8E8M0"),
    *("FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ"),
}
# Attributes that repeat what the node's inputs and outputs show, or do not affect inference.
_HARMLESS = {
    *("kernel_shape", "num_outputs", "tvm_custom"),
    *("momentum", "seed", "stash_type", "consumed_inputs"),
}
# Before these opsets the operators had other inputs or attributes, which are not implemented.
_FIRST_OPSETS = {"Cast": 6, "Pad": 2, "Reshape": 5, "Tile": 6, "Upsample": 7}
# The inputs that TVM's converters need to know during the import, by position.
_CONSTANT_INPUTS = {
    "AffineGrid": {1: "size"},
    "NonMaxSuppression": {2: "limit", 3: "IoU threshold", 4: "score threshold"},
    "SequenceAt": {1: "position"},
    "SequenceErase": {1: "position"},
    "SequenceInsert": {2: "position"},
}
# The ranks of the first input that are implemented.
_RANKS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "ConvInteger", "QLinearConv"), (3, 4, 5)),
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), (3, 4, 5)),
    "GridSample": (4, 5),
    "LRN": (3, 4),
}


def refusal(node: Any, reason: str) -> ModelError:
    return ModelError(f"cannot import {label_of(node)}: {reason}")


def may_branch(node: Any) -> bool:
    """The definitions of some operators hold branches and loops too."""
    name = operator_of(node)
    return name in (*_CONTROL_FLOW, "LinearAttention") or name not in CONVERTED


def check_graph(graph: Any, taken: Iterable[str], opset: int) -> None:
    """`taken` names the initializers that have been taken out of the graph to be parameters."""
    others = (node for node in nodes_in(graph) if operator_of(node) not in CONVERTED)
    if unsupported := [node for node in others if not has_definition(node, opset)]:
        first_nodes = {operator_of(node): label_of(node) for node in reversed(unsupported)}
        raise ModelError(f"unsupported operator: {', '.join(sorted(first_nodes.values()))}")
    for where, code in _declared_types(graph):
        if (name := onnx.TensorProto.DataType.Name(code)) not in _TYPES:
            raise ModelError(f"{where} has the type {name.lower()}, which is not supported")
    read = {x.name for each in graphs_in(graph) for x in each.output}
    read.update(name for node in nodes_in(graph) for name in node.input)
    for node in nodes_in(graph):
        matches = (at for end, at in _MISSING_OUTPUTS.items() if node.op_type.endswith(end))
        if used := read.intersection(filter(None, node.output[next(matches, slice(0))])):
            raise refusal(node, f"the output {min(used)} is not supported")
    defined = {"", *taken, *(x.name for x in [*graph.input, *graph.initializer])}
    defined.update(name for node in graph.node for name in node.output)
    for node in graph.node:
        if undefined := set(node.input) - defined:
            raise refusal(node, f"it reads {min(undefined)}, which nothing defines")


def _declared_types(graph: Any) -> Iterator[tuple[str, int]]:
    """Each place that brings an element type into the graph, with that type."""
    for value in graph.input:
        if value.type.HasField("tensor_type"):
            yield f"the input {value.name}", value.type.tensor_type.elem_type
    for each in graphs_in(graph):
        yield from ((f"the weight {x.name}", x.data_type) for x in each.initializer)
    for node in nodes_in(graph):
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield f"the value of {label_of(node)}", attribute.t.data_type
            elif attribute.name in ("to", "dtype", "output_dtype") and attribute.i:
                yield f"the result of {label_of(node)}", attribute.i


class Attributes(dict[str, Any]):
    """A node's attributes, with a record of those that its converter has not read."""

    def __init__(self, attrs: dict[str, Any]) -> None:
        super().__init__(attrs)
        self._unread = {key: attrs[key] for key in attrs.keys() - _HARMLESS}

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


def check_node(node: OnnxNode) -> None:
    """Refuses a form of a supported operator that its converter does not implement."""
    if reason := _reason_by_tables(node) or _reason_by_operator(node):
        raise ModelError(reason)


def _reason_by_tables(node: OnnxNode) -> str | None:
    if node.opset < (first := _FIRST_OPSETS.get(node.name, 0)):
        return f"it is supported from opset {first} on, and the model has opset {node.opset}"
    for position, name in _CONSTANT_INPUTS.get(node.name, {}).items():
        if node.inputs[position] is not None and constant(node.inputs[position]) is None:
            return f"its {name} must be a constant"
    if node.name in _RANKS and node.x.ty.ndim not in _RANKS[node.name]:
        return f"an input of rank {node.x.ty.ndim} is not supported"
    return None


def _reason_by_operator(node: OnnxNode) -> str | None:
    name, attrs = node.name, node.attrs
    if name in ("BatchNormalization", "Dropout") and _is_training(node):
        return "training mode is not supported"
    if name == "Mod" and is_float(node.dtype) and not attrs.get("fmod") and node.opset < 28:
        return "before opset 28, floats need fmod=1"
    if name == "LRN" and attrs["size"] % 2 == 0:
        return "an even size is not supported"
    if name == "RoiAlign" and attrs.get("mode") == b"max":
        return "mode=max is not supported"
    if name == "GridSample" and node.x.ty.ndim == 5 and b"cubic" in attrs.get("mode", b""):
        return "mode=cubic is not supported for volumes"
    if name == "AveragePool" and attrs.get("ceil_mode") and attrs.get("count_include_pad"):
        if any(dilation != 1 for dilation in attrs.get("dilations", ())):
            return "dilations with ceil_mode and count_include_pad are not supported"
    return None


def _is_training(node: OnnxNode) -> bool:
    if node.opset < 7:
        return not node.attrs.get("is_test")
    if node.name == "BatchNormalization":
        return node.opset < 14 and node.output_count > 1
    mode = constant(node.inputs[2])
    return node.inputs[2] is not None and (mode is None or bool(mode.any()))
