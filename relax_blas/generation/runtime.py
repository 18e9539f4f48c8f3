"""A folder's library and weights on their device, with the memory and the stream of its calls."""

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from cuda.bindings.driver import CUevent_flags, CUstreamCaptureMode
from tvm.runtime import Tensor
from tvm.runtime.vm import VirtualMachine

from ..descriptions.sizes import next_power_of_two
from ..frontends.errors import ModelError, first_line
from ..host.devices import DriverError, ask_driver
from ..host.libraries import load_binary
from ..weights import load_weights
from .folder import LIBRARY, WEIGHTS, DamagedFolderError, Manifest

_call_with_allocator = tvm.get_global_func("relax_blas.call_with_allocator")
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def view_of(memory: Tensor, shape: Sequence[int], dtype: str, offset: int = 0) -> Tensor:
    """Kernels refuse a DLTensor with a `byte_offset`, so an offset is added to its `data`."""
    view = memory._create_view(shape, dtype, offset)
    if not offset:
        return view
    capsule = view.__dlpack__()
    words = (ctypes.c_uint64 * 6).from_address(_capsule_pointer(capsule, b"dltensor"))
    words[0], words[5] = words[0] + words[5], 0
    return tvm.runtime.from_dlpack(capsule)


class Scratch:
    """The intermediates of a function. Each call gets the same blocks, unless it needs larger."""

    def __init__(self, device: tvm.runtime.Device) -> None:
        self._device, self._count = device, 0
        self.blocks: list[Tensor] = []

    def _allocate(self, size: int) -> Tensor:
        index, self._count = self._count, self._count + 1
        if index == len(self.blocks) or self.blocks[index].shape[0] < size:
            # Powers of two keep a slowly rising size from replacing the block at every step.
            block = tvm.runtime.empty([next_power_of_two(size)], "uint8", self._device)
            self.blocks[index : index + 1] = [block]
        return self.blocks[index]

    def call(self, function: Any, arguments: Sequence[Any]) -> list[Tensor]:
        """The results are valid until the next call."""
        self._count = 0
        # The list alternates each result with a flag for whether it owns its memory.
        return list(_call_with_allocator(arguments[0], self._allocate, function, *arguments))[::2]


class Pinned:
    """An array in host memory that a GPU can address."""

    def __init__(self, count: int, dtype: Any) -> None:
        size = count * np.dtype(dtype).itemsize
        host = tvm.device(tvm_ffi.DLDeviceType.kDLCUDAHost, 0)
        self._memory = tvm.runtime.empty([size], "uint8", host)
        self.address = self._memory.data_ptr()
        self.array = np.frombuffer((ctypes.c_byte * size).from_address(self.address), dtype)


class Graph:
    """A captured CUDA graph. `memory` is whatever must live as long as it does."""

    def __init__(self, graph: Any, stream: int, memory: Any) -> None:
        self._executable = ask_driver("cuGraphInstantiate", graph, 0)
        weakref.finalize(self, ask_driver, "cuGraphExecDestroy", self._executable).atexit = False
        self._stream, self._memory = stream, memory

    def launch(self) -> None:
        ask_driver("cuGraphLaunch", self._executable, self._stream)


class Stream:
    """A CUDA stream, with at most two steps in flight."""

    def __init__(self, device: tvm.runtime.Device) -> None:
        self._device, self.handle = device, device.create_raw_stream()
        weakref.finalize(self, device.free_raw_stream, self.handle).atexit = False
        self._context = ask_driver("cuStreamGetCtx", self.handle)
        with self.current():
            flags = CUevent_flags.CU_EVENT_DISABLE_TIMING
            self._events = [ask_driver("cuEventCreate", flags) for _ in range(2)]
        for event in self._events:
            weakref.finalize(self, ask_driver, "cuEventDestroy", event).atexit = False
        # Alternates with each step, and selects the host buffers that the step uses.
        self.parity = 0

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        ask_driver("cuCtxPushCurrent", self._context)
        try:
            with tvm_ffi.use_raw_stream(self._device, self.handle):
                yield
        finally:
            ask_driver("cuCtxPopCurrent")

    def upload(self, destination: int, array: np.ndarray) -> None:
        """The array may be reused at once, unless it is pinned."""
        ask_driver("cuMemcpyHtoDAsync", destination, array.ctypes.data, array.nbytes, self.handle)

    def end_step(self) -> Callable[[], None]:
        """Returns a function that waits for all that has been launched so far."""
        event, self.parity = self._events[self.parity], 1 - self.parity
        ask_driver("cuEventRecord", event, self.handle)
        return lambda: ask_driver("cuEventSynchronize", event)

    def capture(self, launch: Callable[[], Any], memory: Any = None) -> Graph | None:
        """Records `launch`, which must have run before, without running it.

        Gives None if the capture is invalidated, as by a device-wide wait in another thread.
        """
        mode = CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        ask_driver("cuStreamBeginCapture", self.handle, mode)
        try:
            try:
                launch()
            finally:
                graph = ask_driver("cuStreamEndCapture", self.handle)
        except DriverError:
            return None
        try:
            return Graph(graph, self.handle, memory)
        finally:
            ask_driver("cuGraphDestroy", graph)


class CompiledModel:
    def __init__(self, folder: Path, manifest: Manifest, index: int) -> None:
        self.manifest, self.device = manifest, tvm.device(manifest.device, index)
        if not self.device.exist:
            raise ModelError(f"{folder} needs the device {self.device}, which is not here")
        try:
            with (folder / LIBRARY).open("rb") as file:
                self.library = load_binary(file)
        except RuntimeError as error:
            raise ModelError(f"cannot load {folder / LIBRARY}: {first_line(error)}") from error
        self.vm = VirtualMachine(self.library, self.device)
        try:
            self.weights = load_weights(folder / WEIGHTS, self.device)
        except ModelError as error:
            raise DamagedFolderError(error) from error
        self.stream = Stream(self.device) if manifest.device == "cuda" else None

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        with self.stream.current() if self.stream else contextlib.nullcontext():
            try:
                yield
            finally:
                self.wait()

    def wait(self) -> None:
        """Call it before and after a copy by TVM, which may use another stream."""
        if self.stream:
            self.device.sync(self.stream.handle)
        if self.manifest.device != "cpu":
            self.device.sync()
