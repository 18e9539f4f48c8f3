"""Runs a compiled Relax function on torch's tensors, in torch's memory, on torch's stream."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import tvm
import tvm_ffi
from tvm import relax

_call_with_allocator = tvm.get_global_func("relax_blas.call_with_allocator")
# A runtime that was built without the CPU backend has no threads to limit.
_limit_threads = tvm.get_global_func("relax_blas.limit_threads", allow_missing=True) or int


class Runner:
    """Calls a library's functions with dense, aligned tensors on its device, and with shapes."""

    def __init__(self, library: tvm_ffi.Module, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"
        # From a torch tensor, tvm-ffi learns torch's allocator and its current stream, and to
        # return torch's tensors.
        self._anchor = torch.empty(1, device=device)
        with torch.cuda.device(device if self._on_gpu else -1):
            self._vm = relax.VirtualMachine(library, tvm.device(device.type, device.index or 0))
        self._main = self._vm["main"]
        if self._on_gpu:
            # The constants must have arrived before another stream reads them.
            torch.cuda.synchronize(device)
        # A virtual machine has a single call stack.
        self._lock = threading.Lock()

    def __call__(self, arguments: Sequence[Any]) -> list[torch.Tensor | int]:
        return self._run(self._main, arguments)

    def function(self, name: str) -> Callable[[Sequence[Any]], list[Any]] | None:
        """A function of the library other than `main`, if it has one of that name."""
        exists = self._vm.module.implements_function(name)
        return partial(self._run, self._vm[name]) if exists else None

    def _run(self, function: Any, arguments: Sequence[Any]) -> list[torch.Tensor | int]:
        if self._on_gpu:
            with torch.cuda.device(self._device.index):
                return self._call(function, arguments)
        previous = _limit_threads(torch.get_num_threads())
        try:
            return self._call(function, arguments)
        finally:
            _limit_threads(previous)

    def _call(self, function: Any, arguments: Sequence[Any]) -> list[torch.Tensor | int]:
        with self._lock:
            listed = list(_call_with_allocator(self._anchor, None, function, *arguments))
        return list(map(_to_torch, listed[::2], listed[1::2]))


def _to_torch(result: Any, is_own: bool) -> torch.Tensor | int:
    if isinstance(result, tvm_ffi.Shape):
        return int(result[0])
    return result if is_own else result.clone()  # The caller may write to it.
