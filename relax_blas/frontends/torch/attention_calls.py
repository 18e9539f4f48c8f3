"""Prepares the calls of `scaled_dot_product_attention`, before torch picks a kernel for each."""

import torch
from torch import fx

_OPERANDS = ("query", "key", "value")


def prepare_attention(graph: fx.GraphModule) -> None:
    sdpa = torch.nn.functional.scaled_dot_product_attention
    for node in graph.graph.find_nodes(op="call_function", target=sdpa):
        arguments = dict(zip((*_OPERANDS, "attn_mask"), node.args, strict=False)) | node.kwargs
        for name in _OPERANDS:
            _fix_head_dim(arguments[name], bool(arguments.get("enable_gqa")))
        mask = arguments.get("attn_mask")
        if mask is not None and mask.meta["example_value"].dtype == torch.bool:
            with graph.graph.inserting_before(node):
                bias = _as_bias(graph.graph, mask, arguments["query"])
            node.replace_input_with(mask, bias)
    graph.recompile()


def _fix_head_dim(operand: fx.Node, is_grouped: bool) -> None:
    """Kernels need a constant head_dim. Asking for a symbol's value makes Dynamo guard it."""
    shape = operand.meta["example_value"].shape
    int(shape[-1])
    if is_grouped:
        int(shape[-3])


def _as_bias(graph: fx.Graph, mask: fx.Node, query: fx.Node) -> fx.Node:
    """Turns a boolean mask into a bias of -inf before torch does.

    For cuDNN, torch 2.11 would use -65504, with which a fully masked row attends to every key.
    """
    zero = graph.call_method("new_zeros", (query, ()))
    return graph.call_function(torch.where, (mask, zero, -torch.inf))
