"""Replaces each 4-bit initializer with its bytes and a node that unpacks them.

TVM has no tensors of 4-bit elements.
"""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ...descriptions.dtypes import E2M1
from ..errors import ModelError

DOMAIN, UNPACK = "relax_blas", "Unpack"
_CODES = {TensorProto.UINT4: "uint4", TensorProto.INT4: "int4", TensorProto.FLOAT4E2M1: E2M1}
# The operators whose result has the same type whether their input is packed or unpacked.
_READERS = {"DequantizeLinear", "Cast"}


def is_4_bit(tensor: Any) -> bool:
    return tensor.data_type in _CODES


def store_4_bit_as_bytes(model: Any) -> None:
    """Edits the model. A weight that is read by other than `_READERS` stays, to be refused."""
    graph, readers, unpacking = model.graph, defaultdict(set), []
    for node in graph.node:
        for name in node.input:
            readers[name].add(node.op_type)
    outer = {value.name for value in graph.output}
    for tensor in filter(is_4_bit, graph.initializer):
        name, shape, code = tensor.name, list(tensor.dims), _CODES[tensor.data_type]
        if name in outer or not readers[name] <= _READERS:
            continue
        data = np.frombuffer(tensor.raw_data or bytes(tensor.int32_data[:]), "uint8")
        if data.size != (math.prod(shape) + 1) // 2:
            raise ModelError(f"the weight {name} has {data.size} bytes, which do not fit {shape}")
        tensor.CopyFrom(numpy_helper.from_array(data[None], f"{name}.packed"))
        options = {"domain": DOMAIN, "code": code, **({"shape": shape} if shape else {})}
        unpacking.append(helper.make_node(UNPACK, [tensor.name], [name], **options))
    for node in unpacking:
        graph.node.insert(0, node)
        for value in [value for value in graph.input if value.name == node.output[0]]:
            graph.input.remove(value)
