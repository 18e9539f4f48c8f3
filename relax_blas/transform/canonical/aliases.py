"""Has operators read a tensor itself, and not another name for it.

TVM's importers put tuples, and broadcasts that change nothing, between operators that belong in one
kernel. The rules that follow, and the finders, then see each producer directly.
"""

import tvm
import tvm_ffi
from tvm import relax

from ...ir.queries import bindings_of, op_name
from ...matching.effects import may_write
from ...matching.graph import Graph
from ..rules import Rewrite, Rules, open_functions


def without_aliases(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    readers = set()
    for function in open_functions(mod).values():
        graph = Graph(bindings_of(function))
        aliases = (var for var in graph.values if _aliased(graph, var) is not None)
        for user in (user for var in aliases for user in graph.users[var]):
            readers.add(op_name(graph.values.get(user)))
    rules = Rules()
    rules.on(*filter(None, readers))(_read_directly)
    return rules.apply(mod, target) if any(readers) else mod


def _aliased(graph: Graph, x: relax.Expr) -> relax.Var | None:
    """The variable for which `x` is only another name."""
    value = graph.producer(x) if isinstance(x, relax.Var) else None
    if isinstance(value, relax.TupleGetItem):
        fields = graph.producer(value.tuple_value)
        value = fields.fields[value.index] if isinstance(fields, relax.Tuple) else None
    elif value is not None and op_name(value) == "broadcast_to":
        value = value.args[0]
    is_same = isinstance(value, relax.Var) and tvm_ffi.structural_equal(value.ty, x.ty)
    return value if is_same else None


def _read_directly(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    def direct(x: relax.Expr) -> relax.Expr:
        if isinstance(x, relax.Tuple):
            fields = list(map(direct, x.fields))
            return x if all(map(relax.Expr.same_as, fields, x.fields)) else relax.Tuple(fields)
        source = _aliased(rewrite.graph, x)
        return x if source is None else direct(source)

    args = list(map(direct, call.args))
    if may_write(call) or all(map(relax.Expr.same_as, args, call.args)):
        return None
    return relax.Call(call.op, args, call.attrs, call.ty_args)
