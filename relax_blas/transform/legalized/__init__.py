"""Turns the kernels that `LegalizeOps` made, fused by `FuseTIR` or not, back into Relax operators.

TVM's Quick Start runs the "zero" pipeline before `tvm.compile`, so `libs` meets no matmul at all.
A kernel is read by what its loops compute, never by its name.
"""

import warnings

import tvm
from tvm import relax

from ... import tir
from ...ir.queries import op_name
from ..rules import Rewrite, Rules, open_functions, without_uncalled
from .loops import has_contraction, stages_of
from .operators import Raising

_RULES = Rules()


def holds_legalized_matmuls(mod: tvm.IRModule) -> bool:
    """Whether a kernel in it holds a matmul or a convolution."""
    kernels = filter(tir.is_kernel, mod.functions.values())
    return any(has_contraction(each) for each in kernels if not _is_ours(each))


def _is_ours(kernel: tir.Kernel) -> bool:
    """Such an attribute says something about the kernel that its operators would not."""
    return any(str(key).startswith("relax_blas.") for key in dict(kernel.attrs))


def raise_legalized(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    if not holds_legalized_matmuls(mod):
        return mod
    before = _called_kernels(mod)
    mod = _RULES.apply(mod, target)
    if left := sorted(x.name_hint for x in _called_kernels(mod) if has_contraction(mod[x])):
        warnings.warn(
            f"relax_blas cannot offload the matmuls or convolutions in {len(left)} TIR kernels, "
            f"such as {left[0]}. Run relax_blas.Offload before the module is legalized or "
            "scheduled",
            stacklevel=2,
        )
    return without_uncalled(mod, before)


def _called_kernels(mod: tvm.IRModule) -> set[relax.GlobalVar]:
    names = set()

    def note(expr: relax.Expr) -> None:
        if op_name(expr) == "call_tir":
            names.add(expr.args[0])

    for function in open_functions(mod).values():
        relax.analysis.post_order_visit(function, note)
    return names


@_RULES.on("call_tir")
def _kernel(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    kernel = rewrite.blocks.get()[call.args[0]]
    if _is_ours(kernel):
        return None
    if not (stages := stages_of(kernel)) or not (bound := tir.bind_call(kernel, call)):
        return None
    if not (results := Raising(rewrite, stages, bound).results()):
        return None
    return relax.Tuple(results) if isinstance(call.ty, relax.TupleType) else results[0]
