"""The target of this CPU, which `Target.from_device` returns in place of TVM's own."""

import tvm
from tvm.target import codegen


def cpu_target() -> tvm.target.Target:
    """TVM infers features from the CPU's name, but a virtual machine may hide some of them."""
    model = {
        "kind": "llvm",
        "mtriple": codegen.llvm_get_system_triple(),
        "mcpu": codegen.llvm_get_system_cpu(),
    }
    implied = codegen.llvm_get_cpu_features(tvm.target.Target(model))
    present = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    hidden = sorted(f"-{name}" for name, has in present.items() if not has and name in implied)
    return tvm.target.Target(model | ({"mattr": hidden} if hidden else {}))
