"""An ATen graph as a Relax function that takes and gives torch's tensors."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import torch
import tvm
import tvm_ffi
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily

from ...host.devices import best_target
from ...transform.freezing import PREPARE, with_frozen
from ...transform.repacking import repack_on_each_call
from ..errors import ModelError, first_line
from .aten import Translator, memory_order
from .aten.complex_numbers import as_pairs
from .aten.linear import asked_precision
from .aten.ordering import is_faster_in_torch, may_be_dropped, refuse_long_sorts
from .aten.sizes import expression
from .builds import kept_library, library_for, logger
from .frozen import PreparedWeights
from .replay import Replayer
from .runner import Runner
from .views import Outputs

# The alignment that TVM's GPU kernels assume of every pointer, and the largest element size.
_GPU_ALIGNMENT, _WIDEST_ELEMENT = 64, 8
# In a placeholder's `meta`: it is a weight or a buffer, whose address seldom changes.
STAYS = "relax_blas.stays"
# In a placeholder's `meta`: the user has promised that its values will not change.
FROZEN = "relax_blas.frozen"


@dataclass(frozen=True)
class Settings:
    options: Mapping[str, Any]
    replays: bool
    freezes: bool


class CallFailed(Exception):
    """The compiled graph did not run to its end, and has changed nothing."""


def cause_of(error: Exception, stage: str) -> str:
    return str(error) if isinstance(error, ModelError) else f"{stage}: {first_line(error)}"


def device_of(values: Sequence[Any]) -> torch.device:
    """The GPU if there is one, which then takes over any part that torch had on the CPU."""
    devices = {x.device for x in values if isinstance(x, torch.Tensor) and x.device.type != "cpu"}
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        names = ", ".join(sorted(map(str, devices)))
        raise ModelError(f"it runs on {names}, not on the CPU or one CUDA device")
    return devices.pop() if devices else torch.device("cpu")


def target_for(device: torch.device) -> tvm.target.Target:
    if device.type == "cpu":
        return tvm.target.Target.from_device(tvm.cpu())
    target = best_target(device.index)
    if target.kind.name != "cuda":
        raise ModelError(f"TVM does not see {device} as a CUDA device")
    return target


def _order(node: fx.Node) -> list[int]:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided:
            raise ModelError(f"{node.name} is not a dense tensor")
        return memory_order(value)
    if not isinstance(value, torch.SymInt | int):
        raise ModelError(f"{node.name} is neither a tensor nor an integer")
    return []


def _is_read(node: fx.Node) -> bool:
    """Whether an input must be passed.

    An unused size may still be all that defines its symbol, unless Dynamo has since specialized it.
    """
    value = node.meta.get("val")
    return not expression(value).is_number if isinstance(value, torch.SymInt) else bool(node.users)


def _restoring(node: fx.Node, order: list[int], device: torch.device) -> tuple[Any, Any]:
    """The permutation and the move, if any, that give a result the form that torch expects."""
    own = getattr(node.meta["val"], "device", device)
    axes = sorted(range(len(order)), key=order.__getitem__)
    return None if axes == sorted(axes) else axes, None if own == device else own


@cache
def _warn_of_copies() -> None:
    logger.warning(
        "relax_blas copies a weight on every call, as it is not aligned to its elements. Those "
        "mapped from an old safetensors file are so. To mend that, run "
        "`for x in (*model.parameters(), *model.buffers()): x.data = x.data.clone()`."
    )


class CompiledGraph:
    """Weights are arguments like any other, so they are not copied and changes to them are seen.

    Tensors cross in their memory order, which Dynamo guards, so a transposed one needs no copy
    either, and an output has the strides that the code after a graph break was traced with.
    """

    def __init__(
        self, graph: fx.GraphModule, updates: Mapping[fx.Node, fx.Node], settings: Settings
    ) -> None:
        """An output in `updates` is written to its input, and is then that very tensor."""
        self._device = device_of([node.meta.get("val") for node in graph.graph.nodes if node.users])
        slow = list(filter(is_faster_in_torch, graph.graph.nodes))
        if kept := next((node for node in slow if not may_be_dropped(node)), None):
            raise ModelError(f"torch's own {kept.target} is faster at this size")
        self._outputs, self._replays = Outputs(graph.graph), settings.replays
        given = list(graph.graph.find_nodes(op="placeholder"))
        updates = {old: new for old, new in updates.items() if new in self._outputs.computed}
        read = [node for node in given if _is_read(node) or node in updates]
        sizes = [node for node in read if not isinstance(node.meta.get("val"), torch.Tensor)]
        tensors = [node for node in read if node not in set(sizes)]
        translator = Translator(graph)
        for node in tensors + sizes:
            translator.add_input(node, _order(node))

        position = {node: index for index, node in enumerate(given)}
        self._tensors, self._sizes = ([position[x] for x in nodes] for nodes in (tensors, sizes))
        self._adapted = [
            (index, _order(node))
            for index, node in enumerate(tensors)
            if any(_restoring(node, _order(node), self._device))
            or node.meta["val"].is_neg()
            or node.meta["val"].is_complex()
        ]
        self._copied = [i for i, x in enumerate(tensors) if not (x.meta.get(STAYS) or x in updates)]
        written = {new: old for old, new in updates.items()}
        results = [node for node in self._outputs.computed if node not in written]
        # For each computed output, its index among the tensors and then the results.
        self._sources = [
            (
                tensors.index(written[x]) if x in written else len(tensors) + results.index(x),
                *_restoring(x, _order(written.get(x, x)), self._device),
            )
            for x in self._outputs.computed
        ]
        self._writes = bool(updates)
        mod = translator.translate(results, [*map(_order, results)], updates)
        if slow:
            refuse_long_sorts(mod)
        staying = [i for i, x in enumerate(tensors) if x.meta.get(STAYS) and x not in updates]
        self._frozen = [i for i, x in enumerate(tensors) if x.meta.get(FROZEN) and x not in updates]
        mod = repack_on_each_call(mod, "main", staying)
        mod = with_frozen(mod, self._frozen) if self._frozen else mod
        options = {**asked_precision(graph.graph), **settings.options}
        self._name, library = library_for(mod, target_for(self._device), options)
        self._start(library)

    def _start(self, library: tvm_ffi.Module) -> None:
        with unset_fake_temporarily():
            self._runner = Runner(library, self._device)
        prepare = self._runner.function(PREPARE)
        self._prepared = PreparedWeights(prepare) if prepare else None
        replays = self._replays and self._device.type == "cuda"
        self._replayer = Replayer(self._runner, self._device, self._copied) if replays else None

    @property
    def can_be_pickled(self) -> bool:
        return self._outputs.is_plain

    def __getstate__(self) -> dict[str, Any]:
        running = ("_runner", "_prepared", "_replayer")
        return {name: value for name, value in vars(self).items() if name not in running}

    def reopen(self) -> None:
        """Loads the library again after unpickling."""
        if not (library := kept_library(self._name)):
            raise FileNotFoundError("the graph's library is no longer in the cache")
        self._start(library)

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        may_have_written = False
        try:
            sizes = [arguments[position] for position in self._sizes]
            # TVM simplifies on the assumption that no size is negative; an int argument may be.
            if any(size < 0 for size in sizes):
                raise ModelError("an integer argument is negative")
            tensors, addresses = self._dense(arguments)
            passed = tensors + [tvm_ffi.Shape([size]) for size in sizes]
            prepared = self._prepared_for(arguments, tensors)
            passed += prepared
            may_have_written = self._writes
            if self._replayer:
                for index in self._copied:
                    addresses[index] = 0
                addresses += map(torch.Tensor.data_ptr, prepared)
                values = tensors + self._replayer(passed, (*addresses, *sizes))
            else:
                values = tensors + self._runner(passed)
            computed = []
            for index, axes, device in self._sources:
                value = values[index] if axes is None else values[index].permute(axes)
                computed.append(value if device is None else value.to(device))
            return self._outputs.assemble(arguments, computed)
        except Exception as error:
            if may_have_written:
                raise
            raise CallFailed(cause_of(error, "a call failed")) from error

    def _prepared_for(self, arguments: Sequence[Any], dense: list[Any]) -> list[torch.Tensor]:
        if not self._prepared:
            return []
        given = map(arguments.__getitem__, map(self._tensors.__getitem__, self._frozen))
        return self._prepared(list(given), list(map(dense.__getitem__, self._frozen)))

    def _dense(self, arguments: Sequence[Any]) -> tuple[list[torch.Tensor], list[int]]:
        """The tensors as kernels take them, and their addresses. No Python runs for most."""
        tensors = list(map(arguments.__getitem__, self._tensors))
        for index, order in self._adapted:
            tensors[index] = as_pairs(tensors[index].permute(order).to(self._device).resolve_neg())
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        alignment = _GPU_ALIGNMENT if self._device.type == "cuda" else None
        is_aligned = reduce(operator.or_, addresses, 0) % (alignment or _WIDEST_ELEMENT) == 0
        if not is_aligned or not all(map(torch.Tensor.is_contiguous, tensors)):
            for index, tensor in enumerate(tensors):
                if addresses[index] % (alignment or tensor.itemsize) or not tensor.is_contiguous():
                    if addresses[index] % tensor.itemsize and index not in self._copied:
                        _warn_of_copies()
                    tensors[index] = tensor.clone(memory_format=torch.contiguous_format)
                    addresses[index] = tensors[index].data_ptr()
        return tensors, addresses
