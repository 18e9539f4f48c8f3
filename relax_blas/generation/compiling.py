"""Turns a `transformers` checkpoint into the folder that `TextGenerator` reads."""

import hashlib
import warnings
from pathlib import Path
from typing import Any

import tvm
from filelock import FileLock

from ..frontends.errors import require
from ..host.cache import cache_folder
from ..host.devices import best_target
from ..host.progress import stage
from ..transform.building import build_key, build_library
from ..transform.report import Report
from . import ROUNDINGS
from .checkpoints import load_model, load_tokenizer, locate
from .folder import LIBRARY, TOKENIZER, WEIGHTS, Manifest, is_compiled, replacing, write_manifest

DTYPES = ("float32", "float16", "bfloat16")
_DEFAULT_LENGTH = 4096


def compile_checkpoint(
    source: str,
    output: Path,
    max_length: int | None = None,
    dtype: str | None = None,
    target: Any = None,
    tune: bool = False,
    quantize: str | None = None,
) -> Report:
    if quantize not in (None, *ROUNDINGS):
        raise ValueError(f"quantize must be one of {', '.join(ROUNDINGS)}, not {quantize}")
    if dtype not in (None, *DTYPES):
        raise ValueError(f"the dtype must be one of {', '.join(DTYPES)}, not {dtype}")
    with replacing(output) as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # Those of torch are not the user's affair.
        checkpoint = locate(source)
        with stage("Reading the checkpoint"):
            require("torch", "transformers")
            model = load_model(checkpoint, dtype, quantize)
            tokenizer = load_tokenizer(checkpoint)
        return compile_model(model, tokenizer, folder, max_length, _target(target), tune)


def compile_model(
    model: Any,
    tokenizer: Any,
    folder: Path,
    max_length: int | None,
    target: tvm.target.Target,
    tune: bool = False,
) -> Report:
    from .positions import longest_sequence
    from .tracing import trace

    longest = longest_sequence(model)
    length = min(longest or _DEFAULT_LENGTH, _DEFAULT_LENGTH) if max_length is None else max_length
    if not 4 <= length <= (longest or length):
        limit = f"from 4 to {longest} for this model" if longest else "at least 4"
        raise ValueError(f"--max-length must be {limit}, not {length}")
    with stage("Tracing the model and writing its weights"):
        mod, caches, vocabulary = trace(model, length, folder / WEIGHTS)
    with stage("Tuning and compiling" if tune else "Compiling"):
        report = build_library(mod, target, {"tune": tune}, folder / LIBRARY)
    tokenizer.backend_tokenizer.save(str(folder / TOKENIZER))
    ends = model.generation_config.eos_token_id
    ends = tokenizer.eos_token_id if ends is None else ends
    template = tokenizer.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    manifest = Manifest(
        device=target.kind.name if "gpu" in target.keys else "cpu",
        max_length=length,
        vocabulary=vocabulary,
        caches=caches,
        end_tokens=[] if ends is None else [ends] if isinstance(ends, int) else list(ends),
        chat_template=template and template.removeprefix("\N{BYTE ORDER MARK}"),
        special_tokens={
            k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)
        },
        sizes={name: (folder / name).stat().st_size for name in (LIBRARY, WEIGHTS)},
    )
    write_manifest(manifest, folder)
    return report


def compiled_in_cache(source: str, target: Any = None, **options: Any) -> Path:
    """Compiles a checkpoint once, for as long as its files and the options stay as they are."""
    checkpoint, target = locate(source), _target(target)
    files = [(x.name, x.stat().st_size, x.stat().st_mtime_ns) for x in checkpoint.glob("*.*")]
    key = repr([checkpoint.resolve(), sorted(files), build_key(target, options)])
    folder = cache_folder("models") / hashlib.sha256(key.encode()).hexdigest()[:32]
    with FileLock(folder.with_suffix(".lock")):
        if not is_compiled(folder):
            compile_checkpoint(str(checkpoint), folder, target=target, **options)
    return folder


def _target(given: Any) -> tvm.target.Target:
    return best_target() if given is None else tvm.target.Target(given)
