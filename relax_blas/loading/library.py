"""Writes and loads a compiled library, and finds out where it runs."""

import json
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import tvm
import tvm_ffi

from ..frontends.errors import ModelError, first_line
from ..host.checksums import file_checksum
from ..host.libraries import load_binary
from ..host.staging import replacing_file

# The fields of a 64-bit little-endian ELF file that say where its sections and segments end.
_ELF_MAGIC = b"\x7fELF\x02\x01"
_ELF_HEADER = struct.Struct("<32xQQ6xHHHH2x")
_ELF_SEGMENT = struct.Struct("<8xQ16xQ")
# `compile` appends this and the checksum of all before it, in hex. The loader ignores them.
_TRAILER_MAGIC = b"RELAXBLS.XXH3:"
_TRAILER_BYTES = len(_TRAILER_MAGIC) + 16
# The target kind of each module kind and backend that is not the CPU's.
_GPU_KINDS = {
    **dict.fromkeys(("cuda", "cublas", "cudnn", "cutlass"), "cuda"),
    **dict.fromkeys(("rocm", "hip", "hipblas"), "rocm"),
}


def open_model(path: Path) -> BinaryIO:
    try:
        if path.is_file() and not path.stat().st_size:
            raise ModelError(f"{path} is empty")
        return path.open("rb")
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error


def write_library(executable: tvm.runtime.Executable, path: Path) -> None:
    with replacing_file(path) as new:
        # The object files hold the weights too, so they must go with the staging folder.
        executable.export_library(str(new), workspace_dir=str(new.parent))
        trailer = _TRAILER_MAGIC + file_checksum(new).encode()
        with new.open("ab") as file:
            file.write(trailer)


def _check_intact(path: Path) -> None:
    """Refuses a damaged library. dlopen would map a truncated one, and then die of SIGBUS."""
    with open_model(path) as file:
        size, header = path.stat().st_size, file.read(_ELF_HEADER.size)
        if not _ELF_MAGIC.startswith(header[: len(_ELF_MAGIC)]):
            raise ModelError(f"{path} is not a 64-bit shared library")

        def require_bytes(needed: int) -> None:
            if size < needed:
                raise ModelError(f"{path} is truncated: it has {size} of at least {needed} bytes")

        require_bytes(_ELF_HEADER.size)
        segments, sections, step, count, section_step, section_count = _ELF_HEADER.unpack(header)
        require_bytes(end := sections + section_step * section_count)
        for position in (segments + step * index for index in range(count)):
            require_bytes(position + _ELF_SEGMENT.size)
            file.seek(position)
            require_bytes(sum(_ELF_SEGMENT.unpack(file.read(_ELF_SEGMENT.size))))

        file.seek(size - _TRAILER_BYTES)
        trailer = file.read()
        # A trailer that is itself damaged still shows, as bytes after the section headers.
        if trailer.startswith(_TRAILER_MAGIC) or end < size <= end + _TRAILER_BYTES:
            require_bytes(end + _TRAILER_BYTES)
            if trailer != _TRAILER_MAGIC + file_checksum(path, size - _TRAILER_BYTES).encode():
                raise ModelError(f"{path} is damaged: it does not match its checksum")


def load_library(path: Path) -> tvm_ffi.Module:
    """Loads a private copy, so that the file may be replaced while the model runs."""
    _check_intact(path)
    with open_model(path) as file:
        return read_library(file, path)


def read_library(binary: BinaryIO, path: Path) -> tvm_ffi.Module:
    """`path` is what an error calls it."""
    try:
        library = load_binary(binary, keep_loaded=False)
    except (RuntimeError, ValueError) as error:
        if absent := re.search(r"load_from_bytes\.(cuda|rocm)\b", str(error)):
            raise ModelError(f"{path} needs a {absent[1]} device, and there is none") from error
        raise ModelError(f"cannot load {path}: {first_line(error)}") from error
    if not library.implements_function("vm_load_executable"):
        raise ModelError(f"{path} is a library, but holds no compiled model")
    return library


def _modules(module: tvm_ffi.Module) -> Iterator[tvm_ffi.Module]:
    yield module
    for imported in module.imports:
        yield from _modules(imported)


def backends_in(library: tvm_ffi.Module) -> list[str]:
    """The backend of each offloaded function."""
    ours = [module for module in _modules(library) if module.kind == "relax_blas"]
    return [json.loads(module.inspect_source())["backend"] for module in ours]


def target_kind_of(library: tvm_ffi.Module) -> str:
    names = [*(module.kind for module in _modules(library)), *backends_in(library)]
    return next((_GPU_KINDS[name] for name in names if name in _GPU_KINDS), "llvm")


def has_size_classes(library: tvm_ffi.Module) -> bool:
    """Whether it rounds up its dynamic allocations: see `transform/size_classes.py`."""
    return "relax_blas.size_class" in library["stats"]()
