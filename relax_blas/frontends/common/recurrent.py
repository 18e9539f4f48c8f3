"""One direction of a recurrent layer: one GEMM for the inputs of all steps, and then a loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import relax
from tvm.relax import op

from ...ir.builder import Builder
from ...ir.queries import compute_dtype, dtype_of, shape_of
from ...ir.shapes import equals
from .loops import Step, loop, row_of
from .slicing import window

Activation = Callable[[relax.Expr], relax.Expr]


def _linear(builder: Builder, x: relax.Expr, weight: relax.Expr, addend: Any = None) -> relax.Expr:
    x = builder.cast(x, dtype_of(weight))
    return builder.matmul(x, builder.transpose(weight), addend)


def _gates(builder: Builder, x: relax.Expr, order: str) -> dict[str, relax.Expr]:
    """The equal parts of the last axis, under the letters of `order`."""
    size = shape_of(x)[-1] // len(order)
    return {name: window(builder, x, -1, i * size, size, 1) for i, name in enumerate(order)}


# A cell maps a step's projected input and the states to the new states, the first of which is the
# output. Its `weight` has a row for each unit of each gate.
@dataclass(frozen=True)
class Elman:
    weight: relax.Expr
    activation: Activation = op.tanh

    def __call__(self, builder: Builder, x: relax.Expr, h: relax.Expr) -> list[relax.Expr]:
        return [self.activation(_linear(builder, h, self.weight, x))]


@dataclass(frozen=True)
class LSTM:
    weight: relax.Expr
    # Of the input, forget, cell and output gates.
    order: str = "ifco"
    # For the gates, the cell's input and the cell's output.
    activations: Sequence[Activation] = (op.sigmoid, op.tanh, op.tanh)
    # Those of the input, output and forget gates, in one vector.
    peepholes: relax.Expr | None = None
    couples_gates: bool = False
    projection: relax.Expr | None = None

    def __call__(
        self, builder: Builder, x: relax.Expr, h: relax.Expr, c: relax.Expr
    ) -> list[relax.Expr]:
        sums = _gates(builder, _linear(builder, h, self.weight, x), self.order)
        squash, to_cell, from_cell = self.activations
        peepholes = None if self.peepholes is None else builder.upcast(self.peepholes)

        def gate(name: str, c: relax.Expr) -> relax.Expr:
            if peepholes is None:
                return builder.emit(squash(sums[name]))
            peeped = builder.emit(sums[name] + _gates(builder, peepholes, "iof")[name] * c)
            return builder.emit(squash(peeped))

        i = gate("i", c)
        f = relax.const(1, dtype_of(c)) - i if self.couples_gates else gate("f", c)
        c = builder.emit(f * c + i * to_cell(sums["c"]))
        h = builder.emit(gate("o", c) * from_cell(c))
        return [h if self.projection is None else _linear(builder, h, self.projection), c]


@dataclass(frozen=True)
class GRU:
    weight: relax.Expr
    bias: relax.Expr | None
    # Of the reset and update gates. The new state's comes last.
    order: str = "rz"
    activations: Sequence[Activation] = (op.sigmoid, op.tanh)
    # If the reset gate scales the state before the product, `weight` has only the two gates' rows.
    new_weight: relax.Expr | None = None

    def __call__(self, builder: Builder, x: relax.Expr, h: relax.Expr) -> list[relax.Expr]:
        squash, to_state = self.activations
        given = _gates(builder, x, self.order + "n")
        product = _linear(builder, h, self.weight, self.bias)
        own = _gates(builder, product, self.order + "n" * (self.new_weight is None))
        r, z = (builder.emit(squash(builder.emit(given[name] + own[name]))) for name in "rz")
        h = builder.upcast(h)
        if self.new_weight is None:
            new = builder.emit(given["n"] + r * own["n"])
        else:
            new = _linear(builder, builder.emit(r * h), self.new_weight, given["n"])
        return [(relax.const(1, dtype_of(h)) - z) * to_state(new) + z * h]


def recurrent_layer(
    builder: Builder,
    cell: Callable[..., list[relax.Expr]],
    x: relax.Expr,
    weight: relax.Expr,
    bias: relax.Expr | None,
    initial: Sequence[relax.Expr],
    *,
    is_reversed: bool,
    time_axis: int = 0,
    lengths: relax.Expr | None = None,
) -> tuple[relax.Expr, list[relax.Expr]]:
    """The outputs [steps, batch, size] and the last states. `weight` and `bias` apply to `x`.

    Past its entry in `lengths`, a sequence keeps its states and outputs zeros.
    """
    dtype, count = dtype_of(x), shape_of(x)[time_axis]
    if equals(count, 0):
        return builder.empty([0, *shape_of(initial[0])], dtype), list(initial)
    projected = _linear(builder, x, weight, bias)
    # The output is a matmul's operand, and so is rounded. An LSTM's cell state need not be.
    dtypes = [dtype, compute_dtype(dtype)]

    def body(index: Any, states: Sequence[relax.Expr]) -> Step:
        time = count - 1 - index if is_reversed else index
        results = cell(builder, row_of(builder, projected, time_axis, time), *states)
        new = list(map(builder.cast, map(builder.emit, results), dtypes))
        output = new[0]
        if lengths is not None:
            column = builder.reshape(lengths, [*shape_of(lengths), 1])
            is_active = builder.emit(builder.tensor(time, dtype_of(lengths)) < column)
            output = builder.emit(op.where(is_active, output, relax.const(0, dtype)))
            pairs = zip(new, states, strict=True)
            new = [builder.emit(op.where(is_active, *pair)) for pair in pairs]
        return Step(new, [output], [0] if is_reversed else [])

    last, (outputs,) = loop(builder, count, list(map(builder.cast, initial, dtypes)), body)
    return outputs, [builder.cast(state, dtype) for state in last]
