"""Shares a CPU's large kernels among the threads of `cblas`.

TVM runs them on one thread, and its own pool would spin and pin the caller to a core. So a kernel
is made to compute one part of an axis, and `relax_blas.in_parts` calls it for every part.
"""

import math
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, s_tir, tirx

from ...ops.expressions import dtype_of, has_shape, shape_of
from ..lowering.primitives.kernels import SCHEDULED
from ..lowering.routers.stages import Loop, plain_loop
from ..rules import Rewrite, Rules
from .kernels import as_root, is_open

# Before fusion: the CPU's lowered operators are right only while TVM sees one at a time.
AFTER = "FoldConstant"
# Fewer are done before a second thread wakes.
_LEAST_ELEMENTS = 1 << 17
_LONG_AXIS = 32
_PARTS = Rules()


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

    shared = _PARTS.apply(mod, target)
    for name in called(mod) - called(shared):
        if "global_symbol" not in shared[name].attrs:
            del shared[shared.get_global_var(name)]
    return shared


@_PARTS.on("call_tir")
def _in_parts(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    if len(call.args) > 2 or not has_shape(call) or rewrite.target.kind.name != "llvm":
        return None
    name, arguments = call.args
    function = rewrite.blocks.get()[name]
    if not any(is_large(shape_of(x)) for x in (call, *arguments.fields) if has_shape(x)):
        return None
    if not isinstance(function.body, s_tir.SBlockRealize) or not is_open(function):
        return None
    root = function.body.block
    if root.alloc_buffers or not (loop := plain_loop(root.body)) or not loop.axes:
        return None
    part, parts = tirx.Var("part", "int64"), tirx.Var("parts", "int64")
    body = as_root(_part_of(loop, part, parts))
    kernel = tirx.PrimFunc([part, parts, *function.params], body, attrs=function.attrs)
    kernel = kernel.without_attr("global_symbol").with_attrs(SCHEDULED)
    added = rewrite.blocks.add_func(kernel, f"{name.name_hint}_part")
    return relax.call_dps_packed("relax_blas.in_parts", [added, *arguments.fields], call.ty)


def _part_of(loop: Loop, part: tirx.Var, parts: tirx.Var) -> tirx.Stmt:
    # The last axis is kept for vectors, and of two symbols the first is likely a small batch.
    def merit(axis: int) -> tuple[int, int]:
        size = loop.extents[axis]
        if not isinstance(size, tirx.IntImm):
            return (_LONG_AXIS - 1, axis) if axis < len(loop.axes) - 1 else (2, 0)
        return min(size.value, _LONG_AXIS if axis < len(loop.axes) - 1 else 2), -axis

    cut, body = max(range(len(loop.axes)), key=merit), loop.body
    for axis in reversed(range(len(loop.axes))):
        var, size = loop.axes[axis], loop.extents[axis]
        ends = (
            [0, size]
            if axis != cut
            else [size.astype("int64") * i // parts for i in (part, part + 1)]
        )
        start, end = (relax.prim_value(x, dtype_of(var)).astype(var.ty) for x in ends)
        body = tirx.For(var, start, end - start, tirx.ForKind.SERIAL, body)
    return body
