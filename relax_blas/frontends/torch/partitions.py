"""Splits an ATen graph into partitions that are compiled, around the operators that torch runs."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support
from torch.utils._pytree import tree_leaves, tree_map

from ..errors import ModelError
from .aten import Translator
from .aten.ordering import is_faster_in_torch, may_be_dropped
from .aten.sizes import expression
from .aten.translator import REDUNDANT, dtype_name
from .compiled import CompiledGraph, Settings, cause_of
from .fallback import warn, with_fallback
from .views import is_view

# A partition with none of these would be no faster than torch.
_WORTH_COMPILING = ("mm", "attention", "convolution", "norm", "softmax", "mean", "recurrent")


def partitioned(
    module: fx.GraphModule, updates: Mapping[fx.Node, fx.Node], settings: Settings, sort_stays: bool
) -> Callable[..., Any] | None:
    """None if no operator is to blame for the graph's refusal, or nothing is left to compile."""
    graph, refusals = module.graph, _Refusals(module)
    # These would have partitions return the tensors that they check.
    for node in [node for node in graph.nodes if str(node.target) in REDUNDANT]:
        graph.erase_node(node)
    lacking = [
        node
        for node in graph.nodes
        if _reads_values(node)
        or (is_faster_in_torch(node) and (sort_stays or not may_be_dropped(node)))
        or (_computes(node) and refusals.refuses(node))
    ]
    if not lacking:
        return None
    left = _left_to_torch(graph, lacking)
    support = create_op_support(lambda _modules, node: _computes(node) and node not in left)
    partitioner = CapabilityBasedPartitioner(module, support, allows_single_node_partition=True)
    worthwhile = [
        partition
        for partition in partitioner.propose_partitions()
        if any(word in _name(node) for node in partition.nodes for word in _WORTH_COMPILING)
        or not partition.nodes.keys().isdisjoint(updates.values())
    ]
    if not worthwhile:
        return None
    places = {old.name: graph.output_node().args[0].index(new) for old, new in updates.items()}
    module = partitioner.fuse_partitions(worthwhile)  # It makes the graph anew.
    for call in list(module.graph.find_nodes(op="call_module")):
        _compile_partition(module, call, places, settings)
    module.recompile()
    named = (node for node in lacking if node.target is not operator.getitem)
    warn(", ".join(sorted({str(node.target) for node in named})), "these operators")
    return module.forward


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "")


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    return [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]


def _computes(node: fx.Node) -> bool:
    """Arithmetic on sizes, and checks of them, are left to Python."""
    return node.op == "call_function" and bool(_tensors(node))


def _reads_values(node: fx.Node) -> bool:
    """As `item` does, which gives no tensor."""
    is_call = node.op == "call_function" and not _name(node).startswith("sym_")
    return is_call and not _tensors(node) and any(map(_tensors, node.all_input_nodes))


def _left_to_torch(graph: fx.Graph, lacking: list[fx.Node]) -> set[fx.Node]:
    """Also the views that those read, which then have the strides that torch has traced."""
    left = {node.args[0] if node.target is operator.getitem else node for node in lacking}
    for node in reversed(graph.nodes):
        is_read = any(user in left for user in node.users)
        if is_read and _computes(node) and is_view(node):
            left.add(node)
    return left | {user for node in left for user in node.users if user.target is operator.getitem}


def _symbols(graph: fx.Graph) -> dict[Any, fx.Node]:
    sizes = (x for x in graph.find_nodes(op="placeholder") if _is_integer(x.meta.get("val")))
    return {expression(node.meta["val"]): node for node in sizes}


def _is_integer(value: Any) -> bool:
    return isinstance(value, torch.SymInt)


class _Refusals:
    """Imports each kind of call by itself, as some are refused only for their arguments."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module, self._symbols = module, _symbols(module.graph)
        self._known: dict[str, bool] = {}

    def refuses(self, node: fx.Node) -> bool:
        call = node.args[0] if node.target is operator.getitem else node
        arguments = fx.node.map_arg((call.args, call.kwargs), lambda x: x.meta.get("val"))
        forms = tree_map(lambda x: (x, x.stride()) if _is_dense(x) else x, arguments)
        key = repr((call.target, forms, None if call is node else node.args[1]))
        if key not in self._known:
            try:
                self._import(call, node)
                self._known[key] = False
            except Exception:  # noqa: BLE001
                self._known[key] = True
        return self._known[key]

    def _import(self, call: fx.Node, result: fx.Node) -> None:
        tensors = [x for node in (*call.all_input_nodes, call) for x in _tensors(node)]
        if not all(map(_is_dense, tensors)) or free_unbacked_symbols(tensors):
            raise ModelError("a tensor is sparse, or its size depends on values")
        graph, copies = fx.Graph(), {}
        for node in dict.fromkeys([*self._symbols.values(), *call.all_input_nodes]):
            copies[node] = graph.placeholder(node.name)
            copies[node].meta = node.meta
        for node in dict.fromkeys([call, result]):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        several = not isinstance(result.meta["val"], torch.Tensor)
        last = copies[result]
        if several:  # Its users say which of its results are needed.
            last = graph.call_function(operator.getitem, (last, 0))
            last.meta["val"] = result.meta["val"][0]
        graph.output((last,))
        translator = Translator(fx.GraphModule(self._module, graph))
        for node in graph.find_nodes(op="placeholder"):
            value = node.meta["val"]
            if isinstance(value, torch.Tensor):
                dtype_name(value.dtype)
                translator.add_input(node)
            elif _is_integer(value) and expression(value) in self._symbols:
                translator.add_input(node)
        translator.translate([last])


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def _compile_partition(
    module: fx.GraphModule, call: fx.Node, places: Mapping[str, int], settings: Settings
) -> None:
    """`places` says which output of the graph is the new value of the input of a name."""
    partition = module.get_submodule(call.target)
    inputs = list(partition.graph.find_nodes(op="placeholder"))
    _pass_symbols(module.graph, call, partition.graph)
    partition.recompile()
    output = partition.graph.output_node()
    is_bare = isinstance(output.args[0], fx.Node)
    results = [output.args[0]] if is_bare else list(output.args[0])
    outside = {call: 0} if is_bare else {user: user.args[1] for user in call.users}
    updates = {}
    for old in (node for node in call.all_input_nodes if node.name in places):
        new = module.graph.output_node().args[0][places[old.name]]
        # Anything else that read the old value might run later.
        if set(old.users) == {call} and new in outside:
            updates[inputs[call.args.index(old)]] = results[outside[new]]

    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    graph.graph_copy(partition.graph, copies)
    graph.output(tuple(copies[node] for node in results))
    try:
        compiled = CompiledGraph(
            fx.GraphModule(partition, graph),
            {copies[a]: copies[b] for a, b in updates.items()},
            settings,
        )
    except Exception as error:  # noqa: BLE001
        warn(cause_of(error, "TVM cannot compile it"), "a part of a graph")
        return
    run = (lambda *given: compiled(given)[0]) if is_bare else (lambda *given: compiled(given))
    partition.forward = with_fallback(
        run, fx.GraphModule(partition, partition.graph).forward, "a part of a graph"
    )


def _pass_symbols(graph: fx.Graph, call: fx.Node, partition: fx.Graph) -> None:
    """A partition may have a size such as `a * b`, and no tensor that tells `a`."""
    values = [x for node in partition.nodes for x in tree_leaves(node.meta.get("val"))]
    used = free_symbols([x for x in values if isinstance(x, torch.Tensor | torch.SymInt)])
    last = partition.find_nodes(op="placeholder")[-1:]
    for symbol, node in _symbols(graph).items():
        if symbol in used and node not in call.args:
            with partition.inserting_after(*last) if last else partition.inserting_before():
                last = [partition.placeholder(node.name)]
            last[0].meta = node.meta
            call.args = (*call.args, node)
