"""Chooses the operators that torch spells in simpler ones before they are translated."""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions

from .convolution import whole_factors
from .fused_layers import encoder_layer, multi_head_attention
from .registry import LOWERINGS

aten = torch.ops.aten

# Core operators, which torch would keep, but for which it has a decomposition.
_ALSO_DECOMPOSED = [
    aten._adaptive_avg_pool2d,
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


def _unless_it_repeats(x: torch.Tensor, sizes: Any, factors: Any) -> Any:
    """Whole factors are translated as they are."""
    if whole_factors(x.shape, sizes, factors):
        return NotImplemented
    return get_decompositions([aten.upsample_nearest2d])[aten.upsample_nearest2d.vec](
        x, sizes, factors
    )


def _unless_it_enlarges(x: torch.Tensor, sizes: Any, corners: bool, factors: Any) -> Any:
    """TVM's resize agrees with torch for whole factors, up to float32, and needs static sizes."""
    is_static = all(isinstance(size, int) for size in x.shape[-2:])
    counts = whole_factors(x.shape, sizes, factors) if is_static else None
    if counts and min(counts) > 1 and x.dtype in (torch.float16, torch.bfloat16, torch.float32):
        return NotImplemented
    return get_decompositions([aten.upsample_bilinear2d])[aten.upsample_bilinear2d.vec](
        x, sizes, corners, factors
    )


def decompositions() -> dict[Any, Callable[..., Any]]:
    table = torch.export.default_decompositions().materialize()
    table.update(get_decompositions(_ALSO_DECOMPOSED))
    table[aten._native_multi_head_attention.default] = multi_head_attention
    table[aten._transformer_encoder_layer_fwd.default] = encoder_layer
    table = {op: rule for op, rule in table.items() if str(op) not in LOWERINGS}
    return table | {
        aten.upsample_nearest2d.vec: _unless_it_repeats,
        aten.upsample_bilinear2d.vec: _unless_it_enlarges,
    }
