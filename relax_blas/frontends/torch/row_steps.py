"""Steps that compute each row of a tensor from the same row of others, and masks between them."""

import operator
from collections.abc import Set
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten, ours = torch.ops.aten, torch.ops.relax_blas
COPIES = (aten.clone.default, aten.alias.default)
RESHAPES = {aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default}
RESHAPES |= {aten.squeeze.dims, aten.squeeze.dim}
_SLICES = {aten.slice.Tensor: 1, aten.split_with_sizes.default: 2}


def shape(node: fx.Node) -> torch.Size:
    return node.meta["val"].shape


def same(a: Any, b: Any) -> bool:
    return statically_known_true(a == b)


def is_pointwise(node: fx.Node) -> bool:
    moves = (aten._to_copy.default, aten.copy.default, *COPIES)
    return node.target in moves or torch.Tag.pointwise in getattr(node.target, "tags", ())


def keeps_rows(node: fx.Node, followed: Set[fx.Node], rows: Any) -> bool:
    """Whether a row of its inputs among `followed` reaches only that row of its result."""
    if node.target is operator.getitem:
        return True
    if node.target in _SLICES:
        place = _SLICES[node.target]
        axis = node.args[place] if len(node.args) > place else 0
        return bool(axis % len(shape(node.args[0])))
    if not isinstance(node.meta.get("val"), torch.Tensor) or not shape(node):
        return False
    ranks = {len(shape(x)) for x in node.all_input_nodes if x in followed}
    is_aligned = node.target in RESHAPES or (is_pointwise(node) and ranks == {len(shape(node))})
    return is_aligned and same(shape(node)[0], rows)


def unmasked(node: fx.Node) -> fx.Node | None:
    """What `where` passes where its mask is false, if that already has the result's form."""
    if node.target is not aten.where.self:
        return None
    forms = {(str(shape(x)), x.meta["val"].dtype) for x in (node, node.args[2])}
    return node.args[2] if len(forms) == 1 else None


def drop_covered_masks(graph: fx.Graph) -> None:
    """Rows that are overwritten in the end need no mask before, which would keep steps apart."""
    for node in graph.find_nodes(op="call_function", target=aten.where.self):
        if (source := unmasked(node)) is not None and _is_covered(node):
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def _is_covered(where: fx.Node) -> bool:
    mask = where.args[0]
    sizes = shape(mask)
    if len(sizes) != 2 or len(shape(where)) != 2 or not same(sizes[1], 1):
        return False
    rows, changed, pending = shape(where)[0], {where}, [where]
    while pending:
        source = pending.pop()
        for node in source.users:
            is_overwritten = node.target is aten.where.self and node.args[0] is mask
            if node.target is aten.sym_size.int:
                continue
            if node.target is ours.routed_mm.default:
                is_by_row = source not in node.args[1:]
            else:
                # An integer could become a divisor.
                is_by_row = keeps_rows(node, {source}, rows) and not _is_integer(node)
            if not is_by_row:
                return False
            if is_overwritten and source is not node.args[1] and len(shape(node)) == 2:
                continue
            if node not in changed:
                changed.add(node)
                pending.append(node)
    return True


def _is_integer(node: fx.Node) -> bool:
    value = node.meta["val"]
    return isinstance(value, torch.Tensor) and not (
        value.is_floating_point() or value.dtype is torch.bool
    )
