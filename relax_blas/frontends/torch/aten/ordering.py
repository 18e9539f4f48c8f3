"""Sorting, searching and counting, and which large operators are better left to torch."""

import math
from functools import partial
from typing import Any

import torch
import tvm
from torch import fx
from tvm import relax
from tvm.relax import op

from .... import tir
from ....ir.gathering import gather
from ....ir.queries import dtype_of, is_empty, is_float, op_name, shape_of
from ....ops.experts import histogram
from ...common.slicing import replaced, window
from ...errors import ModelError
from .registry import Site, lowers
from .scatter_add import is_sparse

aten = torch.ops.aten
# On a GPU these kernels compare each element with a whole axis, which pays only up to here.
_MOST_COMPARISONS, _LONGEST_ROW = 1 << 27, 2048


def is_faster_in_torch(node: fx.Node) -> bool:
    def sizes(each: fx.Node) -> list[int]:
        return [n if isinstance(n, int) else n.node.hint or 1 for n in each.meta["val"].shape] or [
            1
        ]

    if node.target in (aten.topk.default, aten.sort.default, aten.sort.stable):
        position = 2 if node.target is aten.topk.default else 1
        axis = node.args[position] if len(node.args) > position else node.kwargs.get("dim", -1)
        return sizes(node.args[0])[axis] > _LONGEST_ROW
    if node.target is aten.histc.default:
        return math.prod(sizes(node.args[0])) * sizes(node)[0] > _MOST_COMPARISONS
    if node.target in (aten.scatter_add.default, aten.index_add.default):
        axis, updates = node.args[1], sizes(node.args[3])[node.args[1]]
        is_dense = not is_sparse([*node.meta["val"].shape] or [1], axis, updates)
        return is_dense and math.prod(sizes(node)) * updates > _MOST_COMPARISONS
    return False


class SortStays(ModelError):
    """The import has kept a long sort that `may_be_dropped`."""


def may_be_dropped(node: fx.Node) -> bool:
    """Whether it may only sort or count rows for a grouped matmul, which the import then omits."""
    if node.target not in (aten.sort.default, aten.sort.stable, aten.histc.default):
        return False
    return any("grouped_mm" in str(other.target) for other in node.graph.nodes)


def refuse_long_sorts(mod: tvm.IRModule) -> None:
    for binding in (each for block in mod["main"].body.blocks for each in block.bindings):
        if op_name(binding.value) == "argsort":
            length = shape_of(binding.var)[binding.value.attrs.axis]
            if not isinstance(length, int) or length > _LONGEST_ROW:
                raise SortStays("torch's own sort is faster at this size")


def _sortable(site: Site, x: relax.Expr) -> relax.Expr:
    """TVM sorts only these dtypes on the CPU."""
    x = site.reshape(x, shape_of(x) or [1])
    is_narrow = not is_float(dtype_of(x)) and dtype_of(x) != "int64"
    return site.cast(x, "int32") if is_narrow else site.upcast(x)


@lowers("topk")
def _top(site: Site, x: relax.Expr, count: Any, axis: int, largest: bool, _sorted: bool) -> Any:
    if not isinstance(count, int) or count == 0:
        return [window(site, y, axis, 0, count, 1) for y in _sort(site, x, axis, largest)]
    both = site.blocks.emit(op.topk(_sortable(site, x), count, axis, "both", largest, "int64"))
    return [site.reshape(site.emit(both[index]), site.shape) for index in (0, 1)]


@lowers("sort")
def _sort(site: Site, x: relax.Expr, axis: int, descending: bool) -> Any:
    shape, x = shape_of(x), _sortable(site, x)
    order = site.emit(op.argsort(x, axis, descending, "int64"))
    values = gather(
        site, x, order, shape_of(x), lambda i, at: replaced(i, axis, at(*i)), wrap=False
    )
    return [site.reshape(y, shape) for y in (values, order)]


lowers("sort.stable")(lambda site, x, _stable, *rest: _sort(site, x, *rest))


@lowers("bucketize.Tensor")
def _bucketize(site: Site, x: Any, edges: relax.Expr, _int32: bool, right: bool) -> relax.Expr:
    """A binary search, with a stage for each step. A NaN comes after every edge."""
    if not isinstance(count := shape_of(edges)[0], int):
        raise ModelError("the number of boundaries must be static")
    x, edges = site.upcast(x), site.upcast(edges)

    def advance(step: int, index: list[Any], passed: Any, x: Any, edges: Any) -> Any:
        further = tir.minimum(passed(*index) + step, count)
        edge, value = edges(further - 1), x(*index)
        return tir.select(edge > value if right else edge >= value, passed(*index), further)

    passed = site.broadcast(relax.const(0, "int32"), site.shape)
    for bit in reversed(range(0 if is_empty(site.shape) else count.bit_length())):
        passed = site.compute("bucketize", site.shape, partial(advance, 1 << bit), passed, x, edges)
    return passed


@lowers("histc")
def _histogram(site: Site, x: relax.Expr, bins: int, low: float, high: float) -> relax.Expr:
    if not low < high:
        raise ModelError("min and max must be given")
    if is_empty(shape_of(x)):
        return site.broadcast(relax.const(0, "int32"), [bins])
    x = site.reshape(x, [math.prod(shape_of(x))])
    x = site.upcast(x) if is_float(dtype_of(x)) else site.cast(x, "int64")
    return site.emit(histogram(x, bins, low, high))
