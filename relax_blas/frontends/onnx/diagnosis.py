"""Says in ONNX's terms why a converter failed. TVM's own messages speak of Relax and of TIR."""

import re
from collections.abc import Sequence
from typing import Any

import onnx
from tvm import relax

from ...ir.queries import dtype_of, has_shape, shape_of
from ..errors import first_line
from .definitions import type_proto
from .protos import STANDARD_DOMAINS, attributes_of
from .sizes import LARGEST_SHAPE, constant


def reason_for_failure(node: Any, inputs: Sequence[Any], opset: int) -> str:
    """Why ONNX's own checks reject the node, or else which form of it is not supported."""
    given = ", ".join(map(_described, inputs)) or "none"
    if error := _validation_error(node, inputs, opset):
        return f"it is not valid ONNX: {error} (inputs: {given})"
    attributes = [
        f"{name}={value.decode() if isinstance(value, bytes) else value}"
        for name, value in attributes_of(node).items()
        if isinstance(value, bytes | int | float | tuple)
    ]
    settings = f", with {', '.join(attributes)}" if attributes else ""
    return f"it is not supported in opset {opset} for these inputs: {given}{settings}"


def _described(x: Any) -> str:
    if has_shape(x):
        return f"{dtype_of(x)}{shape_of(x)}"
    return "a sequence" if isinstance(x, relax.Tuple) else "absent"


def _validation_error(node: Any, inputs: Sequence[Any], opset: int) -> str | None:
    named = {name: x for name, x in zip(node.input, inputs, strict=True) if name}
    is_standard = node.domain in STANDARD_DOMAINS and onnx.defs.has(node.op_type, opset)
    if not is_standard or not all(map(has_shape, named.values())):
        return None
    types = {name: type_proto(x) for name, x in named.items()}
    data = {
        name: onnx.numpy_helper.from_array(value, name)
        for name, x in named.items()
        if (value := constant(x)) is not None and value.size <= LARGEST_SHAPE
    }
    schema = onnx.defs.get_schema(node.op_type, opset)
    try:
        onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return re.sub(r"\[\w+Error\] ", "", first_line(error)).rstrip(".")
    return None
