"""The "blas" pipeline, and what a target's `libs` add to the default one."""

from typing import Any

import tvm

from ..target_libs import stock_pipeline
from .interfaces import interfaces_of, with_interfaces
from .passes import Offload
from .size_classes import with_size_classes


def blas_pipeline(target: tvm.target.Target | None = None, **options: Any) -> tvm.transform.Pass:
    """`Offload` with these options, then TVM's own pipeline for the target."""

    @tvm.transform.module_pass(opt_level=0, name="relax_blas.Pipeline")
    def run(mod: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        interfaces = interfaces_of(mod)
        mod = Offload(target, **options)(mod)
        chosen = tvm.target.Target(target or tvm.target.Target.current())
        return with_interfaces(with_size_classes(stock_pipeline(chosen)(mod)), interfaces)

    return run


def offload_libs(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    return Offload(target)(mod)
