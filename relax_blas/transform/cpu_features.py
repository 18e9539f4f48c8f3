"""Makes a library refuse a CPU that lacks its instructions, through src/core/cpu_features.cc."""

import tvm
from tvm.target import codegen

_MODULES = "external_mods"


def with_cpu_check(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """The check runs when the library is loaded or given to a VM, so a call pays nothing."""
    host = target if target.kind.name == "llvm" else target.host
    if host is None or host.kind.name != "llvm":
        return mod
    features = " ".join(sorted(codegen.llvm_get_cpu_features(host)))
    check = tvm.get_global_func("relax_blas.require_cpu_features")(features)
    if check is None:
        return mod
    others = [each for each in mod.attrs.get(_MODULES, ()) if each.kind != check.kind]
    return mod.with_attr(_MODULES, [*others, check])
