"""Which calls overwrite which tensors, so that no read is moved across such a write."""

from __future__ import annotations

import tvm
from tvm import relax

from ..ir.queries import is_tagged, op_name, values_read

RESHAPES = ("reshape", "expand_dims", "squeeze", "flatten")
IN_PLACE = ("call_tir_inplace", "call_inplace_packed")
# These may return an argument's memory. TVM lowers a reshape to a view, with no copy.
_MAY_ALIAS = (
    *RESHAPES,
    *("memory.view", "memory.ensure_zero_offset", "to_vdevice", "hint_on_device"),
    *("call_pure_packed", "invoke_pure_closure", "make_closure", "call_builtin_with_ctx"),
    *("invoke_closure", "call_py_func", "builtin.stop_lift_params"),
)
# These, and any `call_tir`, amount to a reshape when the result has the operand's volume.
MAY_ONLY_RESHAPE = ("permute_dims", "broadcast_to", "strided_slice", "split", "take", "call_tir")


def may_write(value: relax.Expr) -> bool:
    """Whether a binding may overwrite some tensor, as far as its own value shows."""
    if not isinstance(value, relax.Call):
        return isinstance(value, relax.If)
    name = op_name(value)
    return (
        name is None or name in IN_PLACE or not (is_tagged(value) or value.op.get_attr("FPurity"))
    )


def has_in_place_calls(mod: tvm.IRModule) -> bool:
    names = set()
    for function in mod.functions.values():
        if isinstance(function, relax.Function):
            relax.analysis.post_order_visit(function, lambda expr: names.add(op_name(expr)))
    return not names.isdisjoint(IN_PLACE)


def _overwritten(call: relax.Call) -> list[relax.Var]:
    operands = call.args[1] if op_name(call) == "call_tir_inplace" else relax.Tuple(call.args[1:])
    if isinstance(operands, relax.Tuple):
        indices = [int(index) for index in call.attrs.inplace_indices if index >= 0]
        operands = relax.Tuple([operands.fields[index] for index in indices])
    return values_read(operands)


class Aliases:
    """Groups the variables of a function that may share memory. Its parameters are distinct."""

    def __init__(self, has_writes: bool = True) -> None:
        """`has_writes` is false if the module has no in-place call, and then nothing is tracked."""
        self.has_writes = has_writes
        self._parent: dict[relax.Expr, relax.Expr] = {}

    def add(self, binding: relax.Binding) -> None:
        if not self.has_writes:
            return
        name = op_name(binding.value)
        if name in IN_PLACE:
            shared = _overwritten(binding.value)
        elif name is None or name in _MAY_ALIAS:
            shared = values_read(binding.value)
        elif name in MAY_ONLY_RESHAPE:
            operand = binding.value.args[name == "call_tir"]
            shared = values_read(operand)[:1]
        else:
            return
        for var in shared:
            self._parent[self.group(var)] = self.group(binding.var)

    def group(self, var: relax.Expr) -> relax.Expr:
        root = var
        while not (parent := self._parent.get(root, root)).same_as(root):
            root = parent
        self._parent[var] = root
        return root

    def overwritten_by(self, value: relax.Expr) -> set[relax.Expr]:
        """The groups that a binding may write to."""
        name = op_name(value)
        if name in IN_PLACE:
            return set(map(self.group, _overwritten(value)))
        # A branch, or another function of the module, may hold such a call.
        calls_function = isinstance(value, relax.Call) and name in (None, "invoke_pure_closure")
        if calls_function or isinstance(value, relax.If):
            return set(map(self.group, values_read(value)))
        return set()
