"""Runs during `import tvm`. It must be quick, so the compiler is imported on first use."""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from .host import libraries

BACKEND_NAMES = ("cublas", "cudnn", "cutlass", "hipblas", "cblas")
_codegen_names: dict[str, str] = {}


def autoload() -> None:
    import tvm

    libraries.load_core()
    tvm.register_global_func("relax_blas.preload", libraries.preload, override=True)
    libraries.point_tvm_to_cuda_wheels()
    if tvm.base._RUNTIME_ONLY or _codegen_names:
        return
    for name in BACKEND_NAMES:
        # A TVM that was built with a codegen of this name keeps it.
        taken = tvm.get_global_func(f"relax.ext.{name}", allow_missing=True)
        _codegen_names[name] = f"relax_blas_{name}" if taken else name
        generate = partial(_lazy("transform.codegen", "generate"), name)
        tvm.register_global_func(f"relax.ext.{_codegen_names[name]}", generate)
    cpu_target = _lazy("host.processor", "cpu_target")
    detection = import_module("tvm.target.detect_target")
    detection.register_device_target_detector("cpu", lambda _device: cpu_target())
    if os.environ.get("RELAX_BLAS_RUN_AS"):
        _lazy("host.run_as", "redirect_tvm")()
    tvm.relax.register_pipeline("blas")(_lazy("transform.pipeline", "blas_pipeline"))
    import_module(f"{__package__}.target_libs").install(
        BACKEND_NAMES,
        _lazy("transform.pipeline", "offload_libs"),
        _lazy("transform.size_classes", "with_size_classes"),
    )


def codegen_name(backend: str) -> str:
    """The `Codegen` attribute that leads to one of our backends."""
    if not _codegen_names:  # TVM_DEVICE_BACKEND_AUTOLOAD=0
        autoload()
    return _codegen_names[backend]


def _lazy(module: str, name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return getattr(import_module(f"{__package__}.{module}"), name)(*args, **kwargs)

    return call
