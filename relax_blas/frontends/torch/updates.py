"""Finds the inputs of an AOTAutograd graph that are better overwritten by the graph itself."""

import operator

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .views import owner

_IN_PLACE = {
    *("index_put", "index_copy", "scatter", "slice_scatter", "select_scatter"),
    "linear_attention",
}


def updates_of(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Each input with its new value, if the graph can compute any in place.

    Otherwise torch copies them after the call, so that a call that fails can be made again.
    """
    facts = TracingContext.get().fw_metadata.input_info
    if any(each.mutates_metadata or each.mutates_storage_metadata for each in facts):
        return {}
    inputs = {node.meta.get("desc"): node for node in graph.find_nodes(op="placeholder")}
    output, updates = graph.output_node(), dict[fx.Node, fx.Node]()
    for new, role in zip(output.args[0], output.meta.get("desc", ()), strict=False):
        old = inputs.get(role.mutated_input) if isinstance(role, InputMutationAOTOutput) else None
        if old is not None and new not in updates.values() and _can_replace(old, new):
            updates[old] = new
    return updates if any(_operator(owner(new)) in _IN_PLACE for new in updates.values()) else {}


def _operator(node: fx.Node) -> str:
    call = node.args[0] if node.target is operator.getitem else node
    return getattr(call.target, "__name__", "").split(".")[0]


def _can_replace(old: fx.Node, new: fx.Node) -> bool:
    a, b = old.meta["val"], new.meta["val"]
    if owner(new).op == "placeholder" or (a.dtype, a.device, a.ndim) != (b.dtype, b.device, b.ndim):
        return False
    layouts = [[*x.shape, *_steps(x)] for x in (a, b)]
    return not a.is_neg() and statically_known_true(sym_eq(*layouts))


def _steps(x: torch.Tensor) -> list[int]:
    pairs = zip(x.shape, x.stride(), strict=True)
    return [0 if statically_known_true(size == 1) else step for size, step in pairs]
