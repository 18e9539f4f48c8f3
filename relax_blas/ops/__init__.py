"""Builders of FP8, MXFP8, int8, quantized and grouped matmuls.

They return plain Relax expressions, which are right on any target, offloaded or not.
"""

from ..ir.casts import decode_fp8, encode_fp8
from .activations import quantize
from .experts import mm_grouped, mm_routed
from .matmul import bmm_fp8, bmm_mxfp8, mm_fp8, mm_int8, mm_mxfp8
from .mxfp8 import quantize_mxfp8, swizzle_scales, unswizzle_scales
from .quantized import dequantize_weight, mm_quantized

__all__ = [
    "bmm_fp8",
    "bmm_mxfp8",
    "decode_fp8",
    "dequantize_weight",
    "encode_fp8",
    "mm_fp8",
    "mm_grouped",
    "mm_int8",
    "mm_mxfp8",
    "mm_quantized",
    "mm_routed",
    "quantize",
    "quantize_mxfp8",
    "swizzle_scales",
    "unswizzle_scales",
]
