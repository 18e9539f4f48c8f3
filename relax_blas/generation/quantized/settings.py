"""Finds a checkpoint's quantization settings, and refuses any that we would misread."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...frontends.errors import ModelError
from ..checkpoint_files import read_json
from . import formats
from .weights import Activations, Quantized

Settings = Mapping[str, Any]

# Where tools keep settings that config.json lacks, and the method that each file stands for.
_OTHER_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_SYNONYMS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"}
_CODES = (".weight", ".qweight", ".weight_packed", "_proj", "_blocks")
_COMPRESSED_FORMATS = (
    *("mixed-precision", "dense", "pack-quantized", "int-quantized", "float-quantized"),
    *("naive-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_DEFAULT_GROUP = 128


def find_settings(folder: Path, tensors: Mapping[str, torch.Tensor]) -> Settings | None:
    """None if the checkpoint is not quantized."""
    config = read_json(folder / "config.json")
    for each in config, config.get("text_config") or {}:
        if settings := each.get("quantization_config") or each.get("compression_config"):
            return settings
    quantized = [key for key, x in tensors.items() if key.endswith(_CODES) and holds_codes(x)]
    for name, method in _OTHER_FILES.items():
        # A checkpoint that was dequantized again may still have such a file.
        if quantized and (folder / name).exists():
            return {"quant_method": method} | read_json(folder / name)
    scaled = {key.rpartition(".")[0] for key in tensors if "scale" in key.rpartition(".")[2]}
    for key in quantized:
        # FP8 with no scale is an ordinary float, which is simply upcast.
        if not tensors[key].is_floating_point() or key.rpartition(".")[0] in scaled:
            raise ModelError(
                f"{key} holds codes in {tensors[key].dtype}, but {folder / 'config.json'} has no "
                "quantization_config to say how they and their scales are read"
            )
    return None


def holds_codes(tensor: torch.Tensor) -> bool:
    return tensor.itemsize == 1 or not tensor.is_floating_point()


def reader_for(settings: Settings) -> formats.Reader:
    """The reader for the layers that a `quantization_config` describes."""
    settings = {_SYNONYMS.get(key, key): value for key, value in settings.items()}
    method = str(settings.get("quant_method") or "").lower()
    if not method and "quant_algo" not in settings:
        raise ModelError("a quantization_config with no quant_method is not supported")
    if (method := method or "modelopt") not in _METHODS:
        raise ModelError(f"weights quantized by {method} are not supported")
    try:
        return _METHODS[method](settings)
    except _UnknownSetting as error:
        raise ModelError(f"{method} weights with {error} are not supported") from None


class _UnknownSetting(Exception):
    """A setting, with a value that no reader knows."""


def _expect(settings: Settings, key: str, *known: Any) -> Any:
    """A setting's value, which must be one of `known`. The first of those is the default."""
    value = known[0] if settings.get(key) in (None, {}) else settings[key]
    if (value := value.lower() if isinstance(value, str) else value) not in known:
        raise _UnknownSetting(f"{key}={value}")
    return value


def _with_overrides(settings: Settings) -> list[Settings]:
    """The global settings, then each of GPTQModel's per-layer overrides applied to them."""
    overrides = (settings.get("dynamic") or {}).values()
    return [settings, *({**settings, **each} for each in overrides if each)]


def _group_sizes(groups: Sequence[Settings], default: int = 0) -> formats.BlockSizes:
    sizes = (each.get("group_size", default) or 0 for each in groups)
    return [(1, size) for size in sizes if size > 0]


def _needing(read: formats.Reader, *names: str) -> formats.Reader:
    """`read`, but refusing a layer without these tensors rather than assuming their defaults."""

    def checked(layer: formats.Tensors, n: int, k: int) -> Quantized | None:
        missing = [name for name in names if name not in layer]
        if (weight := read(layer, n, k)) and missing:
            raise KeyError(missing[0])
        return weight

    return checked


def _with_activations(
    read: formats.Reader, dtype: torch.dtype, is_static: bool, group: int = 0
) -> formats.Reader:
    """`read`, for layers whose input is quantized too if their weight is of this `dtype`.

    Dynamic scales are never for the whole tensor, so that a reply does not depend on its batch.
    """

    def reading(layer: formats.Tensors, n: int, k: int) -> Quantized | None:
        if (weight := read(layer, n, k)) is None or weight.codes.dtype != dtype:
            return weight
        given = [layer.pop(name).float() for name in formats.INPUT_SCALES if name in layer]
        if is_static and given and not (given[0].isfinite() & (given[0] > 0)).all():
            raise ModelError("the scale of its input is not a positive number")
        # A fused layer may have a scale for each of its parts.
        scale = float(given[0].max()) if is_static and given else None
        columns = group if scale is None and weight.block[1] < k else 0
        return replace(weight, activations=Activations(dtype, columns, scale))

    return reading


def _expect_plain_layers(settings: Settings) -> None:
    """Refuses the options of GPTQModel that change a layer, whatever the method."""
    _expect(settings, "pack_dtype", "int32")
    _expect(settings, "rotation", None)
    _expect(settings, "adapter", None)


def _gptq(settings: Settings) -> formats.Reader:
    groups = _with_overrides(settings)
    # The setting has two names. If they disagree, so do the libraries on which to believe.
    key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    form = _expect(settings, key, "gptq", "gptq_v2")
    for each in groups:
        _expect_plain_layers(each)
        _expect(each, "bits", 4, 8)
        _expect(each, "format", form)
        _expect(each, "is_marlin_format", False)
    by_word = "gptqmodel" in str((settings.get("meta") or {}).get("quantizer")).lower()
    read = partial(formats.gptq, _group_sizes(groups, _DEFAULT_GROUP), form == "gptq", by_word)
    is_reordered = all(x.get("desc_act") and not x.get("static_groups") for x in groups)
    return _needing(read, "g_idx") if is_reordered else read


def _awq(settings: Settings) -> formats.Reader:
    groups = _with_overrides(settings)
    for each in groups:
        _expect_plain_layers(each)
        _expect(each, "bits", 4)
        _expect(each, "zero_point", True)
        for key in "version", "format", "checkpoint_format":
            _expect(each, key, "gemm")
    # The other backends are kernels for the same layout.
    if settings.get("backend") == "llm-awq":
        raise _UnknownSetting("backend=llm-awq")
    return partial(formats.awq, _group_sizes(groups, _DEFAULT_GROUP))


def _fp8(settings: Settings) -> formats.Reader:
    groups = _with_overrides(settings)
    # Only GPTQModel has these two settings, and its scales always divide.
    divides = bool(settings.get("weight_scale_semantics") or settings.get("weight_scale_method"))
    for each in groups:
        _expect_plain_layers(each)
        _expect(each, "weight_scale_semantics", "inverse" if divides else None)
        _expect(each, "weight_scale_method", None, "tensor", "row", "block")
        _expect(each, "scale_fmt", "float", "ue8m0")
        _expect(each, "expert_dtype", "fp8")
    blocks = (x.get("weight_block_size") or (_DEFAULT_GROUP, _DEFAULT_GROUP) for x in groups)
    sizes = [(rows, columns) for rows, columns in blocks]
    read = partial(formats.fp8, sizes, divides)
    if not (scheme := _expect(settings, "activation_scheme", None, "dynamic", "static")):
        return read
    return _with_activations(read, torch.float8_e4m3fn, scheme == "static", sizes[0][1])


def _compressed(settings: Settings) -> formats.Reader:
    _expect(settings.get("sparsity_config") or {}, "format", "dense")
    _expect(settings, "moe_sparsity_config", None)
    _expect(settings, "transform_config", None)
    groups = list((settings.get("config_groups") or {}).values())
    for each in [settings, *groups]:
        _expect(each, "format", *_COMPRESSED_FORMATS)
    schemes = [each["weights"] for each in groups if each.get("weights")]
    for scheme in schemes:
        _expect(scheme, "num_bits", 4, 8)
        _expect(scheme, "type", "int", "float")
        _expect(scheme, "strategy", None, "tensor", "channel", "group", "tensor_group", "block")
    blocks = [tuple(x["block_structure"]) for x in schemes if x.get("block_structure")]
    required = {
        "weight_zero_point": [x.get("symmetric") is False for x in schemes],
        "weight_g_idx": [x.get("actorder") in ("group", "dynamic", True) for x in schemes],
    }
    read: formats.Reader = partial(formats.compressed, blocks + _group_sizes(schemes))
    for kind, dtype in ("float", torch.float8_e4m3fn), ("int", torch.int8):
        if inputs := _compressed_inputs(groups, kind):
            read = _with_activations(read, dtype, not inputs["dynamic"], inputs["group_size"] or 0)
    return _needing(read, *(name for name, each in required.items() if each and all(each)))


def _compressed_inputs(groups: Sequence[Settings], kind: str) -> Settings | None:
    """The symmetric 8-bit activations on which all groups with 8-bit weights of a kind agree."""

    def has_8_bits(scheme: Settings | None) -> bool:
        return bool(scheme and (scheme.get("num_bits", 8), scheme.get("type", "int")) == (8, kind))

    inputs = [x.get("input_activations") or {} for x in groups if has_8_bits(x.get("weights"))]
    if not inputs or not all(has_8_bits(x) and x.get("symmetric", True) for x in inputs):
        return None
    first, *others = ({key: x.get(key) for key in ("dynamic", "group_size")} for x in inputs)
    return first if all(each == first for each in others) else None


def _modelopt(settings: Settings) -> formats.Reader:
    known = ("fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4")
    algorithm = _expect(settings.get("quantization") or settings, "quant_algo", *known)
    return _with_activations(formats.modelopt, torch.float8_e4m3fn, algorithm == "fp8")


_METHODS = {
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    "compressed-tensors": _compressed,
    "modelopt": _modelopt,
    "mxfp4": lambda _settings: formats.mxfp4,
}
