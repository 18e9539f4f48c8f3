"""Finds a checkpoint's files, in a folder or on the Hub. It imports neither torch nor a model."""

import contextlib
import glob
import json
import os
import sys
from pathlib import Path
from typing import Any

from ..frontends.errors import ModelError, as_model_error, first_line

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


def locate(source: str) -> Path:
    """The checkpoint's folder: `source` itself, or the download of that model from the Hub."""
    if Path(source).is_dir():
        return Path(source)
    if Path(source).exists() or source.startswith(("/", ".", "~")):
        raise ModelError(f"{source} is not a folder")
    failure = f"{source} is neither a folder nor a model that the Hub gives"
    folder = _download(source, failure, allow_patterns=_SMALL_FILES, ignore_patterns="*/*")

    def fetch(*names: str) -> None:
        if absent := [name for name in names if not (folder / name).exists()]:
            # The client warns unless a pattern matches, and config.json always does.
            patterns = [glob.escape(name) for name in ("config.json", *absent)]
            failure = f"cannot fetch {absent[0]} of {source}"
            _download(source, failure, revision=folder.name, allow_patterns=patterns)

    if (folder / ADAPTER_CONFIG).exists():
        # On the Hub, transformers puts an adapter on its base model. Any weights beside the
        # adapter may have it merged in already, and would then get it twice.
        base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
        if base != source:
            raise ModelError(
                f"{source} has an adapter ({ADAPTER_CONFIG}) for another model, {base}: "
                "name that model, and give this one as its --adapter"
            )
        fetch(ADAPTER_WEIGHTS)
    fetch(_named_in_config(folder) or _WEIGHTS)
    if (name := _weights_file(folder)).endswith(".json"):
        fetch(*shard_names(folder / name))
    return folder


def locate_adapter(source: str | os.PathLike[str] | None) -> Path | None:
    """The folder of a LoRA adapter, here or from the Hub."""
    if source is None:
        return None
    folder, name = Path(source), os.fspath(source)
    if not folder.is_dir():
        if folder.exists() or name.startswith(("/", ".", "~")):
            raise ModelError(f"the adapter {name} is not a folder")
        failure = f"{name} is neither a folder nor an adapter that the Hub gives"
        folder = _download(name, failure, allow_patterns=[ADAPTER_CONFIG, ADAPTER_WEIGHTS])
    if not (folder / ADAPTER_CONFIG).is_file():
        raise ModelError(f"{folder / ADAPTER_CONFIG} is missing")
    return folder


def _download(source: str, failure: str, **options: Any) -> Path:
    import huggingface_hub
    from huggingface_hub.utils import disable_progress_bars

    try:
        # The Hub client draws progress bars even when stderr is a log file.
        with contextlib.nullcontext() if sys.stderr.isatty() else disable_progress_bars():
            return Path(huggingface_hub.snapshot_download(source, **options))
    except Exception as error:
        # Offline, the client raises if any matching file is not cached, and transformers caches
        # only those that it needs. If we need one that is absent, reading it will say so.
        if cached := getattr(error, "snapshot_path", None):
            return Path(cached)
        raise ModelError(f"{failure}: {first_line(error)}") from error


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ModelError(f"{path} is missing")
    with as_model_error(f"cannot read {path}"):
        content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise ModelError(f"cannot read {path}: it is not a JSON object")
    return content


def shards(folder: Path) -> list[Path]:
    """The files of the model's weights."""
    first = _weights_file(folder)
    names = shard_names(folder / first) if first.endswith(".json") else [first]
    return [folder / name for name in names]


def _named_in_config(folder: Path) -> str | None:
    return read_json(folder / "config.json").get("transformers_weights")


def _weights_file(folder: Path) -> str:
    """The one file of weights, or the index of several, in transformers' order of preference."""
    is_sharded = (folder / _INDEX).exists() and not (folder / _WEIGHTS).exists()
    return _named_in_config(folder) or (_INDEX if is_sharded else _WEIGHTS)


def shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(x, str) for x in weight_map.values()):
        raise ModelError(f"cannot read {index}: it has no weight_map from tensors to files")
    return sorted(set(weight_map.values()))
