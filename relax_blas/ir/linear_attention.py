"""Linear attention: the recurrence of Gated DeltaNet, Kimi Delta Attention and the Mambas.

Each head has a state S of [key_dim, value_dim] in float32. For each token in turn:

    S = exp(log_decay) * S
    S += outer(key, beta * (value - key @ S))    # Without the delta rule: beta * value.
    output = scale * query @ S
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

from tvm import relax
from tvm.relax import op

from .. import tir
from ..frontends.errors import ModelError
from .builder import Builder
from .composites import Composite
from .queries import as_index, compute_dtype, dtype_of, is_float, shape_of
from .sequences import Sequences, Spread
from .shapes import differ, is_static

_NORM_EPSILON = 1e-6


class Operands(NamedTuple):
    """Tensors, or a kernel's buffers. Those that are absent are None."""

    # [batch, length, key_heads, key_dim]. Each key head serves consecutive heads.
    query: Any
    key: Any
    # [batch, length, heads, value_dim]
    value: Any
    # [batch, length, heads], and optionally key_dim.
    log_decay: Any
    # [batch, length, heads]
    beta: Any
    # [heads, key_dim]: a factor of `log_decay` for each channel.
    rates: Any = None
    # [batch, heads, key_dim, value_dim]. Absent, it is zeros.
    state: Any = None
    # Those of `Sequences`. With them, the rows of `state` are updated in place.
    starts: Any = None
    rows: Any = None
    positions: Any = None

    @property
    def present(self) -> dict[str, Any]:
        return {name: x for name, x in self._asdict().items() if x is not None}

    @property
    def sequences(self) -> Sequences:
        return Sequences(self.value, self.state, self.starts, self.rows, self.positions)


@dataclass(frozen=True)
class LinearAttention(Composite):
    """It gives the output, in the values' dtype, and the last state."""

    name: ClassVar[str] = "linear_attention"
    # The names of its arguments, among those of `Operands`.
    arguments: Sequence[str]
    scale: float
    delta: bool
    # Whether queries and keys are first divided by their lengths.
    normalizes: bool = False
    # Whether a state is stored as [value_dim, key_dim].
    transposed: bool = False
    # Whether the last state overwrites the first.
    in_place: bool = False

    def operands(self, arguments: Sequence[Any]) -> Operands:
        return Operands(**dict(zip(self.arguments, arguments, strict=False)))

    def overwriting(self, argument: int, result: int) -> LinearAttention | None:
        is_state = (self.arguments[argument], result) == ("state", 1)
        return replace(self, in_place=True) if is_state else None

    def body(self, builder: Builder, label: str, *arguments: relax.Expr) -> relax.Expr:
        return self.sequential(builder, arguments, tir.independent, is_scheduled=False)

    def sequential(
        self,
        builder: Builder,
        arguments: Sequence[relax.Expr],
        spread: Spread,
        columns: int = 1,
        is_scheduled: bool = True,
    ) -> relax.Expr:
        """For any target. A thread keeps some `columns` of a head's state, through all tokens."""
        x = self.operands(arguments)
        dtype, factors = dtype_of(x.value), {"query": self.scale, "key": 1}
        scaled = {name: self._scaled(builder, getattr(x, name), n) for name, n in factors.items()}
        x = x._replace(**scaled, value=builder.upcast(x.value))

        def kernel(x: Operands, output: Any, final: Any) -> None:
            shape = [x.sequences.total, int(output.shape[2]), int(output.shape[3]) // columns]
            walk = partial(self._walk, x, output, final, columns)
            spread(math.prod(shape), lambda i: walk(*tir.unflatten(i, shape)))

        # The composite's own kernel is still in the module when the scheduled one is added.
        name = "scan" if is_scheduled else "body"
        results = builder.blocks.emit(self.launch(builder, name, kernel, x, [], is_scheduled))
        output, state = (builder.blocks.emit(results[i]) for i in range(2))
        return relax.Tuple([builder.cast(output, dtype), state])

    def launch(
        self,
        builder: Builder,
        name: str,
        kernel: Callable[..., None],
        x: Operands,
        extra: Sequence[relax.Expr] = (),
        is_scheduled: bool = True,
    ) -> relax.Call:
        """Calls `kernel(operands, *extra, output, last state)`."""
        (batch, _, heads, value_dim), count = shape_of(x.value), len(self.arguments)
        matrix = [shape_of(x.key)[3], value_dim][:: -1 if self.transposed else 1]
        state = relax.TensorType([*map(as_index, [batch, heads, *matrix])], dtype_of(x.beta))

        def body(buffers: list[Any]) -> None:
            own = self.operands(buffers[:count])
            kernel(own, *buffers[count:], *[own.state] * self.in_place)

        results = [x.value.ty, self.arguments.index("state") if self.in_place else state]
        inputs, label = [*x.present.values(), *extra], f"{self.name}_{name}"
        return tir.call_opaque(builder.blocks, label, body, inputs, results, is_scheduled)

    def _scaled(self, builder: Builder, x: relax.Expr, scale: float) -> relax.Expr:
        x = builder.upcast(x)
        if self.normalizes:
            squares = op.sum(x * x, -1, keepdims=True) + relax.const(_NORM_EPSILON, dtype_of(x))
            x = builder.emit(x * op.rsqrt(squares))
        return builder.scale(x, scale)

    def _walk(
        self, x: Operands, output: Any, final: Any, width: int, sequence: Any, head: Any, tile: Any
    ) -> None:
        (key_heads, key_dim), heads = map(int, x.key.shape[2:]), int(x.value.shape[2])
        span, dtype = x.sequences.span(sequence), output.dtype
        zero, by_channel = tir.const(0, dtype), x.rates is not None or len(x.log_decay.shape) == 4
        state = tir.private([key_dim, width], dtype)
        decays = tir.private([key_dim if by_channel else 1], dtype)
        update, result = (tir.private([width], dtype) for _ in range(2))

        @contextmanager
        def elements() -> Iterator[tuple[Any, Any]]:
            with tir.serial(key_dim) as channel, tir.serial(width) as column:
                yield channel, column

        def stored(channel: Any, column: Any) -> list[Any]:
            return [span.row, head, *[channel, tile * width + column][:: 1 - 2 * self.transposed]]

        with elements() as at:
            kept = zero if x.state is None else x.state[stored(*at)]
            state[at] = tir.if_then_else(tir.equal(span.position, 0), zero, kept)
        with tir.serial(span.length) as step:
            token = [sequence, step] if x.starts is None else [0, span.first + step]
            own, shared = [*token, head], [*token, head // (heads // key_heads)]
            with tir.serial(decays.shape[0]) as channel:
                exponent = x.log_decay[[*own, channel][: len(x.log_decay.shape)]]
                exponent = exponent if x.rates is None else exponent * x.rates[head, channel]
                decays[channel] = tir.intrinsic("exp", exponent)
            with tir.serial(width) as column:
                update[column], result[column] = x.value[[*own, tile * width + column]], zero
            if self.delta:
                with elements() as (channel, column):
                    weight = x.key[[*shared, channel]] * decays[channel * by_channel]
                    update[column] -= weight * state[channel, column]
            with tir.serial(width) as column:
                update[column] *= x.beta[own]
            with elements() as (channel, column):
                decayed = state[channel, column] * decays[channel * by_channel]
                state[channel, column] = decayed + x.key[[*shared, channel]] * update[column]
                result[column] += x.query[[*shared, channel]] * state[channel, column]
            with tir.serial(width) as column:
                output[[*own, tile * width + column]] = result[column]
        with elements() as at:
            final[stored(*at)] = state[at]


def linear_attention(builder: Builder, x: Operands, **options: Any) -> list[relax.Expr]:
    """The output and the last state. The `options` are fields of `LinearAttention`."""
    dtype, is_packed = dtype_of(x.value), x.starts is not None
    _check(x, bool(options.get("transposed")))
    if is_packed and dtype_of(x.state) != compute_dtype(dtype):
        raise ModelError(f"states that are updated in place must be {compute_dtype(dtype)}")
    dtypes = dict.fromkeys(("log_decay", "beta", "rates", "state"), compute_dtype(dtype))
    dtypes |= dict.fromkeys(("query", "key", "value"), dtype)
    given = {name: builder.cast(y, dtypes.get(name, "int32")) for name, y in x.present.items()}
    composite = LinearAttention(list(given), in_place=is_packed, **options)
    results = builder.blocks.emit(composite.call(builder, list(given.values())))
    return [builder.blocks.emit(results[i]) for i in range(2)]


def _check(x: Operands, is_transposed: bool) -> None:
    if not is_float(dtype_of(x.value)) or x.key.ty.ndim != 4 or x.value.ty.ndim != 4:
        raise ModelError("its keys and values must be floats of rank 4")
    (*tokens, heads, value_dim), (key_heads, key_dim) = shape_of(x.value), shape_of(x.key)[2:]
    if not is_static([key_heads, key_dim, heads, value_dim]) or heads % key_heads:
        raise ModelError("its heads must be static, and a multiple of the keys' heads")
    matrix = [value_dim, key_dim] if is_transposed else [key_dim, value_dim]
    rows = tokens[0] if x.starts is None else shape_of(x.state)[0]
    wanted = {
        **dict.fromkeys(("query", "key"), (*tokens, key_heads, key_dim)),
        "log_decay": (*tokens, heads, *[key_dim] * (x.log_decay.ty.ndim == 4)),
        "beta": (*tokens, heads),
        "rates": (heads, key_dim),
        "state": (rows, heads, *matrix),
    }
    for name, given in x.present.items():
        own = shape_of(given)
        shape = list(wanted.get(name, own))
        if len(own) != len(shape) or any(map(differ, own, shape)):
            raise ModelError(f"its {name} has the shape {own}, but must have {shape}")
