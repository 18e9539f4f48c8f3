"""The pass after offloading, which replaces operators that TVM computes wrongly or slowly."""

import tvm

from ... import tir
from .checks import with_checks
from .copies import COPIES
from .empties import without_empty_results
from .fp8 import FP8_ARITHMETIC
from .layers import LAYERS
from .primitives import PRIMITIVES
from .quiet_scatters import QUIET_SCATTERS
from .routers import fuse_routers
from .sorts import SORTS

# An importer's attribute of a function: the first of its model's nodes that no GPU can run.
CPU_ONLY = "relax_blas.cpu_only"


def lower(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    for function in mod.functions.values() if target.kind.name != "llvm" else ():
        if CPU_ONLY in function.attrs:
            raise ValueError(f"{function.attrs[CPU_ONLY]} runs only on the CPU; compile for llvm")
    mod = FP8_ARITHMETIC.apply(without_empty_results(mod, target), target)
    # A layer may be lowered to primitives that need lowering in turn.
    mod = PRIMITIVES.apply(LAYERS.apply(mod, target), target)
    return COPIES.apply(SORTS.apply(fuse_routers(mod, target), target), target)


def finish_kernels(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """For after fusing, when all kernels have been printed."""
    mod = QUIET_SCATTERS.apply(with_checks(mod, target), target)
    if target.kind.name == "cuda":
        mod = mod.clone()
        for name, function in mod.functions_items():
            if tir.is_kernel(function):
                mod[name] = tir.with_exact_doubles(function)
    return mod
