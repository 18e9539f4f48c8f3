"""Reads the loop nests of an unscheduled kernel, and rewrites their loads and stores."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from .kernels import Kernel, is_scheduled
from .statements import Statement
from .tensors import keeping_nan
from .values import Value, Variable, as_size, is_static, is_symbol, kind_of, like

Load = tvm.ir.expr.TensorLoad


class Access(NamedTuple):
    buffer: Variable
    indices: Sequence[Value]
    is_store: bool


def nodes_in(node: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(node, (kind, found.append))
    return found


def loads_in(node: Any) -> list[Value]:
    return nodes_in(node, Load)


def stores_in(node: Statement) -> list[Statement]:
    return nodes_in(node, tirx.BufferStore)


def is_register(buffer: Variable) -> bool:
    return buffer.scope() == "local"


def accesses(body: Statement) -> list[Access]:
    """The loads and stores, but for those of registers."""
    found = [Access(x.source, x.indices, False) for x in loads_in(body)]
    found += [Access(x.buffer, x.indices, True) for x in stores_in(body)]
    return [access for access in found if not is_register(access.buffer)]


def redirect(node: Any, locate: Callable[[Variable, Any], tuple[Variable, Any] | None]) -> Any:
    """Moves each load and store to `locate(buffer, indices)`, unless that is None."""

    def load(x: Value) -> Value:
        place = locate(x.source, x.indices)
        return tirx.BufferLoad(*place) if place else x

    def store(x: Statement) -> Statement:
        place = locate(x.buffer, x.indices)
        return tirx.BufferStore(place[0], x.value, place[1]) if place else x

    return tvm_ffi.structural_map(node, [(Load, load), (tirx.BufferStore, store)])


def register(name: str, dtype: Any) -> Variable:
    return tirx.decl_buffer([1], dtype, name, scope="local")


def same_position(a: Sequence[Value], b: Sequence[Value], *shapes: Sequence[Any]) -> bool:
    """Whether two indices, each into its shape, agree along all axes whose size is not 1."""

    def varying(index: Sequence[Value], shape: Sequence[Any]) -> list[list[Any]]:
        pairs = zip(index, shape, strict=False)
        return [[i, size] for i, size in pairs if not (isinstance(size, int) and size == 1)]

    return tvm_ffi.structural_equal(varying(a, shapes[0]), varying(b, shapes[-1]))


@dataclass(frozen=True)
class ParallelLoop:
    """`body` for each value of `axes`, in any order. It takes `steps` steps of a reduction."""

    axes: list[Variable]
    extents: list[Value]
    body: Statement
    steps: int


class Definition(NamedTuple):
    """`buffer[indices]` is `value`, or its reduction. The counters are given with their extents."""

    buffer: Variable
    indices: Sequence[Value]
    spatial: dict[Variable, Value]
    reduced: dict[Variable, Value]
    value: Value
    # "add", "multiply", "maximum" and "minimum", or "max" and "min", which may drop NaN.
    reducer: str | None = None
    identity: Value = None


@dataclass(frozen=True, eq=False)
class Nest:
    """Serial loops around one block: `init`, if any, then `step` for each value of `reduced`."""

    statement: Statement
    spatial: list[Variable]
    reduced: list[Variable]
    extents: dict[Variable, Value]
    init: Statement | None
    step: Statement

    def as_definition(self) -> Definition | None:
        """None unless a step is one store, and any reducer is known."""
        step, init = self.step, self.init
        if not isinstance(step, tirx.BufferStore) or (init is None and self.reduced):
            return None
        spatial, reduced = ({x: self.extents[x] for x in y} for y in (self.spatial, self.reduced))
        plain = Definition(step.buffer, step.indices, spatial, reduced, step.value)
        if init is None:
            return plain
        if not isinstance(init, tirx.BufferStore) or kind_of(init.value) != "constant":
            return None
        found = _reducer(tirx.BufferLoad(step.buffer, step.indices), step.value, init.value.value)
        return found and plain._replace(value=found[1], reducer=found[0], identity=init.value)

    def as_parallel(self) -> ParallelLoop | None:
        """None unless a step is one store, perhaps guarded, and their count is static."""
        counts, body = [self.extents[var] for var in self.reduced], self.step
        if not _is_one_store(body) or not all(map(is_static, counts)):
            return None
        if isinstance(body, tirx.IfThenElse):
            body = _with_condition_in_register(body)
        for var in reversed(self.reduced):
            body = tirx.For(var, like(var, 0), self.extents[var], tirx.ForKind.SERIAL, body)
        if self.init is not None:
            if not isinstance(self.init, tirx.BufferStore):
                return None
            body = _with_accumulator(self.init, body)
        extents = [self.extents[var] for var in self.spatial]
        return ParallelLoop(self.spatial, extents, body, math.prod(map(as_size, counts)))


def _reducer(total: Value, update: Value, start: float) -> tuple[str, Value] | None:
    """The reducer and the term of an update of `total`."""
    kind = kind_of(update)
    if kind == "select":
        term = update.false_value
        for name in "maximum", "minimum":
            if tvm_ffi.structural_equal(update, keeping_nan(name, total, term)):
                return name, term
    # Each thread starts from `start`, so that must not change the result.
    is_known = kind in ("maximum", "minimum") or (kind, start) in (("add", 0), ("multiply", 1))
    if kind and is_known and tvm_ffi.structural_equal(update.a, total):
        return kind.removesuffix("imum"), update.b
    return None


def nests_of(kernel: Kernel) -> list[Nest] | None:
    """None unless the kernel is unscheduled, and nothing but such nests."""
    if is_scheduled(kernel) or not isinstance(kernel.body, s_tir.SBlockRealize):
        return None
    root = kernel.body.block
    body = root.body if root.name_hint == "root" else kernel.body
    nests = list(map(_nest, body.seq if isinstance(body, tirx.SeqStmt) else [body]))
    return list(filter(None, nests)) if all(nests) and not root.match_buffers else None


def _is(number: int, x: Value) -> bool:
    return is_static(x) and as_size(x) == number


def _nest(statement: Statement) -> Nest | None:
    inner, loops = statement, dict[Variable, Value]()
    while isinstance(inner, tirx.For) and inner.kind == tirx.ForKind.SERIAL and _is(0, inner.min):
        loops[inner.loop_var], inner = inner.extent, inner.body
    if not isinstance(inner, s_tir.SBlockRealize) or not _is(1, inner.predicate):
        return None
    block, extents = inner.block, {}
    for each, value in zip(block.iter_vars, inner.iter_values, strict=True):
        if not _is(0, value) and not (is_symbol(value) and value in loops):
            return None
        extents[each.var] = like(each.var, 1) if _is(0, value) else loops.pop(value)
    if block.match_buffers or not all(_is(1, extent) for extent in loops.values()):
        return None
    spatial = [x.var for x in block.iter_vars if x.iter_type == tirx.IterVar.DataPar]
    reduced = [x.var for x in block.iter_vars if x.iter_type != tirx.IterVar.DataPar]
    return Nest(statement, spatial, reduced, extents, block.init, block.body)


def _is_one_store(body: Statement) -> bool:
    if isinstance(body, tirx.SeqStmt):
        return list(map(type, body.seq)) == [tirx.AssertStmt, tirx.BufferStore]
    return isinstance(body, tirx.BufferStore | tirx.IfThenElse)


def _with_accumulator(init: Statement, steps: Statement) -> Statement:
    """With a sum in shared memory, TVM would synchronize the threads at every step."""
    total = register("total", init.buffer.dtype)
    summed = redirect(
        tirx.SeqStmt([init, steps]), lambda x, _: (total, [0]) if x.same_as(init.buffer) else None
    )
    result = tirx.BufferStore(init.buffer, total[0], init.indices)
    return tirx.SeqStmt([tirx.AllocBuffer(total), *summed.seq, result])


def _with_condition_in_register(branch: Statement) -> Statement:
    """TVM fails on a branch whose condition reads shared memory."""
    flag = register("flag", "int32")
    decide = tirx.BufferStore(flag, branch.condition.astype("int32"), [0])
    act = tirx.IfThenElse(flag[0] > 0, branch.then_case, branch.else_case)
    return tirx.SeqStmt([tirx.AllocBuffer(flag), decide, act])
