"""Reads an unscheduled kernel as stages: a `Fusion` of one store for each of its loop nests."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .. import tir
from ..descriptions.dtypes import HALF, itemsize
from ..ir.builder import ERROR_ATTRIBUTE
from ..ir.queries import compute_dtype, is_integer
from ..ir.shapes import same_size
from .frames import Fusion, Store, Tensor
from .indices import (
    Index,
    Node,
    as_dimension,
    as_index,
    extent_of,
    flattened,
    make,
    new_axis,
    volume,
)
from .rewriting import (
    DIVISIONS,
    TRUE,
    all_of,
    as_node,
    cast,
    checked,
    constant,
    load,
    negated,
    nonnegative,
    on_indices,
    select,
)

_COMPUTED = (*HALF, "float32", "float64", "bool")


class Unreadable(Exception):
    """The kernel does something that a fusion cannot."""


def is_storable(dtype: str) -> bool:
    return dtype in _COMPUTED or is_integer(dtype) or dtype.startswith("float8")


def read_kernel(
    kernel: tir.Kernel, tensors: Mapping[tir.Variable, Tensor], sizes: Mapping[tir.Variable, Any]
) -> list[Fusion]:
    """`tensors` and `sizes` are what a call gives the kernel. Its temporaries get new tensors."""
    definitions = [nest.as_definition() for nest in tir.nests_of(kernel) or ()]
    written = [x.buffer for x in definitions if x]
    if not written or len(set(written)) < len(definitions):
        raise Unreadable
    reader = _Reader(dict(tensors), sizes, kernel.attrs.get(ERROR_ATTRIBUTE))
    for buffer in [*tensors, *written]:
        reader.declare(buffer)
    return [reader.stage(x) for x in definitions if x]


def read_scan(
    source: Tensor, result: Tensor, shape: Sequence[Index], axis: int, reducer: str, exclusive: bool
) -> Fusion:
    """`cumsum` or `cumprod`, for which TVM has no plain loops."""
    extents = volume(shape[:axis]), shape[axis], volume(shape[axis + 1 :])
    outer, columns, inner = (_axes([x], i == 1) for i, x in enumerate(extents))
    address, column = flattened([*outer, *columns, *inner]), flattened(columns)
    wide = _accumulated(result.dtype)
    identity, exists = constant(reducer == "multiply", wide), nonnegative(column - int(exclusive))
    term = _converted(load(source, address - extents[2] * int(exclusive), exists), wide)
    value = select(exists, term, identity)
    if columns:
        value = make("scan", value, identity, column, dtype=wide, attribute=reducer)
    return Fusion(
        outer + inner, columns, (Store(result, address, _converted(value, result.dtype)),)
    )


def _axes(extents: Sequence[Index], is_column: bool) -> tuple[Node, ...]:
    return tuple(new_axis(x, is_column) for x in extents if x != 1)


def _accumulated(dtype: str) -> str:
    """A warp shuffles no less than 32 bits."""
    return compute_dtype(dtype) if "float" in dtype or itemsize(dtype) >= 4 else "int32"


def _converted(x: Node, dtype: str) -> Node:
    """Half precision converts to and from float32 alone, and FP8 only moves."""
    if x.dtype == dtype:
        return x
    if "float8" in x.dtype + dtype:
        raise Unreadable
    return cast(cast(cast(x, compute_dtype(x.dtype)), compute_dtype(dtype)), dtype)


class _Reader:
    def __init__(
        self, tensors: dict[tir.Variable, Tensor], sizes: Mapping[tir.Variable, Any], error: Any
    ) -> None:
        self._tensors, self._sizes, self._error = tensors, sizes, error
        self._shapes: dict[tir.Variable, list[Index]] = {}
        # The symbolic values that are factors of some shape, and so are not negative.
        self._known_sizes: set[Node] = set()
        self._variables: dict[tir.Variable, Node | Index] = {}
        self._masks: dict[tuple[Tensor, Index], list[Node]] = {}
        self._values: dict[tuple[Any, Node], Node | Index] = {}

    def _extent(self, size: tir.Value) -> Index:
        extent = extent_of(size if tir.is_static(size) else tir.substitute(size, self._sizes))
        self._known_sizes.update(x for _, sizes in extent.terms for x in sizes)
        return extent

    def declare(self, buffer: tir.Variable) -> None:
        if not is_storable(str(buffer.dtype)) or buffer.strides:
            raise Unreadable
        self._shapes[buffer] = list(map(self._extent, buffer.shape))
        own = Tensor(str(buffer.dtype), volume(self._shapes[buffer]))
        given = self._tensors.setdefault(buffer, own)
        # The kernel would check its arguments' sizes as it runs.
        if given.volume != own.volume and not same_size(
            as_dimension(given.volume), as_dimension(own.volume)
        ):
            raise Unreadable

    def stage(self, definition: tir.Definition) -> Fusion:
        frame = []
        for counters, is_column in (definition.spatial, False), (definition.reduced, True):
            own = {var: _axes([self._extent(n)], is_column) for var, n in counters.items()}
            self._variables |= {var: flattened(axes) for var, axes in own.items()}
            frame.append(tuple(x for axes in own.values() for x in axes))
        rows, columns = frame
        tensor = self._tensors[definition.buffer]
        address = self._address(definition.buffer, definition.indices, TRUE)
        if (
            volume(rows + columns) == 0
            or address != flattened(rows)
            or volume(rows) != volume(self._shapes[definition.buffer])
        ):
            raise Unreadable
        value = self._node(definition.value, TRUE)
        if self._error is not None:
            condition = self._node(definition.value.args[0], TRUE)
            valid = self._node(definition.value.args[1], condition)
            check = make("check", condition, TRUE, dtype="bool", attribute=str(self._error))
            value = checked(valid, check)
        if definition.reducer and columns:
            wide = _accumulated(tensor.dtype)
            term, identity = (
                _converted(x, wide) for x in (value, self._node(definition.identity, TRUE))
            )
            total = make("reduce", term, identity, dtype=wide, attribute=definition.reducer)
            value = _converted(total, tensor.dtype)
        stage = Fusion(rows, columns, (Store(tensor, address, value),))
        if tensor in stage.inputs:
            raise Unreadable
        return stage.refined()

    def _address(self, buffer: tir.Variable, indices: Sequence[tir.Value], mask: Node) -> Index:
        if buffer not in self._shapes:
            raise Unreadable
        index, shape = [self._value(x, mask) for x in indices], self._shapes[buffer]
        for i, x in enumerate(index):
            # A gather is valid wherever its mask holds. Knowing that keeps the axes apart.
            if isinstance(x, Node) and x.op != "constant":
                index[i] = make("bounded", x, dtype=x.dtype, attribute=shape[i])
        return flattened(index, shape)

    def _node(self, x: tir.Value, mask: Node) -> Node:
        return as_node(self._value(x, mask), tir.dtype_of(x))

    def _value(self, x: tir.Value, mask: Node) -> Node | Index:
        """`mask` says where TIR would evaluate `x`."""
        if tir.kind_of(x) == "constant":  # These hash by value alone, whatever their dtype.
            return constant(x.value, tir.dtype_of(x))
        if (x, mask) not in self._values:
            value = self._read(x, mask)
            is_index = isinstance(value, Node) and value.op == "index"
            self._values[x, mask] = as_index(value) if is_index else value
        return self._values[x, mask]

    def _read(self, x: tir.Value, mask: Node) -> Node | Index:
        dtype, parts = tir.dtype_of(x), tir.decomposed(x)
        if parts is None or not is_storable(dtype):
            raise Unreadable
        op, operands, attribute = parts
        if op == "variable" and x in self._variables:
            return self._variables[x]
        if dtype in ("int32", "int64") and (size := self._as_size(x, op)) is not None:
            return size
        if op == "variable":
            if x not in self._sizes:
                raise Unreadable
            value = tir.substitute(x, self._sizes)
            if tir.kind_of(value) == "constant":
                return constant(value.value, dtype)
            node = make("symbol", dtype=dtype, attribute=tir.Key(value))
            return as_index(node) if dtype in ("int32", "int64") else node
        if op == "load":
            address = self._address(x.source, operands, mask)
            tensor = self._tensors[x.source]
            if tensor.volume == 0:
                return constant(0, dtype)
            # A gather reads its index for the guard, and again behind it.
            masks = self._masks.setdefault((tensor, address), [])
            masks.append(next((y for y in masks if all_of(mask, y) is mask), mask))
            return load(tensor, address, masks[-1])
        if op == "let":
            self._variables[x.var] = self._value(x.value, mask)
            return self._value(x.body, mask)
        if op in ("if_then_else", "select"):
            condition = self._node(operands[0], mask)
            guards = (condition, negated(condition)) if op == "if_then_else" else (TRUE, TRUE)
            branches = zip(operands[1:], guards, strict=True)
            return select(condition, *(self._node(y, all_of(mask, own)) for y, own in branches))
        values = [self._value(y, mask) for y in operands]
        if any(isinstance(y, Index) for y in values):
            if (index := on_indices(op, dtype, values)) is not None:
                return index
        nodes = [as_node(y, tir.dtype_of(own)) for y, own in zip(values, operands, strict=True)]
        return _on_nodes(op, dtype, nodes, attribute, mask)

    def _as_size(self, x: tir.Value, op: str) -> Index | None:
        if not self._known_sizes or op in ("load", "multiply"):
            return None
        if not (symbols := tir.symbols_in(x)) or not all(y in self._sizes for y in symbols):
            return None
        size = make("size", attribute=tir.Key(tir.substitute(x, self._sizes)))
        return as_index(size) if size in self._known_sizes else None


def _on_nodes(op: str, dtype: str, nodes: list[Node], attribute: Any, mask: Node) -> Node:
    if op == "cast":
        return _converted(nodes[0], dtype)
    if op == "reinterpret":
        return cast(nodes[0], dtype, op)
    if op in ("and", "not"):
        return all_of(*nodes) if op == "and" else negated(nodes[0])
    if any("float8" in x.dtype for x in nodes):
        raise Unreadable
    operands = [cast(x, compute_dtype(x.dtype)) for x in nodes]
    if op in DIVISIONS and is_integer(dtype):
        operands.append(mask)
    return cast(make(op, *operands, dtype=compute_dtype(dtype), attribute=attribute), dtype)
