"""Merges a LoRA adapter, as PEFT saves one, into a model's weights."""

import math
import re
from pathlib import Path
from typing import Any

import torch

from ..frontends.errors import ModelError
from .checkpoint_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from .quantized.weights import is_transposed
from .stored_tensors import Renamer, owner, read_tensors

# The settings that we honour, that only training reads, or that the adapter's tensors imply.
# Any other one that is set turns on a variant of LoRA, such as DoRA, and is refused.
_KNOWN_SETTINGS = {
    *("peft_type", "r", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights"),
    *("rank_pattern", "target_modules", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "modules_to_save", "bias", "fan_in_fan_out", "ensure_weight_tying"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size", "inference_mode"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
}
# The other initializations, such as PiSSA, also change the base model's weights.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(\.weight)?")


@torch.no_grad()
def merge_adapter(model: Any, folder: Path) -> None:
    """Adds `scaling * B @ A` to each adapted weight. Does nothing if the folder has no adapter."""
    files = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, "adapter_model.bin")
    if not any((folder / name).exists() for name in files):
        return
    settings = _settings(folder / ADAPTER_CONFIG)
    tensors = {
        key.removeprefix("base_model.model.").replace(".base_layer.", "."): tensor
        for key, tensor in read_tensors([folder / ADAPTER_WEIGHTS]).items()
    }
    rename, state = Renamer(model), model.state_dict()

    def place(key: str, wanted: str) -> tuple[torch.nn.Module, str]:
        name, converter, _ = rename(wanted)
        if converter or name not in state:
            raise ModelError(
                f"cannot merge {key} of {folder / ADAPTER_WEIGHTS}: {wanted} is quantized, "
                "fused with other weights, or not in the model"
            )
        return owner(model, name)

    def replace(key: str, module: torch.nn.Module, leaf: str, new: torch.Tensor) -> None:
        old = getattr(module, leaf)
        if new.shape != old.shape:
            raise ModelError(f"{key} of {folder / ADAPTER_WEIGHTS} does not fit the model")
        # A new tensor, since a weight that is tied to this one must keep its values.
        new = new.to(old.dtype)
        setattr(module, leaf, torch.nn.Parameter(new, False) if leaf in module._parameters else new)

    factors = {key: found for key in tensors if (found := _FACTOR.fullmatch(key))}
    # Fully trained weights (`modules_to_save`, biases) replace the base model's.
    for key in sorted(tensors.keys() - factors.keys()):
        replace(key, *place(key, key), tensors[key])
    for key, found in factors.items():
        pair = [key[: found.start(3)] + letter + key[found.end(3) :] for letter in "AB"]
        if missing := [name for name in pair if name not in tensors]:
            raise ModelError(f"{folder / ADAPTER_WEIGHTS} lacks {missing[0]}")
        if found[3] == "A":
            module, leaf = place(key, f"{found[1]}.weight")
            down, up = (tensors[name].float() for name in pair)
            delta = up @ down * _scaling(settings, found[1], len(down))
            delta = delta.T if found[2] or is_transposed(module) else delta
            fits = delta.shape == module.weight.shape
            replace(key, module, leaf, module.weight + delta if fits else delta)


def _settings(path: Path) -> dict[str, Any]:
    settings = read_json(path)
    refused = [key for key, value in settings.items() if value and key not in _KNOWN_SETTINGS]
    if settings.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
        refused.insert(0, "init_lora_weights")
    if settings.get("peft_type") != "LORA":
        refused.insert(0, "peft_type")
    if refused:
        key = refused[0]
        raise ModelError(f"{path}: an adapter with {key}={settings.get(key)} is not supported")
    return settings


def _scaling(settings: dict[str, Any], layer: str, rank: int) -> float:
    patterns = settings.get("alpha_pattern") or {}
    own = (alpha for end, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({end})", layer))
    alpha = next(own, settings.get("lora_alpha", 8))
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
