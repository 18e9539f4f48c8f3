"""Chooses the operators that torch spells in simpler ones before they are translated."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._decomp.decompositions import adaptive_avg_pool2d, grid_sampler_2d

from .fused_layers import encoder_layer, multi_head_attention
from .recurrent import recurrent_decompositions
from .registry import LOWERINGS
from .resizing import resizing_decompositions

aten = torch.ops.aten
_BICUBIC = 2

# Core operators, which torch would keep, but for which it has a decomposition.
_ALSO_DECOMPOSED = [
    aten._log_softmax,
    aten.elu,
    aten.hardtanh,
    aten.leaky_relu,
    aten.reflection_pad1d,
    aten.reflection_pad2d,
    aten.replication_pad1d,
    aten.replication_pad2d,
    aten.upsample_bilinear2d,
    aten.upsample_nearest2d,
]


def _grid_sample(x: torch.Tensor, grid: torch.Tensor, mode: int, *options: Any) -> Any:
    """Bicubic sampling stays whole, as its hundreds of operators would take long to compile."""
    return NotImplemented if mode == _BICUBIC else grid_sampler_2d(x, grid, mode, *options)


def _adaptive_avg_pool(x: torch.Tensor, counts: list[Any]) -> Any:
    """torch's own gathers each window if they differ in size, which only symbolic ones need."""
    pairs = list(zip(x.shape[-2:], counts, strict=True))
    is_static = all(isinstance(size, int) and size > 0 for pair in pairs for size in pair)
    is_ragged = is_static and x.is_floating_point() and any(size % n for size, n in pairs)
    return NotImplemented if is_ragged else adaptive_avg_pool2d(x, counts)


def _bucketize(x: Any, edges: torch.Tensor, **options: bool) -> Any:
    """Gives the lowering two tensors of one dtype, and a static number of edges."""
    dtype, count = torch.result_type(x, edges), len(edges)
    if torch.is_tensor(x) and x.dtype == edges.dtype and isinstance(edges.shape[0], int):
        return NotImplemented
    x = x.to(dtype) if torch.is_tensor(x) else torch.full((), x, dtype=dtype, device=edges.device)
    return torch.bucketize(x, edges.to(dtype).reshape(count), **options)


@cache  # Gathering them takes longer than compiling a small graph.
def decompositions() -> Mapping[Any, Callable[..., Any]]:
    table = torch.export.default_decompositions().materialize()
    table.update(get_decompositions(_ALSO_DECOMPOSED))
    table[aten.grid_sampler_2d.default] = _grid_sample
    table[aten._native_multi_head_attention.default] = multi_head_attention
    table[aten._transformer_encoder_layer_fwd.default] = encoder_layer
    table = {op: rule for op, rule in table.items() if str(op) not in LOWERINGS}
    table[aten._adaptive_avg_pool2d.default] = _adaptive_avg_pool
    table[aten.bucketize.Tensor] = table[aten.bucketize.Scalar] = _bucketize
    return table | resizing_decompositions() | recurrent_decompositions()
