"""Imports an ONNX model as a Relax module."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tvm

from ..common.entry_points import (
    Held,
    in_order_of_import,
    takes_weights,
    with_held,
    with_main_as,
    with_saved,
)
from ..errors import ModelError, first_line, require


def from_onnx(
    path_or_model: Any,
    sizes: Mapping[str, int] | None = None,
    *,
    weights: str = "constants",
    weights_file: str | os.PathLike[str] | None = None,
) -> tvm.IRModule:
    """Import an ONNX file, with any external weights beside it, or an `onnx.ModelProto`.

    `sizes` fixes named dynamic axes, as in `{"batch": 8}`; the others stay symbolic. The function
    `main` takes the graph's inputs and, with `weights="parameters"`, its weights. Those are saved
    in `weights_file`. It returns a tensor if the graph has one output, and otherwise a tuple.

    For several functions, give a dict of models under their names.

    Raises `ModelError` if the file is not a valid model, or uses something that cannot be imported.
    """
    require("onnx", "onnx")
    from .inputs import sizes_by_graph
    from .translator import translate
    from .weights import Weights

    shared = Weights() if takes_weights(weights) else None
    sources = path_or_model if isinstance(path_or_model, dict) else {"main": path_or_model}
    models = {name: _read(sources[name], shared) for name in in_order_of_import(sources)}
    mod, used = None, {}
    try:
        fixed = sizes_by_graph([model.graph for model, _ in models.values()], sizes or {})
        for (name, (model, taken)), own in zip(models.items(), fixed, strict=True):
            if model.functions:
                model = require("onnx.inliner", "onnx").inline_local_functions(model)
            mod = with_main_as(translate(model, own, taken, mod), name)
            used[name] = list(dict.fromkeys(each.name for each in taken.values()))
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"cannot import the ONNX model: {first_line(error)}") from error
    held, arrays = (shared.listed, shared.arrays) if shared else ([], {})
    if weights_file is None:
        return with_held(mod, held, used)
    return with_saved(mod, held, used, arrays, weights_file)


def _read(source: Any, shared: Any) -> tuple[Any, dict[str, Held]]:
    """A model that may be changed, and the weights that `shared` has taken out of it."""
    import onnx

    from .files import external_tensors, load_model
    from .nibbles import holds_nibbles, with_nibbles_as_bytes
    from .weights import is_weight

    if isinstance(source, onnx.ModelProto):
        if external_tensors(source):
            raise ModelError("the model's external weights are not loaded; pass its path instead")
        is_kept = shared and not any(map(holds_nibbles, source.graph.initializer))
        model, path = source if is_kept else copy.deepcopy(source), None
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        model = load_model(path, is_weight) if shared else load_model(path)
    else:
        raise TypeError(f"expected a path or an onnx.ModelProto, got {type(source)}")
    if not model.graph.output:
        raise ModelError("the ONNX model has no outputs")
    with_nibbles_as_bytes(model)
    return shared.take(model, path) if shared else (model, {})
