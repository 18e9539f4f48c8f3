"""Works out each column of a tensor as a sum of products of other tensors' columns.

A rotary embedding has many spellings in slices, signs, stacks and reshapes. Evaluating them on the
columns' names gives one answer for all. The leading axes must stay as they are throughout.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
from tvm import relax

from ...descriptions.dtypes import is_exact_upcast
from ...descriptions.sizes import volume
from ...ir.queries import dtype_of, op_name
from ..effects import RESHAPES
from ..graph import Graph
from ..view import View
from ..view_operators import view_of

MAX_COLUMNS = 1024
_MAX_DEPTH = 24
_ARITHMETIC = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply}


class Leaf(NamedTuple):
    """A tensor that is not looked into. Its columns are all its axes after the first `lead`."""

    tensor: relax.Expr
    lead: int


class Column(NamedTuple):
    leaf: int  # Indexes `ColumnTracer.leaves`.
    position: int


class Monomial(NamedTuple):
    sign: int
    factors: tuple[Column, ...]


@dataclass(frozen=True)
class Sum:
    products: tuple[Monomial, ...]

    def __add__(self, other: Sum) -> Sum:
        return Sum(self.products + other.products)

    def __neg__(self) -> Sum:
        return Sum(tuple(Monomial(-sign, factors) for sign, factors in self.products))

    def __sub__(self, other: Sum) -> Sum:
        return self + -other

    def __mul__(self, other: Sum) -> Sum:
        (mine,), (theirs,) = self.products, other.products
        return Sum((Monomial(mine.sign * theirs.sign, mine.factors + theirs.factors),))


class Formula(NamedTuple):
    sums: np.ndarray  # A `Sum` for each column, in the shape of the columns' axes.
    # The bindings from the products on, and those that only bring their factors into place.
    arithmetic: tuple[relax.Var, ...] = ()
    views: tuple[relax.Var, ...] = ()


class ColumnTracer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.leaves: list[Leaf] = []
        self._stored: dict[tuple[int, int], Formula] = {}

    def evaluate(
        self, expr: relax.Expr, rank: int, summed: bool = True, depth: int = _MAX_DEPTH
    ) -> Formula | None:
        """The last `rank` axes are the columns. Unless `summed`, each is a column of one leaf."""
        shape = self._graph.shape(expr)
        if shape is None or not 0 < rank <= len(shape):
            return None
        sizes = [size.static or 0 for size in shape[-rank:]]
        if not 0 < np.prod(sizes, dtype=float) <= MAX_COLUMNS:
            return None
        found = self._look_into(expr, rank, summed, depth - 1) if depth else None
        if found is None:
            return self._leaf(Leaf(expr, len(shape) - rank), sizes)
        sums = np.broadcast_to(found.sums, sizes)
        if summed and found.arithmetic:
            return Formula(sums, (*found.arithmetic, expr), found.views)
        if summed and op_name(self._graph.values[expr]) == "multiply":
            return Formula(sums, (expr,), found.views)
        return Formula(sums, (), (*found.views, expr))

    def _leaf(self, leaf: Leaf, sizes: list[int]) -> Formula:
        key = hash(leaf.tensor), leaf.lead
        if key not in self._stored:
            columns = (Column(len(self.leaves), i) for i in range(int(np.prod(sizes))))
            sums = np.array([Sum((Monomial(1, (column,)),)) for column in columns])
            self._stored[key] = Formula(sums.reshape(sizes))
            self.leaves.append(leaf)
        return self._stored[key]

    def _look_into(self, var: relax.Var, rank: int, summed: bool, depth: int) -> Formula | None:
        call = self._graph.producer(var)
        name = op_name(call)
        if call is None or name not in ("astype", "negative", "concat", *_ARITHMETIC):
            return self._moved(var, rank, summed and name in RESHAPES, depth)
        if name in _ARITHMETIC and not summed:
            return None
        operands = getattr(call.args[0], "fields", ()) if name == "concat" else call.args
        found = [self.evaluate(x, rank, summed and name != "multiply", depth) for x in operands]
        parts = [part for part in found if part]
        if not parts or len(parts) < len(found):
            return None
        arrays = [part.sums for part in parts]
        arithmetic = tuple(var for part in parts for var in part.arithmetic)
        if name == "concat":
            if call.attrs.axis is None:
                return None
            if (axis := int(call.attrs.axis) % var.ty.ndim - var.ty.ndim) < -rank:
                return None
            sums = np.concatenate(arrays, axis)
        elif name in _ARITHMETIC:
            if name != "multiply" and not all(part.arithmetic for part in parts):
                return None
            sums = reduce(_ARITHMETIC[name], arrays)
        else:
            sums = -arrays[0] if name == "negative" else arrays[0]
        if not arithmetic and name != "multiply":
            leaf, *others = {array.flat[0].products[0].factors[0].leaf for array in arrays}
            if others or not is_exact_upcast(dtype_of(self.leaves[leaf].tensor), dtype_of(var)):
                return None
        return Formula(sums, arithmetic, tuple(var for part in parts for var in part.views))

    def _moved(self, var: relax.Var, rank: int, summed: bool, depth: int) -> Formula | None:
        move, lead = view_of(self._graph, var), var.ty.ndim - rank
        if move is None or (shape := self._graph.shape(move.source)) is None:
            return None
        whole = View.contiguous(shape)
        view, length = move.change(whole), volume(shape[lead:]).static
        if view is None or view.axes[:lead] != whole.axes[:lead] or view.offset.symbols:
            return None
        if not (source := self.evaluate(move.source, len(shape) - lead, summed, depth)):
            return None
        positions = np.array(view.offset.factor)
        for run in (run for axis in view.axes[lead:] for run in axis):
            if run.size.symbols or run.stride.symbols:
                return None
            positions = np.add.outer(positions, np.arange(run.size.factor) * run.stride.factor)
        if positions.max() >= length:
            return None
        sums = source.sums.ravel()[positions.reshape([size.factor for size in view.shape[lead:]])]
        return Formula(sums, source.arithmetic, source.views + move.bindings[:-1])
