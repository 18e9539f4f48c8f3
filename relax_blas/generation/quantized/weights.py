"""The common form of a quantized weight from any format, and how a model comes to use it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import nn

from ...descriptions.sizes import ceil_div
from ...frontends.errors import ModelError
from ...frontends.torch.aten import quantized  # noqa: F401  (defines the operator)

_TENSORS = ("codes", "scale", "zero", "tensor_scale")
# The weights of a module of experts, which hold all its experts along their first axis.
EXPERT_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")
# Modules that keep weights as [K, N], and have no `is_transposed` to say so.
_TRANSPOSED = ("Conv1D", "Llama4TextExperts")


@dataclass(frozen=True)
class Activations:
    """How a layer's input is to be quantized. See activations.py."""

    dtype: torch.dtype
    # The columns that share a scale, or 0 for a token's whole row.
    group: int = 0
    # A static scale. Without one, they are computed as the model runs.
    scale: float | None = None
    # Whether the user has asked for it, so that a target without that dtype is an error.
    is_required: bool = False


@dataclass(frozen=True)
class Quantized:
    """The arguments of `ops.dequantize_weight`, for a weight [..., N, K]."""

    codes: torch.Tensor
    code: str | None
    scale: torch.Tensor
    # The rows and the columns that share a scale and a zero point.
    block: tuple[int, int]
    zero: torch.Tensor | None = None
    # One zero point for the whole weight, in place of `zero`.
    origin: int = 0
    tensor_scale: torch.Tensor | None = None
    # For act-order: the column of the input that multiplies each column of the weight.
    permutation: torch.Tensor | None = None
    activations: Activations | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.codes.shape[-1] * (2 if self.code else 1))

    def check(self, name: str) -> Quantized:
        *outer, n, k = self.shape
        wanted = (*outer, ceil_div(n, self.block[0]), ceil_div(k, self.block[1]))
        if any(x is not None and x.shape != wanted for x in (self.scale, self.zero)):
            raise ModelError(
                f"the scales or zero points of {name} do not fit its shape {self.shape}"
            )
        return self


def of_integers(
    codes: torch.Tensor, bits: int, scale: torch.Tensor, zero: torch.Tensor | int, group: int
) -> Quantized:
    """Packs unsigned codes and zero points, which come one to an element."""
    if isinstance(zero, torch.Tensor) and zero.min() == zero.max():
        zero = int(zero.max())
    codes = codes.to(torch.uint8)
    if bits == 4:
        if codes.shape[-1] % 2:
            raise ModelError("a weight of 4 bits needs an even number of columns")
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    weight = Quantized(
        codes.contiguous(), "uint4" if bits == 4 else None, scale.contiguous(), (1, group)
    )
    if isinstance(zero, int):
        return replace(weight, origin=zero)
    return replace(weight, zero=zero.to(torch.int8 if bits == 4 else torch.uint8).contiguous())


def of_experts(experts: Sequence[Sequence[Quantized]]) -> Quantized:
    """Stacks experts as [E, N, K]. An expert's parts, such as gate and up, are joined along N."""
    parts = [part for expert in experts for part in expert]
    first = parts[0]
    if any(part.permutation is not None for part in parts):
        raise ModelError("experts whose columns are reordered (desc_act) are not supported")
    if len({(x.code, x.codes.dtype, x.scale.dtype, x.block[1], x.shape) for x in parts}) > 1:
        raise ModelError("the experts of a layer are not quantized alike")
    n = first.shape[0]
    rows = first.block[0] if all(x.block == first.block for x in parts) else 1
    rows = rows if n % rows == 0 else 1
    has_zeros = any(x.zero is not None or x.origin != first.origin for x in parts)

    def tensors(x: Quantized) -> list[torch.Tensor | None]:
        zero = x.zero
        if has_zeros and zero is None:
            zero = torch.full(x.scale.shape, x.origin, dtype=torch.int8 if x.code else torch.uint8)
        repeated = (
            y if y is None else y.repeat_interleave(x.block[0] // rows, 0)[: n // rows]
            for y in (x.scale, zero)
        )
        return [x.codes, *repeated, None if x.tensor_scale is None else x.tensor_scale.expand(n)]

    joined = {
        name: None if each[0] is None else torch.cat(each).unflatten(0, (len(experts), -1))
        for name, each in zip(_TENSORS, zip(*map(tensors, parts), strict=True), strict=True)
    }
    origin = 0 if has_zeros else first.origin
    # The experts' static scales differ, so each token gets a scale of its own instead.
    activations = first.activations and replace(first.activations, scale=None)
    block = rows, first.block[1]
    return replace(first, block=block, origin=origin, activations=activations, **joined)


def split_rows(weight: Quantized, sizes: Sequence[int]) -> list[Quantized]:
    """Splits a fused weight, such as that of Q, K and V, along N."""
    rows = math.gcd(weight.block[0], *sizes)
    counts = [size // rows for size in sizes]
    pieces = {"codes": weight.codes.split(list(sizes))}
    for name in "scale", "zero":
        if (x := getattr(weight, name)) is not None:
            repeated = x.repeat_interleave(weight.block[0] // rows, 0)
            pieces[name] = repeated[: sum(counts)].split(counts)
    weight = replace(weight, block=(rows, weight.block[1]))
    return [
        replace(weight, **{name: each[index].clone() for name, each in pieces.items()})
        for index in range(len(sizes))
    ]


def install(module: nn.Module, name: str, weight: Quantized) -> None:
    """Replaces a parameter by a property that dequantizes, so the module's code runs unchanged."""
    old, shape, transposed = getattr(module, name), weight.shape, is_transposed(module)
    if tuple(old.shape) != ((*shape[:-2], *shape[:-3:-1]) if transposed else shape):
        raise ModelError(f"a weight of shape {shape} does not fit the model's {tuple(old.shape)}")
    if weight.permutation is not None and isinstance(module, nn.Embedding):
        raise ModelError("an embedding whose columns are reordered (g_idx) is not supported")
    delattr(module, name)
    for part in _TENSORS:
        module.register_buffer(f"{name}_{part}", getattr(weight, part))
    form = weight.origin, weight.code, weight.block, old.dtype, transposed
    setattr(module, f"{name}_form", form)
    setattr(module, f"{name}_activations", weight.activations)
    module.__class__ = _with_property(module.__class__, name)
    if weight.permutation is not None:
        module.register_buffer("columns", weight.permutation)
        module.register_forward_pre_hook(lambda own, given: given[0].index_select(-1, own.columns))


@cache
def _with_property(kind: type, name: str) -> type:
    def dequantized(module: Any) -> torch.Tensor:
        codes, scale, zero, tensor_scale = (getattr(module, f"{name}_{part}") for part in _TENSORS)
        origin, code, block, dtype, transposed = getattr(module, f"{name}_form")
        weight = torch.ops.relax_blas.dequantize(
            codes, scale, zero, origin, tensor_scale, code, block, dtype
        )
        return weight.mT if transposed else weight

    return type(kind.__name__, (kind,), {name: property(dequantized)})


def is_transposed(module: nn.Module) -> bool:
    """Whether a module keeps its weights as [K, N], as GPT-2's layers and gpt-oss's experts do."""
    return type(module).__name__ in _TRANSPOSED or bool(getattr(module, "is_transposed", False))
