"""Finds and loads shared libraries: ours, and those of the vendors' wheels."""

import contextlib
import ctypes
import os
import shlex
import shutil
import sys
import tempfile
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

CUDA_EXTRA = "pip install 'relax-blas[cuda]'"


def installed(relative: str) -> Path | None:
    """A file that a wheel put in site-packages, where an editable install also puts our own."""
    roots = [Path(__file__).parents[2], *map(Path, filter(None, sys.path))]
    return next((root / relative for root in roots if (root / relative).exists()), None)


def own_library(suffix: str = "") -> Path | None:
    return installed(f"relax_blas/lib/librelax_blas{suffix}.so")


@cache
def load_core() -> None:
    """Registers the module loader with tvm-ffi."""
    path = own_library()
    if path is None:
        raise ImportError("relax_blas's runtime library is missing; install the package with pip")
    ctypes.CDLL(str(path))


def import_tvm_without_torch() -> None:
    """Hides torch from tvm-ffi, which would spend seconds importing it if it is installed."""
    if sys.modules.keys() & {"torch", "tvm_ffi"}:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import_module("tvm")
    finally:
        sys.modules.pop("torch", None)


def load_binary(binary: BinaryIO, keep_loaded: bool = True) -> Any:
    """Loads a TVM library from a fresh path, as dlopen returns the old one for a known path.

    Without `keep_loaded` it is unloaded, with its constants, once nothing refers to it.
    """
    import tvm  # noqa: F401  (registers the loaders of its modules, and of ours)
    import tvm_ffi

    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        shutil.copyfileobj(binary, file)
        file.flush()
        return tvm_ffi.load_module(file.name, keep_loaded)


def load_cuda_library(name: str) -> ctypes.CDLL:
    """A CUDA 13 library, from NVIDIA's wheel or else the system's search path."""
    file = f"lib{name}.so.13"
    return ctypes.CDLL(str(installed(f"nvidia/cu13/lib/{file}") or file))


def load_cudnn() -> ctypes.CDLL:
    """The cuDNN that the process already has, else NVIDIA's wheel, else the system's."""
    file = "libcudnn.so.9"
    try:
        return ctypes.CDLL(file, os.RTLD_NOLOAD)
    except OSError:
        return ctypes.CDLL(str(installed(f"nvidia/cudnn/lib/{file}") or file))


def preload(library: str) -> None:
    """Loads what a backend's library needs. The runtime reports whatever is still missing."""
    with contextlib.suppress(ImportError, OSError):
        if library == "cblas":
            import_module("scipy_openblas32")
        elif library in ("cuda", "cudnn"):
            load_cuda_library("cudart")
            load_cuda_library("cublasLt")
        if library == "cudnn":
            load_cudnn()


def point_tvm_to_cuda_wheels() -> None:
    """TVM looks for a CUDA toolkit; this lets it run and compile with NVIDIA's wheels alone."""
    import tvm_ffi

    if not tvm_ffi.get_global_func("device_api.cuda", allow_missing=True):
        with contextlib.suppress(OSError):  # No driver, or no CUDA wheels.
            ctypes.CDLL("libcuda.so.1")
            load_cuda_library("cudart")
            ctypes.CDLL(str(installed("tvm/lib/libtvm_runtime_cuda.so")))
    nvcc = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve()
    has_toolkit = (nvcc.parent.parent / "include/cuda_runtime.h").exists()
    if "CUDA_PATH" not in os.environ and not has_toolkit:
        if cccl := installed("nvidia/cu13/include/cccl"):
            os.environ["CUDA_PATH"] = str(cccl.parent.parent)
            options = os.environ.get("TVM_CUDA_NVRTC_EXTRA_OPTS", "")
            os.environ["TVM_CUDA_NVRTC_EXTRA_OPTS"] = f"{options} {shlex.quote(f'-I{cccl}')}"
