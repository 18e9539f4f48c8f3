"""Composites: operations that Relax has no operator for, kept whole from import to kernel.

A composite is a private global function. Its attributes name the operation and hold its
parameters, and its body is plain Relax, so TVM compiles it without us. TVM's own `Composite`
attribute would not do: its partitioners take that to name a backend, and its default pipelines
cannot compile the local functions that usually carry it.
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import tvm
from tvm import relax

from .. import tir
from .builder import Builder
from .queries import COMPOSITE, as_index, bindings_of, dtype_of, op_name, shape_of
from .shapes import Dimension, same_size

_PARAMETERS = "relax_blas.parameters"
_CLASSES: dict[str, type[Composite]] = {}


@dataclass(frozen=True)
class Composite(ABC):
    """The parameters of one operation. A subclass's fields must be JSON values."""

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        _CLASSES[cls.name] = cls

    @abstractmethod
    def body(self, builder: Builder, label: str, *arguments: relax.Expr) -> relax.Expr:
        """Emits it in plain Relax. The names of variables that reports show start with `label`."""

    def stock_body(self, builder: Builder, *arguments: relax.Expr) -> relax.Expr:
        """The function's own body. Only stock TVM compiles that, so it may avoid TVM's faults."""
        return self.body(builder, self.name, *arguments)

    def overwriting(self, argument: int, result: int) -> Composite | None:
        """The form that writes this result over this argument, if it has one."""
        return None

    @staticmethod
    def of(holder: relax.Function | relax.Call) -> Any:
        """The composite that a function is, or that a tagged call calls."""
        parameters = json.loads(str(holder.attrs[_PARAMETERS]))
        return _CLASSES[str(holder.attrs[COMPOSITE])](**parameters)

    def call(
        self, builder: Builder, arguments: Sequence[relax.Expr], *, tagged: bool = False
    ) -> relax.Call:
        """Adds the function to the module, unless an equal one is there.

        A tagged call repeats the function's attributes, so that `op_name` and `of` need no module.
        Only our passes tag calls, because TVMScript prints such a call as invalid Python.
        """
        blocks, parameters = builder.blocks, _parameters_for(arguments)
        blocks.begin_scope(parameters)
        blocks._begin_dataflow_block()
        try:
            result = blocks.emit_output(self.stock_body(builder, *parameters))
        finally:
            block = blocks._end_block()
            blocks.end_scope()
        attributes = {COMPOSITE: self.name, _PARAMETERS: json.dumps(asdict(self))}
        body = blocks.normalize(relax.SeqExpr([block], result))
        function = relax.Function(parameters, body, result.ty).with_attrs(attributes)
        name = blocks.add_func(function, self.name)
        return relax.Call(name, arguments, function.attrs if tagged else None)


def _parameters_for(arguments: Sequence[relax.Expr]) -> list[relax.Var]:
    """Each distinct symbolic size becomes a variable: a parameter's `2 * n` would not define n."""
    known: list[tuple[Dimension, tir.Variable]] = []

    def own(size: Dimension) -> Any:
        if isinstance(size, int):
            return as_index(size)
        if (var := next((var for other, var in known if same_size(size, other)), None)) is None:
            known.append((size, var := tir.symbol(f"n{len(known)}")))
        return var

    return [
        relax.Var(f"x{i}", relax.TensorType([*map(own, shape_of(x))], dtype_of(x), x.ty.vdevice))
        for i, x in enumerate(arguments)
    ]


def is_composite(function: tvm.ir.BaseFunc) -> bool:
    """It no longer is one once a partitioner has given part of its body to a backend."""
    if not isinstance(function, relax.Function) or COMPOSITE not in function.attrs:
        return False
    values = (binding.value for binding in bindings_of(function))
    return not any(
        isinstance(x, relax.Call) and op_name(x) in (None, "call_dps_packed") for x in values
    )
