"""Finds and reads a `transformers` checkpoint. None of its own code runs."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import ModelError
from ..frontends.errors import first_line, require

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_INDEX = "model.safetensors.index.json"


def locate(source: str) -> Path:
    """A folder, or the download of a name on the Hub."""
    import huggingface_hub
    from huggingface_hub.utils import disable_progress_bars

    if Path(source).is_dir():
        return Path(source)
    if Path(source).exists() or source.startswith(("/", ".", "~")):
        raise ModelError(f"{source} is not a folder")
    try:
        wanted = [*_SMALL_FILES, "model*.safetensors"]
        # Its progress bars would also fill a log file.
        with contextlib.nullcontext() if sys.stderr.isatty() else disable_progress_bars():
            download = huggingface_hub.snapshot_download
            return Path(download(source, allow_patterns=wanted, ignore_patterns="*/*"))
    except Exception as error:
        raise ModelError(
            f"{source} is neither a folder nor a model that the Hub gives: {first_line(error)}"
        ) from error


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    """transformers reports in tables and warnings. Here a fault is one line."""
    logging = require("transformers", "transformers").utils.logging
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    shows_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"cannot read {what}: {first_line(error)}") from error
    finally:
        logging.set_verbosity(level)
        if shows_bars:
            logging.enable_progress_bar()


def _json(path: Path) -> Any:
    if not path.is_file():
        raise ModelError(f"{path} is missing")
    with _reading(str(path)):
        return json.loads(path.read_bytes())


def _shards(folder: Path) -> list[Path]:
    import safetensors

    names = {"model.safetensors"}
    if (folder / _INDEX).exists() and not (folder / "model.safetensors").exists():
        names = set(_json(folder / _INDEX)["weight_map"].values())
    paths = [folder / name for name in sorted(names)]
    for path in paths:
        if not path.is_file():
            raise ModelError(f"the weights in {path} are missing")
        with _reading(str(path)), safetensors.safe_open(path, "numpy"):
            pass
    return paths


def load_model(folder: Path, dtype: str | None, quantize: str | None = None) -> Any:
    transformers = require("transformers", "transformers")
    settings = _json(folder / "config.json")
    kind = settings.get("model_type")
    if kind not in transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        why = "needs the checkpoint's own code, which is never run"
        why = why if "auto_map" in settings else "is not a causal language model of transformers"
        raise ModelError(f"the model type {kind} is not supported: it {why}")
    quantised = settings.get("quantization_config")
    if quantised and quantize:
        raise ValueError(f"{folder} is already quantised, so it takes no --quantize")
    with _reading(f"the model in {folder}"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        if not model_class._can_compile_fullgraph or config.is_encoder_decoder:
            raise ModelError(f"the model type {kind} is not supported: it has no static cache")
        shards = _shards(folder)
        # sdpa has no soft cap, and transformers would leave it out in silence.
        is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        attention = "eager" if is_capped or not model_class._supports_sdpa else "sdpa"
        options = {"attn_implementation": attention, "trust_remote_code": False}
        if quantised:
            model, loading = _load_quantised(config, quantised, shards, dtype, options)
        else:
            model, loading = transformers.AutoModelForCausalLM.from_pretrained(
                folder,
                dtype=dtype or "auto",
                use_safetensors=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **options,
            )
        # It would ignore this file if it could not read it, and miss the end of a reply.
        if (path := folder / "generation_config.json").exists():
            model.generation_config.eos_token_id = _json(path).get("eos_token_id")
    # It would have given these random values.
    if lacking := sorted(loading["missing_keys"]):
        raise ModelError(f"{folder} lacks {len(lacking)} of the model's weights, as {lacking[0]}")
    if misfits := sorted(loading["mismatched_keys"]):
        raise ModelError(
            f"{folder} has a weight that does not fit its config.json: {misfits[0][0]}"
        )
    if quantize:
        from .quantised.rounding import quantise

        quantise(model, quantize)
    return model.eval()


def _load_quantised(
    config: Any, settings: Any, shards: list[Path], dtype: str | None, options: dict[str, Any]
) -> tuple[Any, dict[str, list[str]]]:
    """transformers would need each format's own library, and those bring their own kernels."""
    import torch
    from transformers import AutoModelForCausalLM

    from .quantised.formats import reader_for
    from .quantised.loading import Checkpoint, without_weights

    checkpoint = Checkpoint(shards, reader_for(settings))
    del config.quantization_config
    wanted = getattr(torch, dtype) if dtype else config.dtype or torch.bfloat16
    model = without_weights(
        lambda: AutoModelForCausalLM.from_config(config, dtype=wanted, **options)
    )
    return model, {"missing_keys": checkpoint.fill(model), "mismatched_keys": []}


def load_tokenizer(folder: Path) -> Any:
    transformers = require("transformers", "transformers")
    # Given no file, it makes an empty tokenizer.
    if not any(
        (folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
    ):
        raise ModelError(f"{folder / 'tokenizer.json'} is missing")
    with _reading(f"the tokenizer in {folder}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    return tokenizer
