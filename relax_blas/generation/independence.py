"""Checks that a traced model treats each packed token on its own, but for our operators.

Anything else that works along the tokens would leak between sequences, or lose the earlier chunks
of one. So would a position that is counted from the start of the step.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx

from ..frontends.errors import ModelError

# These keep the size of an axis along which they work.
_ALONG_AN_AXIS = {
    *("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "roll", "flip", "sort", "argsort"),
    *("softmax", "_softmax", "log_softmax", "_log_softmax", "slice_scatter"),
}
_GATHERS = {"index", "index_select", "gather", "index_put", "index_add", "scatter", "scatter_add"}
_WINDOWS = {"convolution", "conv1d"}


def _tensors(node: fx.Node) -> Iterator[torch.Tensor]:
    value = node.meta.get("val")
    return filter(torch.is_tensor, value if isinstance(value, list | tuple) else [value])


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def check_independence(graph: fx.Graph, given_inputs: Mapping[str, fx.Node]) -> None:
    """The inputs are those of `step_inputs`."""
    tokens = given_inputs["ids"].meta["val"].shape[0].node.expr

    def axes(x: torch.Tensor) -> dict[int, Any]:
        sizes = {i: n.node.expr for i, n in enumerate(x.shape) if isinstance(n, torch.SymInt)}
        return {i: size for i, size in sizes.items() if size.has(tokens)}

    def refuse(node: fx.Node) -> None:
        raise ModelError(f"it applies {_name(node)} across its tokens")

    live = {graph.output_node()}
    for node in reversed(graph.nodes):
        live.update(node.all_input_nodes if node in live else ())
    # The integers that come from an arange over the tokens, from the offsets that turn it into
    # positions, and from the inputs that tell where sequences start and end.
    counted, shifts = set(), {given_inputs["offsets"]}
    selectors = {given_inputs["logit_rows"], given_inputs["query_starts"]}
    for node in (x for x in graph.nodes if x in live and x.op == "call_function"):
        if not (results := [*_tensors(node)]):
            continue
        name, inputs = _name(node), set(node.all_input_nodes)
        given = [x for each in node.all_input_nodes for x in _tensors(each)]
        for own in map(axes, results):
            if len(own) > 1 or any(not (size / tokens).is_Integer for size in own.values()):
                refuse(node)
        is_selection = name in _GATHERS and inputs & selectors
        if any(map(axes, given)) and not any(map(axes, results)) and not is_selection:
            refuse(node)
        if name in _ALONG_AN_AXIS and _worked_axes(node, given[0].ndim) & axes(given[0]).keys():
            refuse(node)
        if name in _WINDOWS and given[1].shape[2:].numel() > 1 and axes(given[0]).keys() - {0}:
            refuse(node)

        if inputs & selectors and not results[0].is_floating_point():
            selectors.add(node)
        elif name == "arange" and axes(results[0]):
            counted.add(node)
        elif name == "add" and inputs & counted and inputs & shifts:
            continue
        elif inputs & (counted | shifts):
            # To number the tokens in order to gather or scatter them, as experts do, is harmless.
            if name in _GATHERS and axes(given[0]) and node.args[0] not in counted | shifts:
                continue
            if results[0].is_floating_point() or name in _GATHERS:
                raise ModelError("it counts its tokens' positions itself")
            (counted if inputs & counted else shifts).add(node)


def _worked_axes(node: fx.Node, rank: int) -> set[int]:
    for position, argument in enumerate(node.target._schema.arguments):
        if argument.name in ("dim", "dims"):
            given = node.kwargs.get(argument.name, argument.default_value)
            dims = node.args[position] if position < len(node.args) else given
            return {x % rank for x in ([dims] if isinstance(dims, int) else dims or range(rank))}
    return {rank - 1}
