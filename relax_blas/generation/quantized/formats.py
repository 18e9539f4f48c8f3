"""The layouts of published checkpoints. A reader makes a `Quantized` of a layer's tensors."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...descriptions.dtypes import E2M1
from ...descriptions.sizes import ceil_div
from ...frontends.errors import ModelError
from .weights import Quantized, of_integers

# A layer's tensors by the last part of their names.
Tensors = dict[str, torch.Tensor]
# A reader takes them with the layer's N and K, and pops each tensor that it uses, so that unused
# ones can be reported. It returns None if the layer is not quantized.
Reader = Callable[[Tensors, int, int], Quantized | None]
# The (rows, columns) that may share a scale, according to the checkpoint's settings.
BlockSizes = list[tuple[int, int]]
# The names of a static scale for a layer's input.
INPUT_SCALES = ("input_scale", "activation_scale")
# The last parts of the names of all tensors that a reader may use.
WEIGHT_PARTS = {
    *("weight", "qweight", "qzeros", "scales", "g_idx", "blocks", "weight_packed", "weight_shape"),
    *("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale"),
    *("weight_zero_point", "weight_g_idx", *INPUT_SCALES),
}

# AWQ interleaves eight columns in an int32: column i is in nibble _AWQ_NIBBLES[i].
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
_BYTES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)


def _block(blocks: BlockSizes, scale: torch.Tensor, n: int, k: int) -> tuple[int, int]:
    """The block size that fits the scales' shape: per channel, per tensor, or as configured."""
    for rows, columns in [(1, k), (n, k), *blocks]:
        if scale.shape == (ceil_div(n, rows), ceil_div(k, columns)):
            return rows, columns
    raise ModelError(f"scales of shape {tuple(scale.shape)} do not fit a weight of {n} x {k}")


def _unpacked(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Unpacks int32 words along the last axis, lowest bits first, into one code per byte."""
    if words.dtype != torch.int32:
        raise ModelError(f"weights packed in {words.dtype} are not supported")
    data = words.contiguous().view(torch.uint8)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(-2)


def _bits(words: int, count: int) -> int:
    for bits in 4, 8:
        if words == ceil_div(count * bits, 32):
            return bits
    raise ModelError(f"{words} words do not hold {count} codes of 4 or 8 bits")


def _sorted_by_group(
    weight: Callable[[torch.Tensor], Quantized], codes: torch.Tensor, groups: Any
) -> Quantized:
    """Sorts the columns by `groups`, a g_idx (act-order). The input is then permuted alike."""
    if groups is None or (groups < 0).all():
        return weight(codes)
    named, order = groups.long().sort(stable=True)
    result, places = weight(codes[:, order]), torch.arange(len(order))
    if not torch.equal(named, places // result.block[1]):
        raise ModelError("a g_idx whose groups are of different sizes is not supported")
    return result if torch.equal(order, places) else replace(result, permutation=order)


def gptq(
    blocks: BlockSizes, is_v1: bool, by_word: bool, layer: Tensors, n: int, k: int
) -> Quantized | None:
    if "qweight" not in layer:
        return None
    packed, scale, words = layer.pop("qweight"), layer.pop("scales").T, layer.pop("qzeros")
    bits = _bits(len(packed), k)
    # GPTQ v1 stores each zero point minus one. GPTQModel subtracts from the packed word instead.
    if is_v1 and by_word:
        words = words + (0x11111111 if bits == 4 else 0x01010101)
    zero = _unpacked(words, bits)[:, :n].T
    if is_v1 and not by_word:
        zero = zero + 1 & 2**bits - 1
    group = _block(blocks, scale, n, k)[1]
    weight = partial(of_integers, bits=bits, scale=scale, zero=zero, group=group)
    return _sorted_by_group(weight, _unpacked(packed.T, bits)[:, :k], layer.pop("g_idx", None))


def awq(blocks: BlockSizes, layer: Tensors, n: int, k: int) -> Quantized | None:
    if "qweight" not in layer:
        return None
    codes, zero = (
        _unpacked(layer.pop(name), 4).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).T
        for name in ("qweight", "qzeros")
    )
    scale = layer.pop("scales").T
    return of_integers(codes, 4, scale, zero, _block(blocks, scale, n, k)[1])


def _has_codes(layer: Tensors) -> bool:
    return "weight" in layer and layer["weight"].dtype in _BYTES


def _scale_matrix(scale: torch.Tensor) -> torch.Tensor:
    scale = scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
    return scale.reshape(-1, 1) if scale.ndim < 2 else scale


def fp8(blocks: BlockSizes, divides: bool, layer: Tensors, n: int, k: int) -> Quantized | None:
    """Despite its name, `weight_scale_inv` multiplies, unless GPTQModel wrote it."""
    if not _has_codes(layer):
        return None
    name = "weight_scale_inv" if divides or "weight_scale_inv" in layer else "weight_scale"
    scale = _scale_matrix(layer.pop(name))
    scale = 1 / scale.float() if divides else scale
    return Quantized(layer.pop("weight"), None, scale, _block(blocks, scale, n, k))


def modelopt(layer: Tensors, n: int, k: int) -> Quantized | None:
    """FP8 or NVFP4. Unlike that of compressed-tensors, its global scale multiplies."""
    if "weight" not in layer or layer["weight"].dtype != torch.uint8:
        return fp8([], False, layer, n, k)
    tensor_scale = layer.pop("weight_scale_2").float().reshape(())
    codes, scale = layer.pop("weight"), layer.pop("weight_scale")
    return Quantized(codes, E2M1, scale, (1, 16), tensor_scale=tensor_scale)


def compressed(blocks: BlockSizes, layer: Tensors, n: int, k: int) -> Quantized | None:
    if "weight_packed" not in layer and not _has_codes(layer):
        return None
    codes = layer.pop("weight_packed" if "weight_packed" in layer else "weight")
    if "weight_shape" in layer and layer.pop("weight_shape").tolist() != [n, k]:
        raise ModelError(f"its weight_shape is not {n} x {k}")
    scale = _scale_matrix(layer.pop("weight_scale"))
    block, zero = _block(blocks, scale, n, k), layer.pop("weight_zero_point", None)
    if codes.dtype == torch.uint8:
        if zero is not None and zero.float().any():
            raise ModelError("FP4 with a weight_zero_point is not supported")
        # NVFP4's E4M3 block scales need a global scale for their range. MXFP4 has none.
        is_nvfp4 = scale.dtype == torch.float8_e4m3fn or "weight_global_scale" in layer
        inverse = 1 / layer.pop("weight_global_scale").float().reshape(()) if is_nvfp4 else None
        return Quantized(codes, E2M1, scale, block, tensor_scale=inverse)
    groups = layer.pop("weight_g_idx", None)
    if codes.dtype != torch.int32:
        zero = zero.reshape(scale.shape) if zero is not None and zero.float().any() else None
        return _sorted_by_group(lambda x: Quantized(x, None, scale, block, zero), codes, groups)
    bits = _bits(codes.shape[1], k)
    if zero is None:
        zero = 2 ** (bits - 1)
    elif zero.dtype == torch.int32:
        zero = _unpacked(zero.T, bits)[:, :n].T
    else:
        zero = zero.reshape(scale.shape).int() + 2 ** (bits - 1)

    def weight(unpacked: torch.Tensor) -> Quantized:
        return replace(of_integers(unpacked, bits, scale, zero, block[1]), block=block)

    return _sorted_by_group(weight, _unpacked(codes, bits)[:, :k], groups)


def mxfp4(layer: Tensors, _n: int, _k: int) -> Quantized | None:
    if "blocks" not in layer:
        return None
    scale = layer.pop("scales").view(torch.float8_e8m0fnu)
    return Quantized(layer.pop("blocks").flatten(-2), E2M1, scale, (1, 32))
