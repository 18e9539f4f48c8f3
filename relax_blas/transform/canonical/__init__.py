"""The pass before matching, which brings the ways to spell an operation to one form.

The forms are `nn.softmax`, `nn.layer_norm` and `nn.rms_norm`, in float32 between casts if the data
is half precision, tagged calls of the attention composite, rows that name their experts, `clip`,
pooling whose window fits its image, convolutions that pad for themselves, and products of bytes.
No operator reads a tensor through an alias afterwards.
"""

import tvm

from ..routing import route_rows
from . import attention, batch_norm, clipping, integers, normalization, pooling
from .aliases import without_aliases
from .padding import PADDING
from .quantization import without_repeated_quantizations
from .table import CANONICAL

__all__ = [
    "attention",
    "batch_norm",
    "canonicalize",
    "clipping",
    "integers",
    "normalization",
    "pooling",
]


def canonicalize(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    mod = CANONICAL.apply(PADDING.apply(route_rows(mod), target), target)
    mod = without_repeated_quantizations(mod, target)
    return without_aliases(mod, target)
