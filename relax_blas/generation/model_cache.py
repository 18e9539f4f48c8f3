"""Finds a checkpoint's compiled folder in the cache. Only a miss imports the compiler."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..frontends.errors import ModelError
from ..host.cache import cache_limit, entry_lock, entry_path, model_in_use, remove_model, trim
from ..host.devices import target_or_best
from ..transform.build_keys import build_key
from .checkpoint_files import locate, locate_adapter
from .fingerprints import fingerprint
from .folder import DamagedFolderError


def load_from_cache(
    source: str, load: Callable[[Path], None], target: Any = None, **options: Any
) -> None:
    """Calls `load` with a checkpoint's folder in the cache, compiling one if none is intact."""
    cache_limit()  # A bad setting is reported before the minutes of compiling.
    checkpoint = locate(source)
    target = target_or_best(target)
    sources = [checkpoint]
    if adapter := locate_adapter(options.pop("adapter", None)):
        sources.append(adapter)
    content = [*map(fingerprint, sources)]
    folder = entry_path("models", [checkpoint.resolve(), content, build_key(target, options)], "")

    def is_loaded() -> bool:
        with contextlib.suppress(FileNotFoundError, DamagedFolderError), model_in_use(folder):
            load(folder)
            return True
        return False

    if is_loaded():
        return
    from .compiling import compile_checkpoint

    with entry_lock(folder):
        if is_loaded():  # Another process compiled it while we waited.
            return
        remove_model(folder)
        compile_checkpoint(str(checkpoint), folder, target=target, adapter=adapter, **options)
        if [*map(fingerprint, sources)] != content:
            remove_model(folder)
            raise ModelError(f"{checkpoint} changed while it was being compiled; try again")
        trim()
        load(folder)
