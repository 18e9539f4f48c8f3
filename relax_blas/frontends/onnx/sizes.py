"""What is known about symbolic sizes while a graph is imported, and what a call must check.

Exporters compute shapes in small integer tensors. TVM's importer loses track of most of those when
an axis is dynamic, and then cannot infer a shape for anything downstream. Here such a tensor also
has a known value: a numpy array of objects, each an int or an expression in the symbolic sizes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from tvm import relax

from ... import tir
from ...ir.builder import Builder
from ...ir.queries import as_index, dtype_of, is_constant, shape_of
from ...ir.shapes import Dimension, is_static, same_shape, same_size, simplify
from ..common.slicing import tile
from ..errors import ModelError

# A constant with more elements is data, not a shape, and is not computed with during the import.
LARGEST_SHAPE = 64


class SizeCheck(NamedTuple):
    """A condition on symbolic sizes that each call must meet, and the wording of its error."""

    condition: Any
    wording: str


@dataclass
class BranchScope:
    """What applies only within one branch of an `If`, one loop's body, or the main graph."""

    # The run-time checks, by `key_of` their conditions, so that none is made twice.
    checks: dict[Any, SizeCheck] = field(default_factory=dict)
    # The value that each condition of an enclosing `If` has here, by its `key_of`.
    assumed: dict[Any, bool] = field(default_factory=dict)
    # The sizes that have been defined so far, here or outside, other than by the model's inputs.
    symbols: list[tir.Variable] = field(default_factory=list)
    # The step's number in each enclosing loop.
    steps: tuple[tir.Variable, ...] = ()


def constant(x: Any) -> np.ndarray | None:
    return x.value.numpy() if is_constant(x) else None


def small_constant(x: Any, *dtypes: str) -> np.ndarray | None:
    """The elements of a constant that may be a shape or, in float32, the scales of a `Resize`."""
    is_small = is_constant(x) and math.prod(shape_of(x)) <= LARGEST_SHAPE
    return constant(x) if is_small and dtype_of(x) in dtypes else None


def key_of(condition: Any) -> Any:
    """A dict key that is equal for two conditions with the same text and the same variables."""
    return str(condition), *map(hash, tir.symbols_in(condition))


def as_array(sizes: Sequence[Dimension]) -> np.ndarray:
    return np.fromiter(sizes, object)  # `np.array` would try to index into the symbolic sizes.


def as_number(value: Any) -> Any:
    """An element of a known value, which may be a condition, as an int64 expression."""
    return as_index(value).astype("int64")


def as_condition(value: Any) -> Any:
    """An element of a known value as a boolean expression."""
    value = as_index(value)
    return value if dtype_of(value) == "bool" else tir.not_equal(as_number(value), 0)


class SizeTracker:
    """The known values of one model's tensors, and the checks on its sizes."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._values: dict[relax.Expr, np.ndarray] = {}
        self._defined = 0
        self.scope = BranchScope()
        # Each of these symbols is 1 or the size that it maps to, and is broadcast to that size.
        self.one_or: dict[tir.Variable, Dimension] = {}
        # The label of the node that is being imported, for the wording of its checks.
        self.node = ""

    def value(self, x: relax.Expr | None) -> np.ndarray | None:
        """The elements of `x`, if they are a few integers that follow from constants and shapes."""
        if (value := small_constant(x, "int64", "int32", "bool")) is not None:
            return value.astype("int64").astype(object)
        return self._values.get(x)

    def tensor(self, value: np.ndarray, dtype: str) -> relax.Expr:
        """A tensor that has this known value."""
        if is_static(value.flat):
            return relax.const(value.astype("int64").astype(dtype), dtype)
        # Most of these are never read as tensors, and dead code elimination then removes them.
        sizes = relax.ShapeExpr([as_number(size) for size in value.flat])
        flat = self._builder.emit(relax.op.shape_to_tensor(sizes))
        tensor = self._builder.cast(self._builder.reshape(flat, value.shape), dtype)
        self._values[tensor] = value
        return tensor

    def variable(self) -> tir.Variable:
        """A new symbol, for a size that depends on a tensor's values."""
        self._defined += 1
        self.scope.symbols.append(tir.symbol(f"size{self._defined}"))
        return self.scope.symbols[-1]

    def read(self, x: relax.Expr) -> list[Dimension]:
        """The elements of an int64 vector as symbolic sizes. On a GPU the call waits for them."""
        sizes = [self.variable() for _ in range(*shape_of(x))]
        self._builder.blocks.match_cast(relax.op.tensor_to_shape(x), relax.ShapeType(sizes))
        return sizes

    def require(self, condition: Any, wording: str) -> None:
        """Refuses the node if the condition is false. If it is symbolic, each call checks it."""
        holds = simplify(condition)
        if not isinstance(holds, int):
            check = SizeCheck(holds, f"{wording}, for {self.node}")
            self.scope.checks.setdefault(key_of(holds), check)
        elif not holds:
            raise ModelError(f"it requires {wording}")

    def require_at_least(self, size: Dimension, least: Dimension) -> None:
        self.require(size >= least, f"{size} >= {least}")

    def require_multiple(self, size: Dimension, divisor: int) -> None:
        self.require(tir.equal(size % divisor, 0), f"{size} to be a multiple of {divisor}")

    def require_equal(self, a: Dimension, b: Dimension) -> None:
        if not same_size(a, b):
            self.require(tir.equal(a, b), f"{a} == {b}")

    def expanded(self, x: relax.Expr, others: Sequence[Sequence[Dimension]]) -> relax.Expr:
        """`x`, broadcast wherever a size in `one_or` meets its larger value in these shapes."""
        shape = shape_of(x)
        for axis in range(-len(shape), 0):
            full = None if isinstance(shape[axis], int) else self.one_or.get(shape[axis])
            beside = (other[axis] for other in others if -axis <= len(other))
            if full is not None and any(same_size(size, full) for size in beside):
                shape[axis] = full
        return x if same_shape(shape, shape_of(x)) else tile(self._builder, x, shape)

    def resized(self, x: relax.Expr, shape: Sequence[Dimension]) -> relax.Expr:
        """`x` with its sizes renamed to `shape`. Each call checks that they are equal."""
        for own, other in zip(shape_of(x), shape, strict=True):
            self.require_equal(own, other)
        return self._builder.reshape(x, shape)

    def reshaped(self, x: relax.Expr, shape: Sequence[Dimension]) -> relax.Expr:
        """A reshape that keeps a known value, and checks the element count as Relax does not."""
        counts = [simplify(math.prod(each)) for each in (shape_of(x), shape)]
        if not same_size(*counts):
            wording = f"as many elements in {shape_of(x)} as in {list(shape)}"
            self.require(tir.equal(*map(as_index, counts)), wording)
        if (value := self.value(x)) is not None and is_static(shape):
            return self.tensor(value.reshape(shape), dtype_of(x))
        if (floats := small_constant(x, "float32")) is not None and is_static(shape):
            return relax.const(floats.reshape(shape), "float32")
        return self._builder.reshape(x, shape)
