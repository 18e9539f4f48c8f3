"""Loads a `transformers` checkpoint. No remote code runs, and no tensor is silently ignored."""

import contextlib
import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ..frontends.errors import ModelError, as_model_error, require
from .checkpoint_files import ADAPTER_CONFIG, read_json, shards

_VOCABULARIES = ("tokenizer.json", "vocab.json", "tekken.json")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silences transformers' load report and torchao's warnings, so that an error is one line."""
    hf_logging = require("transformers", "transformers").utils.logging
    level, shows_bars = logging.root.manager.disable, hf_logging.is_progress_bar_enabled()
    logging.disable(max(level, logging.WARNING))
    hf_logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.disable(level)
        if shows_bars:
            hf_logging.enable_progress_bar()


@_quietly()
def load_model(
    folder: Path, dtype: str | None, quantize: str | None = None, adapter: Path | None = None
) -> Any:
    from .adapters import merge_adapter
    from .quantized.loading import load_quantized
    from .quantized.rounding import quantize_model
    from .quantized.settings import find_settings
    from .stored_tensors import read_tensors, unexpected_keys

    with as_model_error(f"cannot read the model in {folder}"):
        model_class, config = _model_class_and_config(folder)
        tensors = read_tensors(shards(folder))
        settings = find_settings(folder, tensors)
        if settings and quantize:
            raise ModelError(f"{folder} is already quantized, so it takes no --quantize")
        # With sdpa, transformers silently drops the soft cap on attention's logits.
        is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        attention = "eager" if is_capped or not model_class._supports_sdpa else "sdpa"
        load = partial(load_quantized, settings=settings) if settings else _load_plain
        model, missing, unused = load(model_class, config, tensors, dtype, attention)
        if missing:  # transformers would initialize them at random.
            raise ModelError(
                f"{folder} lacks {len(missing)} of the model's weights, as {min(missing)}"
            )
        if unexpected := unexpected_keys(model, {x: tensors[x] for x in unused}, bool(settings)):
            raise ModelError(
                f"the model that config.json describes has no place for {len(unexpected)} of the "
                f"tensors in {folder}, as {min(unexpected)}"
            )
        for each in dict.fromkeys(x.resolve() for x in (folder, adapter) if x):
            merge_adapter(model, each)
    if (path := folder / "generation_config.json").exists():
        model.generation_config.eos_token_id = read_json(path).get("eos_token_id")
    if quantize:
        quantize_model(model, quantize)
    return model.eval()


def _model_class_and_config(folder: Path) -> tuple[Any, Any]:
    import transformers

    if (folder / ADAPTER_CONFIG).exists() and not (folder / "config.json").exists():
        raise ModelError(f"{folder} has only an adapter: give it as its base model's --adapter")
    settings = read_json(folder / "config.json")
    kind = settings.get("model_type")
    known = transformers.models.auto.modeling_auto
    if kind in known.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        classes = known.MODEL_FOR_CAUSAL_LM_MAPPING
    elif kind in known.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        # Given only text it never calls its other encoders, whose weights are then left out.
        classes = known.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    else:
        why = "needs the checkpoint's own code, which is never run"
        why = why if "auto_map" in settings else "is not a causal language model of transformers"
        raise ModelError(f"the model type {kind} is not supported: it {why}")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    model_class = classes[type(config)]
    if config.is_encoder_decoder:
        raise ModelError(f"the model type {kind} is not supported: it is an encoder-decoder")
    # We read quantized weights ourselves: transformers would need each format's own library.
    for each in config, config.get_text_config():
        vars(each).pop("quantization_config", None)
    if model_class.config_class is config.sub_configs.get("text_config"):
        config.text_config.dtype = config.text_config.dtype or config.dtype
        return model_class, config.text_config
    return model_class, config


def _load_plain(
    model_class: Any, config: Any, tensors: dict[str, Any], dtype: str | None, attention: str
) -> tuple[Any, list[str], list[str]]:
    """The model, its missing keys, and the keys of the tensors that it did not use."""
    from .stored_tensors import Renamer

    # Given the folder, from_pretrained would also load its adapter, but only if PEFT is installed.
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
    if mismatched := sorted(report["mismatched_keys"]):
        raise ModelError(f"the weight {mismatched[0][0]} does not fit config.json")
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
        # With no vocabulary file, AutoTokenizer would silently make an empty tokenizer.
        if not any(folder.glob("*.model")):
            raise ModelError(f"{folder / 'tokenizer.json'} is missing")
        require("sentencepiece", "transformers"), require("google.protobuf", "transformers")
    with as_model_error(f"cannot read the tokenizer in {folder}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ModelError(f"{type(tokenizer).__name__} cannot be saved as a tokenizer.json")
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    return tokenizer
