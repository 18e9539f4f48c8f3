"""Schedules the large kernels that are left to TVM.

This runs the start of TVM's pipeline, which later finds that done.
"""

from importlib import import_module

import tvm
from tvm import relax

from ...ir.queries import bindings_of, has_shape, op_name, shape_of
from ..rules import open_functions
from . import cpu, gpu

_METHODS = {"cuda": (gpu, "cuda"), "llvm": (cpu, "cpu_generic")}


def schedule_large_kernels(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    if target.kind.name not in _METHODS or (target.kind.name == "llvm" and not cpu.applies(mod)):
        return mod
    method, backend = _METHODS[target.kind.name]
    if not any(method.is_large(shape_of(x)) for x in _computed(mod) if has_shape(x)):
        return mod
    pipeline = import_module(f"tvm.relax.backend.{backend}.pipeline")
    passes = [*pipeline.library_dispatch_passes(target), *pipeline.legalize_passes(target)]
    last = [each.info.name for each in passes].index(method.AFTER)
    with target:
        mod = tvm.transform.Sequential(passes[: last + 1])(mod)
    return method.schedule(mod, target)


def _computed(mod: tvm.IRModule) -> list[relax.Var]:
    bindings = (each for function in open_functions(mod).values() for each in bindings_of(function))
    return [each.var for each in bindings if op_name(each.value) not in (None, "call_dps_packed")]
