"""Rewrites layers of experts so that each row names its expert, which is what the kernels take.

A model sorts its rows by expert for `_grouped_mm`, and restores their order afterwards. If all that
it does in between treats the rows alike, both steps are dropped. Or it gathers a weight for each
row, and then that copy is dropped.
"""

import operator
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .aten.translator import REDUNDANT
from .row_steps import (
    COPIES,
    RESHAPES,
    drop_covered_masks,
    is_pointwise,
    keeps_rows,
    same,
    shape,
    unmasked,
)

aten, ours = torch.ops.aten, torch.ops.relax_blas
_GROUPED = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")
# The operators that can restore an order, each with the position of the rows among its arguments.
_RESTORED = {aten.index.Tensor: 0, aten.index_put.default: 2, aten.index_copy.default: 3}


def route_rows(module: fx.GraphModule) -> None:
    graph, before = module.graph, set(module.graph.nodes)
    for sort in [x for x in graph.nodes if x.target in (aten.sort.default, aten.sort.stable)]:
        _drop_sort(sort)
    for product in graph.find_nodes(op="call_function", target=aten.bmm.default):
        _drop_gather(product)
    if before == set(graph.nodes):
        return
    for node in list(graph.nodes):
        if str(node.target) in REDUNDANT:
            graph.erase_node(node)
        elif (simpler := _simplified(node)) is not None:
            node.replace_all_uses_with(simpler)
    graph.eliminate_dead_code()
    drop_covered_masks(graph)
    graph.eliminate_dead_code()
    module.recompile()


def _call(before: fx.Node, target: Any, *arguments: Any, **options: Any) -> fx.Node:
    values = fx.node.map_arg(arguments, lambda x: x.meta["val"])
    with before.graph.inserting_before(before), detect_fake_mode([values, before.meta["val"]]):
        node = before.graph.call_function(target, arguments, options)
        node.meta["val"] = target(*values, **options)
    return node


def _count_up(before: fx.Node, count: Any, like: fx.Node) -> fx.Node:
    return _call(before, aten.arange.start_step, 0, count, device=like.meta["val"].device)


def _row_index(node: fx.Node) -> fx.Node | None:
    """`ids`, if the node is `x[ids]` for a vector of them."""
    ids = node.args[1] if node.target in (aten.index.Tensor, aten.index_put.default) else []
    if len(ids) != 1 or ids[0] is None or len(shape(ids[0])) != 1:
        return None
    return ids[0] if ids[0].meta["val"].dtype in (torch.int32, torch.int64) else None


def _is_count_up(node: Any) -> bool:
    if getattr(node, "target", None) is not aten.arange.start_step:
        return False
    return bool(node.args[0] == 0 and node.args[2:] in ((), (1,)))


def _drop_sort(sort: fx.Node) -> None:
    routes, results = sort.args[0], {user.args[1]: user for user in sort.users}
    is_plain = not any((*sort.args[2:], sort.kwargs.get("descending")))
    if len(results) != 2 or len(sort.users) != 2 or not is_plain or len(shape(routes)) != 1:
        return
    region = _Region(results[0], results[1])
    if routes.meta["val"].is_floating_point() or not region.is_closed() or not region.products:
        return
    for product in region.products:
        product.replace_all_uses_with(
            _call(product, ours.routed_mm.default, *product.args[:2], routes)
        )
        product.graph.erase_node(product)
    for node in region.restored:
        node.replace_all_uses_with(node.args[_RESTORED[node.target]])
    count_up = _count_up(sort, _call(sort, aten.sym_size.int, routes, 0), routes)
    results[0].replace_all_uses_with(routes)
    results[1].replace_all_uses_with(count_up)


class _Region:
    """The tensors whose rows are in the order of one sort."""

    def __init__(self, routes: fx.Node, order: fx.Node) -> None:
        self._routes, self._order, self._rows = routes, order, shape(order)[0]
        self._sorted, self._inverses = {routes, order}, set[fx.Node]()
        self.products: list[fx.Node] = []
        self.restored: list[fx.Node] = []

    def is_closed(self) -> bool:
        """Whether nothing else can tell the order."""
        for node in self._order.graph.nodes:
            inputs = set(node.all_input_nodes)
            if inputs.isdisjoint(self._sorted | self._inverses) or self._ignores_order(node):
                continue
            if self._restores(node):
                self.restored.append(node)
            elif not inputs.isdisjoint(self._inverses):
                return False
            elif self._is_inverse(node):
                self._inverses.add(node)
            elif self._keeps_rows(node):
                self._sorted.add(node)
            else:
                return False
        return True

    def _ignores_order(self, node: fx.Node) -> bool:
        likes = (aten.empty_like.default, aten.full_like.default, aten.sym_size.int)
        return node.target in (aten.histc.default, *likes) or str(node.target) in REDUNDANT

    def _restores(self, node: fx.Node) -> bool:
        if node.target not in _RESTORED or node.args[_RESTORED[node.target]] not in self._sorted:
            return False
        if node.target is aten.index.Tensor:
            return _row_index(node) in self._inverses
        if node.target is aten.index_copy.default:
            is_by_order = node.args[1:3] == (0, self._order)
        else:
            is_by_order = _row_index(node) is self._order and not any(node.args[3:])
        shapes = shape(node), shape(node.args[_RESTORED[node.target]])
        return is_by_order and len(shapes[0]) == len(shapes[1]) and all(map(same, *shapes))

    def _is_inverse(self, node: fx.Node) -> bool:
        if node.target is not aten.index_put.default or _row_index(node) is not self._order:
            return False
        sizes = (shape(each)[0] for each in (node, node.args[2]))
        is_whole = len(shape(node)) == 1 and not any(node.args[3:]) and _is_count_up(node.args[2])
        return is_whole and all(same(size, self._rows) for size in sizes)

    def _keeps_rows(self, node: fx.Node) -> bool:
        target = node.target
        if str(target) in _GROUPED:
            return self._is_product(node)
        if target is aten.index.Tensor:
            return _row_index(node) in self._sorted and node.args[0] not in self._sorted
        if not keeps_rows(node, self._sorted, self._rows):
            return False
        others = (x for x in node.all_input_nodes if x not in self._sorted)
        return not is_pointwise(node) or all(
            len(shape(x)) < len(shape(node)) or same(shape(x)[0], 1)
            for x in others
            if isinstance(x.meta["val"], torch.Tensor)
        )

    def _is_product(self, node: fx.Node) -> bool:
        """Whether its groups end where the sorted routes change."""
        given = [*node.args, *node.kwargs.values(), None]
        rows, weights, ends, *rest = given
        if rows not in self._sorted or weights in self._sorted or not ends or any(rest):
            return False
        counts = _uncast(ends).args[0] if _uncast(ends).target is aten.cumsum.default else None
        if counts is None or _uncast(counts).target is not aten.histc.default:
            return False
        (counted, *bins), experts = _uncast(counts).args, shape(weights)[0]
        sources = self._routes, self._routes.args[0].args[0]
        # Either range gives each expert a bin. The second also counts one beyond them.
        tops = [experts - 1, *[experts] * _is_below(sources[1], experts)]
        is_by_expert = experts > 1 and any(bins == [experts, 0, top] for top in tops)
        if not is_by_expert or _uncast(counted) not in sources or len(shape(weights)) != 3:
            return False
        self.products.append(node)
        return len(shape(rows)) == 2


def _uncast(node: fx.Node) -> fx.Node:
    """Before any casts that keep a count."""
    wide = (torch.int32, torch.int64, torch.float32, torch.float64)
    is_cast = node.target is aten._to_copy.default and node.meta["val"].dtype in wide
    return _uncast(node.args[0]) if is_cast else node


def _drop_gather(product: fx.Node) -> None:
    """`bmm(x[:, None], w[routes])`, or `bmm(w[routes], x[:, :, None])`."""
    for side in (1, 0):
        gathered, x = product.args[side], product.args[1 - side]
        while gathered.target in (aten.expand.default, aten.view.default):
            if tuple(map(str, shape(gathered))) != tuple(map(str, shape(gathered.args[0]))):
                break
            gathered = gathered.args[0]
        routes = _row_index(gathered) if gathered.target is aten.index.Tensor else None
        if routes is None or not same(shape(x)[2 - side], 1):
            continue
        weights, experts = gathered.args[0], shape(gathered.args[0])[0]
        if not isinstance(experts, int):
            continue
        if not _is_below(routes, experts):  # An index out of range stays an error.
            every = _count_up(product, experts, routes)
            routes = _call(product, aten.index.Tensor, every, [routes])
        weights = weights if side else _call(product, aten.permute.default, weights, [0, 2, 1])
        rows = _call(product, aten.squeeze.dims, x, [2 - side])
        result = _call(product, ours.routed_mm.default, rows, weights, routes)
        product.replace_all_uses_with(_call(product, aten.unsqueeze.default, result, 2 - side))
        return


def _is_below(node: fx.Node, limit: Any) -> bool:
    """Whether every value is known to be from 0 up to, and without, `limit`."""
    if node.target in (*RESHAPES, *COPIES):
        return _is_below(node.args[0], limit)
    if node.target is aten.clamp.default and all(isinstance(x, int) for x in node.args[1:]):
        return len(node.args) == 3 and 0 <= node.args[1] <= node.args[2] < limit
    if node.target is not operator.getitem or node.args[0].target is not aten.topk.default:
        return False
    scores, axis = node.args[0].args[0], [*node.args[0].args, -1][2]
    return node.args[1] == 1 and statically_known_true(shape(scores)[axis] <= limit)


def _is_never(mask: fx.Node) -> bool:
    if mask.target in RESHAPES:
        return _is_never(mask.args[0])
    return mask.target is aten.ge.Scalar and _is_below(*mask.args)


def _simplified(node: fx.Node) -> fx.Node | None:
    """Drops the guards against routes that no expert has, and the gathers that only repeat."""
    if node.target is aten.where.self and _is_never(node.args[0]):
        return unmasked(node)
    if node.target is aten.clamp.default and len(node.args) == 3 and node.args[1] in (None, 0):
        is_idle = isinstance(node.args[2], int) and _is_below(node.args[0], node.args[2] + 1)
        return node.args[0] if is_idle else None
    if node.target is not aten.index.Tensor or (ids := _row_index(node)) is None:
        return None
    x, count = node.args[0], shape(node.args[0])[0]
    is_route = any(user.target is ours.routed_mm.default for user in ids.users)
    if is_route and isinstance(count, int) and _is_below(ids, count):
        return _call(node, ours.by_route.default, x, ids)
    places, repeats = ids, 1
    if ids.target is aten.div.Tensor_mode and ids.kwargs["rounding_mode"]:
        places, repeats = ids.args
    if not _is_count_up(places) or not isinstance(repeats, int):
        return None
    if not same(count * repeats, shape(ids)[0]) or (repeats > 1 and len(shape(x)) != 2):
        return None
    if repeats == 1:
        return x
    spread = _call(
        node, aten.expand.default, _call(node, aten.unsqueeze.default, x, 1), [-1, repeats, -1]
    )
    copied = _call(node, aten.clone.default, spread)
    return _call(node, aten.view.default, copied, [-1, _call(node, aten.sym_size.int, x, 1)])
