"""The GPU's sampling kernel on the CPU, and a stand-in for the stream that launches it."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

from relax_blas.backends import BACKENDS
from relax_blas.generation import device_sampler, paged_runner
from support.cuda_emulator import Emulator

_EMULATED = """
namespace test {
struct Params { void *logits, *rows, *sampled; int vocabulary; };
}
#ifdef __CUDACC__
#include "kernels/sampling/sample.cuh"
namespace test {
void Kernel(const __grid_constant__ Params params) {
  using namespace relax_blas::sampling;
  Sample<ELEMENT>(params.logits, params.rows, params.sampled, params.vocabulary, blockIdx.x);
}
}
#else
#include <cuda_runtime_api.h>
extern "C" int Launch(void* logits, void* rows, void* sampled, int vocabulary, unsigned blocks) {
  test::Params params{logits, rows, sampled, vocabulary};
  void* arguments[] = {&params};
  const cudaLaunchConfig_t config{{blocks}, {1024}};
  return cudaLaunchKernelExC(&config, "Kernel", arguments);
}
#endif
"""


def emulated_kernel(folder, element):
    """A function of the three addresses, the vocabulary's size and the number of rows."""
    if BACKENDS["cutlass"].missing_tool():
        pytest.skip("needs CUDA's headers")
    library = Emulator(folder)._library(_EMULATED.replace("ELEMENT", element))

    def launch(*arguments):
        assert not library.Launch(*map(ctypes.c_void_p, arguments[:3]), *arguments[3:])

    return launch


class _Stream:
    """It runs everything at once, and a graph is the call that was captured."""

    parity = 0

    def upload(self, destination, array):
        ctypes.memmove(destination, array.ctypes.data, array.nbytes)

    def end_step(self):
        self.parity ^= 1
        return lambda: None

    def capture(self, launch, _memory):
        return SimpleNamespace(launch=launch)


def _pinned(count, dtype):
    return SimpleNamespace(array=(array := np.zeros(count, dtype)), address=array.ctypes.data)


def runner_as_on_a_gpu(model, folder, monkeypatch):
    """For a `CompiledModel` in float32 on the CPU: it pads, runs ahead and uses the kernel."""
    launch = emulated_kernel(folder, "Float32")

    def sample(*tensors):
        launch(*(x.data_ptr() for x in tensors), *list(tensors[0].shape)[::-1])

    for module in device_sampler, paged_runner:
        monkeypatch.setattr(module, "Pinned", _pinned)
    changes = {
        "stream": _Stream(),
        "library": SimpleNamespace(get_function=lambda *_, **__: sample),
    }
    methods = {"on_device": model.on_device, "wait": model.wait}
    return paged_runner.PagedRunner(SimpleNamespace(**vars(model) | changes | methods), None, True)
