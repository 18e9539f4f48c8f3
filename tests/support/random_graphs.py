"""Seeded graphs of views, gathers, arithmetic, reductions and scans, with numpy's results.

The values are small integers, so any order of summation is exact and the results must be equal.
"""

import math
from typing import NamedTuple

import numpy as np
from tvm import relax, tirx
from tvm.relax import op

from relax_blas.ir.queries import is_tensor
from support.operators import Operators

_SIZES = (1, 2, 3, 7, 8, 16, 19, 24, 49, 64, 96, 130, 256, 1000, 1024, 4099, 40_000)
_DTYPES = ("bfloat16", "float16", "float32", "float32", "float64", "int32", "int64")


class Pair(NamedTuple):
    expr: relax.Expr
    array: np.ndarray

    @property
    def shape(self):
        return list(self.expr.ty.shape.values)


class _Drawing:
    def __init__(self, g, rng, elements, is_symbolic):
        self.g, self.rng, self.blocks = g, rng, relax.BlockBuilder()
        self.elements = elements
        shape = [0]
        while not elements // 3 <= math.prod(shape) <= elements:
            shape = [self.pick(_SIZES) for _ in range(rng.integers(1, 5))]
        symbols = [
            tirx.Var("n", "int64") if is_symbolic and rng.random() < 0.5 else n for n in shape
        ]
        self.pool = [self.input(shape, symbols, self.pick(_DTYPES))]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def input(self, shape, symbols, dtype):
        array = self.rng.integers(-3, 4, shape).astype(dtype)
        return Pair(self.g.input(array, symbols), array)

    def step(self, x):
        axis = int(self.rng.integers(x.array.ndim))
        expr, array = self.pick(_STEPS)(self, x, axis)
        self.blocks._begin_binding_block()
        typed = self.blocks.normalize(expr)
        if not is_tensor(expr):
            relax.expr._update_type(expr, typed.ty)
        self.blocks._end_block()
        is_small = np.abs(array.astype(float)).max(initial=0) < 2048
        if is_small and array.ndim and 0 < array.size <= 2 * self.elements:
            self.pool.append(Pair(expr, array))

    def permute(self, x, _):
        order = self.rng.permutation(x.array.ndim).tolist()
        return op.permute_dims(x.expr, order), x.array.transpose(order)

    def reshape(self, x, axis):
        def reshaped(shape):
            if isinstance(x.shape[axis], tirx.IntImm) and factor > 1:
                return [*shape[:axis], shape[axis] // factor, factor, *shape[axis + 1 :]]
            return [*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :]]

        factor = math.gcd(x.array.shape[axis], self.pick([1, 2, 7, 8, 128]))
        return op.reshape(x.expr, reshaped(x.shape)), x.array.reshape(reshaped(x.array.shape))

    def slice(self, x, axis):
        start, step = min(self.pick([0, 1, 8]), x.array.shape[axis] - 1), self.pick([1, 1, 2])
        expr = op.strided_slice(x.expr, [axis], [start], [x.shape[axis]], [step], True)
        return expr, x.array.take(range(start, x.array.shape[axis], step), axis)

    def flip(self, x, axis):
        return op.flip(x.expr, axis), np.flip(x.array, axis)

    def concat(self, x, axis):
        count = 2 if x.array.size * 5 > self.elements else self.pick([2, 5])
        parts = [x if i % 2 else Pair(-x.expr, -x.array) for i in range(count)]
        return op.concat([y.expr for y in parts], axis), np.concatenate([y[1] for y in parts], axis)

    def pad(self, x, axis):
        widths = [(1, 2) if i == axis else (0, 0) for i in range(x.array.ndim)]
        return op.nn.pad(x.expr, [n for pair in widths for n in pair]), np.pad(x.array, widths)

    def repeat(self, x, axis):
        return op.repeat(x.expr, 2, axis), x.array.repeat(2, axis)

    def take(self, x, axis):
        length = x.array.shape[axis]
        ids = self.rng.integers(-length, length, min(length, self.pick([1, 5, 64])))
        return op.take(x.expr, self.g.input(ids), axis), x.array.take(ids, axis)

    def cast(self, x, _):
        dtype = self.pick(_DTYPES)
        return op.astype(x.expr, dtype), x.array.astype(dtype)

    def combine(self, x, _):
        def fits(y):
            pairs = zip(x.shape, y.shape, strict=False)
            same = all(
                (str(a) == str(b) and _symbols(a) == _symbols(b)) or _is_one(b) for a, b in pairs
            )
            return y.array.ndim == x.array.ndim and same

        kept = self.rng.random(x.array.ndim) < 0.6
        shapes = (
            [n if k else 1 for n, k in zip(s, kept, strict=True)] for s in (x.array.shape, x.shape)
        )
        y = self.pick([y for y in self.pool if fits(y)])
        if self.rng.random() < 0.4 and all(isinstance(n, tirx.IntImm | tirx.Var) for n in x.shape):
            y = self.input(*shapes, x.array.dtype.name)
        a, b = op.astype(y.expr, x.array.dtype.name), y.array.astype(x.array.dtype)
        name = self.pick(["add", "subtract", "maximum"])
        return getattr(op, name)(x.expr, a), getattr(np, name)(x.array, b)

    def reduce(self, x, axis):
        axes = tuple(i for i in range(x.array.ndim) if i == axis or self.rng.random() < 0.3)
        name = self.pick(["sum", "max", "min"])
        exact = getattr(np, name)(x.array.astype(float), axes, keepdims=True)
        return getattr(op, name)(x.expr, axes, True), exact.astype(x.array.dtype)

    def center(self, x, axis):
        expr, array = self.reduce(x, axis)
        return x.expr - expr, x.array - array

    def position(self, x, axis):
        return op.argmax(x.expr, axis, True), x.array.astype(float).argmax(axis, keepdims=True)

    def scan(self, x, axis):
        return op.cumsum(x.expr, axis), x.array.astype(float).cumsum(axis).astype(x.array.dtype)


def _is_one(size):
    return isinstance(size, tirx.IntImm) and size.value == 1


def _symbols(size):
    return list(map(hash, tirx.analysis.undefined_vars(size)))


_STEPS = [
    getattr(_Drawing, name)
    for name in [
        "permute",
        "permute",
        "reshape",
        "reshape",
        "slice",
        "flip",
        "concat",
        "pad",
        "repeat",
        "take",
        "cast",
        "combine",
        "combine",
        "combine",
        "reduce",
        "reduce",
        "center",
        "center",
        "position",
        "scan",
    ]
]


@np.errstate(over="ignore", invalid="ignore")
def random_graphs(seeds, elements=300_000):
    """One module with a graph for each seed. Odd seeds have symbolic sizes."""
    g = Operators()
    for seed in seeds:
        rng = np.random.default_rng(seed)
        drawing = _Drawing(g, rng, elements if seed % 3 else 3000, seed % 2)
        for _ in range(rng.integers(2, 9)):
            drawing.step(drawing.pick(drawing.pool[-2:]))
        for i, (expr, array) in enumerate(drawing.pool[1:], 2):
            if i == len(drawing.pool) or rng.random() < 0.25:
                g.expect(f"seed {seed}, value {i}", expr, array)
    return g
