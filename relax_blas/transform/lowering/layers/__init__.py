"""Softmax, norms, pooling, and the convolutions and matmuls that were declined."""

from . import images, norms, pooling, products, softmax
from .table import LAYERS

__all__ = ["LAYERS", "images", "norms", "pooling", "products", "softmax"]
