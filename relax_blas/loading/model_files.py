"""Reads an .onnx or a .pt2 file."""

import logging
import zipfile
from pathlib import Path
from typing import Any

import tvm

from ..frontends.errors import ModelError, as_model_error, require
from ..frontends.onnx.importer import from_onnx
from ..frontends.torch.importer import from_torch
from .library import open_model


def is_torch(path: Path, sizes: dict[str, int]) -> bool:
    suffix = path.suffix.lower()
    if suffix not in (".onnx", ".pt2"):
        raise ModelError(f"{path} is neither an .onnx file nor a .pt2 file of torch.export.save")
    if suffix == ".pt2" and sizes:
        raise ModelError("only an ONNX model takes sizes; a .pt2 file gets them when exported")
    return suffix == ".pt2"


def import_model(path: Path, sizes: dict[str, int]) -> tvm.IRModule:
    return from_torch(load_program(path)) if is_torch(path, sizes) else from_onnx(path, sizes)


def files_of(path: Path) -> list[Path]:
    """The model's file, and those of its external weights."""
    open_model(path).close()
    if is_torch(path, {}):
        return [path]
    require("onnx", "onnx")
    from ..frontends.onnx.files import external_files

    return [path, *external_files(path)]


def load_program(path: Path) -> Any:
    torch = require("torch", "torch")
    failure = f"{path} is not a file of torch.export.save"
    with open_model(path) as file:
        if not zipfile.is_zipfile(file):
            raise ModelError(f"{failure}, or is truncated")
        file.seek(0)
        # torch logs a traceback for each format that it tries.
        logging.getLogger("torch.export").setLevel(logging.ERROR)
        with as_model_error(f"{failure} that torch {torch.__version__} can load"):
            return torch.export.load(file)
