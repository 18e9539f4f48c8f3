"""Tells whether a checkpoint has changed, without reading all of it at every start."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..frontends.errors import ModelError
from ..host.cache import entry_path, publish, read_sealed, sealed
from ..host.checksums import checksum, file_checksum
from ..host.progress import stage
from .checkpoint_files import shard_names

# What compiling may read. A checkpoint's other files, such as an optimizer's state, can be huge.
_PATTERNS = ("*.json", "*.jinja", "*/*.jinja", "*.txt", "*.model", "*.safetensors")
_SAMPLES, _SAMPLE_BYTES = 16, 4096
_THREADS = 8


def fingerprint(checkpoint: Path) -> str:
    """A checksum of the checkpoint's files, which is cached until a file's `_stamp` changes."""
    files = _files(checkpoint)
    entry = entry_path("models", [checkpoint.resolve(), [_stamp(path) for path in files]])
    if known := read_sealed(entry):
        return known.decode()
    with stage("Hashing the checkpoint"), ThreadPoolExecutor(_THREADS) as pool:
        names = (str(path.relative_to(checkpoint)) for path in files)
        result = checksum(repr([*zip(names, pool.map(file_checksum, files), strict=True)]).encode())
    with contextlib.suppress(OSError):  # The cache may be read-only.
        publish(entry, sealed(result.encode()))
    return result


def _files(checkpoint: Path) -> list[Path]:
    paths = {path for pattern in _PATTERNS for path in checkpoint.glob(pattern)}
    for index in checkpoint.glob("*.safetensors.index.json"):
        with contextlib.suppress(ModelError, OSError):  # Compiling reports an unreadable index.
            paths.update(checkpoint / name for name in shard_names(index))
    return sorted(path for path in paths if path.is_file() and os.access(path, os.R_OK))


def _stamp(path: Path) -> tuple[object, ...]:
    """Cheap evidence that a file is unchanged. Tools can set its mtime, but not its ctime or inode.

    Samples of the content cover file systems that synthesize those two, such as SquashFS.
    """
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        starts = range(0, status.st_size, max(status.st_size // _SAMPLES, _SAMPLE_BYTES))
        samples = b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, start) for start in starts)
    times = status.st_mtime_ns, status.st_ctime_ns
    return str(path), status.st_size, times, status.st_ino, checksum(samples)
