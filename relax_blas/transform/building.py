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
        executable = compile_with_external_allocator(offloaded, target, stock_pipeline(target))
        link(executable.mod)
    executable.export_library(str(path))
    return report
