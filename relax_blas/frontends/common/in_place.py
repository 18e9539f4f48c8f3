"""Makes `main` update some of its parameters in place, such as a KV cache.

A chain of recorded writes from a parameter to its new value is done in place, up to the first write
whose old value is still needed afterwards. A composite that alone reads a parameter may overwrite
it too. Any other new value is copied into the parameter at the end.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import tvm
from tvm import relax

from ...ir.builder import Builder
from ...ir.composites import Composite, is_composite
from ...ir.queries import dtype_of, has_shape, is_tensor, shape_of, values_read
from ...ir.shapes import is_single, same_shape
from ...ir.writing import (
    Write,
    copy_of,
    inlined,
    permuted,
    same_volume,
    tensors_in,
    write_in_place,
)
from .writes import WriteLog


class Update(NamedTuple):
    parameter: relax.Var
    # The parameter as the graph reads it, with its axes permuted back from `order`, and the new
    # value of that.
    old: relax.Expr
    new: relax.Expr
    order: Sequence[int] | None = None


@dataclass(eq=False)
class _Step:
    """A write that can be made in place, once `after` have been computed."""

    update: Update
    write: Write
    after: list[relax.Var]


def with_updates(
    mod: tvm.IRModule, log: WriteLog, updates: Sequence[Update], views: Collection[int] = ()
) -> tvm.IRModule:
    """`main` must be one dataflow block that still has its unused bindings.

    Of its results, only those at the positions `views` may share a parameter's memory afterwards.
    """
    main = mod["main"]
    *bindings, last = main.body.blocks[0].bindings
    is_tuple = isinstance(last.value, relax.Tuple)
    results = list(last.value.fields) if is_tuple else [last.value]
    if not is_tuple and isinstance(last.value, relax.Call | relax.TupleGetItem):
        results = [relax.DataflowVar("result", last.var.ty)]
        bindings.append(relax.VarBinding(results[0], last.value))
    blocks = relax.BlockBuilder(mod)
    blocks.begin_scope(main.params)
    plan = _Plan(bindings, log, updates, results)
    body, results = _Emitter(blocks, plan).emit(results, views)
    blocks.end_scope()
    result = relax.Tuple(results) if is_tuple else results[0]
    function = relax.Function(
        main.params, relax.SeqExpr(body, result), main.ret_ty, attrs=main.attrs
    )
    # The writes are a side effect, but one that TVM's passes need not know of.
    function = blocks.normalize(function.with_attr("relax.force_pure", True))
    blocks.update_func(mod.get_global_var("main"), function)
    return blocks.get()


class _Plan:
    """Decides which writes are made in place."""

    def __init__(
        self,
        bindings: list[relax.Binding],
        log: WriteLog,
        updates: Sequence[Update],
        results: list[relax.Expr],
    ) -> None:
        self.updates, self._results = updates, results
        self.values = {b.var: b.value for b in bindings if isinstance(b, relax.VarBinding)}
        self._position = {binding.var: index for index, binding in enumerate(bindings)}
        self._reads = {b.var: values_read(b.value) for b in bindings}
        chains = [self._chain(update, log) for update in updates]
        self.steps = {var: step for chain in chains for var, step in chain.items()}
        # A write that stays out of place reads its target again, which may make another one unsafe.
        while self._drop_an_unsafe_step(bindings, chains):
            pass

    def definition(self, x: relax.Expr) -> relax.Expr | None:
        return None if x in self.steps else self.values.get(x)

    def _chain(self, update: Update, log: WriteLog) -> dict[relax.Var, _Step]:
        steps, version = [], update.new
        while not version.same_as(update.old):
            if not (write := log.write_to(version, self.values.get)):
                return {}
            steps.append((version, _Step(update, write, [])))
            version = write.target
        return dict(reversed(steps))

    def reads(self, var: relax.Var) -> list[relax.Var]:
        """The tensors that a binding reads, without the one that its step overwrites."""
        if var not in self.steps:
            return self._reads.get(var, [])
        write = self.steps[var].write
        arguments = [inlined(x, self.definition)[0] for x in (write.values, *write.indices)]
        return [x for x in tensors_in(arguments) if isinstance(x, relax.Var)]

    def _needed_by(self, roots: Iterable[relax.Expr]) -> set[relax.Expr]:
        needed, pending = set(), list(roots)
        while pending:
            if (var := pending.pop()) not in needed:
                needed.add(var)
                pending += self.reads(var)
                pending += [self.steps[var].write.target] if var in self.steps else []
        return needed

    def _drop_an_unsafe_step(
        self, bindings: list[relax.Binding], chains: list[dict[relax.Var, _Step]]
    ) -> bool:
        ends = [*self._results, *(update.new for update in self.updates)]
        sized = [binding.var for binding in bindings if isinstance(binding, relax.MatchCast)]
        needed = self._needed_by(ends + sized)
        self.bindings = [binding for binding in bindings if binding.var in needed]
        self._users: dict[relax.Expr, list[relax.Var]] = defaultdict(list)
        for binding in self.bindings:
            for read in self.reads(binding.var):
                self._users[read].append(binding.var)
        for chain in chains:
            versions = [var for var in chain if var in self.steps]
            for index, var in enumerate(versions):
                if not self._is_safe(var, set(ends)):
                    for later in versions[index:]:
                        del self.steps[later]
                    return True
        return False

    def overwriting_call(self, update: Update, mod: tvm.IRModule) -> tuple[relax.Var, Any] | None:
        """The call that makes the new value, and the form of its composite that is in place."""
        item, parameter = self.values.get(update.new), update.parameter
        if not isinstance(item, relax.TupleGetItem) or not update.old.same_as(parameter):
            return None
        call = self.values.get(item.tuple_value)
        callee = getattr(call, "op", None)
        if call is None or not isinstance(callee, relax.GlobalVar) or not is_composite(mod[callee]):
            return None
        ends = {*self._results, *(other.new for other in self.updates if other is not update)}
        if set(self._users[parameter]) != {item.tuple_value} or ends & {parameter, update.new}:
            return None
        places = [i for i, x in enumerate(call.args) if x.same_as(parameter)]
        if len(places) != 1 or self._users[update.new]:
            return None
        composite = Composite.of(mod[callee]).overwriting(places[0], item.index)
        return None if composite is None else (item.tuple_value, composite)

    def aliases(self, x: relax.Expr) -> set[relax.Expr]:
        """`x`, and all that TVM may find to be a reshape of it."""
        found = [x]
        for var in found:
            for user in self._users.get(var, ()):
                if user not in self.steps and set(self.reads(user)) == {var}:
                    is_tensor_of_shape = has_shape(user) and has_shape(var)
                    if not is_tensor_of_shape or (
                        dtype_of(user) == dtype_of(var) and same_volume(user, var)
                    ):
                        found.append(user)
        return set(found)

    def _is_safe(self, var: relax.Var, ends: set[relax.Expr]) -> bool:
        """Whether a write can be in place. Sets `after` to what must read the old value first."""
        step, place = self.steps[var], self._position[var]
        old = self.aliases(step.write.target)
        readers = {user for alias in old for user in self._users.get(alias, ())} - old
        if old & ends or any(self._position[reader] >= place for reader in readers):
            return False
        step.after = []
        pending, seen = list(readers), self._needed_by(self.reads(var)) if readers else set()
        while pending:
            if (value := pending.pop()) not in seen:
                seen.add(value)
                users = self._users.get(value, [])
                # Only the last values before the write are waited for, so that TVM still fuses
                # their producers.
                if value in ends or not users or any(self._position[u] > place for u in users):
                    step.after.append(value)
                else:
                    pending += users
        step.after.sort(key=self._position.__getitem__)
        return all(map(has_shape, step.after))


class _Emitter:
    def __init__(self, blocks: relax.BlockBuilder, plan: _Plan) -> None:
        self._blocks, self._builder, self._plan = blocks, Builder(blocks), plan
        # Each parameter's memory, under the name that it has had since the last write.
        self._stored: dict[relax.Var, relax.Expr] = {u.parameter: u.parameter for u in plan.updates}
        # Writes wait until one is needed, so that those of keys and values share a kernel.
        self._waiting: dict[relax.Var, _Step] = {}

    def emit(
        self, results: list[relax.Expr], views: Collection[int]
    ) -> tuple[list[relax.BindingBlock], list[relax.Expr]]:
        plan, blocks = self._plan, self._blocks
        mod = blocks.get()
        done = {u.parameter: call for u in plan.updates if (call := plan.overwriting_call(u, mod))}
        composites = dict(done.values())
        blocks._begin_dataflow_block()
        for binding in plan.bindings:
            if binding.var in composites:
                call = composites[binding.var].call(self._builder, list(binding.value.args))
                binding = relax.VarBinding(binding.var, blocks.normalize(call))
            step = plan.steps.get(binding.var)
            needs = [*plan.reads(binding.var), *([step.write.target, *step.after] if step else [])]
            if any(var in self._waiting for var in needs):
                self._flush()
            if step:
                self._waiting[binding.var] = step
            else:
                blocks.emit_normalized(binding)
        self._flush()

        late = [u for u in plan.updates if u.new not in plan.steps and not u.new.same_as(u.old)]
        self._stored |= {u.parameter: u.new for u in late if u.parameter in done}
        late = [u for u in late if u.parameter not in done]
        held = {u.parameter: self._aliases(u) for u in plan.updates}
        final = set().union(*(plan.aliases(u.new) for u in plan.updates if u.new in plan.steps))
        shared = set().union(*held.values())
        for position, x in enumerate(results):
            if x in shared and not (position in views and x in final):
                x = copy_of(self._builder, x)
            results[position] = blocks.emit_output(x)
        counts = {u.parameter: amount for u in late if (amount := self._increment(u)) is not None}
        new = {
            u.parameter: blocks.emit_output(self._new_value(u, held))
            for u in late
            if u.parameter not in counts
        }
        stored = {parameter: blocks.emit_output(x) for parameter, x in self._stored.items()}
        body = [blocks._end_block(), self._fence(stored.values())]
        if late:
            blocks._begin_dataflow_block()
            new |= {p: blocks.emit(relax.op.add(stored[p], n)) for p, n in counts.items()}
            writes = [Write(stored[p], x, shape_of(p)) for p, x in new.items()]
            sums = {new[p]: blocks.lookup_binding(new[p]) for p in counts}
            written = [
                blocks.emit_output(x)
                for group in _by_frame(writes)
                for x in write_in_place(self._builder, group, sums.get)
            ]
            body += [blocks._end_block(), self._fence(written)]
        return body, results

    def _aliases(self, update: Update) -> set[relax.Expr]:
        versions = [var for var, step in self._plan.steps.items() if step.update is update]
        return set().union(*map(self._plan.aliases, [update.parameter, update.old, *versions]))

    def _increment(self, update: Update) -> relax.Expr | None:
        """The constant that is added to a counter. All counters then share one kernel."""
        arguments = tensors_in(inlined(update.new, self._plan.definition)[0])
        call = self._plan.definition(update.new)
        if len(arguments) == 2 and is_single(shape_of(update.new)) and call is not None:
            if call.args[0].same_as(update.parameter) and not isinstance(call.args[1], relax.Var):
                return call.args[1]
        return None

    def _new_value(self, update: Update, held: dict[relax.Var, set[relax.Expr]]) -> relax.Expr:
        value = update.new
        if any(value in aliases for p, aliases in held.items() if not p.same_as(update.parameter)):
            value = copy_of(self._builder, value)
        return self._builder.permute(value, update.order or range(value.ty.ndim))

    def _flush(self) -> None:
        writes = {}
        for var, step in self._waiting.items():
            order = step.update.order or range(var.ty.ndim)
            back = [list(order).index(axis) for axis in range(len(order))]
            target, route = self._stored[step.update.parameter], (*step.write.route, permuted(back))
            writes[replace(step.write, target=target, route=route)] = var, step, back
        for group in _by_frame(writes):
            after = [x for write in group for x in writes[write][1].after if is_tensor(x)]
            written = write_in_place(self._builder, group, self._plan.definition, after)
            for write, stored in zip(group, written, strict=True):
                var, step, back = writes[write]
                self._stored[step.update.parameter] = stored
                value = stored if back == sorted(back) else relax.op.permute_dims(stored, back)
                self._blocks.emit_normalized(relax.VarBinding(var, self._blocks.normalize(value)))
        self._waiting.clear()

    def _fence(self, tensors: Iterable[relax.Expr]) -> relax.BindingBlock:
        """A call that does nothing. TVM neither removes what it takes, nor moves work across it."""
        self._blocks._begin_binding_block()
        nothing = relax.ExternFunc("vm.builtin.make_tuple")
        self._blocks.emit(relax.Call(nothing, list(tensors), ty_args=[relax.TupleType([])]), "_")
        return self._blocks._end_block()


def _by_frame(writes: Iterable[Write]) -> list[list[Write]]:
    """Groups writes that can share a kernel, whose parameters are limited to 4 KiB."""
    groups: list[list[Write]] = []
    for write in writes:
        alike = (g for g in groups if len(g) < 32 and same_shape(g[0].frame, write.frame))
        if (group := next(alike, None)) is None:
            groups.append(group := [])
        group.append(write)
    return groups
