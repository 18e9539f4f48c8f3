"""Times GPU work as CUDA graphs, with a cold L2."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import tvm
import tvm_ffi
from cuda.bindings import driver
from cuda.bindings import runtime as cuda

from ..host.devices import Device

_ROUNDS = 9


def _checked(result: tuple[Any, ...]) -> Any:
    error, *values = result
    if error != cuda.cudaError_t.cudaSuccess:
        raise RuntimeError(f"tuning failed with {error.name}")
    return values[0] if values else None


@contextmanager
def on_gpu(index: int) -> Iterator[None]:
    """Makes a GPU current, and afterwards restores the caller's CUDA context."""
    _, previous = driver.cuCtxGetCurrent()
    _checked(cuda.cudaSetDevice(index))
    try:
        yield
    finally:
        driver.cuCtxSetCurrent(previous)


def fill(tensor: tvm.runtime.Tensor, byte: int, byte_count: int) -> None:
    _checked(cuda.cudaMemset(tensor.data_ptr(), byte, byte_count))


def microseconds(contenders: Sequence[Callable[[], object]], gpu: Device) -> list[float]:
    """Each contender's median time. They are interleaved, as a GPU slows down as it heats up."""
    assert gpu.info
    device, l2_bytes = tvm.cuda(gpu.index), gpu.info.l2_bytes
    flush = tvm.runtime.empty([2 * l2_bytes], "uint8", device)
    with ExitStack() as cleanup:

        def owned(result: tuple[Any, ...], destroy: Callable[[Any], object]) -> Any:
            handle = _checked(result)
            cleanup.callback(destroy, handle)
            return handle

        stream = owned(cuda.cudaStreamCreate(), cuda.cudaStreamDestroy)
        start, end = (owned(cuda.cudaEventCreate(), cuda.cudaEventDestroy) for _ in range(2))
        cleanup.enter_context(tvm_ffi.use_raw_stream(device, int(stream)))
        graphs = []
        for run in contenders:
            run()  # Loads kernels and fills the allocator's pool.
            mode = cuda.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
            _checked(cuda.cudaStreamBeginCapture(stream, mode))
            try:
                run()
            finally:
                captured = cuda.cudaStreamEndCapture(stream)
            graph = owned(captured, cuda.cudaGraphDestroy)
            graphs.append(owned(cuda.cudaGraphInstantiate(graph, 0), cuda.cudaGraphExecDestroy))
        times: list[list[float]] = [[] for _ in graphs]
        for _ in range(_ROUNDS):
            for graph, own_times in zip(graphs, times, strict=True):
                # The memset flushes L2, and keeps the GPU busy while the graph is launched.
                _checked(cuda.cudaMemsetAsync(flush.data_ptr(), 0, 2 * l2_bytes, stream))
                _checked(cuda.cudaEventRecord(start, stream))
                _checked(cuda.cudaGraphLaunch(graph, stream))
                _checked(cuda.cudaEventRecord(end, stream))
                _checked(cuda.cudaEventSynchronize(end))
                own_times.append(1000 * _checked(cuda.cudaEventElapsedTime(start, end)))
    return [statistics.median(own_times) for own_times in times]
