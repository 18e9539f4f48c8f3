"""Finds the quantized weights of a function's matmuls, and what must be prepared for each."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial

import tvm
from tvm import relax

from ...descriptions.dtypes import CODES, FLOAT, HALF
from ...ir.builder import Builder
from ...ir.queries import bindings_of, dtype_of, is_constant, is_integer, op_name
from ...matching.functions import extract
from ...matching.gemm.weights import read_weight
from ...matching.graph import Graph
from ...matching.integers import is_within, limits_of, range_of, table_of
from ...matching.producers import Term, trace
from .layouts import SourceLayout, is_laid_out
from .preparations import Evaluator, Preparation

Conversion = Callable[[Builder, relax.Expr], relax.Expr]
# For each binding, what to put in place of some of its arguments.
Replacements = dict[relax.Var, dict[relax.Expr, Callable[[Builder], relax.Expr]]]
_LONGEST_PREPARATION = 64


def behind_view(builder: Builder, x: relax.Expr) -> relax.Expr:
    """The same tensor, through which neither the matcher nor TVM's constant folding looks."""
    return builder.emit(relax.op.memory.view(x, x.ty.shape))


class RepackingPlan:
    """With an `evaluator`, what is prepared becomes a constant.

    With `is_inline` the function itself repacks, on each call.
    """

    def __init__(
        self,
        mod: tvm.IRModule,
        function: relax.Function,
        weights: Collection[relax.Var],
        evaluator: Evaluator | None = None,
        is_inline: bool = False,
    ) -> None:
        self._is_inline = is_inline
        self._mod, self._weights, self._evaluator = mod, set(weights), evaluator
        self._graph = graph = Graph(bindings_of(function))
        self.replacements: Replacements = {}
        self.preparations: dict[object, Preparation] = {}
        self.constant_codes: set[relax.Expr] = set()
        self._results: dict[object, relax.Expr] = {}
        for var in graph.calls_of("matmul"):
            lhs, rhs = graph.values[var].args
            if len(graph.shape(rhs) or ()) > 1 and rhs in graph.values:
                self._plan(lhs, rhs)

    def _plan(self, lhs: relax.Expr, rhs: relax.Expr) -> None:
        graph = self._graph
        loose = read_weight(graph, rhs, packed=False)
        a = trace(graph, lhs) if loose and loose.dtype in CODES else None
        if not loose or not a or a[0].dtype not in FLOAT:
            return
        term = read_weight(graph, rhs)
        # The CPU reads bytes in either order, more quickly than a call could repack them. Only the
        # GPU's kernels need half precision.
        is_stored = term and (self._is_inline or term.source not in graph.values)
        is_read = term and term.dtype == loose.dtype and is_stored
        if term and is_read and is_laid_out(term, self._is_inline and a[0].dtype not in HALF):
            self.constant_codes |= {term.source} if is_constant(term.source) else set()
        elif layout := SourceLayout.of(loose, graph):
            codes = self._prepare(loose, loose.source, layout, layout.pack, layout.unpack)
            self.constant_codes |= {codes} if codes is not None and is_constant(codes) else set()
        else:
            return
        for source in (each.source for each in loose.parameters if each.source in graph.values):
            stored = dtype = dtype_of(source)
            if is_integer(dtype) and is_within(range_of(graph, source), limits_of("int8")):
                stored = "int8"
            if (self._weights and not self._is_inline) or stored != dtype:
                there, back = (partial(Builder.cast, dtype=each) for each in (stored, dtype))
                self._prepare(loose, source, None, there, back)

    def _prepare(
        self, term: Term, source: relax.Expr, form: object, there: Conversion, back: Conversion
    ) -> relax.Expr | None:
        values = self._graph.values
        readers = [x for x in term.bindings if source in set(getattr(values[x], "args", ()))]
        if not readers or (origins := self._origins(source)) is None:
            return None
        if self._is_inline:
            for reader in readers:
                self.replacements.setdefault(reader, {})[source] = lambda builder: back(
                    builder, behind_view(builder, there(builder, source))
                )
            return None
        if (key := (source, form)) not in self._results:
            module = self._module(source, *origins, there)
            name = next((x.name for x in origins[0] if x in self._weights), "weight")
            result = relax.Var(f"{name}.repacked", module["main"].ret_ty)
            preparation = Preparation(result, tuple(origins[0]), module)
            if self._evaluator:
                result = relax.const(self._evaluator(preparation))
            self.preparations[key], self._results[key] = preparation, result
        stored = self._results[key]
        for reader in readers:
            self.replacements.setdefault(reader, {})[source] = lambda builder: back(builder, stored)
        return stored

    def _origins(self, source: relax.Expr) -> tuple[list[relax.Expr], set[relax.Var]] | None:
        """The weights and constants from which alone it is computed, and the bindings between."""
        graph, leaves, bindings, pending = self._graph, [], set[relax.Var](), [source]
        while pending and len(bindings) < _LONGEST_PREPARATION:
            x = pending.pop()
            if isinstance(x, relax.Tuple):
                pending.extend(x.fields)
            elif x in self._weights or (is_constant(x) and not table_of(graph, x)):
                leaves.append(x)
            elif x in graph.values and x not in bindings:
                bindings.add(x)
                value = graph.values[x]
                if relax.analysis.free_symbolic_vars(value) or not _is_plain(value):
                    return None
                pending.extend([value.tuple_value] if op_name(value) is None else value.args)
            elif isinstance(x, relax.Var) and x not in bindings:
                return None
        # Where there are weights, constants are left to `repack_constants`.
        is_ours = bool(leaves) and (bool(self._evaluator) or not self._weights.isdisjoint(leaves))
        return (list(dict.fromkeys(leaves)), bindings) if is_ours and not pending else None

    def _module(
        self,
        source: relax.Expr,
        leaves: list[relax.Expr],
        bindings: set[relax.Var],
        there: Conversion,
    ) -> tvm.IRModule:
        values = [self._graph.values[var] for var in bindings]
        kernels = [call.args[0] for call in values if op_name(call) == "call_tir"]
        blocks = relax.BlockBuilder(tvm.IRModule({name: self._mod[name] for name in kernels}))
        computed = extract(self._graph, bindings, leaves, [source])
        with blocks.function("main", list(computed.params)):
            with blocks.dataflow():
                for binding in bindings_of(computed):
                    blocks.emit_normalized(binding)
                result = blocks.emit_output(there(Builder(blocks), computed.body.body))
            blocks.emit_func_output(result)
        return blocks.get()


def _is_plain(value: relax.Expr) -> bool:
    name = op_name(value)
    if name is None:
        return isinstance(value, relax.TupleGetItem)
    return name == "call_tir" or not name.startswith(("call_", "builtin", "invoke", "make"))
