"""Rewrites a module one call at a time, by a table from operators to rules.

A rewritten binding keeps its variable, and the others are left as they are. So a pass costs little
where it has nothing to do, and no type is inferred again.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cached_property

import tvm
from tvm import relax

from ..matching.effects import IN_PLACE
from ..ops.builder import Builder
from ..ops.expressions import op_name


class _Scope:
    """The bindings of one `SeqExpr`, as far as they have been visited."""

    def __init__(self, sequence: relax.SeqExpr) -> None:
        self.sequence = sequence
        # Only those whose arguments may be read again here: in this block, and since any write.
        self.values: dict[relax.Var, relax.Expr] = {}
        self.replaced: dict[relax.Var, relax.Expr] = {}

    @cached_property
    def users(self) -> dict[relax.Var, list[tuple[relax.Var | None, relax.Expr]]]:
        """The bindings that read each variable. The sequence's result has no variable."""
        users = defaultdict(list)
        bound = [
            (each.var, each.value) for block in self.sequence.blocks for each in block.bindings
        ]
        for user, value in [*bound, (None, self.sequence.body)]:
            for var in relax.analysis.free_vars(value):
                users[var].append((user, value))
        return users


class _Blocks(relax.BlockBuilder):
    """Shows the definition of a variable only where a rule may read its arguments instead."""

    visiting: _Scope

    def lookup_binding(self, var: relax.Var) -> relax.Expr | None:
        value = self.visiting.values.get(var)
        return super().lookup_binding(var) if value is None else value


class Rewrite(Builder):
    """A builder at the place of one call, which is bound to `var` in `function`."""

    blocks: _Blocks

    def __init__(
        self, blocks: _Blocks, target: tvm.target.Target, function: relax.Function, var: relax.Var
    ) -> None:
        super().__init__(blocks)
        placed = var.ty.vdevice if isinstance(var.ty, relax.TensorType) else None
        self.target = target if placed is None else placed.target
        self.function, self.var = function, var

    def producer(self, expr: relax.Expr | None, *operators: str) -> relax.Call | None:
        """The call that computes `expr`, if it is to one of these operators."""
        value = self.value_of(expr)
        return value if op_name(value) in operators else None

    def value_of(self, expr: relax.Expr | None) -> relax.Expr | None:
        while isinstance(expr, relax.Var):
            expr = self.blocks.lookup_binding(expr)
        return expr

    def users(self, var: relax.Expr) -> list[tuple[relax.Var | None, relax.Expr]]:
        """The variable and the value of each binding that read `var` before this pass."""
        return self.blocks.visiting.users.get(var, [])

    def sole_user(self, var: relax.Expr) -> relax.Expr | None:
        """The one value that read `var` before this pass, if there was only one."""
        users = self.users(var)
        return users[0][1] if len(users) == 1 else None

    def was_replaced(self, var: relax.Expr) -> bool:
        return var in self.blocks.visiting.replaced


# Returns the call's replacement, which has the call's type, or None to leave it.
Rule = Callable[[Rewrite, relax.Call], "relax.Expr | None"]


class Rules:
    """The rules of one pass. What a rule emits is not visited again, and what it orphans goes."""

    def __init__(self) -> None:
        self._by_operator: dict[str, list[Rule]] = {}

    def on(self, *operators: str) -> Callable[[Rule], Rule]:
        """Registers a rule under names such as "nn.relu". The first that answers is taken."""

        def register(rule: Rule) -> Rule:
            for name in operators:
                self._by_operator.setdefault(name, []).append(rule)
            return rule

        return register

    def apply(self, mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
        blocks, changed = _Blocks(mod), False
        for var, function in mod.functions_items():
            if isinstance(function, relax.Function):
                result = _Walk(self._by_operator, blocks, target, function).visit(function)
                if not result.same_as(function):
                    blocks.update_func(var, result)
                    changed = True
        return blocks.get() if changed else mod


def is_taken(function: relax.Function) -> bool:
    """Whether a partitioner or TVM's fusion has already decided how it is compiled."""
    return any(key in function.attrs for key in ("Codegen", "Composite", "Primitive"))


def open_functions(mod: tvm.IRModule) -> dict[relax.GlobalVar, relax.Function]:
    """Those that are not taken."""
    functions = mod.functions_items()
    return {var: f for var, f in functions if isinstance(f, relax.Function) and not is_taken(f)}


class _Walk:
    """Visits one global function. An expression with nothing to rewrite comes back itself."""

    def __init__(
        self,
        rules: dict[str, list[Rule]],
        blocks: _Blocks,
        target: tvm.target.Target,
        function: relax.Function,
    ) -> None:
        self._rules, self._blocks, self._target, self._function = rules, blocks, target, function

    def visit(self, expr: relax.Expr) -> relax.Expr:
        if isinstance(expr, relax.Function) and not is_taken(expr):
            self._blocks.begin_scope(expr.params)
            body = self.visit(expr.body)
            self._blocks.end_scope()
            if not body.same_as(expr.body):
                return relax.Function(expr.params, body, expr.ret_ty, expr.is_pure, expr.attrs)
        elif isinstance(expr, relax.If):
            yes, no = self.visit(expr.true_branch), self.visit(expr.false_branch)
            if not (yes.same_as(expr.true_branch) and no.same_as(expr.false_branch)):
                return _typed_as(expr, relax.If(expr.cond, yes, no))
        elif isinstance(expr, relax.SeqExpr):
            scope = _Scope(expr)
            visited = [self._visit_block(scope, block) for block in expr.blocks]
            if scope.replaced:
                return _typed_as(expr, relax.SeqExpr(_without_orphans(scope, visited), expr.body))
        return expr

    def _visit_block(self, scope: _Scope, block: relax.BindingBlock) -> list[relax.Binding]:
        scope.values.clear()
        result = []
        for binding in block.bindings:
            if not isinstance(binding, relax.VarBinding):
                result.append(binding)
                continue
            replacement = self._replacement(scope, binding, isinstance(block, relax.DataflowBlock))
            if replacement:
                scope.replaced[binding.var] = binding.value
            for each in replacement or [binding]:
                if may_write(each.value):
                    scope.values.clear()
                else:
                    scope.values[each.var] = each.value
                result.append(each)
        return result

    def _replacement(
        self, scope: _Scope, binding: relax.VarBinding, dataflow: bool
    ) -> list[relax.Binding]:
        var, value, blocks = binding.var, binding.value, self._blocks
        if isinstance(value, relax.Function | relax.If):
            inner = self.visit(value)
            return [] if inner.same_as(value) else [relax.VarBinding(var, inner)]
        blocks.visiting = scope
        for rule in self._rules.get(op_name(value) or "", ()):
            blocks._begin_dataflow_block() if dataflow else blocks._begin_binding_block()
            try:
                result = rule(Rewrite(blocks, self._target, self._function, var), value)
                result = None if result is None else blocks.normalize(result)
            finally:
                emitted = list(blocks._end_block().bindings)
            if result is not None:
                # TVM fuses nothing across an alias.
                own = (b.value for b in emitted if result.same_as(b.var) and _is_pure_call(b))
                return [*emitted, relax.VarBinding(var, next(own, result))]
        return []


def _is_pure_call(binding: relax.Binding) -> bool:
    value = binding.value if isinstance(binding, relax.VarBinding) else None
    return isinstance(value, relax.Call) and not may_write(value)


def _typed_as(original: relax.Expr, expr: relax.Expr) -> relax.Expr:
    relax.expr._update_type(expr, original.ty)
    return expr


def may_write(value: relax.Expr) -> bool:
    if not isinstance(value, relax.Call):
        return isinstance(value, relax.If)
    name = op_name(value)
    return name is None or name in IN_PLACE or not value.op.get_attr("FPurity")


def _without_orphans(scope: _Scope, blocks: list[list[relax.Binding]]) -> list[relax.BindingBlock]:
    """Drops what the rules left unread. TVM's own removal of dead code takes quadratic time."""
    original = {binding.var for block in scope.sequence.blocks for binding in block.bindings}
    readers = Counter({var: len(users) for var, users in scope.users.items()})
    for value in scope.replaced.values():
        readers.subtract(relax.analysis.free_vars(value))
    result = []
    for before, bindings in reversed(list(zip(scope.sequence.blocks, blocks, strict=True))):
        kept = []
        for binding in reversed(bindings):
            var, value = binding.var, binding.value
            counted = var in original and var not in scope.replaced
            orphan = not readers[var] and (var in scope.users or var not in original)
            if orphan and isinstance(binding, relax.VarBinding) and not may_write(value):
                readers.subtract(relax.analysis.free_vars(value) if counted else ())
            else:
                readers.update(() if counted else relax.analysis.free_vars(value))
                kept.append(binding)
        if kept:
            result.append(type(before)(kept[::-1]))
    return result[::-1]
