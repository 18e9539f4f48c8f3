"""Finds the inputs of an AOTAutograd graph that are better overwritten by the graph itself."""

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .views import owner

_PARTIAL_WRITES = ("index_put", "index_copy", "scatter", "slice_scatter", "select_scatter")


def updates_of(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Each input with its new value, if the graph writes to a part of any.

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
    operators = (getattr(owner(new).target, "__name__", "") for new in updates.values())
    return updates if any(name.split(".")[0] in _PARTIAL_WRITES for name in operators) else {}


def _can_replace(old: fx.Node, new: fx.Node) -> bool:
    a, b = old.meta["val"], new.meta["val"]
    if owner(new).op == "placeholder" or (a.dtype, a.device, a.ndim) != (b.dtype, b.device, b.ndim):
        return False
    layouts = [[*x.shape, *_steps(x)] for x in (a, b)]
    return not a.is_neg() and statically_known_true(sym_eq(*layouts))


def _steps(x: torch.Tensor) -> list[int]:
    pairs = zip(x.shape, x.stride(), strict=True)
    return [0 if statically_known_true(size == 1) else step for size, step in pairs]
