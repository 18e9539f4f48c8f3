"""Elementwise operators, casts, reductions and indexing.

Each rule replaces one operator by a plain definition, which a fusion then takes as it would have
taken TVM's. No rule answers for what the rules emit, so a second pass changes nothing.
"""

# Importing a module registers its rules.
from . import casts, floats, indexing, integers, reductions, scatters  # noqa: F401
from .kernels import PRIMITIVES

__all__ = ["PRIMITIVES"]
