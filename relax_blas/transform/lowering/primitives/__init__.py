"""Elementwise operators, casts, reductions, scans and indexing.

Each rule replaces one operator by a kernel of the same kind, so TVM fuses it as it would have
fused the operator. No rule answers for what the rules emit, so a second pass changes nothing.
"""

# Importing a module registers its rules.
from . import casts, checks, floats, indexing, integers, reductions, scans, scatters  # noqa: F401
from .kernels import PRIMITIVES

__all__ = ["PRIMITIVES"]
