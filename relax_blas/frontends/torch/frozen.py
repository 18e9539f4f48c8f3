"""For the option `freeze`: which inputs are weights, and what a graph has prepared from them."""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dynamo.source import is_from_unspecialized_param_buffer_source
from torch._functorch._aot_autograd import descriptors

_version = operator.attrgetter("_version")


def weight_positions(graph: fx.GraphModule) -> set[int]:
    """The inputs of Dynamo's graph that are a module's parameters or buffers.

    Other tensors may have a static address too, such as a KV cache, whose values do change.
    """
    return {
        position
        for position, node in enumerate(graph.graph.find_nodes(op="placeholder"))
        if isinstance(node.meta.get("example_value"), torch.nn.Parameter)
        or is_from_unspecialized_param_buffer_source(node._dynamo_source)
    }


def is_weight(node: fx.Node, positions: set[int]) -> bool:
    """For an input of AOTAutograd's graph, which may be a part of a tensor subclass."""
    role = node.meta.get("desc")
    while isinstance(role, descriptors.SubclassGetAttrAOTInput):
        role = role.base
    if isinstance(role, descriptors.PlainAOTInput):
        return role.idx in positions
    return isinstance(role, descriptors.ParamAOTInput | descriptors.BufferAOTInput)


class _FrozenEntry(NamedTuple):
    tensors: list[torch.Tensor]
    # The positions of the weights whose writes torch counts, and those counts.
    counted: list[int]
    versions: list[int]


class PreparedWeights:
    """The results of a graph's `prepare`, for each set of weights: equal layers share a graph."""

    def __init__(self, prepare: Callable[[Sequence[Any]], list[Any]]) -> None:
        self._prepare = prepare
        self._entries: dict[tuple[int, ...], _FrozenEntry] = {}

    def __call__(
        self, weights: Sequence[torch.Tensor], dense: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """`dense` holds the `weights` as kernels read them, and so perhaps copies."""
        key = tuple(map(torch.Tensor.data_ptr, weights))
        old = self._entries.get(key)
        if old and list(map(_version, map(weights.__getitem__, old.counted))) == old.versions:
            return old.tensors
        tensors = self._prepare(dense)
        if old:  # A captured CUDA graph may read the old memory.
            with torch.inference_mode():
                tensors = list(map(torch.Tensor.copy_, old.tensors, tensors))
        else:
            self._forget_with(weights, key)
        if tensors[0].is_cuda and not torch.cuda.is_current_stream_capturing():
            # The next call may be on another stream.
            torch.cuda.current_stream(tensors[0].device).synchronize()
        counted = [index for index, weight in enumerate(weights) if not weight.is_inference()]
        self._entries[key] = _FrozenEntry(tensors, counted, [weights[i]._version for i in counted])
        return tensors

    def _forget_with(self, weights: Sequence[torch.Tensor], key: tuple[int, ...]) -> None:
        """Once a weight is freed, another tensor may get its address."""
        owner, finalizers = weakref.ref(self), list[Any]()

        def forget() -> None:
            for finalizer in finalizers:
                finalizer.detach()
            if alive := owner():
                alive._entries.pop(key, None)

        finalizers += (weakref.finalize(x.untyped_storage(), forget) for x in weights)
