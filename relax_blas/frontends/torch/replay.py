"""Replays a compiled function as a CUDA graph, for `mode="reduce-overhead"`."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from cuda.bindings.driver import CUstream_flags

from ...host.devices import ask_driver

_MOST_GRAPHS = 64


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[torch.Tensor]
    results: list[Any]


class Replayer:
    """The arguments at the positions `copied` may move between calls. The others are bound."""

    def __init__(
        self, run: Callable[[Sequence[Any]], list[Any]], device: torch.device, copied: list[int]
    ) -> None:
        self._run, self._device, self._copied = run, device, copied
        # None marks a call that has run once without capture. That run loads the kernels, and a
        # call that never recurs is never captured.
        self._recordings: OrderedDict[tuple[int, Hashable], _Recording | None] = OrderedDict()
        self._lock = threading.Lock()
        self._stream: torch.cuda.ExternalStream | None = None

    def __call__(self, arguments: Sequence[Any], bound: Hashable) -> list[Any]:
        """`bound` tells apart the sizes, and the addresses of what is not copied."""
        with self._lock, torch.cuda.device(self._device.index):
            if torch.cuda.is_current_stream_capturing():
                return self._run(arguments)
            key = torch.cuda.current_stream().cuda_stream, bound
            if key not in self._recordings:
                self._recordings[key] = None
                if len(self._recordings) > _MOST_GRAPHS:
                    self._recordings.popitem(last=False)
                return self._run(arguments)
            self._recordings.move_to_end(key)
            recording = self._recordings[key] or self._record(arguments, key[0])
            self._recordings[key] = recording
            for position, tensor in zip(self._copied, recording.inputs, strict=True):
                tensor.copy_(arguments[position])
            recording.graph.replay()
            return [x if isinstance(x, int) else x.clone() for x in recording.results]

    def _capturing_stream(self) -> torch.cuda.ExternalStream:
        """A stream of our own. Other threads share torch's 32, and would be captured with us."""
        if self._stream is None:
            handle = ask_driver("cuStreamCreate", CUstream_flags.CU_STREAM_NON_BLOCKING)
            weakref.finalize(self, ask_driver, "cuStreamDestroy", handle).atexit = False
            self._stream = torch.cuda.ExternalStream(int(handle), self._device)
        return self._stream

    def _record(self, arguments: Sequence[Any], stream: int) -> _Recording:
        given, graph = list(arguments), torch.cuda.CUDAGraph()
        # A tensor made in inference mode could not be written to outside it.
        with torch.inference_mode(False):
            for position in self._copied:
                given[position] = torch.empty_like(given[position], requires_grad=False)
        # The graphs of one stream run in turn, so they can share their intermediates.
        others = (each for key, each in self._recordings.items() if each and key[0] == stream)
        pool = next((each.graph.pool() for each in others), None)
        with torch.cuda.stream(self._capturing_stream()):
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                results = self._run(given)
            finally:
                graph.capture_end()
        return _Recording(graph, [given[position] for position in self._copied], results)
