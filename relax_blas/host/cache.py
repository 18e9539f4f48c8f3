"""The folder for compiled kernels, graphs and models, and for tuning records.

An entry of `kernels/` or `graphs/` is a file that starts with the SHA-256 of its content. One of
`models/` is such a file or a compiled folder. An entry's mtime is the time of its last use.
"""

import contextlib
import fcntl
import hashlib
import os
import platform
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from .staging import remove_abandoned, replacing_file

# The files of a compiled language model, the manifest first.
MODEL_FILES = ("relax_blas.json", "model.so", "weights.safetensors", "tokenizer.json")

# Tuning records are not among these: they are small, and only their GPU can make them again.
_TRIMMED_KINDS = ("kernels", "graphs", "models")
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}(\.bin|\.lock)?")
_DIGEST_BYTES = 32
_SIZE_VARIABLE, _DEFAULT_SIZE = "RELAX_BLAS_CACHE_SIZE", "32G"
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([KMGT])I?)?B?")


def cache_folder(kind: str) -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("RELAX_BLAS_CACHE") or user_cache / "relax_blas") / kind


def cache_limit() -> int:
    """The most bytes that `trim` leaves in the cache."""
    text = os.environ.get(_SIZE_VARIABLE) or _DEFAULT_SIZE
    if not (size := _SIZE.fullmatch(text.strip().upper())):
        raise ValueError(f"{_SIZE_VARIABLE} must be a size such as 500M or 20G, not {text!r}")
    return int(float(size[1]) * 1024 ** " KMGT".index(size[2] or " "))


def entry_path(kind: str, key: object, suffix: str = ".bin") -> Path:
    """The key includes the platform, as machines may share a cache and binaries link to libc."""
    whole = repr([key, platform.machine(), platform.libc_ver()])
    return cache_folder(kind) / f"{hashlib.sha256(whole.encode()).hexdigest()[:32]}{suffix}"


def entry_lock(path: Path) -> FileLock:
    """Held while an entry is built, so that others wait for it and `trim` leaves it alone."""
    return FileLock(path.with_suffix(".lock"))


def publish(path: Path, content: bytes) -> None:
    """Writes a file atomically, so that readers see all of it or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing_file(path) as new:
        new.write_bytes(content)


def sealed(content: bytes) -> bytes:
    """`content` after its SHA-256."""
    return hashlib.sha256(content).digest() + content


def read_sealed(path: Path) -> bytes | None:
    """The content of a `sealed` entry, or None if it is missing or damaged."""
    try:
        entry = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    content = entry[_DIGEST_BYTES:]
    if sealed(content) != entry:
        return None
    _mark_used(path)
    return content


@contextlib.contextmanager
def model_in_use(folder: Path) -> Iterator[None]:
    """Stops `trim` from evicting a model. The lock is shared, so processes load concurrently."""
    with (folder / MODEL_FILES[0]).open("rb") as manifest:
        fcntl.flock(manifest, fcntl.LOCK_SH)
        _mark_used(folder)
        yield


def _mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):  # The cache may be read-only.
        os.utime(path)


def trim() -> None:
    """Evicts the least recently used entries that are over the limit. Call it after adding some."""
    limit, entries = cache_limit(), list[tuple[int, int, Path]]()
    for folder in map(cache_folder, _TRIMMED_KINDS):
        remove_abandoned(folder)
        with contextlib.suppress(OSError):  # It is missing, or not ours to read.
            entries += _entries(folder)
    excess = sum(size for _, size, _ in entries) - limit
    # The newest stays whatever its size, or a large model would be compiled at every start.
    for _, size, path in sorted(entries)[:-1]:
        if excess <= 0:
            return
        with contextlib.suppress(OSError):  # It is in use, or another user's.
            _evict(path)
            excess -= size


def _entries(folder: Path) -> Iterator[tuple[int, int, Path]]:
    """Each entry's last use, bytes and path. Removes the lock files that nobody holds."""
    for name in filter(_ENTRY_NAME.fullmatch, os.listdir(folder)):
        path = folder / name
        with contextlib.suppress(OSError):  # It is gone, locked, or another user's.
            status = path.lstat()
            if stat.S_ISREG(status.st_mode) and name.endswith(".bin"):
                yield status.st_mtime_ns, status.st_size, path
            elif stat.S_ISREG(status.st_mode) and name.endswith(".lock") and not status.st_size:
                with _unless_locked(path):
                    pass
            elif stat.S_ISDIR(status.st_mode) and (path / MODEL_FILES[0]).is_file():
                files = filter(Path.exists, (path / each for each in MODEL_FILES))
                yield status.st_mtime_ns, sum(each.lstat().st_size for each in files), path


@contextlib.contextmanager
def _unless_locked(path: Path) -> Iterator[None]:
    """Takes an entry's lock or raises, and then removes the lock's file."""
    lock = entry_lock(path)
    with lock.acquire(timeout=0):
        yield
        Path(lock.lock_file).unlink(missing_ok=True)


def _evict(path: Path) -> None:
    if not path.is_dir():
        # In a shared folder, another program may name its files by a hash too.
        if _is_sealed(path):
            path.unlink()
        return
    with _unless_locked(path), (path / MODEL_FILES[0]).open("r+b") as manifest:
        fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
        remove_model(path)


def _is_sealed(path: Path) -> bool:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        seal = file.read(_DIGEST_BYTES)
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.digest() == seal


def remove_model(folder: Path) -> None:
    """Deletes the manifest last, so that `trim` still recognizes a half-removed folder."""
    for name in reversed(MODEL_FILES):
        (folder / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Someone has put other files there.
        folder.rmdir()
