"""Converters for the operators that TVM's own get wrong, or hide from the passes in a kernel."""

from . import (  # noqa: F401
    attention,
    casts,
    elementwise,
    indexing,
    layers,
    microsoft_attention,
    microsoft_layers,
    quantised,
    reductions,
    rotary,
)
from .registry import CONVERTERS, OnnxNode, constant

__all__ = ["CONVERTERS", "OnnxNode", "constant"]
