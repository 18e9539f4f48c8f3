"""Softmax, norms, pooling, upsampling, and the convolutions and matmuls that were declined."""

from . import images, norms, pooling, products, resizing, softmax, transposes
from .kernels import LAYERS

__all__ = ["LAYERS", "images", "norms", "pooling", "products", "resizing", "softmax", "transposes"]
