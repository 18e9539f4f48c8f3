"""Lets a GPU run what an older architecture would get, for testing without such a card.

`devices` then reports that architecture, so every choice and limit is its own. Its PTX is assembled
for the GPU that is present. The vendors' libraries still run their kernels for that GPU.
"""

import os
from typing import Any

from . import arch

VARIABLE = "RELAX_BLAS_RUN_AS"


def requested() -> int | None:
    """The capability that the environment names."""
    if not (name := os.environ.get(VARIABLE)):
        return None
    # Code with a suffix, which is the default from sm_90 on, runs on no other architecture.
    portable = [number for number, entry in arch.ARCHITECTURES.items() if "" in entry.since]
    if (number := arch.parse(name)[0]) not in portable:
        choices = ", ".join(f"sm_{each}" for each in portable)
        raise ValueError(f"{VARIABLE} must be one of {choices}, not {name}")
    return number


def redirect_tvm() -> None:
    """Makes TVM detect that architecture, and compile its kernels to PTX for the driver."""
    import tvm
    from tvm.support import nvcc
    from tvm.target import detect_target

    name, detect = f"sm_{requested()}", detect_target.SUPPORTED_DEVICE["cuda"]

    def compile_kernels(code: str) -> Any:
        target = tvm.target.Target.current(allow_none=True)
        if target and target.attrs.get("arch", name) != name:
            return nvcc.compile_cuda(code, "cubin")
        return nvcc.compile_cuda(code, "ptx", name)

    tvm.register_global_func("tvm_callback_cuda_compile", compile_kernels, override=True)
    detect_target.register_device_target_detector(
        "cuda", lambda device: tvm.target.Target({**detect(device).export(), "arch": name})
    )
