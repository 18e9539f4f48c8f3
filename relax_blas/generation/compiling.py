"""Turns a `transformers` checkpoint into the folder that `TextGenerator` reads."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import tvm

from ..frontends.errors import require
from ..host.devices import target_or_best
from ..host.progress import stage
from ..transform.building import build_library
from ..transform.report import Report
from . import DTYPES, KV_DTYPES, ROUNDINGS
from .checkpoint_files import locate, locate_adapter
from .checkpoints import load_model, load_tokenizer
from .folder import (
    LIBRARY,
    TOKENIZER,
    WEIGHTS,
    Manifest,
    checksum_of,
    replacing,
    write_manifest,
)
from .positions import checked_length


def compile_checkpoint(
    source: str,
    output: Path,
    max_length: int | None = None,
    dtype: str | None = None,
    target: Any = None,
    tune: bool = False,
    quantize: str | None = None,
    kv_dtype: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
) -> Report:
    if quantize not in (None, *ROUNDINGS):
        raise ValueError(f"quantize must be one of {', '.join(ROUNDINGS)}, not {quantize}")
    if dtype not in (None, *DTYPES):
        raise ValueError(f"the dtype must be one of {', '.join(DTYPES)}, not {dtype}")
    if kv_dtype not in (None, *KV_DTYPES):
        raise ValueError(f"kv_dtype must be {' or '.join(KV_DTYPES)}, not {kv_dtype}")
    with replacing(output) as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # A user cannot act on torch's deprecations.
        checkpoint = locate(source)
        with stage("Reading the checkpoint"):
            require("torch", "transformers")
            model = load_model(checkpoint, dtype, quantize, locate_adapter(adapter))
            tokenizer = load_tokenizer(checkpoint)
        target = target_or_best(target)
        return compile_model(model, tokenizer, folder, max_length, target, tune, kv_dtype)


def compile_model(
    model: Any,
    tokenizer: Any,
    folder: Path,
    max_length: int | None,
    target: tvm.target.Target,
    tune: bool = False,
    kv_dtype: str | None = None,
) -> Report:
    from .quantized.activations import quantize_activations
    from .tracing import trace

    eos = model.generation_config.eos_token_id
    eos = tokenizer.eos_token_id if eos is None else eos
    manifest = Manifest(
        device=target.kind.name if "gpu" in target.keys else "cpu",
        max_length=checked_length(model, max_length),
        vocabulary=0,
        caches=[],
        end_tokens=[] if eos is None else [eos] if isinstance(eos, int) else list(eos),
        sizes={},
        **tokenizer_settings(tokenizer),
    )
    quantize_activations(model, target)
    with stage("Tracing the model and writing its weights"):
        mod, manifest = trace(model, manifest, folder / WEIGHTS, kv_dtype)
    with stage("Tuning and compiling" if tune else "Compiling"):
        report = build_library(mod, target, {"tune": tune}, folder / LIBRARY)
    tokenizer.backend_tokenizer.save(str(folder / TOKENIZER))
    backends = [x.backend for x in report.operations if x.kind == "paged_attention"]
    manifest = replace(
        manifest,
        fuses_attention=all(backends) if backends else not manifest.caches,
        sizes={name: (folder / name).stat().st_size for name in (LIBRARY, WEIGHTS)},
        checksums={name: checksum_of(folder / name) for name in (LIBRARY, WEIGHTS, TOKENIZER)},
    )
    write_manifest(manifest, folder)
    return report


def tokenizer_settings(tokenizer: Any) -> dict[str, Any]:
    """The `Manifest` fields for the settings that `transformers` keeps outside tokenizer.json."""
    template = tokenizer.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    variables = tokenizer.special_tokens_map
    is_bpe = type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    forced = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
    may_clean_up = not is_bpe or getattr(tokenizer, forced, False)
    settings = {
        "chat_template": template and template.removeprefix("\N{BYTE ORDER MARK}"),
        "special_tokens": {k: v for k, v in variables.items() if isinstance(v, str)},
        "split_special_tokens": bool(tokenizer.split_special_tokens),
        "clean_up_spaces": bool(tokenizer.clean_up_tokenization_spaces and may_clean_up),
    }
    if template and getattr(tokenizer, "sanitize_control_tokens", False):
        settings["control_tokens"] = list(tokenizer._get_control_tokens(template))
    if hasattr(tokenizer, "set_infilling_processor") and tokenizer.fill_token:
        settings["infilling"] = {
            "fill_token": str(tokenizer.fill_token),
            "bos": [tokenizer.bos_token_id] if tokenizer.add_bos_token else [],
            "prefix": [tokenizer.prefix_id],
            "suffix": [tokenizer.suffix_id],
            "middle": [tokenizer.middle_id],
            "eos": [tokenizer.eos_token_id] if tokenizer.add_eos_token else [],
        }
    return settings
