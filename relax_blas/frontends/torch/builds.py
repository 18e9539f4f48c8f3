"""Keeps what `torch.compile` builds on disk, so that another process need not build it again."""

import hashlib
import io
import logging
import pickle
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import tvm
import tvm_ffi

from ...host.cache import entry_path, publish, read_sealed, sealed, trim
from ...host.libraries import load_binary
from ...transform.build_keys import build_key
from ...transform.building import build_library

logger = logging.getLogger("relax_blas")


def library_for(
    mod: tvm.IRModule, target: tvm.target.Target, options: Mapping[str, Any]
) -> tuple[str, tvm_ffi.Module]:
    """The library of a module, and the name under which it is kept."""
    content = build_key(target, options) + tvm.ir.save_json(mod)
    name = hashlib.sha256(content.encode()).hexdigest()[:32]
    if not torch.compiler.config.force_disable_caches and (library := kept_library(name)):
        return name, library
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.so")
        report = build_library(mod, target, options, path)
        entry = pickle.dumps((report, path.read_bytes()))
    try:
        publish(_path(name), sealed(entry))
        trim()
    except OSError as error:  # The graph still runs, as on a machine whose home is read-only.
        logger.warning("relax_blas cannot keep a compiled graph: %s", error)
    return name, _load(entry)


def kept_library(name: str) -> tvm_ffi.Module | None:
    entry = read_sealed(_path(name))
    return _load(entry) if entry else None


def _path(name: str) -> Path:
    return entry_path("graphs", name)


def _load(entry: bytes) -> tvm_ffi.Module:
    report, binary = pickle.loads(entry)
    logger.info("%s", report)
    return load_binary(io.BytesIO(binary))
