"""Leaves to torch the outputs that share their memory with an input or with another output.

A Relax function returns separate buffers. So it computes only the tensor that such outputs are
views of, and torch then takes the same views of it as the model did.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from .aten import memory_order
from .aten.sizes import expression


def _storages(node: Any) -> set[StorageWeakRef]:
    values = tree_leaves(node.meta.get("val")) if isinstance(node, fx.Node) else []
    tensors = [x for x in values if isinstance(x, torch.Tensor) and x.layout == torch.strided]
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}


def _chain(node: fx.Node) -> list[fx.Node]:
    """From a node through the views that lead to it, back to the tensor that owns the memory."""
    chain = [node]
    while node.args and _storages(node) & _storages(node.args[0]):
        source = node.args[0]
        # One of several results is a view only if the operator that gave them takes views.
        if isinstance(source.meta["val"], list | tuple) and len(_chain(source)) == 1:
            break
        chain.append(node := source)
    return chain


def is_view(node: fx.Node) -> bool:
    return len(_chain(node)) > 1


def owner(node: fx.Node) -> fx.Node:
    return _chain(node)[-1]


def _is_packed(tensor: torch.Tensor) -> bool:
    step = 1
    for axis in reversed(memory_order(tensor)):
        size = tensor.shape[axis]
        if not statically_known_true((size == 1) | (tensor.stride(axis) == step)):
            return False
        step = step * size
    return statically_known_true(tensor.storage_offset() == 0)


class Outputs:
    """Takes the views out of a graph, which then returns `computed`, and `assemble` adds them."""

    def __init__(self, graph: fx.Graph) -> None:
        self._inputs = list(graph.find_nodes(op="placeholder"))
        self._outputs = list(graph.output_node().args[0])
        chains = {node: _chain(node) for node in self._outputs if isinstance(node, fx.Node)}
        sharers = Counter(chain[-1] for chain in chains.values())
        shared = [c for c in chains.values() if sharers[c[-1]] > 1 or c[-1].op == "placeholder"]
        views = {node for chain in shared for node in chain[:-1]}
        self._views = [(n, n.target, n.args, n.kwargs) for n in graph.nodes if n in views]
        read = [source for node, *_ in self._views for source in node.all_input_nodes]
        self.computed = [
            node
            for node in dict.fromkeys([*chains, *read])
            if node not in views and node.op != "placeholder"
        ]
        # The new value of an input that the model wrote to keeps that input's gaps and offset.
        self._with_gaps = [
            node
            for node in dict.fromkeys(chain[-1] for chain in shared)
            if node.op != "placeholder" and not _is_packed(node.meta["val"])
        ]
        graph.output_node().args = (tuple(self.computed),)
        graph.eliminate_dead_code()
        self.is_plain = not self._views and not self._with_gaps
        # Without views, each output is one of these, then the arguments, then what is computed.
        self._constants = [each for each in self._outputs if not isinstance(each, fx.Node)]
        places = {x: i for i, x in enumerate(self._inputs + self.computed, len(self._constants))}
        constants = itertools.count()
        self._places = [
            places.get(each, -1) if isinstance(each, fx.Node) else next(constants)
            for each in self._outputs
        ]

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("is_plain", "_constants", "_places")}

    def assemble(self, arguments: Sequence[Any], computed: Sequence[Any]) -> list[Any]:
        if self.is_plain:
            return list(map([*self._constants, *arguments, *computed].__getitem__, self._places))
        values = dict(zip(self._inputs, arguments, strict=True))
        values.update(zip(self.computed, computed, strict=True))
        for node in self._with_gaps:
            values[node] = self._laid_out(values[node], node.meta["val"], arguments)
        for node, operator, *operands in self._views:
            args, kwargs = fx.node.map_arg(operands, values.__getitem__)
            values[node] = operator(*args, **kwargs)
        return [values[each] if isinstance(each, fx.Node) else each for each in self._outputs]

    def _laid_out(
        self, tensor: torch.Tensor, example: torch.Tensor, arguments: Sequence[Any]
    ) -> torch.Tensor:
        symbols = {
            expression(node.meta["val"]): value
            for node, value in zip(self._inputs, arguments, strict=True)
            if isinstance(node.meta.get("val"), torch.SymInt)
        }
        offset, *strides = (
            size if isinstance(size, int) else int(expression(size).subs(symbols))
            for size in (example.storage_offset(), *example.stride())
        )
        last = sum(max(n - 1, 0) * step for n, step in zip(tensor.shape, strides, strict=True))
        storage = tensor.new_empty(offset + last + 1)
        return storage.as_strided(tensor.shape, strides, offset).copy_(tensor)
