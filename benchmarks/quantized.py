"""The rows of the suite of 4-bit weights, and its peers."""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F

from programs import CONTENDERS, Program

_GROUP, _WEIGHTS = 128, 4


def widened(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    levels = torch.stack([codes & 15, codes >> 4], -1).view(*scales.shape, _GROUP)
    return ((levels.to(scales.dtype) - 8) * scales[..., None]).flatten(1)


def linear(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return F.linear(x, widened(codes, scales))


def _humming(codes: torch.Tensor, scales: torch.Tensor) -> Callable:
    from humming.layer import HummingLayer

    config = {"dtype": "int4", "group_size": _GROUP}
    layer = HummingLayer(len(codes), 2 * codes.shape[1], config, torch_dtype=scales.dtype).cuda()
    layer.load_from_tensors({"weight": codes.view(torch.int32), "weight_scale": scales})
    layer.transform()
    return layer


def _prepared(prepare: Callable, _function: Callable) -> Callable:
    """Each weight is prepared on its first call, which is not timed."""
    layer = cache(prepare)
    return lambda x, *weight: layer(*weight)(x)


CONTENDERS["Humming"] = partial(_prepared, _humming)
CONTENDERS["bf16"] = partial(_prepared, lambda *weight: partial(F.linear, weight=widened(*weight)))


def _make(m: int, n: int, k: int):
    def weight() -> tuple[torch.Tensor, torch.Tensor]:
        scales = (torch.rand(n, k // _GROUP) + 0.5) / (4 * k**0.5)
        # From -7 to 7, as Humming's own rounding gives them. It has a faster path for those.
        low, high = torch.randint(1, 16, (2, n, k // 2), dtype=torch.uint8)
        return low | high << 4, scales.bfloat16()

    return linear, [(torch.randn(m, k).bfloat16(), *weight()) for _ in range(_WEIGHTS)]


QUANTIZED = [
    Program(
        "int4",
        f"{m}, {n}, {k}",
        partial(_make, m, n, k),
        (("untuned", "tuned"), ("bf16", "Humming")),
        "gemm",
    )
    for n, k in ((28672, 4096), (4096, 14336))
    for m in (1, 16, 64, 256, 4096)
]
