"""Runs `prefill` and `decode`, which tracing.py defines, on one batch of sequences."""

import contextlib
import ctypes
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from cuda.bindings.driver import CUevent_flags, CUstreamCaptureMode
from tvm import relax

from ..frontends.errors import ModelError, first_line
from ..host.devices import ask_driver
from ..host.libraries import load_binary
from ..weights import load_weights
from .folder import LIBRARY, WEIGHTS, DamagedFolderError, Manifest
from .sampling import NO_TOKEN

_call_with_allocator = tvm.get_global_func("relax_blas.call_with_allocator")
_copy_in = tvm.get_global_func("runtime.TVMTensorCopyFromBytes")


class CompiledModel:
    def __init__(self, folder: Path, manifest: Manifest, index: int) -> None:
        self.manifest, self.device = manifest, tvm.device(manifest.device, index)
        if not self.device.exist:
            raise ModelError(f"{folder} needs the device {self.device}, which is not here")
        try:
            library = load_binary((folder / LIBRARY).read_bytes())
        except RuntimeError as error:
            raise ModelError(f"cannot load {folder / LIBRARY}: {first_line(error)}") from error
        self.vm = relax.VirtualMachine(library, self.device)
        try:
            self.weights = load_weights(folder / WEIGHTS, self.device)
        except ModelError as error:
            raise DamagedFolderError(error) from error


class _Allocator:
    """Gives every call of a function the same memory, as a captured CUDA graph needs."""

    def __init__(self, device: tvm.runtime.Device) -> None:
        self._device, self._blocks, self._count = device, list[tvm.runtime.Tensor](), 0

    def __call__(self, size: int) -> tvm.runtime.Tensor:
        if self._count == len(self._blocks):
            self._blocks.append(tvm.runtime.empty([size], "uint8", self._device))
        self._count += 1
        return self._blocks[self._count - 1]

    def call(self, function: Any, arguments: Sequence[Any]) -> list[tvm.runtime.Tensor]:
        self._count = 0
        # The list alternates each result with a flag for whether it owns its memory.
        return list(_call_with_allocator(arguments[0], self.__call__, function, *arguments))[::2]


class _TokenReader:
    """Copies tokens to pinned host memory in stream order, with two copies in flight at most."""

    def __init__(self, size: int, stream: int) -> None:
        self._stream = stream
        pinned = tvm.device(tvm_ffi.DLDeviceType.kDLCUDAHost, 0)
        slots = []
        for _ in range(2):
            event = ask_driver("cuEventCreate", CUevent_flags.CU_EVENT_DISABLE_TIMING)
            weakref.finalize(self, ask_driver, "cuEventDestroy", event).atexit = False
            slots.append((tvm.runtime.empty([size], "int64", pinned), event))
        self._slots = itertools.cycle(slots)

    def start(self, tokens: tvm.runtime.Tensor) -> Callable[[], list[int]]:
        (slot, event), size = next(self._slots), 8 * tokens.shape[0]
        address = slot.data_ptr()
        self._source = tokens  # Keeps a prefill's result alive until it has been copied.
        ask_driver("cuMemcpyDtoHAsync", address, tokens.data_ptr(), size, self._stream)
        ask_driver("cuEventRecord", event, self._stream)

        def read() -> list[int]:
            ask_driver("cuEventSynchronize", event)
            return np.frombuffer(ctypes.string_at(address, size), "int64").tolist()

        return read


class Batch:
    """The KV caches of `size` sequences. Left padding gives them all the same cache position."""

    def __init__(self, model: CompiledModel, size: int) -> None:
        self.size, self._model, device = size, model, model.device
        self._tokens = tvm.runtime.empty([size, 1], "int64", device)
        self._starts = tvm.runtime.empty([size], "int64", device)
        self._slot = tvm.runtime.empty([], "int64", device)
        self._caches = [
            tvm.runtime.empty([size, heads, model.manifest.max_length, head_dim], dtype, device)
            for dtype, heads, head_dim in model.manifest.caches
        ]
        self._state = [self._tokens, self._starts, self._slot, *self._caches, *model.weights]
        self._allocator = _Allocator(device)
        self._replay: Callable[[], Any] | None = None
        self._stream, self._reader = None, None
        if model.manifest.device == "cuda":
            self._stream = device.create_raw_stream()
            weakref.finalize(self, device.free_raw_stream, self._stream).atexit = False
            self._context = ask_driver("cuStreamGetCtx", self._stream)
            self._reader = _TokenReader(size, self._stream)

    def prefill(self, prompts: Sequence[Sequence[int]]) -> None:
        longest = max(map(len, prompts))
        starts = [longest - len(prompt) for prompt in prompts]
        padded = np.array([[p[0]] * n + list(p) for p, n in zip(prompts, starts, strict=True)])
        self._wait()
        with self._on_stream():
            self._clear_caches()
            self._starts.copyfrom(np.array(starts, "int64"))
            self._slot.copyfrom(np.array(0, "int64"))
            ids = tvm.runtime.tensor(padded, self._model.device)
            allocator = _Allocator(self._model.device)  # Its memory must last until the wait.
            self._results = allocator.call(self._model.vm["prefill"], [ids, *self._state])
        self._wait()

    def decode(self) -> None:
        """On CUDA it is asynchronous, and each step after the first replays a CUDA graph."""
        with self._on_stream():
            if self._replay is None:
                self._decoded = self._decode()
                self._replay = self._captured() if self._stream else None
            else:
                self._replay()
        self._results = self._decoded

    def ask_tokens(self) -> Callable[[], list[int]]:
        """Returns a function that reads the greedy tokens, which `decode` takes by default.

        A sequence whose logits overflowed gives `NO_TOKEN`. On CUDA the next step may be launched
        before that function is called.
        """
        is_checked = len(self._results) > 1
        tokens = self._results[1] if is_checked else self._tokens
        with self._on_stream():
            read = self._reader.start(tokens) if self._reader else tokens.numpy()[:, 0].tolist
        return read if is_checked else lambda: self._checked(read())

    def _checked(self, tokens: list[int]) -> list[int]:
        """A library of format 1 returns only logits, and chooses token 0 from a row of NaN."""
        if 0 not in tokens:
            return tokens
        overflowed = np.isnan(self.logits[:, 0]) & np.equal(tokens, 0)
        return np.where(overflowed, NO_TOKEN, tokens).tolist()

    def set_tokens(self, tokens: Sequence[int]) -> None:
        self._wait()
        self._tokens.copyfrom(np.array(tokens, "int64")[:, None])

    @property
    def logits(self) -> np.ndarray:
        self._wait()
        return self._results[0].numpy()

    def _wait(self) -> None:
        """Call it before a copy to or from the host, which TVM makes on another stream."""
        self._model.device.sync(self._stream)

    def _decode(self) -> list[tvm.runtime.Tensor]:
        return self._allocator.call(self._model.vm["decode"], [self._tokens, *self._state])

    def _clear_caches(self) -> None:
        """Unfused attention multiplies the masked-out slots by zero, so none may hold NaN."""
        for cache in self._caches:
            size = int(np.prod(cache.shape)) * cache.dtype.itemsize
            if self._stream:
                ask_driver("cuMemsetD8Async", cache.data_ptr(), 0, size, self._stream)
            else:
                zeros = np.zeros(size, "uint8")
                _copy_in(cache, ctypes.c_void_p(zeros.ctypes.data), size)

    def _captured(self) -> Callable[[], Any]:
        stream, mode = self._stream, CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        ask_driver("cuStreamBeginCapture", stream, mode)
        try:
            self._decode()
        finally:
            graph = ask_driver("cuStreamEndCapture", stream)
        executable = ask_driver("cuGraphInstantiate", graph, 0)
        ask_driver("cuGraphDestroy", graph)
        weakref.finalize(self, ask_driver, "cuGraphExecDestroy", executable).atexit = False
        return lambda: ask_driver("cuGraphLaunch", executable, stream)

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        # Each step may run on another thread, as under a server.
        ask_driver("cuCtxPushCurrent", self._context)
        try:
            with tvm_ffi.use_raw_stream(self._model.device, self._stream):
                yield
        finally:
            ask_driver("cuCtxPopCurrent")
