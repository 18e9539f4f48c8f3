"""Finds the bindings around each short `topk` that one kernel can compute, and replaces them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import tvm
from tvm import relax

from ....descriptions.dtypes import itemsize
from ....ir.queries import bindings_of, dtype_of, has_shape, op_name, shape_of, values_read
from ....ir.shapes import Dimension
from ....matching.effects import RESHAPES, may_write
from ...rules import open_functions, users_in, with_blocks
from .callees import Callee, callee_of, is_short_top, split
from .kernel import PlacedCall, Slot, emit_kernel

_MOST_SHARED_BYTES = 40 << 10
_ALLOCATE = "builtin.alloc_tensor"


def fuse_routers(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    if target.kind.name not in ("cuda", "rocm"):
        return mod
    blocks, changed = relax.BlockBuilder(mod), False
    for name, function in open_functions(mod).items():
        if any(is_short_top(x.value) for x in bindings_of(function)):
            users = users_in(function)
            fused = (
                type(x)(_Block(mod, x, users, target.kind.name).fused(blocks))
                for x in function.body.blocks
            )
            blocks.update_func(name, with_blocks(function, fused))
            changed = True
    return blocks.get() if changed else mod


class _Block:
    def __init__(
        self,
        mod: tvm.IRModule,
        block: relax.BindingBlock,
        users: dict[relax.Var, list[Any]],
        target_kind: str,
    ) -> None:
        self._mod, self._block, self.users, self._kind = mod, block, users, target_kind
        self.values = {x.var: x.value for x in block.bindings if isinstance(x, relax.VarBinding)}
        self.position: dict[Any, float] = {x.var: i for i, x in enumerate(block.bindings)}
        # Nothing is moved across these.
        self.barriers = [
            x.var for x in block.bindings if x.var not in self.values or may_write(x.value)
        ]
        self._callees: dict[relax.Var, Callee | None] = {}

    def callee(self, var: relax.Var) -> Callee | None:
        if var not in self._callees:
            self._callees[var] = callee_of(self._mod, self.values[var], self._kind)
        return self._callees[var]

    def fused(self, blocks: relax.BlockBuilder) -> list[relax.Binding]:
        replaced: dict[relax.Var, list[relax.Binding]] = {}
        for top in [var for var, value in self.values.items() if is_short_top(value)]:
            if top in replaced or not (region := max(self._regions(top), key=len, default=None)):
                continue
            is_dataflow = isinstance(self._block, relax.DataflowBlock)
            blocks._begin_dataflow_block() if is_dataflow else blocks._begin_binding_block()
            region.emit(blocks)
            replaced |= {var: [] for var in region.members}
            replaced[top] = list(blocks._end_block().bindings)
            for var in region.members:
                del self.values[var]
                self.position[var] = self.position[top]
        return [new for old in self._block.bindings for new in replaced.get(old.var, [old])]

    def _regions(self, top: relax.Var) -> Iterator[_Region]:
        """One for each number of leading axes that may count as rows, the most rows first."""
        call = self.values[top]
        shape = shape_of(call.args[0])
        for axes in range(int(call.attrs.axis) % len(shape), -1, -1):
            end = math.inf
            while True:
                region = _Region(self, top, math.prod(shape[:axes]), end)
                last = max((self.position[var] for var in region.members), default=-1)
                crossed = (self.position[x] for x in self.barriers if x not in region.members)
                if not (within := [at for at in crossed if self.position[top] < at < last]):
                    break
                end = min(within)
            if region.members and region.plan():
                yield region


class _Region:
    """Bindings that are computed at the position of `top`. Later ones must precede `end`."""

    def __init__(self, block: _Block, top: relax.Var, rows: Dimension, end: float) -> None:
        self._block, self._rows, self._end = block, rows, end
        self._at = block.position[top]
        self.members: set[relax.Var] = set()
        if self._fits(top, set()):
            self.members.add(top)
            self._take_earlier(top)
            self._take_later()

    def __len__(self) -> int:
        return len(self.members)

    def _in_order(self, variables: Any) -> list[relax.Var]:
        return sorted(variables, key=self._block.position.__getitem__)

    def _fits(self, var: relax.Var, shared: set[relax.Var]) -> bool:
        value = self._block.values[var]
        if _only_renames(value) and set(values_read(value)) <= shared:
            return isinstance(value, relax.Tuple) == (not has_shape(var)) and (
                not isinstance(value, relax.Tuple) or len(values_read(value)) == len(value.fields)
            )
        if op_name(value) == _ALLOCATE:
            return has_shape(var) and split(shape_of(var), self._rows) is not None
        callee = self._block.callee(var)
        if op_name(value) == "call_tir_inplace" and callee:
            written = [callee.arguments[buffer] for buffer in callee.results]
            if not all(self._is_scratch(x, shared) for x in written):
                return False
        return callee is not None and callee.is_by_rows(self._rows, shared)

    def _is_scratch(self, var: relax.Expr, shared: set[relax.Var]) -> bool:
        is_own = op_name(self._block.values.get(var)) in (_ALLOCATE, "call_tir_inplace")
        return is_own and var in shared and len(self._block.users[var]) == 1

    def _take_earlier(self, top: relax.Var) -> None:
        block = self._block
        start = max(
            (at for x in block.barriers if (at := block.position[x]) < self._at), default=-1
        )
        wanted = set(values_read(block.values[top]))
        while wanted := {x for x in wanted if x in block.values and block.position[x] > start}:
            wanted.remove(var := self._in_order(wanted)[-1])
            others = (x for x in block.users[var] if x not in self.members)
            if any(block.position.get(x, math.inf) <= self._at for x in others):
                continue
            readers = [x for x in block.users[var] if x in self.members]
            if block.callee(var) and self._fits(var, set()):
                if all(self._fits(x, self.members | {var}) for x in readers):
                    self.members.add(var)
                    wanted.update(values_read(block.values[var]))

    def _take_later(self) -> None:
        block, tried = self._block, set(self.members)
        while waiting := {
            x for var in self.members for x in block.users[var] if x in block.values
        }.difference(tried):
            tried.add(var := self._in_order(waiting)[0])
            self.members |= self._with_inputs(var, self.members) or set()

    def _with_inputs(self, var: relax.Var, shared: set[relax.Var]) -> set[relax.Var] | None:
        """`shared`, `var`, and the bindings after `top` that it needs, if they all fit."""
        block = self._block
        if var in shared or block.position.get(var, -1) < self._at:
            return shared
        value = block.values.get(var)
        if value is None or block.position[var] >= self._end:
            return None
        if not (_only_renames(value) or op_name(value) == _ALLOCATE or block.callee(var)):
            return None
        for read in values_read(value):
            if (more := self._with_inputs(read, shared)) is None:
                return None
            shared = more
        return shared | {var} if self._fits(var, shared) else None

    def _slot(self, dtype: str, shape: list[Dimension]) -> Slot:
        found = split(shape, self._rows)
        assert found
        return Slot(dtype, found.width)

    def plan(self) -> bool:
        """Gives each value its slot. False if they do not fit."""
        self._calls: list[PlacedCall] = []
        self._slots: dict[relax.Expr, Any] = {}
        for var in self._in_order(self.members):
            value, known = self._block.values[var], self._slots
            if op_name(value) == _ALLOCATE:
                known[var] = self._slot(dtype_of(var), shape_of(var))
            elif not (_only_renames(value) and set(values_read(value)) <= self.members):
                known[var] = self._add_call(var)
            elif isinstance(value, relax.Tuple):
                known[var] = [known[x] for x in value.fields]
            else:
                source = known[values_read(value)[0]]
                known[var] = source[value.index] if isinstance(source, list) else source
        slots = {slot for _, own in self._calls for slot in own.values()}
        return sum(x.width * itemsize(x.dtype) for x in slots) <= _MOST_SHARED_BYTES

    def _add_call(self, var: relax.Var) -> Slot | list[Slot]:
        callee = self._block.callee(var)
        assert callee
        slots = {own: self._slots[x] for own, x in callee.arguments.items() if x in self.members}
        for buffer in callee.buffers():
            if buffer not in callee.arguments:
                slots[buffer] = self._slot(str(buffer.dtype), callee.shape(buffer.shape))
        self._calls.append((callee, slots))
        results = [slots[buffer] for buffer in callee.results]
        return results[0] if has_shape(var) else results

    def emit(self, blocks: relax.BlockBuilder) -> None:
        users = self._block.users
        kept = [var for var in self._in_order(self.members) if not set(users[var]) <= self.members]
        leaves = {
            var: [(var, self._slots[var])]
            if has_shape(var)
            else [
                (relax.Var("y", ty), x)
                for ty, x in zip(var.ty.fields, self._slots[var], strict=True)
            ]
            for var in kept
        }
        if not (outputs := [leaf for each in leaves.values() for leaf in each]):
            return
        launch = blocks.emit(emit_kernel(blocks, self._rows, self._calls, outputs))
        results = (launch[index] if len(outputs) > 1 else launch for index in range(len(outputs)))
        for var, each in leaves.items():
            own = [next(results) for _ in each]
            value = blocks.normalize(own[0] if has_shape(var) else relax.Tuple(own))
            blocks.emit_normalized(relax.VarBinding(var, value))


def _only_renames(value: relax.Expr) -> bool:
    """Whether it only gives new names or shapes to the values that it reads."""
    is_plain = isinstance(value, relax.Var | relax.Tuple | relax.TupleGetItem)
    return bool(values_read(value)) and (is_plain or op_name(value) in RESHAPES)
