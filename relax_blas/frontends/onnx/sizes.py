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
from ...ops.builder import Builder
from ...ops.expressions import as_index, dtype_of, is_constant, shape_of
from ...ops.shapes import Dimension, same_size, simplify
from ..errors import ModelError

# A constant with more elements is data, not a shape, and is not computed with during the import.
LARGEST_SHAPE = 64


class Check(NamedTuple):
    """A condition on symbolic sizes that each call must meet, and the wording of its error."""

    condition: Any
    wording: str


@dataclass
class Scope:
    """What applies only within one branch of an `If`, or within the main graph."""

    # By the `key_of` their conditions.
    checks: dict[Any, Check] = field(default_factory=dict)
    # The value that each condition of an enclosing `If` has here, by its `key_of`.
    assumed: dict[Any, bool] = field(default_factory=dict)


def key_of(condition: Any) -> Any:
    """Equal for two conditions that are spelled alike in the same variables."""
    return str(condition), *map(hash, tir.symbols_in(condition))


def equals(size: Dimension, value: int) -> bool:
    """Whether a size is static and has this value. `==` on a symbolic one builds an expression."""
    return isinstance(size, int) and size == value


def is_static(sizes: Any) -> bool:
    return all(isinstance(size, int) for size in getattr(sizes, "flat", sizes))


def as_array(sizes: Sequence[Dimension]) -> np.ndarray:
    # Filled one by one, or numpy would try to index into the symbolic sizes.
    array = np.empty(len(sizes), object)
    for position, size in enumerate(sizes):
        array[position] = size
    return array


def as_number(value: Any) -> Any:
    """An element of a known value, which may be a condition, as an int64 expression."""
    return as_index(value).astype("int64")


def as_condition(value: Any) -> Any:
    """An element of a known value as a boolean expression."""
    value = as_index(value)
    return value if dtype_of(value) == "bool" else tir.not_equal(as_number(value), 0)


class Sizes:
    """The known values of one model's tensors, and the checks on its sizes."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._values: dict[relax.Expr, np.ndarray] = {}
        self._defined = 0
        self.scope = Scope()
        # The label of the node that is being imported, for the wording of its checks.
        self.node = ""

    def value(self, x: relax.Expr | None) -> np.ndarray | None:
        """The elements of `x`, if they are a few integers that follow from constants and shapes."""
        if is_constant(x) and dtype_of(x) in ("int64", "int32", "bool"):
            is_small = math.prod(shape_of(x)) <= LARGEST_SHAPE
            return x.value.numpy().astype("int64").astype(object) if is_small else None  # type: ignore[union-attr]
        return self._values.get(x)

    def tensor(self, value: np.ndarray, dtype: str) -> relax.Expr:
        """A tensor that has this known value."""
        if is_static(value):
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
        return tir.symbol(f"size{self._defined}")

    def read(self, x: relax.Expr) -> list[Dimension]:
        """The elements of an int64 vector as symbolic sizes. On a GPU the call waits for them."""
        sizes = [self.variable() for _ in range(*shape_of(x))]
        self._builder.blocks.match_cast(relax.op.tensor_to_shape(x), relax.ShapeType(sizes))
        return sizes

    def require(self, condition: Any, wording: str) -> None:
        """Refuses the node if the condition is false, and has each call check it if it may be."""
        holds = simplify(condition)
        if not isinstance(holds, int):
            self.scope.checks.setdefault(key_of(holds), Check(holds, f"{wording}, for {self.node}"))
        elif not holds:
            raise ModelError(f"it requires {wording}")

    def require_equal(self, a: Dimension, b: Dimension) -> None:
        if not same_size(a, b):
            self.require(tir.equal(a, b), f"{a} == {b}")

    def resized(self, x: relax.Expr, shape: Sequence[Dimension]) -> relax.Expr:
        """`x` with other expressions for its sizes, which must equal those that they replace."""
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
        if (floats := small_floats(x)) is not None and is_static(shape):
            return relax.const(floats.reshape(shape), "float32")
        return self._builder.reshape(x, shape)


def small_floats(x: relax.Expr) -> np.ndarray | None:
    """The elements of a float32 constant that may be on its way to the scales of a `Resize`."""
    is_small = is_constant(x) and math.prod(shape_of(x)) <= LARGEST_SHAPE
    return x.value.numpy() if is_small and dtype_of(x) == "float32" else None
