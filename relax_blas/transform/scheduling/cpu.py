"""Shares a CPU's large kernels among the threads of `cblas`.

TVM runs them on one thread, and its own pool would spin and pin the caller to a core. So a kernel
is made to compute one part of an axis, and `relax_blas.in_parts` calls it for every part.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from ...ops.expressions import dtype_of, has_shape, op_name, shape_of
from ..lowering.primitives.kernels import SCHEDULED
from ..lowering.routers.stages import Loop, accesses, substituted
from ..rules import Rewrite, Rules, open_functions
from .chains import Link, chains_of, joined, link_of
from .kernels import as_root

# Before TVM's fusion: the CPU's lowered operators are right only while it sees one at a time.
AFTER = "FoldConstant"
# Fewer do not repay the call. The runtime wakes a second thread only for many more.
_LEAST_ELEMENTS = 1 << 14
_LONG_AXIS = 32


def applies(mod: tvm.IRModule) -> bool:
    """A library into which nothing was offloaded must load without our runtime."""
    return any(each.kind == "relax_blas" for each in mod.attrs.get("external_mods") or ())


def is_large(shape: Sequence[Any]) -> bool:
    size = math.prod(shape)
    return not isinstance(size, int) or size >= _LEAST_ELEMENTS


def schedule(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    def called(mod: tvm.IRModule) -> set[str]:
        functions = (f for f in mod.functions.values() if isinstance(f, relax.Function))
        return {var.name_hint for f in functions for var in relax.analysis.all_global_vars(f)}

    chains = [x for f in open_functions(mod).values() for x in chains_of(f, _large_links(mod, f))]
    by_var = {link.var: chain for chain in chains for link in chain}
    rules, kernels = Rules(), dict[relax.GlobalVar, tirx.PrimFunc]()

    @rules.on("call_tir")
    def in_parts(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
        if rewrite.var not in by_var:  # It may be in a branch or a local function.
            link = _large_link(mod, rewrite.var, call)
            return link and _in_parts(rewrite, call, link, kernels)
        chain = by_var[rewrite.var]
        is_last = chain[-1].var.same_as(rewrite.var)
        return _in_parts(rewrite, call, joined(chain), kernels) if is_last else None

    shared = rules.apply(mod, target)
    for var, kernel in kernels.items():
        shared.update_func(var, kernel)
    for name in called(mod) - called(shared):
        if "global_symbol" not in shared[name].attrs:
            del shared[shared.get_global_var(name)]
    return shared


def _large_links(mod: tvm.IRModule, function: relax.Function) -> dict[relax.Var, Link]:
    bindings = (binding for block in function.body.blocks for binding in block.bindings)
    bound = (each for each in bindings if isinstance(each, relax.VarBinding))
    return {link.var: link for each in bound if (link := _large_link(mod, each.var, each.value))}


def _large_link(mod: tvm.IRModule, var: relax.Var, call: relax.Expr) -> Link | None:
    if op_name(call) != "call_tir":
        return None
    tensors = filter(has_shape, (call, *call.args[1].fields))
    return link_of(mod, var, call) if any(is_large(shape_of(x)) for x in tensors) else None


def _in_parts(
    rewrite: Rewrite, call: relax.Call, link: Link, kernels: dict[relax.GlobalVar, tirx.PrimFunc]
) -> relax.Expr | None:
    """The call of a link's kernel in parts. The caller must put `kernels` into the module."""
    if rewrite.target.kind.name != "llvm":
        return None
    part, parts = tirx.Var("part", "int64"), tirx.Var("parts", "int64")
    body = as_root(_on_the_stack(_part_of(link.loop, part, parts)))
    kernel = tirx.PrimFunc([part, parts, *link.function.params], body, attrs=link.function.attrs)
    kernel = kernel.without_attr("global_symbol").with_attrs(SCHEDULED)
    # A placeholder gives the kernel's name an opaque type. In the kernel's own type, TVM takes the
    # n of a size such as n - 2 for a free variable of the caller, and crashes if that is private.
    placeholder = relax.ExternFunc(f"kernel_{tvm_ffi.structural_hash(kernel)}")
    added = rewrite.blocks.add_func(placeholder, f"{call.args[0].name_hint}_part")
    kernels[added] = kernel
    return relax.call_dps_packed("relax_blas.in_parts", [added, *link.arguments], call.ty)


def _on_the_stack(body: tirx.Stmt) -> tirx.Stmt:
    """TVM puts a CPU's "local" buffers on the heap, where LLVM cannot make registers of them."""
    moved: dict[tirx.Var, tirx.Var] = {}

    def note(allocation: tirx.AllocBuffer) -> None:
        local = allocation.buffer
        moved[local] = tirx.decl_buffer(local.shape, local.dtype, local.name)

    tvm_ffi.structural_walk(body, (tirx.AllocBuffer, note))
    return tvm_ffi.structural_map(body, (tirx.Var, lambda var: moved.get(var, var)))


def _part_of(loop: Loop, part: tirx.Var, parts: tirx.Var) -> tirx.Stmt:
    # The last axis is kept for vectors, and of two symbols the first is likely a small batch.
    def merit(axis: int) -> tuple[int, int]:
        size = loop.extents[axis]
        if not isinstance(size, tirx.IntImm):
            return (_LONG_AXIS - 1, axis) if axis < len(loop.axes) - 1 else (2, 0)
        return min(size.value, _LONG_AXIS if axis < len(loop.axes) - 1 else 2), -axis

    cut = max(range(len(loop.axes)), key=merit)

    def along(axis: int, body: tirx.Stmt) -> tirx.Stmt:
        var, size = loop.axes[axis], loop.extents[axis]
        ends = (
            [0, size]
            if axis != cut
            else [size.astype("int64") * i // parts for i in (part, part + 1)]
        )
        start, end = (relax.prim_value(x, dtype_of(var)).astype(var.ty) for x in ends)
        own = tirx.Var(var.name, var.ty)
        return tirx.For(own, start, end - start, tirx.ForKind.SERIAL, substituted(body, {var: own}))

    last = len(loop.axes) - 1
    body = _by_rows(loop, partial(along, last)) if _reduces_rows(loop) else along(last, loop.body)
    for axis in reversed(range(last)):
        body = along(axis, body)
    return body


def _reduces_rows(loop: Loop) -> bool:
    """Whether a reduction reads along the last axis of its result, as a sum of rows does."""
    reads = (indices for _, indices, is_store in accesses(loop.body) if indices and not is_store)
    is_along = any(indices[-1].same_as(loop.axes[-1]) for indices in reads)
    return loop.steps > 1 and is_along and isinstance(loop.body, tirx.SeqStmt)


def _by_rows(loop: Loop, along_row: Callable[[tirx.Stmt], tirx.Stmt]) -> tirx.Stmt:
    """Each step updates a row of the result. An element still takes its terms in their order."""
    allocation, start, steps, result = loop.body.seq

    def load(x: Any) -> Any:
        return result.buffer[tuple(result.indices)] if x.source.same_as(allocation.buffer) else x

    def update(store: tirx.BufferStore) -> tirx.Stmt:
        value = tvm_ffi.structural_map(store.value, (tvm.ir.expr.TensorLoad, load))
        return along_row(tirx.BufferStore(result.buffer, value, result.indices))

    return tvm_ffi.structural_map(tirx.SeqStmt([start, steps]), (tirx.BufferStore, update))
