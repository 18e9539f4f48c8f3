"""The folder for compiled kernels, graphs and models, and for tuning records."""

import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = 32


def cache_folder(kind: str) -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("RELAX_BLAS_CACHE") or user_cache / "relax_blas") / kind


def publish(path: Path, content: bytes) -> None:
    """Writes aside and renames, so that readers see the whole file or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial") as folder:
        partial = Path(folder) / path.name
        partial.write_bytes(content)
        partial.replace(path)


def sealed(content: bytes) -> bytes:
    return hashlib.sha256(content).digest() + content


def read_sealed(path: Path) -> bytes | None:
    """An entry that is damaged counts as missing."""
    try:
        entry = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    content = entry[_DIGEST_BYTES:]
    return content if sealed(content) == entry else None
