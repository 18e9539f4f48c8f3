"""Writes and loads a compiled library, and finds out what it takes and where it runs."""

import contextlib
import json
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import relax
from tvm.runtime.vm import VMInstrumentReturnKind

from .. import tir
from ..backends import BACKENDS
from ..frontends.common.size_formulas import parse_size
from ..frontends.errors import ModelError, first_line
from ..host.checksums import file_checksum
from ..host.staging import replacing_file
from .models import open_model

# The fields of a 64-bit little-endian ELF file that say where its sections and segments end.
_ELF_MAGIC = b"\x7fELF\x02\x01"
_ELF_HEADER = struct.Struct("<32xQQ6xHHHH2x")
_ELF_SEGMENT = struct.Struct("<8xQ16xQ")
# `compile` appends this and the checksum of all before it, in hex. The loader ignores them.
_TRAILER_MAGIC = b"RELAXBLS.XXH3:"
_TRAILER_BYTES = len(_TRAILER_MAGIC) + 16

_PARAMETER = re.compile(r'annotation=R\.Tensor\(\((.*)\), dtype="(\w+)"')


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
    _check_intact(path)
    try:
        library = tvm.runtime.load_module(str(path))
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
    kinds = {module.kind for module in _modules(library)}
    kinds.update(BACKENDS[name].target_kind for name in backends_in(library))
    return "cuda" if "cuda" in kinds else "rocm" if kinds & {"rocm", "hip"} else "llvm"


def parameter_types(library: tvm_ffi.Module) -> list[relax.TensorType]:
    """The types of `main`'s parameters, which a library keeps only in its checks' error messages.

    So this calls `main` with those checks intercepted, and stops it before it does anything else.
    """
    vm, messages = relax.VirtualMachine(library, tvm.cpu()), []

    def intercept(_function: Any, name: str, _before: bool, _result: Any, *arguments: Any) -> int:
        if name == "vm.builtin.check_tensor_info":
            messages.append(str(arguments[-1]))
        elif name != "vm.builtin.alloc_shape_heap":
            raise RuntimeError("the checks have ended")
        return VMInstrumentReturnKind.SKIP_RUN

    if not vm.module.implements_function("main"):
        raise ModelError("the library has no function named main")
    count = vm.module["get_function_arity"]("main")
    vm.set_instrument(intercept)
    with contextlib.suppress(RuntimeError):
        vm["main"](*[None] * count)

    types, axes = [], dict[str, Any]()
    for position in range(count):
        own = (text for text in messages if f"loc=param[{position}]," in text)
        if not (declared := _PARAMETER.search(next(own, ""))):
            raise ModelError(f"argument {position} of main is not a tensor of a declared shape")
        types.append(relax.TensorType(_shape(declared[1], axes), declared[2]))
    return types


def _shape(text: str, axes: dict[str, Any]) -> list[Any]:
    text = re.sub(r"T\.int64\((-?\d+)\)", r"\1", text)
    for name in re.findall(r"[^\W\d]\w*", text):
        axes.setdefault(name, tir.symbol(name))
    shape = [parse_size(size, axes) for size in text.split(",") if size.strip()]
    if any(size is None for size in shape):
        raise ModelError(f"cannot make an input of the shape ({text})")
    return shape
