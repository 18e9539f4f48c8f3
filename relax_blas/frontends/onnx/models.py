"""Reads ONNX models and joins them into one module, with the weights that they share."""

import copy
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import tvm

from ..common.entry_points import (
    Held,
    in_order_of_import,
    takes_weights,
    with_held,
    with_main_as,
    with_saved,
)
from ..errors import ModelError, first_line
from .files import external_tensors, load_model
from .inputs import check_input_names, sizes_by_graph
from .nibbles import is_4_bit, store_4_bit_as_bytes
from .translator import translate
from .weights import SharedWeights, is_weight


def import_models(
    sources: Mapping[str, Any],
    sizes: Mapping[str, int],
    weights: str,
    weights_file: str | os.PathLike[str] | None,
    in_place: Collection[str],
) -> tvm.IRModule:
    shared = SharedWeights() if takes_weights(weights) else None
    models = {name: _read(sources[name], shared) for name in in_order_of_import(sources)}
    mod, used = None, {}
    graphs = [model.graph for model, _ in models.values()]
    check_input_names(graphs, in_place)
    fixed = sizes_by_graph(graphs, sizes)
    for (name, (model, taken)), own in zip(models.items(), fixed, strict=True):
        try:
            mod = with_main_as(translate(_inlined(model), own, taken, in_place, mod), name)
        except ModelError:
            raise
        except Exception as error:
            reason = "it is malformed, or its nodes cannot be joined into one function"
            raise ModelError(f"cannot import the ONNX model: {reason}") from error
        used[name] = list(dict.fromkeys(each.name for each in taken.values()))
    held, arrays = (shared.listed, shared.arrays) if shared else ([], {})
    if weights_file is None:
        return with_held(mod, held, used)
    return with_saved(mod, held, used, arrays, weights_file)


def _inlined(model: Any) -> Any:
    """The model with each call of one of its local functions replaced by that function's nodes."""
    if not model.functions:
        return model
    try:
        return onnx.inliner.inline_local_functions(model)
    except Exception as error:
        raise ModelError(f"cannot inline the model's functions: {first_line(error)}") from error


def _read(source: Any, shared: Any) -> tuple[Any, dict[str, Held]]:
    """A private copy of the model, and the weights that `shared` has taken out of it."""
    if isinstance(source, onnx.ModelProto):
        if external_tensors(source):
            raise ModelError("the model's external weights are not loaded; pass its path instead")
        # `shared.take` copies all but the weights, so only a change to those needs a full copy.
        is_kept = shared and not any(map(is_4_bit, source.graph.initializer))
        model, path = source if is_kept else copy.deepcopy(source), None
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        model = load_model(path, is_weight) if shared else load_model(path)
    else:
        raise TypeError(f"expected a path or an onnx.ModelProto, got {type(source)}")
    if not model.graph.output:
        raise ModelError("the ONNX model has no outputs")
    store_4_bit_as_bytes(model)
    return shared.take(model, path) if shared else (model, {})
