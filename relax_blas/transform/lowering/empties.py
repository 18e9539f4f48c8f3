"""Drops the operators whose result has no element, which TVM cannot schedule for a GPU."""

import tvm
from tvm import relax

from ...ir.queries import bindings_of, dtype_of, has_shape, is_empty, op_name, shape_of
from ...matching.effects import may_write
from ..rules import Rewrite, Rules, open_functions


def _is_empty(value: relax.Expr) -> bool:
    is_operator = op_name(value) not in (None, "memory.view", "call_dps_packed")
    return is_operator and has_shape(value) and is_empty(shape_of(value)) and not may_write(value)


def _emptied(rewrite: Rewrite, call: relax.Call) -> relax.Expr | None:
    return rewrite.empty(shape_of(call), dtype_of(call)) if _is_empty(call) else None


def without_empty_results(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    if target.kind.name == "llvm":
        return mod
    values = (x.value for each in open_functions(mod).values() for x in bindings_of(each))
    if not (names := {str(op_name(x)) for x in values if _is_empty(x)}):
        return mod
    rules = Rules()
    rules.on(*names)(_emptied)
    return rules.apply(mod, target)
