"""What a built library depends on. To find one in the cache imports none of the passes."""

import hashlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import tvm

from ..backends import BACKENDS
from ..host import libraries


def build_key(target: tvm.target.Target, options: Mapping[str, Any]) -> str:
    """Changes with everything but the module that could change a library."""
    versions = [b.version() for b in BACKENDS.values() if b.target_kind == target.kind.name]
    parts = [str(target), sorted(options.items()), versions, tvm.__version__, _own_digest()]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@cache
def _own_digest() -> str:
    headers = libraries.installed("relax_blas/include/kernels")
    files = [*Path(__file__).parents[1].rglob("*.py"), *(headers.rglob("*.*") if headers else ())]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()
