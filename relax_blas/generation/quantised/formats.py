"""The layouts of published checkpoints. A reader makes a `Quantised` of a layer's tensors."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...descriptions.dtypes import E2M1
from ...descriptions.sizes import ceil_div
from ...errors import ModelError
from .weights import Quantised, of_integers

# A layer's tensors by the last part of their names, and its N and K. None if it is not quantised.
Tensors = Mapping[str, torch.Tensor]
Reader = Callable[[Tensors, int, int], Quantised | None]

# The nibble of a word in which AWQ has each of eight columns.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
_COMPRESSED_FORMATS = {
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
}
_BYTES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)


def reader_for(settings: Mapping[str, Any]) -> Reader:
    """For a `quantization_config`."""
    method = str(settings.get("quant_method")).lower()

    def require(key: str, *known: Any, within: Mapping[str, Any] = settings) -> Any:
        """The first is the default."""
        value = known[0] if within.get(key) in (None, {}) else within[key]
        if (value := value.lower() if isinstance(value, str) else value) not in known:
            raise ModelError(f"{method} weights with {key}={value} are not supported")
        return value

    if method == "gptq":
        require("pack_dtype", "int32"), require("rotation", None), require("adapter", None)
        forms = {require(key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")}
        groups = [settings, *(settings.get("dynamic") or {}).values()]
        for each in groups:
            require("bits", 4, 8, within=each)
        borrows = "gptqmodel" in str((settings.get("meta") or {}).get("quantizer")).lower()
        return partial(_gptq, _group_sizes(groups), "gptq_v2" not in forms, borrows)
    if method == "awq":
        require("bits", 4), require("version", "gemm"), require("format", "gemm")
        require("zero_point", True)
        return partial(_awq, _group_sizes([settings]))
    if method == "compressed-tensors":
        require("format", "dense", within=settings.get("sparsity_config") or {})
        require("transform_config", None)
        groups = list((settings.get("config_groups") or {}).values())
        for each in [settings, *groups]:
            require("format", "mixed-precision", "dense", *_COMPRESSED_FORMATS, within=each)
        schemes = [each["weights"] for each in groups if each.get("weights")]
        for scheme in schemes:
            require("num_bits", 4, 8, within=scheme)
        blocks = [tuple(x["block_structure"]) for x in schemes if x.get("block_structure")]
        return partial(_compressed, blocks + _group_sizes(schemes))
    if method == "fp8":
        block = settings.get("weight_block_size")
        return partial(_compressed, [tuple(block)] if block else [])
    if method == "mxfp4":
        return _mxfp4
    raise ModelError(f"weights quantised by {method} are not supported")


def _group_sizes(settings: list[Any]) -> list[tuple[int, int]]:
    return [(1, each["group_size"]) for each in settings if (each.get("group_size") or 0) > 0]


def _block(known: list[tuple[int, int]], scale: torch.Tensor, n: int, k: int) -> tuple[int, int]:
    """Of those that the settings name, the one that these scales have."""
    for rows, columns in [(1, k), (n, k), *known]:
        if scale.shape == (ceil_div(n, rows), ceil_div(k, columns)):
            return rows, columns
    raise ModelError(f"scales of shape {tuple(scale.shape)} do not fit a weight of {n} x {k}")


def _unpacked(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Along the last axis, from the lowest bits up."""
    if words.dtype != torch.int32:
        raise ModelError(f"weights packed in {words.dtype} are not supported")
    data = words.contiguous().view(torch.uint8)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(-2)


def _bits(words: int, count: int) -> int:
    for bits in 4, 8:
        if words == ceil_div(count * bits, 32):
            return bits
    raise ModelError(f"{words} words do not hold {count} codes of 4 or 8 bits")


def _in_groups(
    weight: Callable[[torch.Tensor], Quantised], codes: torch.Tensor, groups: Any
) -> Quantised:
    """`groups` may name each column's. They are then sorted, and so must the input's columns be."""
    if groups is None or (groups < 0).all():
        return weight(codes)
    named, order = groups.long().sort(stable=True)
    result, places = weight(codes[:, order]), torch.arange(len(order))
    if not torch.equal(named, places // result.block[1]):
        raise ModelError("a g_idx whose groups are of different sizes is not supported")
    return result if torch.equal(order, places) else replace(result, columns=order)


def _gptq(
    known: list[tuple[int, int]], is_less_one: bool, borrows: bool, layer: Tensors, n: int, k: int
) -> Quantised | None:
    if "qweight" not in layer:
        return None
    bits, scale, words = _bits(len(layer["qweight"]), k), layer["scales"].T, layer["qzeros"]
    # Version 1 stores each zero point less one. GPTQModel subtracts from the whole word.
    if is_less_one and borrows:
        words = words + (0x11111111 if bits == 4 else 0x01010101)
    zero = _unpacked(words, bits)[:, :n].T
    if is_less_one and not borrows:
        zero = zero + 1 & 2**bits - 1
    group = _block(known, scale, n, k)[1]
    weight = partial(of_integers, bits=bits, scale=scale, zero=zero, group=group)
    return _in_groups(weight, _unpacked(layer["qweight"].T, bits)[:, :k], layer.get("g_idx"))


def _awq(known: list[tuple[int, int]], layer: Tensors, n: int, k: int) -> Quantised | None:
    if "qweight" not in layer:
        return None
    codes, zero = (
        _unpacked(layer[name], 4).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).T
        for name in ("qweight", "qzeros")
    )
    return of_integers(codes, 4, layer["scales"].T, zero, _block(known, layer["scales"].T, n, k)[1])


def _compressed(known: list[tuple[int, int]], layer: Tensors, n: int, k: int) -> Quantised | None:
    """compressed-tensors, and FP8, which names its scales otherwise."""
    codes = layer.get("weight_packed", layer.get("weight"))
    if codes is None or ("weight_packed" not in layer and codes.dtype not in _BYTES):
        return None
    scale = layer["weight_scale_inv" if "weight_scale_inv" in layer else "weight_scale"]
    scale = scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
    scale = scale.reshape(-1, 1) if scale.ndim < 2 else scale
    block, zero = _block(known, scale, n, k), layer.get("weight_zero_point")
    if codes.dtype == torch.uint8:
        divisor = layer.get("weight_global_scale")
        whole = None if divisor is None else 1 / divisor.float().reshape(())
        return Quantised(codes, E2M1, scale, block, tensor_scale=whole)
    if codes.dtype != torch.int32:
        zero = zero.reshape(scale.shape) if zero is not None and zero.float().any() else None
        return _in_groups(
            lambda x: Quantised(x, None, scale, block, zero), codes, layer.get("weight_g_idx")
        )
    bits = _bits(codes.shape[1], k)
    if zero is None:
        zero = 2 ** (bits - 1)
    elif zero.dtype == torch.int32:
        zero = _unpacked(zero.T, bits)[:, :n].T
    else:
        zero = zero.reshape(scale.shape).int() + 2 ** (bits - 1)

    def weight(unpacked: torch.Tensor) -> Quantised:
        return replace(of_integers(unpacked, bits, scale, zero, block[1]), block=block)

    return _in_groups(weight, _unpacked(codes, bits)[:, :k], layer.get("weight_g_idx"))


def _mxfp4(layer: Tensors, _n: int, _k: int) -> Quantised | None:
    if "blocks" not in layer:
        return None
    scale = layer["scales"].view(torch.float8_e8m0fnu)
    return Quantised(layer["blocks"].flatten(-2), E2M1, scale, (1, 32))
