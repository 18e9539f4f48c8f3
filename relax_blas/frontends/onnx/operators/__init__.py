"""Our converters. Importing a module here registers its operators.

An operator has one if TVM's is missing or wrong, or emits a kernel that our passes cannot see into.
"""

from . import (  # noqa: F401
    attention,
    casts,
    convolution,
    elementwise,
    indexing,
    layers,
    microsoft_attention,
    microsoft_layers,
    quantised,
    reductions,
    resize,
    rotary,
    sequences,
    shape_arithmetic,
    shapes,
    signal,
    slicing,
    vision,
)
from .registry import CONVERTERS, SHAPE_ARITHMETIC, OnnxNode, constant

__all__ = ["CONVERTERS", "SHAPE_ARITHMETIC", "OnnxNode", "constant"]
