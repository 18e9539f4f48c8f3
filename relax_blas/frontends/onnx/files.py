"""Reads an ONNX file, and the weights that it keeps in other files."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from ..errors import ModelError, first_line


def _parsed(path: Path) -> Any:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except DecodeError as error:
        raise ModelError(f"{path} is not an ONNX model, or is truncated") from error
    if not model.ByteSize():
        raise ModelError(f"{path} is empty")
    if not model.HasField("graph") or not model.opset_import:
        raise ModelError(f"{path} is not an ONNX model, or is truncated")
    return model


def load_model(path: Path, left_in_file: Callable[[Any], bool] = lambda _: False) -> Any:
    """Reads a model with its external data, except for the initializers that are `left_in_file`."""
    model = _parsed(path)
    left = {tensor.name for tensor in model.graph.initializer if left_in_file(tensor)}
    with _reading_weights(path):
        for tensor in external_tensors(model):
            if tensor.name not in left:
                _load_tensor(tensor, path)
    return model


@contextlib.contextmanager
def _reading_weights(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(
            f"cannot read the external weights of {path}: {first_line(error)}"
        ) from error


def external_tensors(model: Any) -> list[Any]:
    tensors = external_data_helper._get_all_tensors(model)
    return list(filter(external_data_helper.uses_external_data, tensors))


def external_files(path: Path) -> list[Path]:
    tensors = external_tensors(_parsed(path))
    with _reading_weights(path):
        return list(dict.fromkeys(_file_of(tensor, path) for tensor in tensors))


def mapped_tensor(tensor: Any, model_path: Path) -> np.ndarray:
    """Maps a tensor's external data into memory, so that it is read only when it is used."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    with _reading_weights(model_path):
        place = external_data_helper.ExternalDataInfo(tensor)
        file = _file_of(tensor, model_path)
        array = np.memmap(file, dtype, "r", place.offset or 0, tuple(tensor.dims))
        if place.length not in (None, array.nbytes):
            raise ValueError(f"{tensor.name} has {place.length} bytes, not {array.nbytes}")
    return array


def _file_of(tensor: Any, model_path: Path) -> Path:
    """The file of a tensor's data. It must be in the model's folder, or a model could read any.

    In a download cache, the model and its data are symbolic links into one folder of blobs. That
    folder counts as the model's too.
    """
    entries = [entry for entry in tensor.external_data if entry.key == "location"]
    location = entries[-1].value if entries else ""
    stays = not os.path.isabs(location) and os.path.normpath(location).split(os.sep)[0] != ".."
    if stays:
        file = (model_path.parent / location).resolve(strict=True)
        stays = file.is_relative_to(model_path.parent.resolve())
        stays |= file.parent == model_path.resolve().parent
    if not stays:
        raise ValueError(f"{location} leads out of the model's folder")
    return file


def _load_tensor(tensor: Any, model_path: Path) -> None:
    file = _file_of(tensor, model_path)
    for entry in tensor.external_data:
        if entry.key == "location":
            entry.value = file.name
    external_data_helper.load_external_data_for_tensor(tensor, str(file.parent))
    # Older releases of onnx do not mark the tensor as loaded.
    tensor.data_location = onnx.TensorProto.DEFAULT
