"""Drops a sort of rows by expert, and the step that undoes it, if nothing else can tell the order.

The sort's permutation becomes the identity, so what is gathered by it needs no copy.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import islice

import tvm
from tvm import relax

from ...descriptions.sizes import ONE
from ...ir.builder import Builder
from ...ir.gathering import is_index_check
from ...ir.queries import dtype_of, is_integer, is_tensor, op_name, shape_of, values_read
from ...ir.shapes import same_size
from ...matching.effects import RESHAPES, Aliases
from ...matching.graph import Graph
from ...matching.integers import is_within, range_of
from ...ops.experts import histogram, of_routes, routes_from_ends
from ..rules import Rewrite, Rules, open_functions
from .rows import RowGather, emit_arange, is_arange, keeps_rows, row_gather, row_scatter

Replacements = dict[relax.Var, Callable[[Builder], relax.Expr]]
# A cast to one of these keeps every route and every count.
_WIDE = ("int32", "int64", "float32", "float64")


def without_sorts(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    replacements: Replacements = {}
    operators: set[str] = set()
    for function in open_functions(mod).values():
        bindings = [binding for block in function.body.blocks for binding in block.bindings]
        if not any(op_name(binding.value) in ("argsort", "topk") for binding in bindings):
            continue
        aliases = Aliases()
        for binding in bindings:
            aliases.add(binding)
        for block in function.body.blocks:
            graph = Graph(list(block.bindings), aliases)
            for order in graph.values:
                if order not in replacements and (keys := _sort_keys(graph, order)) is not None:
                    planned = _SortedRegion(mod, graph, keys, order).replacements()
                    operators |= {op_name(graph.values[var]) or "" for var in planned}
                    replacements |= planned

    def replace(rewrite: Rewrite, _value: relax.Expr) -> relax.Expr | None:
        return replacements[rewrite.var](rewrite) if rewrite.var in replacements else None

    rules = Rules()
    rules.on(*operators)(replace)
    return rules.apply(mod, target) if replacements else mod


def _sort_keys(graph: Graph, order: relax.Var) -> relax.Expr | None:
    """The vector of integers that `order` sorts in ascending order. ONNX sorts with `topk`."""
    value = graph.values.get(order)
    if isinstance(value, relax.TupleGetItem):
        has_only_indices = value.index == 1 and graph.sole_user(value.tuple_value) is not None
        sort = graph.call(value.tuple_value, "topk") if has_only_indices else None
    else:
        sort = graph.call(order, "argsort") if isinstance(value, relax.Call) else None
    if sort is None or not is_integer(dtype_of(keys := sort.args[0])):
        return None
    if sort.attrs.largest if op_name(sort) == "topk" else sort.attrs.descending:
        return None
    shape = graph.shape(keys)
    return keys if shape and len(shape) == 1 and graph.shape(order) == shape else None


def _uncast(graph: Graph, x: relax.Expr) -> relax.Expr:
    cast = graph.call(x, "astype")
    return _uncast(graph, cast.args[0]) if cast is not None and dtype_of(x) in _WIDE else x


def _identity(builder: Builder, like: relax.Expr) -> relax.Expr:
    return builder.cast(emit_arange(builder, shape_of(like)[0]), dtype_of(like))


def _repeated(builder: Builder, x: relax.Expr, count: int, like: relax.Expr) -> relax.Expr:
    return builder.reshape(builder.emit(relax.op.repeat(x, count, 0)), shape_of(like))


class _SortedRegion:
    """The tensors whose rows are in the order of one sort."""

    def __init__(self, mod: tvm.IRModule, graph: Graph, keys: relax.Expr, order: relax.Var) -> None:
        self._mod, self._graph, self._keys, self._order = mod, graph, keys, order
        self._planned: Replacements = {order: partial(_identity, like=order)}
        self._sorted: set[relax.Expr] = set()
        # Among those: the permutation in any shape, the sorted keys, and what a matmul has led to.
        self._orders: set[relax.Expr] = {order}
        self._sorted_keys: set[relax.Expr] = set()
        self._computed: set[relax.Expr] = set()
        # The permutations that undo the sort, and the position of the last binding to visit.
        self._inverses: set[relax.Expr] = set()
        self._end = 0

    def replacements(self) -> Replacements:
        """Empty if anything else can tell the order."""
        graph, start = self._graph, self._graph.position[self._order]
        self._follow(self._order, self._sorted)
        for var in islice(graph.position, start + 1, None):
            if graph.position[var] > self._end:
                break
            if not self._visit(var):
                return {}
        is_closed = all(map(graph.is_internal, self._sorted | self._inverses))
        is_safe = is_closed and not graph.is_overwritten(self._keys, start, self._end)
        return self._planned if is_safe and self._computed else {}

    def _follow(self, var: relax.Var, tensors: set[relax.Expr]) -> None:
        tensors.add(var)
        self._end = max([self._end, *map(self._graph.position.__getitem__, self._graph.users[var])])

    def _visit(self, var: relax.Var) -> bool:
        graph = self._graph
        if (value := graph.values.get(var)) is None:  # A `MatchCast`.
            return all(var not in set(graph.users[x]) for x in self._sorted | self._inverses)
        read, name = set(values_read(value)), op_name(value)
        if read.isdisjoint(self._sorted) and read.isdisjoint(self._inverses):
            if name == "take" and self._is_grouped(value):
                self._planned[var] = lambda _: of_routes(value.args[0], self._keys)
                self._follow(var, self._sorted)
            return True
        if gathered := row_gather(self._mod, value):
            if gathered.ids in self._inverses:
                return self._restores(var, gathered.source)
            if (
                gathered.ids in self._sorted
                and gathered.source not in self._sorted | self._inverses
            ):
                return self._gathers(var, gathered)
        if not read.isdisjoint(self._inverses):
            return False
        if is_index_check(value) and read <= self._orders:  # Any permutation passes or fails alike.
            self._orders.add(var)
            self._follow(var, self._sorted)
            return True
        if (scattered := row_scatter(self._mod, graph, value)) and scattered.ids in self._orders:
            if scattered.is_in_place:  # It must stay, and is right with the identity too.
                return scattered.values in self._sorted
            if is_arange(self._mod, graph, scattered.values):
                return self._inverts(var)
            return self._restores(var, scattered.values)
        inverse = graph.sole_user(var) if name == "topk" else var
        if inverse is not None and _sort_keys(graph, inverse) in self._orders:
            return self._inverts(inverse)
        return self._counts(value) or self._steps(var, value, read)

    def _gathers(self, var: relax.Var, gathered: RowGather) -> bool:
        """`x[order]` becomes `x`, and `x[order // k]` repeats each row of `x`."""
        graph, (x, ids) = self._graph, gathered[:2]
        self._follow(var, self._sorted)
        if ids in self._orders and graph.shape(x) == graph.shape(self._order):
            if is_arange(self._mod, graph, x):  # The ONNX importer checks a scatter's indices so.
                self._orders.add(var)
        count, quotient = 1, graph.call(ids, "floor_divide", "divide")
        if quotient is not None and (divisor := graph.uniform(quotient.args[1])):
            ids, count = quotient.args[0], int(divisor[0])
        if ids not in self._orders or gathered.ids.ty.ndim != 1:
            return True
        if not same_size(shape_of(x)[0] * count, shape_of(var)[0]):
            return True
        if _uncast(graph, x).same_as(_uncast(graph, self._keys)):
            self._sorted_keys.add(var)
        if count > 1:
            self._planned[var] = partial(_repeated, x=x, count=count, like=var)
        elif not graph.is_overwritten(x, graph.position[var], len(graph.position)):
            self._planned[var] = lambda _: x
        return True

    def _restores(self, var: relax.Var, rows: relax.Expr) -> bool:
        """Only a computed tensor may stand in for a result: any other could be an input."""
        self._planned[var] = lambda _: rows
        return rows in self._computed and self._graph.shape(rows) == self._graph.shape(var)

    def _inverts(self, var: relax.Var) -> bool:
        self._planned[var] = partial(_identity, like=var)
        self._follow(var, self._inverses)
        return True

    def _counts(self, value: relax.Expr) -> bool:
        """Whether it adds integers into bins, which gives the same sums in any order."""
        if op_name(value) != "scatter_elements" or value.attrs.reduction != "add":
            return False
        bins, ids, amounts = value.args
        is_paired = amounts in self._sorted or bool(self._graph.uniform(amounts))
        is_exact = bins.ty.ndim == 1 and is_integer(dtype_of(bins))
        return is_exact and is_paired and ids in self._sorted and bins not in self._sorted

    def _steps(self, var: relax.Var, value: relax.Expr, read: set[relax.Var]) -> bool:
        """Whether it treats all rows alike. Its other operands must then be the same for each."""
        graph, name = self._graph, op_name(value)
        if not keeps_rows(graph, var, self._sorted):
            return False
        operands = getattr(value, "args", ())
        if name == "matmul" and var.ty.ndim == 2:
            operands = operands[:1]
        for x in (x for x in operands if is_tensor(x) and x not in self._sorted):
            shape = graph.shape(x)
            is_shared = shape is not None and (len(shape) < var.ty.ndim or shape[0] == ONE)
            if not is_shared and not graph.uniform(x):
                return False
        self._follow(var, self._sorted)
        keeps_values = name in (*RESHAPES, "broadcast_to")
        keeps_values |= name == "astype" and dtype_of(var) in ("int32", "int64")
        if keeps_values and read <= self._orders:
            self._orders.add(var)
        if name == "matmul" or not read.isdisjoint(self._computed):
            self._computed.add(var)
        return True

    def _is_grouped(self, take: relax.Call) -> bool:
        """Whether it takes an expert for each row of groups that end where the sorted keys do."""
        graph, gathered = self._graph, row_gather(self._mod, take)
        if not gathered or not isinstance(experts := shape_of(gathered.source)[0], int):
            return False
        hole = relax.Var("ends", relax.TensorType([experts], "int32"))
        reshape = graph.call(gathered.ids, "reshape") if gathered.ids.ty.ndim == 1 else None
        ids = gathered.ids if reshape is None else reshape.args[0]
        ends = graph.unify(ids, routes_from_ends(hole, shape_of(self._keys)[0]), hole)
        total = graph.call(_uncast(graph, ends[0]), "cumsum") if ends else None
        if total is None or total.attrs.exclusive or dtype_of(total) not in _WIDE:
            return False
        counted = self._counted(_uncast(graph, total.args[0]), experts)
        sources = {_uncast(graph, self._keys), *self._sorted_keys}
        return counted is not None and _uncast(graph, counted) in sources

    def _counted(self, counts: relax.Expr, experts: int) -> relax.Expr | None:
        """The vector in which `counts[e]` elements equal e."""
        graph, scatter = self._graph, self._graph.call(counts, "scatter_elements")
        if scatter is None or scatter.attrs.reduction != "add" or shape_of(counts) != [experts]:
            return None
        start, step = (graph.uniform(scatter.args[i]) for i in (0, 2))
        if start and step and (start[0], step[0]) == (0, 1):
            return scatter.args[1]
        # Either range gives each expert a bin. The second also counts a route just beyond them.
        is_bounded = is_within(range_of(graph, self._keys), (0, experts - 1))
        for top in (experts - 1, experts)[: 1 + is_bounded]:
            for dtype in _WIDE[1:]:
                hole = relax.Var("routes", relax.TensorType(ndim=1, dtype=dtype))
                if found := graph.unify(counts, histogram(hole, experts, 0, top), hole):
                    return found[0]
        return None
