"""Keeps the calls of `F.interpolate` whole, which AOTAutograd would spell as indexing."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from .aten.resizing import is_translated


def keep_resizing(graph: fx.GraphModule) -> None:
    for node in graph.graph.find_nodes(op="call_function", target=F.interpolate):
        if (arguments := _arguments(node)) is None:
            continue
        (x, *options), expected = arguments, node.meta["example_value"]
        with graph.graph.inserting_before(node):
            # Autocast may upcast it.
            x = graph.graph.call_method("to", (x, expected.dtype))
            operator = torch.ops.relax_blas.interpolate.default
            result = graph.graph.call_function(operator, (x, *options))
        result.meta["example_value"] = expected
        node.replace_all_uses_with(result)
        graph.graph.erase_node(node)
    graph.recompile()


def _arguments(node: fx.Node) -> tuple[Any, ...] | None:
    """Those of our operator, if it takes the call."""
    given = inspect.signature(F.interpolate).bind(*node.args, **node.kwargs)
    given.apply_defaults()
    x, sizes, factors, mode, corners, recomputes, antialias = given.args
    image = _example(x)
    sizes, factors = (_per_axis(each, image.ndim - 2) for each in (sizes, factors))
    lengths, scales = _example(sizes), _example(factors)
    is_plain = all(isinstance(size, int | torch.SymInt) for size in lengths or ()) and all(
        isinstance(scale, int | float) for scale in scales or ()
    )
    if recomputes or antialias or not is_plain or not (lengths or scales):
        return None
    if not is_translated(image, lengths, scales, mode):
        return None
    return x, sizes, factors, mode, corners


def _example(argument: Any) -> Any:
    return fx.map_arg(argument, lambda node: node.meta.get("example_value"))


def _per_axis(argument: Any, rank: int) -> Any:
    return argument if isinstance(_example(argument), list | tuple | None) else [argument] * rank
