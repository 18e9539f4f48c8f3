"""What a converter is given, and the table of converters."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax

from .... import tir
from ....descriptions.dtypes import HALF
from ....ir.builder import Builder
from ....ir.gathering import INDEX_ERROR
from ....ir.queries import as_index, dtype_of, is_empty, is_tensor, shape_of
from ....ir.shapes import Dimension, differ, is_static
from ...common.writes import WriteLog
from ...errors import ModelError
from ..sizes import SizeTracker, constant


@dataclass(frozen=True)
class OnnxNode:
    """The node that is being converted, with its inputs as Relax expressions."""

    builder: Builder
    name: str
    # An absent input reads as None.
    inputs: Any
    # An attribute that the converter does not read is refused, unless it has its default value.
    attrs: Any
    opset: int
    # TVM's converter for this node, applied to the given inputs.
    by_tvm: Callable[[Iterable[Any]], Any]
    sizes: SizeTracker
    # The cache of `once`, for the current branch.
    emitted: dict[Any, Any]
    writes: WriteLog

    @property
    def x(self) -> relax.Expr:
        return self.inputs[0]

    @property
    def dtype(self) -> str:
        return dtype_of(self.x)

    def axis(self, default: int, rank: int | None = None) -> int:
        return checked_axis(self.attrs.get("axis", default), rank or self.x.ty.ndim)

    def choice(self, attribute: str, *allowed: str) -> str:
        """A string attribute, which must have one of these values. The first is the default."""
        if (value := self.attrs.get(attribute, allowed[0].encode()).decode()) not in allowed:
            raise ModelError(f"{attribute}={value} is not supported")
        return value

    def result(self, value: relax.Expr) -> relax.Expr:
        """Emits a value that was computed in another dtype, and casts it to the first input's."""
        return self.builder.cast(self.builder.emit(value), self.dtype)

    @property
    def output_count(self) -> int:
        return self.attrs["tvm_custom"]["num_outputs"]

    def outputs(self, *results: relax.Expr) -> relax.Expr:
        """One result for each output. Outputs past the `results` are unused, and get a filler."""
        named = [*results, *results[:1] * self.output_count][: self.output_count]
        return named[0] if len(named) == 1 else relax.Tuple(named)

    def once(self, emit: Callable[..., relax.Expr], *args: Any) -> relax.Expr:
        """`emit(builder, *args)`, memoized so that layers share one mask or table of positions."""
        key = (emit, *(x if isinstance(x, int) else (hash(x),) for x in args))
        if key not in self.emitted:
            # The arguments are kept alive, because their hashes are their addresses.
            self.emitted[key] = emit(self.builder, *args), args
        return self.emitted[key][0]

    def known(self, position: int, attribute: str = "", default: Any = None) -> Any:
        """The integers in an input, or None if they depend on a tensor's values.

        If the input is absent they come from the `attribute` that held them in older opsets.
        """
        if (x := self.inputs[position]) is None:
            given = self.attrs.get(attribute, default)
            return None if given is None else np.atleast_1d(given).tolist()
        if (value := constant(x)) is None:
            value = np.empty(0) if is_empty(shape_of(x)) else self.sizes.value(x)
        return None if value is None else value.reshape(-1).tolist()

    def integers(self, position: int, attribute: str = "", default: Any = None) -> list[Dimension]:
        """`known`, or else sizes that each call reads from the tensor, which may be negative."""
        if (known := self.known(position, attribute, default)) is not None:
            return known
        x = self.vector(position)
        (count,) = shape_of(x)

        # A symbolic size is assumed to lie in [0, 2**31), so each integer is a difference of two.
        def part(index: list[Any], x: Any) -> Any:
            value = tir.clamp(x(index[0] % count), 1 - 2**31, 2**31 - 1)
            return tir.maximum(tir.select(index[0] < count, value, -value), 0)

        parts = self.sizes.read(self.builder.compute("signed_parts", [2 * count], part, x))
        return [a - b for a, b in zip(parts, parts[count:], strict=False)]

    def extents(self, position: int, attribute: str = "", default: Any = None) -> list[Dimension]:
        """`known`, or else sizes that each call reads from the tensor, and checks."""
        if (known := self.known(position, attribute, default)) is not None:
            return known
        return self.sizes.read(as_sizes(self, self.vector(position)))

    def vector(self, position: int) -> relax.Expr:
        """An input that has one entry for each of some axes, as an int64 vector."""
        if not is_static(shape := shape_of(self.inputs[position])):
            raise ModelError(f"the length of its input {position} must be static")
        x = self.builder.cast(self.inputs[position], "int64")
        return self.builder.reshape(x, [math.prod(shape)])

    def fitted(self, x: relax.Expr, shape: list[Dimension], name: str) -> relax.Expr:
        """`x`, which must have this shape. Symbolic sizes are checked when the model is called."""
        own = shape_of(x)
        if len(own) != len(shape) or any(map(differ, own, shape)):
            raise ModelError(f"{name} has the shape {own}, but must have {shape}")
        return self.sizes.resized(x, shape)


# It may give NotImplemented, which leaves the node to ONNX's definition of its operator.
Converter = Callable[[OnnxNode], Any]
CONVERTERS: dict[str, Converter] = {}
# These are tried first. Each gives None unless its inputs have values that `SizeTracker` knows.
SHAPE_ARITHMETIC: dict[str, Converter] = {}


def converts(*names: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


def in_float32(node: OnnxNode, inputs: Iterable[Any] | None = None) -> Any:
    """Applies TVM's converter in float32, since it would round each step to half precision."""
    inputs = node.inputs if inputs is None else inputs
    if node.dtype not in HALF:
        return node.by_tvm(inputs)
    result = node.by_tvm(node.builder.upcast(x) if is_tensor(x) else x for x in inputs)
    first = result if is_tensor(result) else node.builder.blocks.normalize(result[0])
    return node.outputs(node.builder.cast(first, node.dtype))


def validated(
    builder: Builder, x: relax.Expr, is_valid: Callable[..., Any], error: str, *args: Any
) -> relax.Expr:
    """A copy of `x` whose kernel raises `error` unless `is_valid(element, *args)` for all."""

    def element(index: list[Any], x: Any, *args: Any) -> Any:
        value = x(*index)
        holds = is_valid(value.astype("int64"), *args)
        return tir.if_then_else(holds, value, tir.const(0, x.dtype))

    return builder.compute("validated", shape_of(x), element, x, *args, error=error)


def as_sizes(node: OnnxNode, x: relax.Expr) -> relax.Expr:
    """The integers `x`, which are about to be read as sizes and so must not be negative."""
    return validated(node.builder, x, lambda size: size >= 0, "ValueError: a size is negative")


def in_range(builder: Builder, x: relax.Expr, low: Dimension, end: Dimension) -> relax.Expr:
    """A copy of the indices `x`, which raises `IndexError` unless all lie in [low, end)."""

    def is_inside(index: Any, low: Any, end: Any) -> Any:
        return tir.all_of(index >= low, index < end)

    return validated(builder, x, is_inside, INDEX_ERROR, as_index(low), as_index(end))


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank
