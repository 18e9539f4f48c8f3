"""Attention written directly as a description, with its tensors and its result in float64."""

import math
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from relax_blas.descriptions.attention import Attention, Bound, Flag, Mask
from relax_blas.descriptions.expressions import load
from relax_blas.descriptions.operands import Operand
from relax_blas.descriptions.signature import Argument, Signature
from relax_blas.descriptions.sizes import Size, Symbol


@dataclass
class Described:
    """Arrays are over (sequence, head, query, key), and broadcast.

    A bound is an offset, or an offset with the positions of queries and of keys.
    """

    sequences: int = 2
    heads: int = 6
    group: int = 3
    queries: int = 70
    keys: int = 133
    head_dim: int = 64
    value_head_dim: int = 0
    dtype: str = "bfloat16"
    scale: float = 0.2
    cap: float | None = None
    first: tuple = ()
    last: tuple = ()
    shown: tuple = ()
    hidden: tuple = ()
    fill: float | None = None
    replaces: bool = False
    biases: tuple = ()
    rounding: str | None = None
    zeroes_empty_rows: bool = False
    zeroes_nan_rows: bool = False
    tf32: bool = False
    # Whether the sequences, the queries and the keys are counted at run time.
    symbolic: bool = False
    seed: int = 0
    inputs: list = field(init=False)

    def __post_init__(self):
        self.value_head_dim = self.value_head_dim or self.head_dim
        random, key_heads = np.random.default_rng(self.seed), self.heads // self.group
        # As projections write them, with keys and values side by side.
        shapes = [
            (self.sequences, self.queries, self.heads, self.head_dim),
            (self.sequences, self.keys, key_heads, self.head_dim + self.value_head_dim),
        ]
        self.inputs = [
            random.standard_normal(shape, "float32").astype(self.dtype) for shape in shapes
        ]
        self.description = self._describe()

    def _describe(self):
        counts = self.sequences, self.queries, self.keys
        sequences, queries, keys = (
            Size(1, (index,)) if self.symbolic else Size(count)
            for index, count in enumerate(counts)
        )
        heads, key_heads = Size(self.heads), Size(self.heads // self.group)
        shapes = [
            (sequences, queries, heads, Size(self.head_dim)),
            (sequences, keys, key_heads, Size(self.head_dim + self.value_head_dim)),
        ]

        def operand(array):
            if array is None:
                return None
            self.inputs.append(array)
            full = zip((sequences, heads, queries, keys), array.shape, strict=True)
            shapes.append(tuple(Size(1) if count == 1 else size for size, count in full))
            return Operand(len(shapes) - 1, str(array.dtype), _strides(shapes[-1]))

        def bounds(listed):
            return tuple(
                Bound((Size(offset),), *map(operand, positions))
                for offset, *positions in map(_as_tuple, listed)
            )

        def by_heads(argument, shape, offset=0):
            sequence, position, head, head_dim = _strides(shape)
            return Operand(argument, self.dtype, (sequence, head, position, head_dim), Size(offset))

        flags = [Flag(operand(x)) for x in self.shown] + [
            Flag(operand(x), True) for x in self.hidden
        ]
        mask = Mask(bounds(self.first), bounds(self.last), tuple(flags), self.fill, self.replaces)
        biases = tuple(load(operand(bias)) for bias in self.biases)
        output = (sequences, queries, heads, Size(self.value_head_dim))
        axes = [(0, 0), (0, 1), (1, 1)] if self.symbolic else []
        signature = Signature(
            tuple(
                Argument(str(x.dtype), shape) for x, shape in zip(self.inputs, shapes, strict=True)
            ),
            (Argument(self.dtype, output),),
            tuple(Symbol("axis", Size(argument), Size(axis)) for argument, axis in axes),
        )
        return Attention(
            signature, (sequences, heads), queries, keys, self.group,
            self.head_dim, self.value_head_dim,
            by_heads(0, shapes[0]), by_heads(1, shapes[1]), by_heads(1, shapes[1], self.head_dim),
            by_heads(len(shapes), output), self.scale, self.cap, biases, mask, self.rounding, None,
            self.zeroes_empty_rows, self.zeroes_nan_rows, tf32=self.tf32,
        )  # fmt: skip

    def arguments(self):
        """The inputs, and an output full of a value that is never right."""
        shape = self.sequences, self.queries, self.heads, self.value_head_dim
        return [*self.inputs, np.full(shape, 99, self.dtype)]

    def seen(self):
        seen = np.ones((self.sequences, self.heads, self.queries, self.keys), bool)
        for bounds, within in ((self.first, np.greater_equal), (self.last, np.less_equal)):
            for offset, rows, columns in ((*_as_tuple(x), None, None)[:3] for x in bounds):
                rows = np.arange(self.queries)[:, None] if rows is None else rows
                seen &= within(np.arange(self.keys) if columns is None else columns, rows + offset)
        for flags in (*self.shown, *(~x for x in self.hidden)):
            seen &= flags
        return seen

    def probabilities(self, query, key):
        scores = query @ key.swapaxes(2, 3) * self.scale
        if self.cap:
            scores = self.cap * np.tanh(scores / self.cap)
        scores = scores + sum(bias.astype(float) for bias in self.biases)
        hidden = -np.inf if self.fill is None else self.fill + (0 if self.replaces else scores)
        scores = np.where(self.seen(), scores, hidden)
        # Rounding matters only where it loses the score.
        rounded = scores.astype(self.rounding or "float32").astype(float)
        scores = np.where(scores < -4000, rounded, scores)
        peak = scores.max(-1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - peak)
        weights /= weights.sum(-1, keepdims=True)
        zero = (
            np.isnan(weights)
            if self.zeroes_nan_rows
            else self.zeroes_empty_rows & (peak == -np.inf)
        )
        return np.where(zero, 0, weights)

    def verify(self, result):
        inputs = map(_nearest_tf32, self.inputs[:2]) if self.tf32 else self.inputs[:2]
        query, both = (x.astype(float).swapaxes(1, 2) for x in inputs)
        key, value = np.split(both.repeat(self.group, 1), [self.head_dim], -1)
        with np.errstate(all="ignore"):
            weights = self.probabilities(query, key)
        value = np.where(self.seen().any(2)[..., None] | (self.fill is not None), value, 0)
        exact, magnitude = weights @ value, weights @ np.abs(value)
        # Half a unit each for the probabilities and the result.
        allowed = float(ml_dtypes.finfo(self.dtype).eps) * magnitude + 1e-6
        allowed += 2**-11 * self.tf32 * magnitude
        if self.cap:  # The hardware's tanh is within 2^-11 of its value.
            allowed += 2**-10 * self.cap * magnitude
        result = result.astype(float).swapaxes(1, 2)
        wrong = ~np.where(np.isnan(exact), np.isnan(result), np.abs(result - exact) <= allowed)
        assert not wrong.any(), (
            f"{wrong.sum()} of {wrong.size} are wrong, first {np.argwhere(wrong)[0]}: "
            f"{result[wrong][:4]} for {exact[wrong][:4]}"
        )


def _nearest_tf32(x):
    return (x.view("int32") + 0x1000 & ~0x1FFF).view("float32")


def _as_tuple(bound):
    return bound if isinstance(bound, tuple) else (bound,)


def _strides(shape):
    return tuple(
        Size(0) if size == Size(1) else math.prod(shape[axis + 1 :], start=Size(1))
        for axis, size in enumerate(shape)
    )
