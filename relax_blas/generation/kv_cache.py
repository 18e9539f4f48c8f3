"""The device memory of the pages and of the sequences' states, which grows as they are used."""

import math
import mmap
from dataclasses import replace

import numpy as np
import psutil
import tvm
from tvm.runtime import Tensor

from ..descriptions.dtypes import itemsize
from ..descriptions.sizes import ceil_div
from .folder import MAX_SEQUENCES, Manifest
from .runtime import CompiledModel, view_of
from .scheduler import Group, Limits, fewest_pages

_STEP_TOKENS = 8192
# A CPU gains nothing from larger steps, and their intermediates would leave its caches.
_CPU_SEQUENCES, _CPU_STEP_TOKENS = 64, 512
# Unfused attention stores a score for each token of a step, each head and each position.
_MOST_SCORES = 1 << 22
# Of the memory that is free once the weights are loaded. Steps need the rest.
_GPU_SHARE, _GPU_RESERVE = 0.9, 3 << 30
_CPU_SHARE, _MOST_CPU_BYTES = 0.25, 2 << 30
# Growing invalidates the CUDA graphs, so a GPU's cache starts at this size.
_FIRST_GPU_BYTES = 256 << 20


class GrowingTensors:
    """Tensors with the same number of rows, each of which is a page or a sequence's state."""

    def __init__(self, model: CompiledModel, rows: list[tuple[str, list[int]]], limit: int) -> None:
        self._model, self._rows, self._limit = model, rows, limit
        self.capacity = 0
        self._memory: list[Tensor | None] = [None] * len(rows)
        self.tensors: list[Tensor] = []

    def grow(self, needed: int) -> None:
        """Makes room for `needed` rows. After a MemoryError it still has those that it had."""
        model, capacity = self._model, max(needed, 2 * self.capacity)
        if model.manifest.device != "cpu":
            capacity = max(capacity, _FIRST_GPU_BYTES // _bytes_of(self._rows))
        capacity = min(capacity, self._limit)
        model.wait()
        self.tensors = []
        try:
            # One at a time, so that only one tensor exists twice.
            for index, row in enumerate(self._rows):
                new, used = self._allocate(capacity * _bytes_of([row])), _bytes_of([row])
                if (old := self._memory[index]) is not None and self.capacity:
                    shape = [self.capacity * used]
                    view_of(old, shape, "uint8").copyto(view_of(new, shape, "uint8"))
                    model.wait()
                self._memory[index] = new
            self.capacity = capacity
        finally:
            if self.capacity:
                self.tensors = [
                    view_of(memory, [self.capacity, *shape], dtype)
                    for memory, (dtype, shape) in zip(self._memory, self._rows, strict=True)
                ]

    def _allocate(self, size: int) -> Tensor:
        try:
            if self._model.manifest.device != "cpu":
                return tvm.runtime.empty([size], "uint8", self._model.device)
            # Unlike the heap, a mapping takes memory only where written, and gives all of it back.
            mapped = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            return tvm.runtime.from_dlpack(np.frombuffer(mapped, "uint8"))
        except (OSError, RuntimeError) as error:
            raise MemoryError(f"{self._model.device} has no memory for the KV cache") from error


def _bytes_of(rows: list[tuple[str, list[int]]]) -> int:
    return sum(itemsize(dtype) * math.prod(shape) for dtype, shape in rows)


def pages_of(manifest: Manifest, window: int | None) -> list[tuple[str, list[int]]]:
    """The dtype and shape of a page in each tensor of the layers with this window."""
    assert manifest.page_size
    return [
        (dtype, [heads, manifest.page_size, head_dim])
        for (dtype, heads, head_dim), own in zip(manifest.caches, manifest.windows, strict=True)
        if own == window
    ]


def default_cache_bytes(device: tvm.runtime.Device, manifest: Manifest) -> int:
    if manifest.device == "cpu":
        return min(int(_CPU_SHARE * psutil.virtual_memory().available), _MOST_CPU_BYTES)
    free = device.available_global_memory or (device.total_global_memory or 0) // 2
    return int(max(_GPU_SHARE * free - _GPU_RESERVE, free / 2))


def plan_limits(manifest: Manifest, budget: int, is_default: bool) -> Limits:
    """Divides a budget of bytes. A default one is raised to what the longest sequence needs."""
    length, size = manifest.max_length, manifest.page_size
    assert size
    sequences, tokens = MAX_SEQUENCES, _STEP_TOKENS
    if manifest.device == "cpu" or not manifest.fuses_attention:
        sequences, tokens = _CPU_SEQUENCES, _CPU_STEP_TOKENS
    if not manifest.fuses_attention:
        tokens = max(min(tokens, _MOST_SCORES // length), sequences)
    windows, state = manifest.distinct_windows, _bytes_of(manifest.states)
    costs = [_bytes_of(pages_of(manifest, window)) for window in windows]
    fewest = [fewest_pages(length, size, window) for window in windows]
    # One more state is for the sequences that pad a step.
    least = 2 * state + sum(cost * pages for cost, pages in zip(costs, fewest, strict=True))
    if budget < least and not is_default:
        raise ValueError(
            f"cache_bytes must be at least {least}, to hold a sequence of {length} tokens"
        )
    spare = max(budget - least, 0)
    if state:
        sequences = min(sequences, 1 + spare // (2 if costs else 1) // state)
        spare -= (sequences - 1) * state
    # The groups get equally many more pages, but none more than a full batch can use.
    most = [sequences * pages + ceil_div(tokens, size) for pages in fewest]
    groups, remaining = {}, sum(costs)
    for index in sorted(range(len(windows)), key=most.__getitem__):
        pages = fewest[index] + spare // remaining
        if is_default or remaining > costs[index]:
            pages = min(pages, most[index])
        groups[index] = Group(pages, windows[index])
        spare -= (pages - fewest[index]) * costs[index]
        remaining -= costs[index]
    limits = Limits(length, tokens, sequences, size, tuple(groups[i] for i in sorted(groups)))
    return replace(limits, rope_switch=manifest.rope_switch)
