"""Exports each distinct decoder layer once, since torch takes over a second for every one.

A run on fake tensors records each layer's operators. In the export, a layer that repeats an earlier
one is a single placeholder operator, which `expand_repeats` replaces by a copy of that one's nodes.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from .packed_layers import PACKING, Packing


@torch.library.custom_op("relax_blas::repeat", mutates_args=())
def _repeat(inputs: list[Tensor], outputs: list[Tensor], new_inputs: list[Tensor]) -> list[Tensor]:
    """What `outputs` would be, if they were computed from `new_inputs` instead of `inputs`."""
    raise NotImplementedError("it is only ever traced")


@_repeat.register_fake
def _like_outputs(_inputs: Any, outputs: list[Tensor], _new_inputs: Any) -> list[Tensor]:
    return [torch.empty_like(x) for x in outputs]


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)]


def _inputs_of(layer: Any, arguments: Any, options: Any) -> list[Tensor]:
    return [*_tensors((arguments, options)), *layer.parameters(), *layer.buffers()]


@contextlib.contextmanager
def _intercepting(model: Any, call: Callable[..., Any]) -> Iterator[None]:
    """Calls `call(layer, forward, *arguments)` for each layer of the model's decoder."""
    lists = [x for x in model.get_decoder().children() if isinstance(x, torch.nn.ModuleList)]
    layers = {x for x in max(lists, key=len, default=()) if "forward" not in vars(x)}
    try:
        for layer in layers:
            layer.forward = partial(call, layer, layer.forward)
        yield
    finally:
        for layer in layers:
            del layer.forward


@dataclass(eq=False)
class _Call:
    """One call of a layer. Equal `trace`s mean the same function of the inputs."""

    trace: list[Any] = field(default_factory=list)
    # By id: the number in the trace of each input, and of each tensor that the call has computed.
    numbers: dict[int, int] = field(default_factory=dict)
    # How many attention layers it adds to the cache.
    attentions: int = 0
    # Whether it reads only its inputs, and others read only what it returns.
    is_pure: bool = True


class Repeats(TorchDispatchMode):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model, self._calls = model, list[_Call]()
        self._current: _Call | None = None
        # By id, the call within which a tensor was computed, unless that call returned it.
        self._makers: dict[int, _Call] = {}
        # Keeps the ids unique.
        self._alive: list[Tensor] = []
        # The storages that pass into or out of a call.
        self._boundary: set[int] = set()
        self._is_usable = True

    @contextlib.contextmanager
    def recording(self, packing: Packing) -> Iterator[None]:
        self._common = {id(x): name for name, x in packing.inputs.items()}
        with _intercepting(self._model, self._record), self:
            yield

    def _record(self, layer: Any, forward: Any, /, *arguments: Any, **options: Any) -> Any:
        inputs, packing = _inputs_of(layer, arguments, options), PACKING.get()
        self._calls.append(call := _Call())
        call.trace = [[(x.shape, x.stride(), x.dtype) for x in inputs]]
        for number, x in enumerate(inputs):
            call.numbers.setdefault(id(x), -1 - number)
        self._cross(inputs)
        attentions, states = len(packing.layers), len(packing.states)
        self._current = call
        result = forward(*arguments, **options)
        leaves, structure = pytree.tree_flatten(result)
        call.trace.append((structure, [*map(self._spelled, leaves)]))
        self._current, call.attentions = None, len(packing.layers) - attentions
        call.is_pure &= states == len(packing.states)
        call.is_pure &= all(x is None or isinstance(x, Tensor) for x in leaves)
        for x in _tensors(result):
            self._makers.pop(id(x), None)
        self._cross(_tensors(result))
        return result

    def _cross(self, tensors: list[Tensor]) -> None:
        self._alive += tensors
        self._boundary.update(x.untyped_storage()._cdata for x in tensors)
        for x in tensors:
            self._spelled(x)

    def _spelled(self, x: Any) -> Any:
        """An operand, in terms that do not tell one call from another."""
        if not isinstance(x, Tensor):
            return repr(x)
        call, maker = self._current, self._makers.get(id(x))
        if maker and maker is not call:
            maker.is_pure = False
        if call and id(x) not in call.numbers and id(x) not in self._common:
            call.is_pure = False
        return call.numbers.get(id(x), self._common.get(id(x))) if call else None

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function.namespace == "prim":
            return result
        operands, results = pytree.tree_leaves((args, kwargs)), _tensors(result)
        spelled = [*map(self._spelled, operands)]
        if function._schema.is_mutable:
            # The export would then see a layer's inputs or outputs as they are after the write.
            self._is_usable &= all(
                x.untyped_storage()._cdata not in self._boundary for x in results
            )
        if call := self._current:
            call.trace.append((function, spelled, [*(kwargs or ())], [x.shape for x in results]))
            self._alive += results
            for x in (x for x in results if id(x) not in call.numbers):
                call.numbers[id(x)], self._makers[id(x)] = len(call.numbers), call
        return result

    @contextlib.contextmanager
    def skipping(self) -> Iterator[None]:
        """For one run of the model, whose calls are those that were recorded."""
        calls, originals = iter(self._calls), list[tuple[_Call, list[Tensor], Any]]()

        def intercepted(layer: Any, forward: Any, /, *arguments: Any, **options: Any) -> Any:
            call, packing = next(calls), PACKING.get()
            assert packing.pages is not None
            if not (call.is_pure and self._is_usable):
                return forward(*arguments, **options)
            pages = packing.pages[len(packing.layers) :][: call.attentions]
            inputs = [*_inputs_of(layer, arguments, options), *_tensors(pages)]
            for original, its_inputs, result in originals:
                if original.trace == call.trace:
                    packing.layers += [None] * call.attentions
                    outputs = iter(_repeat(its_inputs, _tensors(result), inputs))
                    return pytree.tree_map_only(Tensor, lambda _, x=outputs: next(x), result)
            originals.append((call, inputs, forward(*arguments, **options)))
            return originals[-1][2]

        with _intercepting(self._model, intercepted):
            yield


def expand_repeats(graph: fx.Graph) -> None:
    for repeat in graph.find_nodes(op="call_function", target=torch.ops.relax_blas.repeat.default):
        inputs, outputs, new_inputs = repeat.args
        # As in the traces, an input that is given twice counts as its first.
        copies = dict(reversed([*zip(inputs, new_inputs, strict=True)]))
        inside, unvisited = set(), list(outputs)
        while unvisited:
            if (node := unvisited.pop()) not in copies and node not in inside:
                inside.add(node)
                # A size is the same in every layer, whichever tensor it was read from.
                unvisited += node.all_input_nodes if _is_tensor(node) else ()
        with graph.inserting_before(repeat):
            for node in sorted(filter(_is_tensor, inside)):
                if any(x in copies for x in node.all_input_nodes):
                    copies[node] = graph.node_copy(node, lambda x, own=copies: own.get(x, x))
        for user in list(repeat.users):
            assert user.target is operator.getitem
            output = outputs[user.args[1]]
            user.replace_all_uses_with(copies.get(output, output))
            graph.erase_node(user)
        graph.erase_node(repeat)


def _is_tensor(node: fx.Node) -> bool:
    return bool(_tensors(node.meta.get("val")))
