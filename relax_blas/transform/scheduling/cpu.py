"""Shares a CPU's large kernels among the threads of `cblas`.

TVM runs them on one thread, and its own pool would spin and pin the caller to a core. So a kernel
is made to compute one partition of an axis, and `relax_blas.in_parts` calls it for each.
"""

import math
from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from ... import tir
from ...ir.queries import bindings_of, has_shape, op_name, shape_of
from ..rules import Rewrite, Rules, called_in, open_functions, without_uncalled
from .chains import Link, chains_of, fused

# Before TVM's fusion: the CPU's lowered operators are right only while it sees one at a time.
AFTER = "FoldConstant"
# Fewer elements do not repay the call. The runtime wakes a second thread only for many more.
_LEAST_ELEMENTS = 1 << 14


def applies(mod: tvm.IRModule) -> bool:
    """A library into which nothing was offloaded must load without our runtime."""
    return any(each.kind == "relax_blas" for each in mod.attrs.get("external_mods") or ())


def is_large(shape: Sequence[Any]) -> bool:
    size = math.prod(shape)
    return not isinstance(size, int) or size >= _LEAST_ELEMENTS


def schedule(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    chains = [x for f in open_functions(mod).values() for x in chains_of(f, _large_links(mod, f))]
    by_var = {link.var: chain for chain in chains for link in chain}
    rules, kernels = Rules(), dict[relax.GlobalVar, tir.Kernel]()

    @rules.on("call_tir")
    def in_parts(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
        if rewrite.var not in by_var:  # It may be in a branch or a local function.
            link = _large_link(mod, rewrite.var, call)
            return link and _in_parts(rewrite, call, link, kernels)
        chain = by_var[rewrite.var]
        is_last = chain[-1].var.same_as(rewrite.var)
        return _in_parts(rewrite, call, fused(chain), kernels) if is_last else None

    shared = rules.apply(mod, target)
    for var, kernel in kernels.items():
        shared.update_func(var, kernel)
    return without_uncalled(shared, called_in(mod))


def _large_links(mod: tvm.IRModule, function: relax.Function) -> dict[relax.Var, Link]:
    bound = (each for each in bindings_of(function) if isinstance(each, relax.VarBinding))
    return {link.var: link for each in bound if (link := _large_link(mod, each.var, each.value))}


def _large_link(mod: tvm.IRModule, var: relax.Var, call: relax.Expr) -> Link | None:
    if op_name(call) != "call_tir" or len(call.args) > 2 or not has_shape(var):
        return None
    arguments = call.args[1].fields
    if not any(is_large(shape_of(x)) for x in (call, *arguments) if has_shape(x)):
        return None
    callee = tir.as_loop_kernel(mod[call.args[0]])
    return Link(var, arguments, callee) if callee else None


def _in_parts(
    rewrite: Rewrite, call: relax.Call, link: Link, kernels: dict[relax.GlobalVar, tir.Kernel]
) -> relax.Expr | None:
    """Calls a link's kernel in partitions. The caller must put `kernels` into the module."""
    if rewrite.target.kind.name != "llvm":
        return None
    kernel = tir.partitioned(link.callee)
    # A placeholder gives the kernel's name an opaque type. In the kernel's own type, TVM takes the
    # n of a size such as n - 2 for a free variable of the caller, and crashes if that is private.
    placeholder = relax.ExternFunc(f"kernel_{tvm_ffi.structural_hash(kernel)}")
    added = rewrite.blocks.add_func(placeholder, f"{call.args[0].name_hint}_part")
    kernels[added] = kernel
    return relax.call_dps_packed("relax_blas.in_parts", [added, *link.arguments], call.ty)
