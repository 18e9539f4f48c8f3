"""The definitions that ONNX gives for some of its operators, as functions of other operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from ...ir.queries import dtype_of, has_shape, shape_of
from .protos import STANDARD_DOMAINS, label_of


def _schema(node: Any, opset: int) -> Any:
    domain = "" if node.domain in STANDARD_DOMAINS else node.domain
    has_schema = onnx.defs.has(node.op_type, opset, domain)
    return onnx.defs.get_schema(node.op_type, opset, domain) if has_schema else None


def _versions(node: Any, opset: int) -> list[int]:
    if (schema := _schema(node, opset)) is None:
        return []
    listed = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]
    return [version for version in listed if version <= opset]


def has_definition(node: Any, opset: int) -> bool:
    return bool(_versions(node, opset))


def type_proto(x: Any) -> Any:
    """An absent input, or a sequence, gets an empty type."""
    if not has_shape(x):
        return onnx.TypeProto()
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype_of(x)))
    shape = [size if isinstance(size, int) else str(size) for size in shape_of(x)]
    return onnx.helper.make_tensor_type_proto(element, shape)


def definition_of(node: Any, inputs: Sequence[Any], opset: int) -> Any:
    """The function for this node, with its attributes filled in. None if ONNX gives none for it."""
    if not (versions := _versions(node, opset)):
        return None
    schema, version = _schema(node, opset), max(versions)
    if version in schema.function_opset_versions:
        text = schema.get_function_with_opset_version(version)
    else:
        types = [type_proto(x).SerializeToString() for x in inputs]
        by_context = schema.get_context_dependent_function_with_opset_version
        text = by_context(version, node.SerializeToString(), types)
    if not (function := onnx.FunctionProto.FromString(text)).node:
        return None
    defaults = {name: x.default_value for name, x in schema.attributes.items()}
    given = {name: x for name, x in defaults.items() if x.type} | {
        x.name: x for x in node.attribute
    }
    _specialize(function, given, label_of(node))
    return function


def _specialize(graph: Any, attributes: dict[str, Any], label: str) -> None:
    """Also names each node after the one that it defines, for the messages of errors."""
    for node in graph.node:
        node.name = f"in {label}"
        for own in list(node.attribute):
            if own.ref_attr_name and own.ref_attr_name not in attributes:
                node.attribute.remove(own)
            elif own.ref_attr_name:
                name = own.name
                own.CopyFrom(attributes[own.ref_attr_name])
                own.name = name
            elif own.HasField("g"):
                _specialize(own.g, attributes, label)
