"""Prints a fusion's nodes as TIR, for one element. A schedule supplies the loops around them.

Each operator is a statement that writes a register. TVM's simplifier, which takes floats for real
numbers, does not look from one statement into another. Half precision and FP8 are held as bits.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np

from .. import tir
from ..descriptions.dtypes import HALF, itemsize
from ..ir.queries import is_float, is_integer
from ..tir.scalars import RELATIONS
from .frames import Fusion, Store, Tensor
from .indices import Index, Node, as_index, ordered
from .rewriting import TRUE, is_masked

# An index whose terms add up to less is computed in int32, which a GPU divides much faster.
_NARROW = 1 << 30


def register_dtype(dtype: str) -> str:
    return f"uint{8 * itemsize(dtype)}" if dtype in HALF or "float8" in dtype else dtype


def memory_dtype(dtype: str) -> str:
    return "int8" if dtype == "bool" else register_dtype(dtype)


def is_running(fusion: Fusion) -> tir.Value:
    """False if symbolic sizes leave nothing to store."""
    axes = fusion.rows if fusion.row_stores else fusion.axes
    sizes = {x: None for axis in axes for _, own in axis.extent.terms for x in own}
    return tir.all_of(*(x.attribute.key > 0 for x in sizes))


class Printer:
    """It must be made inside a kernel's threads, where it declares the flat buffers."""

    def __init__(
        self,
        parameters: Mapping[Tensor, tir.Variable],
        scalars: tir.Scalars,
        allocate: Callable[[Sequence[int], str], tir.Buffer],
        is_narrow: bool,
    ) -> None:
        self.scalars, self.allocate, self._is_narrow = scalars, allocate, is_narrow
        self.buffers = {
            x: tir.flat(own, self._length(x), memory_dtype(x.dtype))
            for x, own in parameters.items()
        }
        # Each value that the current scope has, and those that a schedule keeps in arrays.
        self._values: ChainMap[Node, tir.Value] = ChainMap()
        self._held: ChainMap[Node, Callable[[], tir.Value]] = ChainMap()
        # On llvm, each product as last printed, before the guard that keeps it out of an FMA.
        self._unguarded: dict[Node, tir.Value] = {}

    def _length(self, tensor: Tensor) -> tir.Value:
        """TVM computes a buffer's addresses in the dtype of its length."""
        return self.index(tensor.volume)

    @contextmanager
    def scope(self, axes: Mapping[Node, Any] | None = None) -> Iterator[None]:
        """What is printed or held inside is forgotten afterwards."""
        self._values, self._held = self._values.new_child(dict(axes or {})), self._held.new_child()
        yield
        self._values, self._held = self._values.parents, self._held.parents

    def hold(self, node: Node, read: Callable[[], tir.Value]) -> None:
        self._held[node] = read

    def has(self, node: Node) -> bool:
        return node in self._values or node in self._held

    def missing(self, roots: Iterable[Node]) -> list[Node]:
        return ordered(roots, self.has)

    def value(self, node: Node) -> tir.Value:
        for each in self.missing([node]):
            self._values[each] = self._printed(each)
        if node not in self._values:
            self._values[node] = self._held[node]()
        return self._values[node]

    def _not_to_add(self, node: Node) -> tir.Value:
        """Its value for a use that is no sum, and so needs no guard."""
        value = self.value(node)
        return self._unguarded.get(node, value)

    def hoist(self, roots: Iterable[Node]) -> None:
        """Prints what `roots` need that varies only along the axes of the loops so far.

        Neither nvcc nor LLVM moves a division or a masked load out of a loop by itself.
        """
        for node in self.missing(roots):
            if all(map(self.has, node.axes)):
                self.value(node)

    def index(self, x: Index, dtype: str | None = None) -> tir.Value:
        dtype, terms = dtype or self.index_dtype(x), []
        for (atom, sizes), factor in x.terms.items():
            parts = [size.attribute.key for size in sizes] + ([self.value(atom)] if atom else [])
            terms.append(
                math.prod((y.astype(dtype) for y in parts), start=tir.const(factor, dtype))
            )
        return tir.total(terms or [tir.const(0, dtype)])

    def index_dtype(self, *indices: Index) -> str:
        most = 0
        for term in (Index([term]) for x in indices for term in x.terms.items()):
            ends = [x.static for x in term.bounds] if term.bounds else [None]
            most += max(_NARROW if x is None else abs(x) for x in ends)
        return "int32" if self._is_narrow and most < _NARROW else "int64"

    def register(self, value: tir.Value) -> tir.Value:
        own = self.allocate([1], tir.dtype_of(value))
        own[0] = value
        return own[0]

    @contextmanager
    def where(self, mask: Node) -> Iterator[None]:
        if mask is TRUE:
            yield
            return
        with tir.when(self.value(mask)), self.scope():
            yield

    def store(self, store: Store) -> None:
        buffer = self.buffers[store.tensor]
        address = self.index(store.address)
        value = self._not_to_add(store.value).astype(buffer.dtype)
        with self.where(store.mask):
            buffer[address] = value

    def converted(self, x: tir.Value, dtype: str) -> tir.Value:
        """A register's value in another dtype. CUDA's own casts of floats flush denormals."""
        are_floats = is_float(dtype) and is_float(tir.dtype_of(x))
        return self.scalars.cast(x, dtype) if are_floats else x.astype(dtype)

    def combined(self, reducer: str, a: tir.Value, b: tir.Value) -> tir.Value:
        op = {"max": "maximum", "min": "minimum"}.get(reducer, reducer)
        # "max" and "min" may drop a NaN, but TVM's own would end in a masked store on a CPU.
        is_masked_store = self.scalars.is_vectorized and is_float(tir.dtype_of(a))
        if op in ("maximum", "minimum") and (op == reducer or is_masked_store):
            return self.scalars.extreme(op, a, b)
        return self._operator(op, tir.dtype_of(a), [a, b])

    def _printed(self, node: Node) -> tir.Value:
        op, dtype = node.op, register_dtype(node.dtype)
        if op == "symbol":
            return node.attribute.key
        if op == "constant":
            return self._constant(node)
        if op == "index":
            return self.index(node.args[0]).astype(dtype)
        if op == "nonnegative":
            return self.index(node.args[0]) >= 0
        if op == "quotient":
            return self.register(self._quotient(*node.args))
        is_choice = op in ("select", "minimum", "maximum") and dtype == "int64"
        if is_choice and as_index(node).bounds:
            *condition, a, b = node.args  # Indices, so int32 may do.
            own = self.index_dtype(as_index(a), as_index(b))
            args = [*map(self.value, condition), *(self.index(as_index(x), own) for x in (a, b))]
            return self.register(tir.composed(op, own, args)).astype(dtype)
        operand = self._not_to_add if op in ("multiply", "cast") else self.value
        args = [self.index(x) if isinstance(x, Index) else operand(x) for x in node.args]
        if op in ("bounded", "checked"):
            return args[0]
        if op == "check":
            holds = tir.any_of(args[0], tir.logical_not(args[1]))
            tir.emit(tir.assertion(holds, self.scalars.kind, node.attribute))
            return holds
        if op == "load":
            value = self.buffers[node.attribute][args[0]]
            value = value if node.args[1] is TRUE else tir.if_then_else(args[1], value, 0)
            return self.register(value.astype(dtype))
        if is_masked(node):
            args = [args[0], args[1] if node.args[2] is TRUE else tir.select(args[2], args[1], 1)]
        if op == "cast" and is_float(node.dtype) and is_float(node.args[0].dtype):
            return self.register(self._float_cast(args[0], node.args[0].dtype, node.dtype))
        if op == "cast" and node.args[0].op == "constant" and is_integer(dtype):
            args = [self.register(args[0])]  # TVM refuses a literal that `dtype` cannot hold.
        value = self.register(self._operator(op, dtype, args, node.attribute))
        if op == "multiply" and is_float(dtype) and self.scalars.kind == "llvm":
            # LLVM would contract the product and a later sum into an FMA, and skip its rounding.
            self._unguarded[node] = value
            return self.register(tir.select(tir.intrinsic("isnan", value), math.nan, value))
        return value

    def _constant(self, node: Node) -> tir.Value:
        dtype = register_dtype(node.dtype)
        if not is_float(node.dtype):
            return tir.const(node.attribute, dtype)
        with np.errstate(over="ignore"):
            number = np.array(float.fromhex(node.attribute)).astype(node.dtype).view(dtype).item()
        # The simplifier would take `x * 0` for 0, and `x + 0` for `x`.
        return tir.const(number, dtype) if number else self.register(tir.const(number, dtype))

    def _quotient(self, x: Index, divisor: Index) -> tir.Value:
        dtype = self.index_dtype(x, divisor)
        by = self.index(divisor, dtype)
        by = by if divisor.static else tir.maximum(by, 1)  # The size of a tensor that is empty.
        return tir.intrinsic(
            "truncdiv" if x.is_nonnegative else "floordiv", self.index(x, dtype), by
        )

    def _float_cast(self, x: tir.Value, source: str, dtype: str) -> tir.Value:
        if source in HALF:
            return self.scalars.from_half(x, source)
        return self.scalars.to_half(x, dtype) if dtype in HALF else self.scalars.cast(x, dtype)

    def _operator(self, op: str, dtype: str, args: list[tir.Value], function: Any = None) -> Any:
        if op == "and":
            return reduce(tir.all_of, args)
        if is_float(tir.dtype_of(args[0])):
            if op in ("add", "subtract", "multiply", "divide"):
                return getattr(self.scalars, op)(*args)
            if op in RELATIONS:
                return self.scalars.compare(op, *args)
        return tir.composed(op, dtype, args, function)
