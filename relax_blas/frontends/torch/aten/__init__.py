"""Translates graphs of ATen operators to Relax.

TVM's own importer returns float32 from every matmul and ignores several operators' arguments
(`alpha` of `add`, for one). Here a lowering receives every argument of its operator's schema,
and its result is checked against the shape that torch recorded.
"""

from . import (
    attention,
    convolution,
    elementwise,
    experts,
    indexing,
    layout,
    linear,
    linear_attention,
    normalization,
    ordering,
    paged_attention,
    pooling,
    quantized,
    reduction,
    scatter_add,
)
from .decompositions import decompositions
from .translator import Translator, memory_order, to_numpy

__all__ = [
    "Translator",
    "attention",
    "convolution",
    "decompositions",
    "elementwise",
    "experts",
    "indexing",
    "layout",
    "linear",
    "linear_attention",
    "memory_order",
    "normalization",
    "ordering",
    "paged_attention",
    "pooling",
    "quantized",
    "reduction",
    "scatter_add",
    "to_numpy",
]
