"""Turns a run of bindings into the stages of fusions, and says which bindings must stay."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tvm import relax

from ..descriptions.dtypes import itemsize
from ..fusion.frames import Fusion, Tensor
from ..fusion.grouping import Group, Machine, grouped
from ..fusion.indices import Node, as_dimension
from ..fusion.reading import is_storable
from ..fusion.rewriting import cast, constant, load
from ..ir.queries import (
    as_index,
    dtype_of,
    has_shape,
    is_constant,
    is_float,
    is_tensor,
    op_name,
    values_read,
)
from ..matching.effects import MAY_ONLY_RESHAPE, RESHAPES
from .rules import typed_as
from .templates import Template, Templates, is_number, tensor_like

# A constant that takes more nodes to compute from its index is loaded instead.
_MOST_FOR_CONSTANT = 96
# A view is bound this much before its first reader. Bindings are 1 apart.
_JUST_BEFORE = 1e-4


class Staging:
    """Bindings with no write among them. A view of a tensor is that tensor, under another name.

    TVM computes the `folded` ones as it compiles. Among those, index arithmetic is staged as well,
    since it makes a gather such as `roll` a plain strided load.
    """

    def __init__(
        self, run: Sequence[relax.Binding], templates: Templates, folded: set[relax.Var], kind: str
    ) -> None:
        self._run, self._templates, self._folded, self._kind = run, templates, folded, kind
        self._stages: list[Group] = []
        self._staged: set[relax.Var] = set()
        # The memory of each value that is staged or that a stage reads, and the first name of each.
        self._memory: dict[relax.Expr, Tensor] = {}
        self._names: dict[Tensor, relax.Expr] = {}
        # The variables that are bound only if a binding that stays reads them, and to what.
        self._optional: dict[relax.Var, relax.Expr] = {}
        # The folded tensors that are staged, each with the nodes that it takes.
        self._formulas: dict[Tensor, int] = {}
        self._earliest, self.has_changes = -1, False
        for position, binding in enumerate(run):
            if isinstance(binding, relax.MatchCast):  # It may define sizes.
                self._earliest = position
            else:
                self._add(binding.var, binding.value, position)

    def _add(self, var: relax.Var, value: relax.Expr, position: int) -> None:
        fields = self._optional.get(getattr(value, "tuple_value", None))
        placed = getattr(var.ty, "vdevice", None)
        if isinstance(value, relax.Tuple):
            self._optional[var] = value
        elif isinstance(fields, relax.Tuple) and value.tuple_value in self._staged:
            self._view(var, fields[value.index], fields[value.index])
        elif (source := _viewed(var, value)) is not None:
            self._view(var, source, value)
        elif isinstance(value, relax.Call) and (
            not placed or placed.target.kind.name == self._kind
        ):
            if op_name(value) == "concat" and value.args[0] in self._optional:
                value = typed_as(
                    var, relax.op.concat(self._optional[value.args[0]], value.attrs.axis)
                )
            self._add_call(var, value, position)

    def _add_call(self, var: relax.Var, call: relax.Call, position: int) -> None:
        is_folded = var in self._folded
        if is_folded and (not is_tensor(var) or is_float(dtype_of(var))):
            return
        if not (found := self._templates.of(call)):
            return
        template, given = found
        if (
            isinstance(var, relax.DataflowVar)
            and op_name(call) in MAY_ONLY_RESHAPE
            and template.is_view
        ):
            self._view(var, given[0], call)
        elif not is_folded:
            self._stage(var, call, position, template, given)
            self._staged.add(var)
            self.has_changes = True
        elif len(template.stages) == 1 and not template.stages[0].columns:
            read = (
                0 if is_number(x) else self._formulas.get(self._memory_of(x), math.inf)
                for x in given
            )
            if (count := sum(read, len(template.stages[0].nodes))) <= _MOST_FOR_CONSTANT:
                self._formulas[self._memory_of(var)], self._optional[var] = int(count), call
                self._stage(var, call, position, template, given)

    def _memory_of(self, x: relax.Expr) -> Tensor:
        if x not in self._memory:
            self._memory[x] = tensor_like(x)
            self._names[self._memory[x]] = x
        return self._memory[x]

    def _view(self, var: relax.Var, source: relax.Expr, value: relax.Expr) -> None:
        if op_name(value) not in (None, "memory.view") and var not in self._folded:
            # TVM copies a reshape wherever its scheduler has obscured the indices.
            value = typed_as(var, relax.op.memory.view(source, var.ty.shape))
            self.has_changes = True
        self._memory[var], self._optional[var] = self._memory_of(source), value

    def _stage(
        self,
        var: relax.Var,
        call: relax.Call,
        position: int,
        template: Template,
        given: list[relax.Expr],
    ) -> None:
        results = [var]
        if not is_tensor(var):
            results = [type(var)(var.name, x) for x in var.ty.fields]
            self._optional[var] = relax.Tuple(results)
        pairs = zip(template.results + template.arguments, results + given, strict=True)
        own = {theirs: self._memory_of(x) for theirs, x in pairs}

        def bound(x: Node) -> Node:
            if x.op != "load" or x.attribute not in own:  # Folding may give a bound load again.
                return x
            tensor = own[x.attribute]
            if (name := self._names.get(tensor)) is not None and is_number(name):
                value = constant(name.value.numpy().item(), tensor.dtype)
            else:
                value = load(tensor, *x.args)
            return cast(value, x.dtype, "reinterpret")

        for i, stage in enumerate(template.stages, 1):
            (store,) = stage.mapped(None, bound).stores
            tensor = own.setdefault(store.tensor, Tensor(store.tensor.dtype, store.tensor.volume))
            fusion = Fusion(stage.rows, stage.columns, (store._replace(tensor=tensor),))
            at = position + i / (len(template.stages) + 1)
            self._stages.append(
                Group(fusion, at, self._earliest, {call: None}, tensor in self._formulas)
            )

    def plan(
        self, outputs: set[relax.Var], machine: Machine
    ) -> tuple[list[tuple[float, relax.Binding]], list[Group]]:
        """The bindings that stay, with their positions, and the kernels to put among them."""
        # Where each variable is first read by a binding that stays.
        needed: dict[relax.Expr, float] = dict.fromkeys(outputs, len(self._run))
        kept: list[tuple[float, relax.Binding]] = []
        for position, binding in reversed(list(enumerate(self._run))):
            var, at = binding.var, float(position)
            if var in self._optional and var in needed:
                binding, at = relax.VarBinding(var, self._optional[var]), needed[var] - _JUST_BEFORE
            elif var in self._optional or var in self._staged:
                continue
            kept.append((at, binding))
            for read in values_read(binding.value):
                needed[read] = min(at, needed.get(read, at))
        made = {binding.var: at for at, binding in kept}
        names = {x: name for x, name in self._names.items() if x not in self._formulas}
        made_at = {x: made[name] for x, name in names.items() if name in made}
        needed_at = {x: needed[name] for x, name in names.items() if name in needed}
        return kept[::-1], grouped(self._stages, made_at, needed_at, machine)

    def name_of(self, tensor: Tensor) -> relax.Expr:
        """A new variable for a temporary."""
        if tensor not in self._names:
            device = next(iter(self._names.values())).ty.vdevice
            kind = relax.TensorType([as_index(as_dimension(tensor.volume))], tensor.dtype, device)
            self._names[tensor] = relax.Var("partial", kind)
        return self._names[tensor]


def _viewed(var: relax.Var, value: relax.Expr) -> relax.Expr | None:
    """The tensor whose memory `var` shares."""
    name = op_name(value)
    source = value.args[0] if name in (*RESHAPES, "memory.view") else value
    if not all(has_shape(x) and is_storable(dtype_of(x)) for x in (var, source)):
        return None
    if name != "memory.view":
        is_view = name in RESHAPES and isinstance(var, relax.DataflowVar)
        return source if is_view or isinstance(value, relax.Var) else None
    # A view of a constant is there to keep TVM from folding what follows.
    if is_constant(source) or not isinstance(value.args[3], relax.Tuple):
        return None
    own, theirs = tensor_like(var), tensor_like(source)
    is_alike = itemsize(own.dtype) == itemsize(theirs.dtype) and (own.dtype == "bool") == (
        theirs.dtype == "bool"
    )
    return source if is_alike and own.volume == theirs.volume else None
