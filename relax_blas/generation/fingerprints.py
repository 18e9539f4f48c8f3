"""Tells whether a checkpoint has changed, without reading all of it at every start."""

import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..host.cache import entry_path, publish, read_sealed, sealed
from ..host.checksums import checksum, file_checksum
from ..host.progress import stage

# What compiling may read. A checkpoint's other files, such as an optimizer's state, can be huge.
_PATTERNS = ("*.json", "*.jinja", "*/*.jinja", "*.txt", "*.model", "*.safetensors")
_SAMPLES, _SAMPLE_BYTES = 16, 4096
_THREADS = 8


def fingerprint(checkpoint: Path) -> str:
    """A checksum of the content. The cache keeps it for as long as no file's stamp changes."""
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
        # Compiling reports an index that cannot be read.
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            paths.update(checkpoint / name for name in shards)
    return sorted(path for path in paths if path.is_file() and os.access(path, os.R_OK))


def _stamp(path: Path) -> tuple[object, ...]:
    """Tools can set a file's mtime, but not its ctime or inode.

    A few samples of the content serve file systems that make those two up, such as SquashFS.
    """
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        starts = range(0, status.st_size, max(status.st_size // _SAMPLES, _SAMPLE_BYTES))
        samples = b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, start) for start in starts)
    times = status.st_mtime_ns, status.st_ctime_ns
    return str(path), status.st_size, times, status.st_ino, checksum(samples)
