"""Reads the kernel of one binding as loops, and says whether each row can be computed alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from ....ops.expressions import has_shape, is_tensor, op_name, shape_of
from ....ops.shapes import Dimension, same_size, simplify
from ..sorts import is_sortable, top_by_ranks

# The elements that a tensor may have in a row, and the steps that a loop may take for one.
_WIDEST, _MOST_STEPS = 2048, 1 << 18
_LONGEST_TOP = 512


def is_short_top(call: relax.Expr | None) -> bool:
    if call is None or op_name(call) != "topk" or not is_sortable(call.args[0]):
        return False
    length = shape_of(call.args[0])[int(call.attrs.axis)]
    return isinstance(length, int) and 0 < call.attrs.k <= length <= _LONGEST_TOP


@dataclass(frozen=True)
class Split:
    """The first `axes` of a shape count the rows, `repeats` times over."""

    axes: int
    repeats: int
    rest: tuple[int, ...]

    @property
    def width(self) -> int:
        return self.repeats * math.prod(self.rest)


def split(shape: Sequence[Dimension], rows: Dimension) -> Split | None:
    sizes = [simplify(size) for size in shape]
    for axes in range(len(sizes) + 1):
        leading, rest = math.prod(sizes[:axes]), tuple(sizes[axes:])
        if not all(isinstance(size, int) for size in rest):
            continue
        repeats = simplify(leading // rows) if isinstance(rows, int) else _factor(leading, rows)
        if isinstance(repeats, int) and same_size(leading, rows * repeats):
            found = Split(axes, repeats, rest)
            return found if 0 < found.width <= _WIDEST else None
    return None


def _factor(size: Dimension, rows: Any) -> Dimension | None:
    def with_ones(x: Any) -> Dimension:
        return simplify(substituted(x, dict.fromkeys(tirx.analysis.undefined_vars(x), 1)))

    return None if isinstance(size, int) else with_ones(size) // (with_ones(rows) or 1)


def substituted(node: Any, values: dict[Any, Any]) -> Any:
    def replace(var: tirx.Var) -> Any:
        value = values.get(var)
        return var if value is None else relax.prim_value(value, str(var.ty.dtype)).astype(var.ty)

    return tvm_ffi.structural_map(node, (tirx.Var, replace))


@dataclass(frozen=True)
class Loop:
    """`body` is for one value of each of `axes`. No two of those depend on each other."""

    axes: list[tirx.Var]
    extents: list[Any]
    body: tirx.Stmt
    steps: int


@dataclass(frozen=True)
class Stage:
    loops: list[Loop]
    # The arguments by buffer. The other buffers are `results`, or are temporary.
    arguments: dict[tirx.Var, relax.Expr]
    results: list[tirx.Var]
    # The binding's sizes, by the kernel's own variables.
    sizes: dict[tirx.Var, Any]

    def shape(self, own: Sequence[Any]) -> list[Dimension]:
        return [simplify(substituted(size, self.sizes)) for size in own]

    def buffers(self) -> set[tirx.Var]:
        return {access[0] for loop in self.loops for access in accesses(loop.body)}

    def is_by_rows(self, rows: Dimension, shared: set[relax.Expr]) -> bool:
        """Whether a row touches only its own part of what it writes and of the `shared` tensors."""
        for loop in self.loops:
            own = split(self.shape(loop.extents), rows)
            if own is None or own.width * loop.steps > _MOST_STEPS:
                return False
            leading = varying(loop.axes, self.shape(loop.extents)[: own.axes])
            for buffer, indices, is_store in accesses(loop.body):
                if buffer in self.arguments and self.arguments[buffer] not in shared:
                    if is_store:
                        return False
                    continue
                shape = self.shape(buffer.shape)
                if (theirs := split(shape, rows)) is None:
                    return False
                if not tvm_ffi.structural_equal(varying(indices, shape[: theirs.axes]), leading):
                    return False
        return True


def varying(indices: Sequence[Any], sizes: Sequence[Dimension]) -> list[list[Any]]:
    pairs = zip(indices, sizes, strict=False)
    return [[index, size] for index, size in pairs if not (isinstance(size, int) and size == 1)]


def accesses(body: tirx.Stmt) -> list[tuple[tirx.Var, Sequence[Any], bool]]:
    found: list[tuple[tirx.Var, Sequence[Any], bool]] = []
    loads = (tvm.ir.expr.TensorLoad, lambda x: found.append((x.source, x.indices, False)))
    stores = (tirx.BufferStore, lambda x: found.append((x.buffer, x.indices, True)))
    tvm_ffi.structural_walk(body, [loads, stores])
    return [access for access in found if not is_register(access[0])]


def is_register(buffer: tirx.Var) -> bool:
    return buffer.scope() == "local"


def stage_of(mod: tvm.IRModule, call: relax.Expr) -> Stage | None:
    """None unless the call is a kernel of plain loops."""
    if op_name(call) not in ("call_tir", "call_tir_inplace"):
        if (legalised := _legalised(call)) is None:
            return None
        mod, call = legalised
    function, given = mod[call.args[0]], list(call.args[1].fields)
    if "tirx.is_scheduled" in function.attrs or not isinstance(function.body, s_tir.SBlockRealize):
        return None
    if op_name(call) == "call_tir":
        types = call.ty.fields if isinstance(call.ty, relax.TupleType) else [call.ty]
        results = list(function.params)[len(given) :]
    else:
        types, results = [], [function.params[int(i)] for i in call.attrs.inplace_indices]
    if len(function.params) != len(given) + len(types) or not all(
        has_shape(x) or tvm.ir.is_prim_expr(x) for x in given
    ):
        return None
    sizes: dict[tirx.Var, Any] = {}
    for own, x in zip(
        function.params, [*given, *(relax.Var("y", ty) for ty in types)], strict=True
    ):
        pairs = zip(own.shape, x.ty.shape.values, strict=True) if is_tensor(x) else [(own, x)]
        sizes |= {var: size for var, size in pairs if isinstance(var, tirx.Var)}
    arguments = {own: x for own, x in zip(function.params, given, strict=False) if is_tensor(x)}
    root = function.body.block
    body = root.body if root.name_hint == "root" else function.body
    loops = list(map(plain_loop, body.seq if isinstance(body, tirx.SeqStmt) else [body]))
    return Stage(list(filter(None, loops)), arguments, results, sizes) if all(loops) else None


def _legalised(call: relax.Expr) -> tuple[tvm.IRModule, relax.Call] | None:
    legalise: Any = op_name(call) and call.op.get_attr("FLegalize")
    if not (legalise or op_name(call) == "topk") or not all(
        has_shape(x) for x in call.args if is_tensor(x)
    ):
        return None
    blocks = relax.BlockBuilder()
    blocks._begin_binding_block()
    if op_name(call) == "topk":
        result = (
            blocks.call_te(top_by_ranks, call.args[0], call.attrs) if is_short_top(call) else call
        )
    else:
        result = legalise(blocks, call)
    result, emitted = blocks.normalize(result), blocks._end_block().bindings
    return (blocks.get(), result) if op_name(result) == "call_tir" and not emitted else None


def plain_loop(nest: tirx.Stmt) -> Loop | None:
    counters: list[tirx.Var] = []
    while isinstance(nest, tirx.For) and nest.kind == tirx.ForKind.SERIAL:
        counters, nest = [*counters, nest.loop_var], nest.body
    if not isinstance(nest, s_tir.SBlockRealize) or not isinstance(nest.predicate, tirx.IntImm):
        return None
    block = nest.block
    given = [x for x in nest.iter_values if not isinstance(x, tirx.IntImm)]
    if not _is_one_step(block.body) or block.match_buffers:
        return None
    if not all(isinstance(x, tirx.Var) and x in set(counters) for x in given):
        return None
    spatial = [each for each in block.iter_vars if each.iter_type == tirx.IterVar.DataPar]
    body, steps = block.body, 1
    if isinstance(body, tirx.IfThenElse):
        body = _decided_first(body)
    for each in reversed(block.iter_vars):
        if each.iter_type != tirx.IterVar.DataPar:
            if not isinstance(each.dom.extent, tirx.IntImm):
                return None
            body = tirx.For(each.var, each.dom.min, each.dom.extent, tirx.ForKind.SERIAL, body)
            steps *= each.dom.extent.value
    if block.init is not None:
        if not isinstance(block.init, tirx.BufferStore):
            return None
        body = _in_a_register(block.init, body)
    return Loop([each.var for each in spatial], [each.dom.extent for each in spatial], body, steps)


def _is_one_step(body: tirx.Stmt) -> bool:
    if isinstance(body, tirx.SeqStmt):
        return list(map(type, body.seq)) == [tirx.AssertStmt, tirx.BufferStore]
    return isinstance(body, tirx.BufferStore | tirx.IfThenElse)


def _in_a_register(start: tirx.BufferStore, steps: tirx.Stmt) -> tirx.Stmt:
    """TVM would want the threads to wait for each other at every step of a shared sum."""
    total = tirx.decl_buffer([1], start.buffer.dtype, "total", scope="local")
    loads = (tvm.ir.expr.TensorLoad, lambda x: total[0] if x.source.same_as(start.buffer) else x)
    stores = (tirx.BufferStore, lambda x: tirx.BufferStore(total, x.value, [0]))
    summed = tvm_ffi.structural_map(tirx.SeqStmt([start, steps]), [loads, stores])
    result = tirx.BufferStore(start.buffer, total[0], start.indices)
    return tirx.SeqStmt([tirx.AllocBuffer(total), *summed.seq, result])


def _decided_first(branch: tirx.IfThenElse) -> tirx.Stmt:
    """TVM fails on a condition that reads shared memory."""
    flag = tirx.decl_buffer([1], "int32", "flag", scope="local")
    decide = tirx.BufferStore(flag, branch.condition.astype("int32"), [0])
    act = tirx.IfThenElse(flag[0] > 0, branch.then_case, branch.else_case)
    return tirx.SeqStmt([tirx.AllocBuffer(flag), decide, act])
