"""Accessors for ONNX's protobuf messages: nodes, graphs and element types."""

from collections.abc import Iterator
from typing import Any

import onnx

STANDARD_DOMAINS = ("", "ai.onnx")


def dtype_named(code: int) -> str:
    """The dtype that a `TensorProto.DataType` stands for."""
    return str(onnx.helper.tensor_dtype_to_np_dtype(code))


def operator_of(node: Any) -> str:
    """The operator's name, after its domain unless that is ONNX's own."""
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def label_of(node: Any) -> str:
    """How a message names a node: its operator, then its name or else its first output."""
    output = next(filter(None, node.output), "none")
    return f"{operator_of(node)} {node.name or f'(output {output})'}"


def attributes_of(node: Any) -> dict[str, Any]:
    values = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    return {name: tuple(x) if isinstance(x, list) else x for name, x in values.items()}


def graphs_in(graph: Any) -> Iterator[Any]:
    """A graph and all the subgraphs in it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def nodes_in(graph: Any) -> Iterator[Any]:
    """The nodes of a graph and of its subgraphs."""
    return (node for each in graphs_in(graph) for node in each.node)
