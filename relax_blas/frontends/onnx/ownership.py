"""Keeps the results of a call from aliasing its inputs, its weights or each other.

A result has memory of its own, so that a caller who writes to it changes neither an input nor a
weight. The exception is an input that the caller lets `TensorScatter` update in place.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

import tvm
from tvm import relax

from ...ir.builder import Builder
from ...ir.convolution import CONVOLUTIONS
from ...ir.queries import dtype_of, has_shape, is_empty, op_name, shape_of, values_read
from ...ir.writing import copy_of, same_volume
from ..common.in_place import Update, with_updates
from ..common.writes import WriteLog

# Operators that no simplification turns into a view of an operand.
_NEVER_VIEWS = {
    *(*CONVOLUTIONS, "matmul", "call_tir_inplace", "exp", "sigmoid", "tanh", "nn.relu", "nn.gelu"),
    *("nn.softmax", "nn.log_softmax", "nn.layer_norm", "nn.rms_norm", "nn.batch_norm"),
}


class ResultCopier:
    """Copies each result that may share memory with an input, a weight or another result."""

    def __init__(self, builder: Builder, parameters: Collection[relax.Var]) -> None:
        self._builder, self._parameters = builder, set(parameters)

    def owned(self, results: Sequence[relax.Expr]) -> list[relax.Expr]:
        seen: set[relax.Expr] = set()

        def own(x: relax.Expr) -> relax.Expr:
            if isinstance(x, relax.Tuple):  # A sequence.
                return relax.Tuple([own(field) for field in x.fields])
            if not has_shape(x):
                return x
            if is_empty(shape_of(x)):  # TVM cannot load a library that has an empty constant.
                return self._builder.empty(shape_of(x), dtype_of(x))
            is_shared = x in seen or self._is_constant(x) or self._may_view_parameter(x)
            seen.add(x)
            return copy_of(self._builder, x) if is_shared else x

        return [own(x) for x in results]

    def _definition(self, x: relax.Expr) -> relax.Expr | None:
        return self._builder.blocks.lookup_binding(x) if isinstance(x, relax.Var) else x

    def _is_constant(self, x: relax.Expr) -> bool:
        """Whether `x` depends on no parameter, so that TVM may fold it into a constant."""
        seen, pending = set(), [x]
        while pending:
            if (each := pending.pop()) in self._parameters:
                return False
            if each not in seen and (value := self._definition(each)) is not None:
                # NMS is never folded, and its type overstates its rows, so it must not be copied.
                if op_name(value) == "vision.all_class_non_max_suppression":
                    return False
                seen.add(each)
                pending += values_read(value)
        return True

    def _may_view_parameter(self, result: relax.Expr) -> bool:
        """TVM makes a view of any kernel that simplifies to a reshape, even one such as `x * 1`."""
        x = result
        while x not in self._parameters:
            value = self._definition(x)
            # Each branch of an `If` has made its own copies.
            if value is None or op_name(value) in _NEVER_VIEWS or isinstance(value, relax.If):
                return False
            operands = [
                each
                for each in values_read(value)
                if not (has_shape(each) and is_empty(shape_of(each)))
                and not self._is_constant(each)
            ]
            if len(operands) != 1:
                return False
            (x,) = operands
        return dtype_of(x) == dtype_of(result) and same_volume(x, result)


def with_caches_in_place(
    mod: tvm.IRModule, log: WriteLog, writable: Collection[relax.Var]
) -> tvm.IRModule:
    """Updates in place each `writable` input that one chain of `TensorScatter`s replaces."""
    blocks = mod["main"].body.blocks
    if not log or len(blocks) != 1 or not isinstance(blocks[0], relax.DataflowBlock):
        return mod
    successors = defaultdict(list)
    for binding in blocks[0].bindings:
        if write := log.write_to(binding.var, lambda _: None):
            successors[write.target].append(binding.var)
    updates = []
    for parameter in writable:
        new = parameter
        while len(successors[new]) == 1:
            (new,) = successors[new]
        if not new.same_as(parameter):
            updates.append(Update(parameter, parameter, new))
    result = blocks[0].bindings[-1].value
    results = result.fields if isinstance(result, relax.Tuple) else [result]
    views = [position for position, x in enumerate(results) if x in {u.new for u in updates}]
    return with_updates(mod, log, updates, views) if updates else mod
