"""Reads a checkpoint's tensors, maps their keys to the model's, and judges the unused ones."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from transformers import core_model_loading as conversions
from transformers.conversion_mapping import get_model_conversion_mapping

from ..frontends.errors import ModelError, as_model_error

# Keys of tensors that generating does not need.
_HARMLESS = [
    # Buffers that follow from config.json, and that older releases of transformers saved.
    r"(^|[._])(inv_freq|cos_cached|sin_cached|position_ids|float_tensor)$",
    r"(attn|attention)\.(bias|masked_bias|causal_mask)$",
    # Encoders of images and sound, which text never passes through.
    r"^(model\.)?(embed_)?(vision|visual|image|audio|multi_modal|mm_projector|vqmodel)",
    # Heads other than lm_head: those for multi-token prediction or for training.
    r"(^|\.)(mtp(_\w+)?|v_head|multiple_choice_head)\.",
    # Transformer Engine's training state.
    r"\._extra_state$",
    # Scales of a quantized KV cache. Ours is in the model's dtype.
    r"\.(q|k|v|kv|prob_output)_(scale|zero_point)$|\.k_proj\.k_bias$|\.v_proj\.v_bias$",
]
# Scales of activations that we keep in the model's dtype, or scale as the model runs.
_ACTIVATION_SCALES = (
    r"[._](input|output|activation)_(global_)?(scale|zero_point)(_ub|_bits)?$|\.qscale_act$"
)
# Config fields that count the multi-token prediction layers, which follow the decoder's layers.
_MTP_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def read_tensors(paths: Iterable[Path]) -> dict[str, torch.Tensor]:
    """The tensors of these safetensors files, memory-mapped rather than copied."""
    tensors: dict[str, torch.Tensor] = {}
    for path in paths:
        if not path.is_file():
            raise ModelError(f"the weights in {path} are missing")
        with as_model_error(f"cannot read {path}"):
            for key, tensor in safetensors.torch.load_file(path).items():
                if key in tensors and not torch.equal(tensors[key], tensor):
                    raise ModelError(f"{path} and another shard have different values for {key}")
                tensors[key] = tensor
    # Some of transformers' renamings depend on the keys before them, and expect this order.
    return {key: tensors[key] for key in sorted(tensors, key=conversions.dot_natural_key)}


class Destination(NamedTuple):
    """Where a stored tensor goes."""

    # The key in the model's state_dict. For a tensor that is split, that of its first piece.
    name: str
    # The WeightConverter that fuses or splits it, and which of its source patterns matched.
    converter: Any = None
    pattern: str | None = None


class Renamer:
    """Finds each stored tensor's place in a model, by the rules of `from_pretrained`."""

    def __init__(self, model: Any, more_converters: Sequence[Any] = ()) -> None:
        rules = [*get_model_conversion_mapping(model), *more_converters]
        self._renamings = [x for x in rules if isinstance(x, conversions.WeightRenaming)]
        self._converters = [x for x in rules if isinstance(x, conversions.WeightConverter)]
        self._prefix, self._state = model.base_model_prefix, model.state_dict()

    def __call__(self, key: str) -> Destination:
        name, pattern = conversions.rename_source_key(
            key, self._renamings, self._converters, self._prefix, self._state
        )
        if name not in self._state and key in self._state:
            return Destination(key)
        converter = next((x for x in self._converters if pattern in x.source_patterns), None)
        return Destination(name, converter, pattern)


def owner(model: Any, name: str) -> tuple[torch.nn.Module, str]:
    """The module that holds a state_dict key's tensor, and the attribute's name."""
    path, _, leaf = name.rpartition(".")
    return model.get_submodule(path), leaf


def unexpected_keys(model: Any, unused: dict[str, torch.Tensor], is_quantized: bool) -> list[str]:
    """The keys of those unused tensors whose absence might change the model's output."""
    config = model.config.get_text_config()
    patterns = [*_HARMLESS, *(model._keys_to_ignore_on_load_unexpected or ())]
    patterns += [_ACTIVATION_SCALES] if is_quantized else []
    for index in range(max(getattr(config, name, None) or 0 for name in _MTP_LAYERS)):
        patterns.append(rf"(^|\.)layers\.{config.num_hidden_layers + index}\.")
    harmless, rename = re.compile("|".join(patterns)), Renamer(model)
    computed = dict(model.named_buffers(remove_duplicate=False)).keys() - model.state_dict().keys()

    def is_harmless(key: str) -> bool:
        name = rename(key).name
        if harmless.search(key) or harmless.search(name) or name in computed:
            return True
        # AutoGPTQ saves a bias of zeros for a layer that has none.
        return key.endswith(".bias") and not unused[key].any()

    return [key for key in unused if not is_harmless(key)]
