"""The checksum by which a damaged file is found. It detects accidents, not tampering."""

from pathlib import Path
from typing import Any

import xxhash

_BLOCK_BYTES = 1 << 20


def checksum(buffer: Any) -> str:
    """The 64-bit XXH3, which is as fast as memory and releases the GIL."""
    state = xxhash.xxh3_64()
    state.update(buffer)
    return state.hexdigest()


def file_checksum(path: Path, size: int | None = None) -> str:
    """The checksum of a file's first `size` bytes, or of all."""
    state, left = xxhash.xxh3_64(), path.stat().st_size if size is None else size
    with path.open("rb") as file:
        while block := file.read(min(left, _BLOCK_BYTES)):
            state.update(block)
            left -= len(block)
    return state.hexdigest()
