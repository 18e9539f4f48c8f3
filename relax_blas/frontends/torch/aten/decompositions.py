"""Chooses the operators that torch spells in simpler ones before they are translated."""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions

from .fused_layers import encoder_layer, multi_head_attention
from .registry import LOWERINGS
from .resizing import resizing_decompositions

aten = torch.ops.aten

# Core operators, which torch would keep, but for which it has a decomposition.
_ALSO_DECOMPOSED = [
    aten._adaptive_avg_pool2d,
    aten._log_softmax,
    aten.bucketize,
    aten.elu,
    aten.grid_sampler_2d,
    aten.hardtanh,
    aten.leaky_relu,
    aten.reflection_pad1d,
    aten.reflection_pad2d,
    aten.replication_pad1d,
    aten.replication_pad2d,
    aten.upsample_bilinear2d,
    aten.upsample_nearest2d,
]


def decompositions() -> dict[Any, Callable[..., Any]]:
    table = torch.export.default_decompositions().materialize()
    table.update(get_decompositions(_ALSO_DECOMPOSED))
    table[aten._native_multi_head_attention.default] = multi_head_attention
    table[aten._transformer_encoder_layer_fwd.default] = encoder_layer
    table = {op: rule for op, rule in table.items() if str(op) not in LOWERINGS}
    return table | resizing_decompositions()
