"""Gives results the strides that they have in eager, on which a later `view` may depend.

A graph's outputs are laid out as torch's fake tensors predict. For some operators that prediction
is wrong once an operand is not contiguous, in ways that vary with the device and the release. So
each such call is run once on scratch tensors, and the graph then asks for the order that it gave.
"""

from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._pytree import tree_leaves, tree_map

from ...ir.shapes import inverse_order
from .aten import memory_order

# By the name of the function or method.
_MISPREDICTED = {
    *("batch_norm", "group_norm", "instance_norm"),
    *("adaptive_avg_pool1d", "adaptive_avg_pool2d", "max_pool1d"),
    *("channel_shuffle", "pixel_shuffle", "pixel_unshuffle", "pad", "roll"),
    *("copysign", "div", "floor_divide", "floordiv", "log_sigmoid", "pow", "xlogy"),
}


def keep_eager_strides(module: fx.GraphModule) -> None:
    graph = module.graph
    orders: dict[str, list[int]] = {}
    # The fake values of the nodes whose strides may no longer be those that Dynamo traced.
    corrected: dict[fx.Node, Any] = {}
    for node in [each for each in graph.nodes if each.op in ("call_function", "call_method")]:
        result = node.meta.get("example_value")
        is_suspect = getattr(node.target, "__name__", node.target) in _MISPREDICTED
        is_changed = any(x in corrected for x in node.all_input_nodes)
        if not _tensors(result) or not (is_suspect or is_changed):
            continue
        arguments = fx.map_arg(
            (node.args, node.kwargs), lambda x: corrected.get(x, x.meta.get("example_value"))
        )
        if is_changed:
            with _tensors(result)[0].fake_mode:
                corrected[node] = result = _call(node, *arguments)
        if not is_suspect or not isinstance(result, torch.Tensor):
            continue
        if all(_concrete(x).is_contiguous() for x in _tensors(arguments)):
            continue
        layouts = [_concrete(x).stride() for x in _tensors(arguments)]
        if (key := repr((node.target, arguments, layouts))) not in orders:
            with unset_fake_temporarily(), torch.no_grad():
                orders[key] = memory_order(_call(node, *tree_map(_scratch, arguments)))
        laid_out = _in_order(node, orders[key])
        if orders[key] != memory_order(_concrete(result)):
            with _tensors(result)[0].fake_mode:
                permuted = result.permute(orders[key]).contiguous()
                corrected[laid_out] = permuted.permute(inverse_order(orders[key]))
    module.recompile()


def _tensors(values: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def _call(node: fx.Node, args: Any, kwargs: Any) -> Any:
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def _example_number(value: Any) -> Any:
    """Asking for a symbol's value in another way would make Dynamo guard it."""
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat)
    return (value.node.hint or 2) if is_symbolic else value


def _concrete(fake: torch.Tensor, device: Any = "meta") -> torch.Tensor:
    shape, strides = ([*map(_example_number, each)] for each in (fake.shape, fake.stride()))
    with unset_fake_temporarily():
        return torch.empty_strided(shape, strides, dtype=fake.dtype, device=device)


def _scratch(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return _example_number(value)
    tensor = _concrete(value, value.device)
    tensor.untyped_storage().fill_(1)  # No element is zero, in any dtype.
    return tensor


def _in_order(node: fx.Node, order: list[int]) -> fx.Node:
    """Has the node's users read it with its axes in this order in memory. No kernel results."""
    users, graph = list(node.users), node.graph
    with graph.inserting_before(node.next):
        dense = graph.call_method("contiguous", (graph.call_method("permute", (node, order)),))
        laid_out = graph.call_method("permute", (dense, inverse_order(order)))
    laid_out.meta["example_value"] = node.meta["example_value"]
    for user in users:
        user.replace_input_with(node, laid_out)
    return laid_out
