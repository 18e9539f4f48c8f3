"""Imports model files, and runs them in their own frameworks for reference."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from ..frontends.errors import ModelError, as_model_error, require
from ..frontends.onnx.importer import from_onnx
from ..frontends.torch.importer import from_torch
from ..loading.model_files import is_torch, load_program
from ..transform.interfaces import interfaces_of
from .inputs import random_inputs

_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")
_VALUE_PRESERVING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Cast")


@dataclass(frozen=True)
class Example:
    """A model, inputs for it, and the outputs that `reference` gives for them."""

    name: str
    mod: tvm.IRModule
    inputs: list[np.ndarray]
    reference: str
    expected: list[np.ndarray]
    # Only for a model with quantized activations: the distance between neighbouring values of each
    # output, or 0 for an output that is not itself quantized.
    output_steps: list[float] | None = None


def load_example(path: Path, sizes: dict[str, int]) -> Example:
    return _torch_example(path) if is_torch(path, sizes) else _onnx_example(path, sizes)


def _torch_example(path: Path) -> Example:
    program = load_program(path)
    import torch
    from torch.utils._pytree import tree_leaves

    from ..frontends.torch.aten import to_numpy

    if program.example_inputs is None:
        raise ModelError(f"{path} holds no example inputs to run it on")
    mod = from_torch(program)
    args, kwargs = program.example_inputs
    inputs = [to_numpy(x) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    with torch.no_grad():
        outputs = tree_leaves(program.module()(*args, **kwargs))
    return Example(path.name, mod, inputs, "torch", [to_numpy(x) for x in outputs if x is not None])


def _onnx_example(path: Path, sizes: dict[str, int]) -> Example:
    require("onnx", "onnx")
    from ..frontends.onnx.files import load_model

    model = load_model(path)
    mod = from_onnx(model, sizes)
    onnxruntime = require("onnxruntime", "onnx")
    inputs = random_inputs(interfaces_of(mod)["main"].inputs, {})
    settings = onnxruntime.SessionOptions()
    # onnxruntime would log an error as well as raise it.
    settings.log_severity_level = 4
    # By default it quantizes more than the file does, and its int8 products saturate on some CPUs.
    settings.add_session_config_entry("session.disable_quant_qdq", "1")
    settings.add_session_config_entry("session.x64quantprecision", "1")
    # Its idle threads would spin while we are timed.
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with as_model_error(f"onnxruntime cannot run {path} for reference"):
        session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
        names = [each.name for each in session.get_inputs()]
        expected = session.run(None, dict(zip(names, inputs, strict=True)))
    return Example(path.name, mod, inputs, "onnxruntime", expected, _output_steps(model.graph))


def _output_steps(graph: Any) -> list[float] | None:
    from onnx.numpy_helper import to_array

    if not any(node.op_type in _QUANTIZERS for node in graph.node):
        return None
    producers = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}

    def step(name: str) -> float:
        node = producers.get(name)
        if node is None:
            return 0
        if node.op_type in _VALUE_PRESERVING:
            return step(node.input[0])
        if node.op_type == "DequantizeLinear" and node.input[1] in constants:
            return float(np.abs(to_array(constants[node.input[1]])).max())
        return int(node.op_type in _QUANTIZERS and name == node.output[0])

    return [step(output.name) for output in graph.output]
