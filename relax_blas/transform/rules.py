"""Rewrites a module one call at a time, by a table from operators to rules.

A rewritten binding keeps its variable, and the others are left as they are. So a pass costs little
where it has nothing to do, and no type is inferred again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import tvm
from tvm import relax

from ..ir.builder import Builder
from ..ir.composites import is_composite
from ..ir.queries import bindings_of, op_name
from ..matching.effects import may_write
from ..matching.graph import Graph


class Scope(Graph):
    """A `SeqExpr` as a rule sees it: producers as rewritten so far, and users as before the pass.

    A rule replaces a variable by its producer's arguments, so it sees a producer only if those can
    still be read at `here`: in the same block, with no write in between.
    """

    def __init__(self, sequence: relax.SeqExpr, blocks: relax.BlockBuilder) -> None:
        bindings = [binding for block in sequence.blocks for binding in block.bindings]
        super().__init__([*bindings, relax.VarBinding(relax.Var("result"), sequence.body)])
        self.sequence, self._blocks = sequence, blocks
        # The positions of the block's first binding, and of the one that is being visited.
        self.start = self.here = 0
        # The old value of each binding that this pass has replaced.
        self.replaced: dict[relax.Var, relax.Expr] = {}

    def producer(self, expr: relax.Expr) -> relax.Expr | None:
        if (position := self.position.get(expr)) is None:  # A rule may have emitted it.
            is_var = isinstance(expr, relax.Var)
            return relax.BlockBuilder.lookup_binding(self._blocks, expr) if is_var else None
        is_near = self.start <= position < self.here
        is_readable = is_near and not self.is_overwritten(expr, position, self.here - 1)
        return self.values.get(expr) if is_readable else None

    def is_internal(self, var: relax.Var) -> bool:
        return True  # The sequence's result is among the users.

    def was_replaced(self, var: relax.Expr) -> bool:
        return var in self.replaced


class _Blocks(relax.BlockBuilder):
    """Lets a `Builder` see the same producers as the rule that uses it."""

    scope: Any

    def lookup_binding(self, var: relax.Var) -> relax.Expr | None:
        return self.scope.producer(var)


class Rewrite(Builder):
    """Emits the replacement of the call that is bound to `var` in `function`, and holds `graph`."""

    def __init__(
        self, blocks: _Blocks, target: tvm.target.Target, function: relax.Function, var: relax.Var
    ) -> None:
        super().__init__(blocks)
        placed = var.ty.vdevice if isinstance(var.ty, relax.TensorType) else None
        self.target = target if placed is None else placed.target
        self.graph, self.function, self.var = blocks.scope, function, var


# Returns the call's replacement, which has the call's type, or None to leave it.
Rule = Callable[[Rewrite, relax.Call], "relax.Expr | None"]


class Rules:
    """The rules of one pass. What a rule emits is not visited again, and what it orphans goes."""

    def __init__(self) -> None:
        self._by_operator: dict[str, list[Rule]] = {}

    def on(self, *operators: str) -> Callable[[Rule], Rule]:
        """Registers a rule under names such as "nn.relu". The first that answers is taken.

        The name "" stands for every value that `op_name` has no name for.
        """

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
        blocks.scope = None  # Its scope's cycle would keep the module and its libraries alive.
        return blocks.get() if changed else mod


def is_taken(function: relax.Function) -> bool:
    """Whether it is our composite, or a partitioner or TVM's fusion has decided how it runs."""
    keys = ("Codegen", "Composite", "Primitive")
    return any(key in function.attrs for key in keys) or is_composite(function)


def open_functions(mod: tvm.IRModule) -> dict[relax.GlobalVar, relax.Function]:
    """Those that are not taken."""
    functions = mod.functions_items()
    return {var: f for var, f in functions if isinstance(f, relax.Function) and not is_taken(f)}


def users_in(function: relax.Function) -> dict[relax.Var, list[relax.Var]]:
    """`Graph.users` over all its blocks. The function's result counts as one more user."""
    result = relax.VarBinding(relax.Var("result"), function.body.body)
    return Graph([*bindings_of(function), result]).users


def with_blocks(
    function: relax.Function, blocks: Iterable[relax.BindingBlock], *extra: relax.Var
) -> relax.Function:
    """The function with other bindings and `extra` parameters. No type is inferred again."""
    body = typed_as(function.body, relax.SeqExpr(list(blocks), function.body.body))
    parameters = [*function.params, *extra]
    return relax.Function(parameters, body, function.ret_ty, function.is_pure, function.attrs)


def called_in(mod: tvm.IRModule) -> set[relax.GlobalVar]:
    functions = (f for f in mod.functions.values() if isinstance(f, relax.Function))
    return {name for f in functions for name in relax.analysis.all_global_vars(f)}


def without_uncalled(mod: tvm.IRModule, kernels: set[relax.GlobalVar]) -> tvm.IRModule:
    """Drops those of `kernels` that are private and no longer called. TVM would compile them."""
    for name in kernels and kernels - called_in(mod):
        if "global_symbol" not in mod[name].attrs:
            del mod[name]
    return mod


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
                return typed_as(expr, relax.If(expr.cond, yes, no))
        elif isinstance(expr, relax.SeqExpr):
            scope = Scope(expr, self._blocks)
            visited = [self._visit_block(scope, block) for block in expr.blocks]
            if scope.replaced:
                return typed_as(expr, relax.SeqExpr(_without_orphans(scope, visited), expr.body))
        return expr

    def _visit_block(self, scope: Scope, block: relax.BindingBlock) -> list[relax.Binding]:
        scope.start, result = scope.here, []
        for binding in block.bindings:
            replacement = []
            if isinstance(binding, relax.VarBinding):
                is_dataflow = isinstance(block, relax.DataflowBlock)
                replacement = self._replacement(scope, binding, is_dataflow)
            if replacement:
                scope.replaced[binding.var] = binding.value
                scope.values[binding.var] = replacement[-1].value
            result += replacement or [binding]
            scope.here += 1
        return result

    def _replacement(
        self, scope: Scope, binding: relax.VarBinding, dataflow: bool
    ) -> list[relax.Binding]:
        var, value, blocks = binding.var, binding.value, self._blocks
        if isinstance(value, relax.Function | relax.If):
            inner = self.visit(value)
            return [] if inner.same_as(value) else [relax.VarBinding(var, inner)]
        blocks.scope = scope
        for rule in self._rules.get(op_name(value) or "", ()):
            blocks._begin_dataflow_block() if dataflow else blocks._begin_binding_block()
            try:
                result = rule(Rewrite(blocks, self._target, self._function, var), value)
                result = None if result is None else blocks.normalize(result)
            finally:
                emitted = list(blocks._end_block().bindings)
            if result is not None:
                # A later rule would have to look through an alias.
                own = (b.value for b in emitted if result.same_as(b.var) and _is_pure_call(b))
                return [*emitted, relax.VarBinding(var, next(own, result))]
        return []


def _is_pure_call(binding: relax.Binding) -> bool:
    value = binding.value if isinstance(binding, relax.VarBinding) else None
    return isinstance(value, relax.Call) and not may_write(value)


def typed_as(original: relax.Expr, expr: relax.Expr) -> relax.Expr:
    relax.expr._update_type(expr, original.ty)
    return expr


def _without_orphans(scope: Scope, blocks: list[list[relax.Binding]]) -> list[relax.BindingBlock]:
    """Drops what the rules left unread. TVM's own removal of dead code takes quadratic time."""
    original = scope.position
    readers = Counter({var: len(users) for var, users in scope.users.items()})
    for value in scope.replaced.values():
        readers.subtract(relax.analysis.free_vars(value))
    result = []
    for before, bindings in reversed(list(zip(scope.sequence.blocks, blocks, strict=True))):
        kept = []
        for binding in reversed(bindings):
            var, value = binding.var, binding.value
            counted = var in original and var not in scope.replaced
            orphan = not readers[var] and (scope.users.get(var) or var not in original)
            if orphan and isinstance(binding, relax.VarBinding) and not may_write(value):
                readers.subtract(relax.analysis.free_vars(value) if counted else ())
            else:
                readers.update(() if counted else relax.analysis.free_vars(value))
                kept.append(binding)
        if kept:
            result.append(type(before)(kept[::-1]))
    return result[::-1]
