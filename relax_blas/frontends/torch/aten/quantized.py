"""torch's matmuls with packed weights, and the operators with which checkpoints are traced."""

from typing import Any

import numpy as np
import torch
from tvm import relax
from tvm.relax import op

from ....ir.queries import dtype_of, shape_of
from ....ops.activations import quantize, spread_blocks
from ....ops.quantized import dequantize_weight, unpack_nibbles
from ...common.slicing import window
from ...errors import ModelError
from .registry import Site, lowers

# `ops.dequantize_weight`. It is only ever traced.
torch.library.define(
    "relax_blas::dequantize",
    "(Tensor codes, Tensor scale, Tensor? zero, int origin, Tensor? tensor_scale, str? code, "
    "int[] block, ScalarType dtype) -> Tensor",
)


@torch.library.register_fake("relax_blas::dequantize")
def _dequantized_like(codes: torch.Tensor, *options: Any) -> torch.Tensor:
    *_, code, _, dtype = options
    return codes.new_empty(*codes.shape[:-1], codes.shape[-1] * (2 if code else 1), dtype=dtype)


@lowers("relax_blas.dequantize.default")
def _dequantize(site: Site, codes: Any, scale: Any, zero: Any, origin: int, *options: Any) -> Any:
    whole, code, block, _ = options
    settings = {"code": code, "group_size": tuple(block), "tensor_scale": whole}
    zero = (origin or None) if zero is None else zero
    return site.emit(dequantize_weight(codes, scale, zero, dtype=site.dtype, **settings))


# `ops.quantize`, and the codes times their scales in float32. A `group` of 0 is the whole row.
torch.library.define(
    "relax_blas::fake_quantize", "(Tensor x, ScalarType dtype, int group, Tensor? scale) -> Tensor"
)
torch.library.register_fake("relax_blas::fake_quantize")(
    lambda x, *_options: x.new_empty(x.shape, dtype=torch.float32)
)


@lowers("relax_blas.fake_quantize.default")
def _fake_quantize(site: Site, x: relax.Expr, dtype: torch.dtype, group: int, scale: Any) -> Any:
    both = quantize(x, str(dtype).removeprefix("torch."), group or "row", scale)
    codes, scales = site.blocks.normalize(relax.Tuple(both)).fields
    scales = spread_blocks(scales, site.shape, group) if group and scale is None else scales
    return site.emit(site.cast(codes, "float32") * scales)


@lowers("_weight_int8pack_mm")
def _int8_matmul(site: Site, x: relax.Expr, codes: relax.Expr, scales: relax.Expr) -> relax.Expr:
    product = site.matmul(x, site.transpose(site.cast(codes, site.dtype)))
    return site.emit(product * site.cast(scales, dtype_of(product)))


def _int4_matmul(site: Site, x: Any, codes: Any, group: int, scales_and_shifts: Any) -> relax.Expr:
    """A weight is (code - 8) * scale + shift. Both of these are in one tensor [K / group, N, 2]."""
    n, k = shape_of(codes)

    def by_group(index: int) -> relax.Expr:
        values = site.permute(window(site, scales_and_shifts, 2, index, 1, 1), [1, 0, 2])
        return site.cast(values, "float32")

    values = site.reshape(site.cast(codes, "float32"), [n, k // group, group])
    values = site.emit((values - relax.const(8, "float32")) * by_group(0) + by_group(1))
    return site.matmul(x, site.transpose(site.cast(site.reshape(values, [n, k]), site.dtype)))


@lowers("_weight_int4pack_mm")
def _int4_in_fragments(site: Site, x: relax.Expr, words: relax.Expr, *groups: Any) -> relax.Expr:
    """Each word has eight codes of one lane of an MMA, the even columns before the odd."""
    if torch.version.hip or words.ty.ndim != 4:
        raise ModelError("only the layout of NVIDIA's GPUs is supported")
    tiles, outer, _, inner = shape_of(words)
    shifted = op.right_shift(
        op.expand_dims(words, -1), relax.const(np.arange(0, 32, 4, dtype="int32"))
    )
    codes = site.emit(op.bitwise_and(shifted, relax.const(15, "int32")))
    codes = site.permute(
        site.reshape(codes, [tiles, outer, 8, 4, inner, 2, 4]), [0, 2, 1, 4, 6, 3, 5]
    )
    return _int4_matmul(site, x, site.reshape(codes, [8 * tiles, outer * inner * 32]), *groups)


@lowers("_weight_int4pack_mm_for_cpu")
def _int4_in_blocks(site: Site, x: relax.Expr, packed: relax.Expr, *groups: Any) -> relax.Expr:
    """Blocks of rows are stored by column. With vectors, a byte pairs a block's two halves."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability not in ("AVX512", "AVX2", "DEFAULT"):
        raise ModelError(f"the layout for {capability} is not supported")
    n, k = shape_of(packed)[0], shape_of(x)[1]
    block = 64 if capability == "AVX512" else 32
    parts, whole = [], n // block * block
    for start, rows, height in (0, whole, block), (whole, n - whole, n - whole):
        if rows:
            codes = site.emit(unpack_nibbles(window(site, packed, 0, start, rows, 1)))
            codes = site.reshape(codes, [rows // height, k, height // 2, 2])
            order = [0, 3, 2, 1] if height == block and capability != "DEFAULT" else [0, 2, 3, 1]
            parts.append(site.reshape(site.permute(codes, order), [rows, k]))
    return _int4_matmul(site, x, site.emit(op.concat(parts)) if parts[1:] else parts[0], *groups)
