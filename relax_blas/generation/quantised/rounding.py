"""`--quantize`: rounds each weight of a model's layers to the nearest code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .weights import EXPERT_WEIGHTS, Quantised, install, is_transposed, of_experts, of_integers

_GROUPS = (128, 64, 32)


def _int4(weight: torch.Tensor) -> Quantised:
    k = weight.shape[1]
    group = next((size for size in _GROUPS if k % size == 0), _GROUPS[-1])
    groups = nn.functional.pad(weight.float(), (0, -k % group)).unflatten(1, (-1, group))
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    scale = _nonzero((high - low) / 15, weight.dtype)
    zero = (-low / scale).round().clamp(0, 15)
    codes = ((groups / scale[..., None]).round() + zero[..., None]).clamp(0, 15)
    return of_integers(codes.flatten(1)[:, :k], 4, scale, zero, group)


def _by_row(weight: torch.Tensor, dtype: torch.dtype, largest: float) -> Quantised:
    scale = _nonzero(weight.float().abs().amax(1, keepdim=True) / largest, torch.float32)
    levels = weight / scale
    codes = (levels if dtype.is_floating_point else levels.round()).clamp(-largest, largest)
    return Quantised(codes.to(dtype).contiguous(), None, scale, (1, weight.shape[1]))


def _nonzero(scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return scale.clamp(min=torch.finfo(dtype).tiny).to(dtype)


_ROUND: dict[str, Callable[[torch.Tensor], Quantised]] = {
    "int4": _int4,
    "int8": lambda weight: _by_row(weight, torch.int8, 127),
    "fp8": lambda weight: _by_row(weight, torch.float8_e4m3fn, 448),
}


@torch.no_grad()
def quantise(model: Any, kind: str) -> None:
    """The embeddings, the last layer and the routers keep their weights."""
    rounded, last = _ROUND[kind], model.get_output_embeddings()
    for module in list(model.modules()):
        is_linear = isinstance(module, nn.Linear) or (
            is_transposed(module) and hasattr(module, "weight")
        )
        names = ["weight"] if is_linear and module is not last else []
        names += [name for name in EXPERT_WEIGHTS if name in module._parameters]
        for name in names:
            weight = getattr(module, name)
            weight = weight.mT if is_transposed(module) else weight
            if weight.shape[-1] % 2 == 0:
                codes = (
                    of_experts([[rounded(x)] for x in weight])
                    if weight.ndim == 3
                    else rounded(weight)
                )
                install(module, name, codes, is_transposed(module))
