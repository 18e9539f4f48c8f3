"""`--quantize`: rounds the weights to the nearest code."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .weights import (
    EXPERT_WEIGHTS,
    Activations,
    Quantized,
    install,
    is_transposed,
    of_experts,
    of_integers,
)

_GROUP_SIZES = (128, 64, 32)
# Each one's dtype and largest code.
_8_BIT_FORMATS = {"int8": (torch.int8, 127), "fp8": (torch.float8_e4m3fn, 448)}


def _int4(weight: torch.Tensor) -> Quantized:
    k = weight.shape[1]
    group = next((size for size in _GROUP_SIZES if k % size == 0), _GROUP_SIZES[-1])
    groups = nn.functional.pad(weight.float(), (0, -k % group)).unflatten(1, (-1, group))
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    scale = _nonzero((high - low) / 15, weight.dtype)
    zero = (-low / scale).round().clamp(0, 15)
    codes = ((groups / scale[..., None]).round() + zero[..., None]).clamp(0, 15)
    return of_integers(codes.flatten(1)[:, :k], 4, scale, zero, group)


def _per_channel(weight: torch.Tensor, dtype: torch.dtype, largest: float) -> Quantized:
    scale = _nonzero(weight.float().abs().amax(1, keepdim=True) / largest, torch.float32)
    levels = weight / scale
    codes = (levels if dtype.is_floating_point else levels.round()).clamp(-largest, largest)
    return Quantized(codes.to(dtype).contiguous(), None, scale, (1, weight.shape[1]))


def _nonzero(scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return scale.clamp(min=torch.finfo(dtype).tiny).to(dtype)


def _rounded(weight: torch.Tensor, kind: str) -> Quantized:
    if weight.ndim == 3:
        return of_experts([[_rounded(expert, kind)] for expert in weight])
    if kind == "int4":
        return _int4(weight)
    dtype, largest = _8_BIT_FORMATS[kind.removesuffix("-dynamic")]
    activations = Activations(dtype, is_required=True) if kind.endswith("-dynamic") else None
    return replace(_per_channel(weight, dtype, largest), activations=activations)


@torch.no_grad()
def quantize_model(model: Any, kind: str) -> None:
    """Quantizes linear layers and experts in place, but not embeddings, lm_head or routers."""
    lm_head = model.get_output_embeddings()
    for module in list(model.modules()):
        transposed = is_transposed(module)
        is_linear = isinstance(module, nn.Linear) or (transposed and hasattr(module, "weight"))
        names = ["weight"] if is_linear and module is not lm_head else []
        names += [name for name in EXPERT_WEIGHTS if name in module._parameters]
        for name in names:
            weight = getattr(module, name).mT if transposed else getattr(module, name)
            if weight.shape[-1] % 2 == 0:
                install(module, name, _rounded(weight, kind))
