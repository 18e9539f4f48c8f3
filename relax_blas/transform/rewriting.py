"""Applies the planner's choices to a module."""

from __future__ import annotations

from collections.abc import Iterator

import tvm
import tvm_ffi
from tvm import relax

from ..autoload import codegen_name
from ..backends.base import Job
from ..descriptions.signature import Description
from ..ir.queries import is_tagged
from ..matching.effects import Aliases, has_in_place_calls
from ..matching.finders import FINDERS
from ..matching.functions import byoc_function
from ..matching.graph import Graph, upper_bounds
from ..tuning.plans import Launch
from .codegen import with_job
from .inlining import inlined, without_unused_composites
from .offers import precision_of
from .planning import Planner
from .report import Report
from .reporting import Reporter
from .rules import is_taken


class Rewriter:
    def __init__(self, planner: Planner) -> None:
        self._planner, self._reporter = planner, Reporter()
        # Identical layers share one function.
        self._functions: dict[tuple[str, Job, int], relax.GlobalVar] = {}
        # What the functions of backends that read packed weights compute, by their names.
        self.packable: dict[str, Description] = {}

    def rewrite(self, mod: tvm.IRModule) -> tuple[tvm.IRModule, Report]:
        functions = {
            var: function
            for var, function in mod.functions_items()
            if isinstance(function, relax.Function) and not is_taken(function)
        }
        # In dataflow blocks every binding is pure, and one used elsewhere is marked as an output.
        in_dataflow = relax.transform.ConvertToDataflow(min_size=1)(mod)
        self._builder = relax.BlockBuilder(mod)
        self._symbols = _external_symbols(mod)
        writes = has_in_place_calls(mod)
        for var in functions:
            self._caller, self._has_changed = var.name_hint, False
            self._aliases = Aliases(writes)
            self._bounds = upper_bounds(functions[var])
            function = self._visit(in_dataflow[var])
            if self._has_changed:
                self._builder.update_func(var, self._builder.normalize(function))
        return without_unused_composites(self._builder.get()), self._reporter.report

    def _visit(self, expr: relax.Expr) -> relax.Expr:
        if isinstance(expr, relax.Function) and not is_taken(expr):
            body = self._visit(expr.body)
            return relax.Function(expr.params, body, expr.ret_ty, expr.is_pure, expr.attrs)
        if isinstance(expr, relax.If):
            return relax.If(
                expr.cond, self._visit(expr.true_branch), self._visit(expr.false_branch)
            )
        if isinstance(expr, relax.SeqExpr):
            sequence = relax.SeqExpr([self._visit_block(block) for block in expr.blocks], expr.body)
            relax.expr._update_type(sequence, expr.ty)
            return sequence
        return expr

    def _visit_block(self, block: relax.BindingBlock) -> relax.BindingBlock:
        bindings = [
            relax.VarBinding(binding.var, self._visit(binding.value))
            if isinstance(binding.value, relax.Function | relax.If)
            else binding
            for binding in block.bindings
        ]
        for binding in bindings:
            self._aliases.add(binding)
        if not isinstance(block, relax.DataflowBlock):
            return relax.BindingBlock(bindings)
        return relax.DataflowBlock(list(self._offload(bindings)))

    def _offload(self, bindings: list[relax.Binding]) -> Iterator[relax.Binding]:
        graph = Graph(bindings, self._aliases, self._bounds)
        decisions = list(self._planner.plan(graph))
        if declined := {x for x, v in graph.values.items() if is_tagged(v)} - graph.claimed:
            yield from self._offload(list(self._inline(bindings, declined)))
            return
        self._has_changed |= bool(graph.claimed)
        self._reporter.add(self._caller, graph, decisions)
        replacements: dict[relax.Var, list[relax.Binding]] = {}
        absorbed: set[relax.Var] = set()
        for launch in (decision for decision in decisions if isinstance(decision, Launch)):
            match = launch.match
            replacements.update({var: [] for var in match.computed})
            absorbed.update(match.bindings)
            call = relax.Call(self._function(graph, launch), match.inputs)
            if len(match.outputs) == 1:
                replacements[match.place] = [_bind(match.outputs[0], call)]
            else:
                types = relax.TupleType([var.ty for var in match.outputs])
                results = relax.DataflowVar("results", types)
                replacements[match.place] = [_bind(results, call)] + [
                    relax.VarBinding(var, relax.TupleGetItem(results, index))
                    for index, var in enumerate(match.outputs)
                ]
        # Producers go with their last user. TVM's own removal of dead code takes quadratic time.
        for var in sorted(absorbed, key=graph.position.__getitem__, reverse=True):
            if graph.is_internal(var) and all(user in replacements for user in graph.users[var]):
                replacements.setdefault(var, [])
        for binding in bindings:
            yield from replacements.get(binding.var, [binding])

    def _inline(
        self, bindings: list[relax.Binding], composites: set[relax.Var]
    ) -> Iterator[relax.Binding]:
        self._has_changed = True
        for binding in bindings:
            for each in inlined(self._builder, binding) if binding.var in composites else [binding]:
                self._aliases.add(each)
                yield each

    def _function(self, graph: Graph, launch: Launch) -> relax.GlobalVar:
        backend, match = launch.backend.name, launch.match
        job = Job(match.description, self._planner.device, launch.tactics)
        key = backend, job, tvm_ffi.structural_hash(match.outputs[0].ty.vdevice)
        if key not in self._functions:
            label = FINDERS[match.description.kind].label or match.description.kind
            stem = "_".join([backend, label, *dict.fromkeys(match.parts[0].fused)])
            symbol, serial = stem, len(self._functions)
            while symbol in self._symbols:
                symbol, serial = f"{stem}_{serial}", serial + 1
            self._symbols.add(symbol)
            function = byoc_function(graph, match, stem.replace("_", ".", 1))
            attributes = {"Codegen": codegen_name(backend), "global_symbol": symbol}
            precision = precision_of(graph, match, self._planner.precision)
            function = with_job(function.with_attrs(attributes), job, precision)
            self._functions[key] = self._builder.add_func(function, symbol)
            if launch.backend.reads_panels:
                self.packable[symbol] = match.description
        return self._functions[key]


def _bind(var: relax.Var, call: relax.Call) -> relax.VarBinding:
    """Inference may spell a symbolic shape differently, and RunCodegen fails on the mismatch."""
    relax.expr._update_type(call, var.ty)
    return relax.VarBinding(var, call)


def _external_symbols(mod: tvm.IRModule) -> set[str]:
    """The names that a new function must avoid, those of an earlier `Offload` included."""
    symbols = {var.name_hint for var in mod.get_global_vars()}
    for module in mod.attrs.get("external_mods", ()) if mod.attrs else ():
        if module.implements_function("get_symbol"):
            symbols.add(str(module["get_symbol"]()))
    return symbols
