"""Builds a module into a library with an external allocator."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tvm

from ..target_libs import stock_pipeline
from .codegen import compiling_in_background
from .external_allocator import compile_with_external_allocator
from .passes import offload
from .report import Report


def build_library(
    mod: tvm.IRModule, target: tvm.target.Target, options: Mapping[str, Any], path: Path
) -> Report:
    with compiling_in_background() as link:
        offloaded, report = offload(mod, target, **options)
        built_for = target if target.kind.name == "llvm" else _with_unoptimized_host(target)
        executable = compile_with_external_allocator(offloaded, built_for, stock_pipeline(target))
        link(executable.mod)
    executable.export_library(str(path), fpack_imports=_pack_imports)
    return report


def _with_unoptimized_host(target: tvm.target.Target) -> tvm.target.Target:
    """Host code only checks arguments and launches. Optimizing it would take half of the build."""
    host = target.host or tvm.target.Target("llvm")
    return target.with_host(tvm.target.Target({**host.export(), "opt-level": 0}))


def _pack_imports(module: tvm.runtime.Module, _is_system: bool, prefix: str, folder: str) -> str:
    """TVM takes unoptimized code for a system library, as it still has its empty constructor."""
    pack = tvm.get_global_func("runtime.ModulePackImportsToLLVM")
    path = str(Path(folder, "imports.o"))
    pack(module, False, str(tvm.target.Target("llvm")), prefix).write_to_file(path)
    return path
