"""Brings quantized weights, once, to the layout that kernels read."""

from .passes import keep_packed, repack_constants, repack_on_each_call, with_preparations
from .preparations import Evaluator

__all__ = [
    "Evaluator",
    "keep_packed",
    "repack_constants",
    "repack_on_each_call",
    "with_preparations",
]
