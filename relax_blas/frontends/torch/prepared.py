"""Keeps what a compiled graph derives from its weights alone, such as a repacked weight."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import tvm
from torch.multiprocessing.reductions import StorageWeakRef

from ...ops.expressions import is_constant
from ...transform.repacking import with_preparations
from .builds import kept_library, library_for
from .runner import Runner


@dataclass
class _Result:
    # For each source, what tells that it is another tensor or has been written to.
    states: list[Any]
    # While these live, no other storage can have the address of a source's.
    storages: list[StorageWeakRef]
    tensor: torch.Tensor


@dataclass
class _Step:
    library: str
    # Each is a position among the graph's tensors, or a constant.
    sources: list[int | np.ndarray]
    # By the sources' addresses, as the identical layers of a model may share a graph.
    results: dict[tuple[int, ...], _Result] = field(default_factory=dict)


class PreparedWeights:
    """A result is computed again, into the same memory, when torch counts a write to a source."""

    def __init__(self) -> None:
        self._steps: list[_Step] = []
        self._libraries: dict[str, Any] = {}

    def take_from(
        self, mod: tvm.IRModule, weights: Sequence[int], target: tvm.target.Target
    ) -> tvm.IRModule:
        """`weights` are positions of parameters. `main` then takes the results after all others."""
        position = {parameter: index for index, parameter in enumerate(mod["main"].params)}
        mod, preparations = with_preparations(mod, "main", [mod["main"].params[i] for i in weights])
        for each in preparations:
            name, self._libraries[name] = library_for(each.module, target, {}, is_reported=False)
            sources = [x.value.numpy() if is_constant(x) else position[x] for x in each.sources]
            self._steps.append(_Step(name, sources))
        return mod

    def start(self, device: torch.device) -> None:
        self._device, self._runners = device, {}
        for name in {step.library for step in self._steps}:
            if not (library := self._libraries.get(name) or kept_library(name)):
                raise FileNotFoundError("a graph's library is no longer in the cache")
            self._runners[name] = Runner(library, device)

    def __getstate__(self) -> dict[str, Any]:
        return {"_steps": [_Step(x.library, x.sources) for x in self._steps], "_libraries": {}}

    def __call__(
        self, dense: Sequence[torch.Tensor], given: Callable[[int], torch.Tensor]
    ) -> list[torch.Tensor]:
        """`dense` may hold copies of the tensors that were `given`."""
        return [self._result(step, dense, given) for step in self._steps]

    def _result(
        self, step: _Step, dense: Sequence[torch.Tensor], given: Callable[[int], torch.Tensor]
    ) -> torch.Tensor:
        weights = [given(x) for x in step.sources if isinstance(x, int)]
        key, states = tuple(x.data_ptr() for x in weights), list(map(_state, weights))
        if (kept := step.results.get(key)) and kept.states == states:
            return kept.tensor
        sources = [dense[x] if isinstance(x, int) else self._on_device(x) for x in step.sources]
        (result,) = self._runners[step.library](sources)
        with torch.inference_mode():  # It may have been made in that mode.
            result = kept.tensor.copy_(result) if kept else result
        live = (x for x in step.results.items() if not any(s.expired() for s in x[1].storages))
        storages = [StorageWeakRef(x.untyped_storage()) for x in weights]
        step.results = {**dict(live), key: _Result(states, storages, result)}
        return result

    def _on_device(self, constant: np.ndarray) -> torch.Tensor:
        data = torch.from_numpy(constant.reshape(-1).view("uint8")).to(self._device)
        return data.view(getattr(torch, constant.dtype.name)).reshape(constant.shape)


def _state(weight: torch.Tensor) -> tuple[int, object]:
    """torch counts no writes to a tensor that was made in inference mode."""
    version = object() if weight.is_inference() else weight._version
    return weight.untyped_storage()._cdata, version
