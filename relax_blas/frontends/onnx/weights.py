"""Takes the weights out of ONNX models, so that they become parameters."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.external_data_helper import uses_external_data
from onnx.numpy_helper import to_array
from tvm import relax

from ...descriptions.dtypes import READABLE
from ..common.entry_points import Held
from .files import mapped_tensor

# Smaller initializers stay constants: converters need some values, such as `Resize`'s scales.
_FEWEST_ELEMENTS = 17


def is_weight(tensor: Any) -> bool:
    """Floats are weights, and so are 8-bit matrices. Other integers are shapes or zero points."""
    if tensor.data_type == onnx.TensorProto.STRING or math.prod(tensor.dims) < _FEWEST_ELEMENTS:
        return False
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name
    if dtype in ("int8", "uint8"):
        return len(tensor.dims) > 1
    return dtype in READABLE and "float" in dtype


class SharedWeights:
    """The weights of several models. Equal arrays are stored once, under the first one's name."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        # The names by dtype, shape and first bytes, so that few arrays are compared in full.
        self._by_start: dict[Any, list[str]] = {}

    @property
    def listed(self) -> list[Held]:
        return list(map(self._held, self.arrays))

    def _held(self, name: str) -> Held:
        array = self.arrays[name]
        return Held(name, relax.TensorType(list(array.shape), array.dtype.name))

    def take(self, model: Any, path: Path | None) -> tuple[Any, dict[str, Held]]:
        """A copy of the model without its weights, and the parameter for each of their names."""
        taken, bare = {}, _without(model, "graph")
        bare.graph.CopyFrom(_without(model.graph, "initializer"))
        for tensor in model.graph.initializer:
            if not is_weight(tensor):
                bare.graph.initializer.append(tensor)
                continue
            external = uses_external_data(tensor)
            array = mapped_tensor(tensor, path) if path and external else to_array(tensor)
            taken[tensor.name] = self._held(self._add(tensor.name, array))
        inputs = [value for value in bare.graph.input if value.name not in taken]
        del bare.graph.input[:]
        bare.graph.input.extend(inputs)
        return bare, taken

    def _add(self, name: str, array: np.ndarray) -> str:
        data = array.reshape(-1).view("uint8")
        alike = self._by_start.setdefault((array.dtype, array.shape, data[:256].tobytes()), [])
        for other in alike:
            if self.arrays[other].reshape(-1).view("uint8").data == data.data:
                return other
        while name in self.arrays:
            name += "_"
        alike.append(name)
        self.arrays[name] = array
        return name


def _without(message: Any, left_out: str) -> Any:
    return type(message)(**{f.name: x for f, x in message.ListFields() if f.name != left_out})
