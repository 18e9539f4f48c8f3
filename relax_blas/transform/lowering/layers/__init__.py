"""Softmax, norms, pooling, upsampling, and the convolutions and matmuls that were declined."""

# Importing a module registers its rules.
from . import fills, norms, pooling, precision, products, resizing, softmax  # noqa: F401
from .kernels import LAYERS

__all__ = ["LAYERS"]
