"""Runs `prefill` and `decode`, which have a contiguous KV cache, on one sequence at a time.

Folders of format 1 have these functions, and so do those of static_tracing.py.
"""

import ctypes
from collections.abc import Callable

import numpy as np
import tvm
from tvm.runtime import Tensor

from ..host.devices import ask_driver
from .requests import Request
from .runtime import CompiledModel, Graph, Pinned, Scratch
from .sampling import NO_TOKEN, Sampled, sample_on_host
from .scheduler import Limits, Scheduler, Step

_copy_in = tvm.get_global_func("runtime.TVMTensorCopyFromBytes")


class StaticRunner:
    """Each function writes its greedy token to `_token`, from where `decode` reads the next."""

    def __init__(self, model: CompiledModel) -> None:
        self._model, self.on_device = model, model.on_device
        device, length = model.device, model.manifest.max_length
        self.limits = Limits(length, step_tokens=length, sequences=1)
        self._token = tvm.runtime.empty([1, 1], "int64", device)
        self._position = tvm.runtime.empty([], "int64", device)
        self._caches = [
            tvm.runtime.empty([1, heads, length, head_dim], dtype, device)
            for dtype, heads, head_dim in model.manifest.caches
        ]
        no_padding = tvm.runtime.tensor(np.zeros(1, "int64"), device)
        self._state = [self._token, no_padding, self._position, *self._caches, *model.weights]
        self._scratch, self._decoded = Scratch(device), list[Tensor]()
        self._graph: Graph | None = None
        self._pinned = Pinned(2, "int64") if model.stream else None

    def can_run_ahead(self, step: Step[Request]) -> bool:
        (request,) = step.sequences
        settings = request.settings
        is_plain = settings.is_greedy and settings.logprobs is None and not request.adjusts_logits
        return bool(self._model.stream) and is_plain and not step.admitted

    def launch(self, step: Step[Request], _: Scheduler[Request]) -> Callable[[], Sampled]:
        model, stream = self._model, self._model.stream
        logits, *checked = self._prefill(step.ids) if step.admitted else self._decode(step.ids[0])
        if not (stream and self._pinned and self.can_run_ahead(step)):
            model.wait()
            sampled = sample_on_host(logits.numpy(), step)
            return lambda: sampled
        pinned, parity, source = self._pinned, stream.parity, (*checked, self._token)[0]
        ask_driver(
            "cuMemcpyDtoHAsync", pinned.address + 8 * parity, source.data_ptr(), 8, stream.handle
        )
        wait = stream.end_step()

        def read() -> Sampled:
            wait()
            token = int(pinned.array[parity])
            if token == 0 and not checked:  # Format 1 chooses token 0 from a row of NaN.
                model.wait()
                token = NO_TOKEN if np.isnan(logits.numpy()[0, 0]) else 0
            return Sampled([token], {})

        return read

    def _prefill(self, ids: list[int]) -> list[Tensor]:
        model = self._model
        model.wait()
        # Unfused attention multiplies the masked-out positions by zero, so none may hold NaN.
        for cache in self._caches:
            size = int(np.prod(cache.shape)) * cache.dtype.itemsize
            if model.stream:
                ask_driver("cuMemsetD8Async", cache.data_ptr(), 0, size, model.stream.handle)
            else:
                zeros = np.zeros(size, "uint8")
                _copy_in(cache, ctypes.c_void_p(zeros.ctypes.data), size)
        self._position.copyfrom(np.array(0, "int64"))
        prompt, scratch = tvm.runtime.tensor(np.array([ids]), model.device), Scratch(model.device)
        model.wait()
        results = scratch.call(model.vm["prefill"], [prompt, *self._state])
        model.wait()
        return results

    def _decode(self, token: int) -> list[Tensor]:
        def call() -> list[Tensor]:
            return self._scratch.call(self._model.vm["decode"], [self._token, *self._state])

        stream = self._model.stream
        if token >= 0 and stream:
            stream.upload(self._token.data_ptr(), np.array([token], "int64"))
        elif token >= 0:
            self._token.copyfrom(np.array([[token]], "int64"))
        if self._graph:
            self._graph.launch()
        else:
            self._decoded = call()
            self._graph = stream.capture(call) if stream else None
        return self._decoded
