"""Random graphs grown backwards from a result, so that any operator may feed any other."""

import numpy as np

from relax_blas import ops
from support.graphs import Graph
from support.slices import leading
from support.values import ACTIVATIONS, E4M3, E5M2, Value

_SIZES = (1, 2, 3, 8, 8, 16, 16, 32, "s", "t")
_NARROWER = {
    "float32": ("float16", "bfloat16", "int8"),
    "float16": ("int8",),
    "bfloat16": ("int8",),
}


class _Grower:
    """Each rule returns a value of the given shape and dtype, or None if it does not apply."""

    def __init__(self, graph):
        self.g, self.made = graph, []

    def pick(self, *choices):
        return choices[self.g.random.integers(len(choices))]

    def sizes(self, count):
        return [self.pick(*_SIZES) for _ in range(count)]

    def smaller(self, shape):
        """A shape that broadcasts to `shape`."""
        return [self.pick(size, size, 1) for size in shape][self.pick(0, 0, 1, len(shape)) :]

    def grow(self, shape, dtype, depth):
        views = (self.permute, self.permute, self.reshape, self.broadcast, self.repeat, self.cut)
        steps = (self.cast, self.cast, self.binary, self.binary, self.scale, self.activate)
        rules = (*views, *steps, self.matmul, self.matmul, self.gate, self.decode)
        earlier = [x for s, x in self.made if s == shape and x.dtype == dtype]
        if earlier and self.pick(True, False):
            return self.pick(*earlier)
        value = None
        while value is None and depth > 0 and shape and self.g.random.random() < 0.9:
            value = self.pick(*(views if dtype == "int8" else rules))(shape, dtype, depth - 1)
        constant = not {"s", "t"} & set(shape) and self.pick(True, False, False)
        constant = constant and not any(isinstance(size, tuple) for size in shape)
        value = value or self.g.tensor(shape, dtype, 0.5, constant)
        self.made.append((shape, value))
        return value

    def permute(self, shape, dtype, depth):
        order = self.g.random.permutation(len(shape)).tolist()
        source = self.grow([shape[axis] for axis in np.argsort(order)], dtype, depth)
        return source.permute(order)

    def reshape(self, shape, dtype, depth):
        axis = self.pick(*range(len(shape)))
        before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
        sources = [[*before, 1, size, *after]]
        if isinstance(size, int) and size % 2 == 0:
            sources.append([*before, 2, size // 2, *after])
        if after and not isinstance(size, tuple) and not isinstance(after[0], tuple):
            sources += 2 * [
                [*before, (size, after[0]), *after[1:]],
                [*before, after[0], size, *after[1:]],
            ]
        return self.grow(self.pick(*sources), dtype, depth).reshape(*shape)

    def broadcast(self, shape, dtype, depth):
        return self.grow(self.smaller(shape), dtype, depth).broadcast(*shape)

    def repeat(self, shape, dtype, depth):
        axis, count = self.pick(*range(len(shape))), self.pick(2, 8)
        if isinstance(shape[axis], int) and shape[axis] % count == 0:
            source = [*shape[:axis], shape[axis] // count, *shape[axis + 1 :]]
            return self.grow(source, dtype, depth).repeat(count, axis)

    def cut(self, shape, dtype, depth):
        larger = {"s": 8, "t": 8, 1: 2, 2: 3, 3: 8, 8: 16}
        source = [self.pick(size, larger.get(size, size)) for size in shape]
        return leading(self.grow(source, dtype, depth), *shape)

    def cast(self, shape, dtype, depth):
        source = self.pick("float32", *_NARROWER[dtype])
        value = self.grow(shape, source, depth).astype(dtype)
        return value * 2**-7 if source == "int8" else value

    def decode(self, shape, dtype, depth):
        codes = self.g.tensor(shape, self.pick(E4M3, E5M2))
        value = Value(self.g, ops.decode_fp8(codes.expr), codes.exact, rounds=False)
        return self.pick(value, value * self.g.scale(self.smaller(shape))).astype(dtype)

    def binary(self, shape, dtype, depth):
        x, y = self.grow(shape, dtype, depth), self.grow(self.smaller(shape), dtype, depth // 2)
        return self.combine(x, y)

    def combine(self, x, y):
        x, y = self.pick((x, y), (y, x))
        return self.pick(x.__add__, x.__add__, x.__sub__, x.__mul__)(y)

    def scale(self, shape, dtype, depth):
        x = self.grow(shape, dtype, depth)
        factor = self.pick(lambda: -0.75, lambda: self.g.scale(self.smaller(shape), dtype))()
        return x * factor if factor == -0.75 or self.pick(True, False) else x / factor

    def activate(self, shape, dtype, depth):
        x, name = self.grow(shape, dtype, depth), self.pick("clip", *ACTIVATIONS)
        return x.clip(-0.5, 1.0) if name == "clip" else x.activate(name)

    def matmul(self, shape, dtype, depth):
        operands = dtype if dtype != "float32" else self.pick(dtype, "float16", "bfloat16")
        if len(shape) == 1:
            (k,) = self.sizes(1)
            left, right = self.pick(([k], [k, *shape]), ([*shape, k], [k]))
            return self.grow(left, operands, depth).matmul(self.grow(right, operands, depth), dtype)
        *batch, m, n = shape
        inputs = [(s, x) for s, x in self.made if s[:-1] == [*batch, m] and x.dtype == operands]
        k = self.pick(*inputs)[0][-1] if inputs else self.pick(*_SIZES)
        left, right = self.pick(
            (batch, self.smaller(batch)), (batch, []), (self.smaller(batch), batch)
        )
        a = self.grow([*left, m, k], operands, depth)
        return a.matmul(self.grow([*right, k, n], operands, depth // 2), dtype)

    def gate(self, shape, dtype, depth):
        if len(shape) > 1:
            (k,) = self.sizes(1)
            x = self.grow([*shape[:-1], k], dtype, depth)
            gate, up = (x @ self.grow([k, shape[-1]], dtype, 1) for _ in range(2))
            gate = self.pick(gate, gate + self.grow(self.smaller(shape), dtype, 1))
            return gate.activate(self.pick(*ACTIVATIONS)) * up


def tangled_graph(seed):
    """Matmuls among views, casts and elementwise operators, which share what they can."""
    g = Graph(seed, s=1 + seed % 5, t=1 + seed % 7)
    g.tensor(["s", "t"])  # Defines the sizes.
    grower = _Grower(g)
    shape, dtype = grower.sizes(grower.pick(2, 2, 3, 4)), grower.pick(*_NARROWER)
    outputs = []
    for _ in range(grower.pick(1, 2, 3)):
        y = grower.matmul(shape, dtype, 3)
        for _ in range(grower.pick(0, 1, 2, 3)):
            other = grower.grow(grower.pick(shape, grower.smaller(shape)), dtype, 3)
            y = grower.combine(y, other)
            y = y.activate(grower.pick(*ACTIVATIONS)) if grower.pick(True, False) else y
        outputs.append(y)
        grower.made += grower.pick([(shape, y)], [])
    return g, [*outputs, grower.pick(*grower.made)[1]]
