"""Compiles a model file into the cache, unless it is there."""

import contextlib
import io
import logging
import tempfile
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from ..frontends.errors import ModelError
from ..host.cache import cache_limit, entry_lock, entry_path, publish, read_sealed, sealed, trim
from ..host.checksums import file_checksum
from ..host.devices import target_or_best
from ..transform.build_keys import build_key
from .library import read_library
from .model_files import files_of, import_model

logger = logging.getLogger("relax_blas")


def cached_library(
    path: Path, sizes: dict[str, int], device: int, target: Any = None, **options: Any
) -> tvm_ffi.Module:
    cache_limit()  # A bad setting is reported before the time for compiling is spent.
    target = target_or_best(target, device)
    content = _checksums(path)
    entry = entry_path("models", [content, sorted(sizes.items()), build_key(target, options)])
    if binary := read_sealed(entry):
        return read_library(io.BytesIO(binary), path)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # The cache is read-only, which `publish` reports.
            stack.enter_context(entry_lock(entry))
        if not (binary := read_sealed(entry)):  # Or another process compiled it while we waited.
            binary = _compiled(import_model(path, sizes), target, options)
            if _checksums(path) != content:
                raise ModelError(f"{path} changed while it was being compiled; try again")
            try:
                publish(entry, sealed(binary))
                trim()
            except OSError as error:
                logger.warning("relax_blas cannot keep a compiled model: %s", error)
    return read_library(io.BytesIO(binary), path)


def compile_module(mod: tvm.IRModule, target: tvm.target.Target, **options: Any) -> Any:
    """TVM's own failed checks speak of its internals, so they are only the cause of the error."""
    try:
        return tvm.compile(mod, target, relax_pipeline=relax.get_pipeline("blas", **options))
    except tvm.error.InternalError as error:
        failure = f"the model was imported, but cannot be compiled for {target.kind.name}"
        raise ModelError(f"{failure}; this is a bug in relax_blas, so please report it") from error


def _checksums(path: Path) -> list[str]:
    return list(map(file_checksum, files_of(path)))


def _compiled(mod: tvm.IRModule, target: tvm.target.Target, options: dict[str, Any]) -> bytes:
    executable = compile_module(mod, target, **options)
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "model.so")
        executable.export_library(str(library), workspace_dir=folder)
        return library.read_bytes()
