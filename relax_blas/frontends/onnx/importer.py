"""Imports an ONNX model as a Relax module."""

import os
from collections.abc import Collection, Mapping
from typing import Any

import tvm

from ..errors import require


def from_onnx(
    path_or_model: Any,
    sizes: Mapping[str, int] | None = None,
    *,
    weights: str = "constants",
    weights_file: str | os.PathLike[str] | None = None,
    in_place: Collection[str] = (),
) -> tvm.IRModule:
    """Import an ONNX file, with any external weights beside it, or an `onnx.ModelProto`.

    `sizes` fixes named dynamic axes, as in `{"batch": 8}`; the others stay symbolic. The function
    `main` takes the graph's inputs and, with `weights="parameters"`, its weights. Those are saved
    in `weights_file`. It returns a tensor if the graph has one output, and otherwise a tuple.

    `in_place` names the inputs that a call may overwrite: the caches that `TensorScatter` updates.
    No other input is ever changed.

    For several functions, give a dict of models under their names.

    Raises `ModelError` if the file is not a valid model, or uses something that cannot be imported.
    """
    require("onnx", "onnx")
    from .models import import_models  # It needs onnx, which `import relax_blas` must not.

    sources = path_or_model if isinstance(path_or_model, dict) else {"main": path_or_model}
    writable = {in_place} if isinstance(in_place, str) else set(in_place)
    return import_models(sources, sizes or {}, weights, weights_file, writable)
