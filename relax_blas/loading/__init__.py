"""`load`, which gives a model that is called with its inputs' names."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..frontends.errors import ModelError
from ..host.libraries import import_tvm_without_torch

if TYPE_CHECKING:
    from .model import Model


def load(
    path: str | os.PathLike[str],
    sizes: Mapping[str, int] | None = None,
    *,
    device: int = 0,
    function: str = "main",
    **options: Any,
) -> Model:
    """Loads a compiled library, or an .onnx or .pt2 file, which is compiled once into the cache.

    `sizes` fixes named axes of an ONNX model, and the `options` are those of `Offload`. `device` is
    the index of a GPU, and `function` chooses among those of a library.

    Raises `ModelError` if the file is damaged, or cannot be imported or run here.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in (".so", ".onnx", ".pt2"):
        raise ModelError(f"{path} is not a library, an .onnx file or a .pt2 file")
    if suffix != ".pt2":
        import_tvm_without_torch()
    from .library import load_library
    from .model import Model

    if suffix != ".so":
        from .compiling import cached_library

        return Model(cached_library(path, dict(sizes or {}), device, **options), device, function)
    if given := [*(["sizes"] if sizes else []), *options]:
        raise ValueError(f"{path} is already compiled, so it takes no {', '.join(given)}")
    return Model(load_library(path), device, function)
