"""Reads a `transformers` checkpoint. None of its own code runs, and no tensor is overlooked."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import ModelError
from ..frontends.errors import require
from .checkpoint_files import ADAPTER_CONFIG, locate, read_json, reading, shards

__all__ = ["load_model", "load_tokenizer", "locate"]

_VOCABULARIES = ("tokenizer.json", "vocab.json", "tekken.json")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """transformers reports in tables, and torchao warns as it is imported. A fault is one line."""
    bars = require("transformers", "transformers").utils.logging
    level, shows_bars = logging.root.manager.disable, bars.is_progress_bar_enabled()
    logging.disable(max(level, logging.WARNING))
    bars.disable_progress_bar()
    try:
        yield
    finally:
        logging.disable(level)
        if shows_bars:
            bars.enable_progress_bar()


@_quietly()
def load_model(folder: Path, dtype: str | None, quantize: str | None = None) -> Any:
    from .adapters import merge_adapter
    from .quantised.loading import load_quantized
    from .quantised.rounding import quantise
    from .quantised.settings import find_settings
    from .stored_tensors import read_tensors, unexplained

    what = f"the model in {folder}"
    with reading(what):
        model_class, config = _model_class_and_config(folder)
        tensors = read_tensors(shards(folder))
        settings = find_settings(folder, tensors)
    if settings and quantize:
        raise ValueError(f"{folder} is already quantised, so it takes no --quantize")
    with reading(what):
        # sdpa has no soft cap, and transformers would leave it out in silence.
        is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        attention = "eager" if is_capped or not model_class._supports_sdpa else "sdpa"
        given = model_class, config, tensors, dtype, attention
        model, lacking, unused = (
            load_quantized(*given, settings) if settings else _load_plain(*given)
        )
        # They would keep random values.
        if lacking:
            raise ModelError(
                f"{folder} lacks {len(lacking)} of the model's weights, as {min(lacking)}"
            )
        if strays := unexplained(model, {key: tensors[key] for key in unused}, bool(settings)):
            raise ModelError(
                f"the model that config.json describes has no place for {len(strays)} of the "
                f"tensors in {folder}, as {min(strays)}"
            )
        merge_adapter(model, folder)
    if (path := folder / "generation_config.json").exists():
        model.generation_config.eos_token_id = read_json(path).get("eos_token_id")
    if quantize:
        quantise(model, quantize)
    return model.eval()


def _model_class_and_config(folder: Path) -> tuple[Any, Any]:
    import transformers

    if (folder / ADAPTER_CONFIG).exists() and not (folder / "config.json").exists():
        raise ModelError(f"{folder} has only an adapter: put its base model's files beside it")
    settings = read_json(folder / "config.json")
    kind = settings.get("model_type")
    if kind not in transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        why = "needs the checkpoint's own code, which is never run"
        why = why if "auto_map" in settings else "is not a causal language model of transformers"
        raise ModelError(f"the model type {kind} is not supported: it {why}")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if not model_class._can_compile_fullgraph or config.is_encoder_decoder:
        raise ModelError(f"the model type {kind} is not supported: it has no static cache")
    # We read the formats ourselves. transformers would need each one's library and kernels.
    for each in config, config.get_text_config():
        vars(each).pop("quantization_config", None)
    if model_class.config_class is config.sub_configs.get("text_config"):
        config.text_config.dtype = config.text_config.dtype or config.dtype
        return model_class, config.text_config
    return model_class, config


def _load_plain(
    model_class: Any, config: Any, tensors: dict[str, Any], dtype: str | None, attention: str
) -> tuple[Any, list[str], list[str]]:
    """The model, the names of the weights that it lacks, and the keys of the unused tensors."""
    from .stored_tensors import Renamer

    # Given the folder, it would load an adapter or not, depending on whether PEFT is installed.
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=dict(tensors),
        dtype=dtype or "auto",
        attn_implementation=attention,
        use_kernels=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    if misfits := sorted(report["mismatched_keys"]):
        raise ModelError(f"the weight {misfits[0][0]} does not fit config.json")
    rename, state, unused = Renamer(model), model.state_dict(), []
    sources: dict[str, str] = {}
    for key, tensor in tensors.items():
        name, converter, _ = rename(key)
        if name not in state:
            unused.append(key)
        elif not converter and (first := sources.setdefault(name, key)) != key:
            if not tensor.equal(tensors[first]):
                raise ModelError(f"{first} and {key} have different values for one weight")
    return model, list(report["missing_keys"]), unused


@_quietly()
def load_tokenizer(folder: Path) -> Any:
    transformers = require("transformers", "transformers")
    if not any((folder / name).exists() for name in _VOCABULARIES):
        # Given no file, it makes an empty tokenizer.
        if not any(folder.glob("*.model")):
            raise ModelError(f"{folder / 'tokenizer.json'} is missing")
        require("sentencepiece", "transformers"), require("google.protobuf", "transformers")
    with reading(f"the tokenizer in {folder}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ModelError(f"{type(tokenizer).__name__} cannot be saved as a tokenizer.json")
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    return tokenizer
