"""Follows torch's switches that let float32 matmuls and convolutions round to TF32."""

from functools import reduce

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, ImportSource


def follow_switches() -> dict[str, bool]:
    """The options of `Offload` that they amount to. Dynamo compiles again when they change.

    Every way to set a switch shows in `fp32_precision`, whereas reading `allow_tf32` is an error
    once the newer settings have been used.
    """
    # Dynamo guards the switch for matmuls by itself.
    for path in ("backends.cudnn.enabled", "backends.cudnn.conv.fp32_precision"):
        source = reduce(AttrSource, path.split("."), ImportSource("torch"))
        install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    # Without cuDNN, torch computes a convolution with cuBLAS.
    conv = cudnn.conv if cudnn.enabled else matmul
    return {"tf32": matmul.fp32_precision == "tf32", "_conv_tf32": conv.fp32_precision == "tf32"}
