"""Offloads, runs and checks a graph on one backend. cuBLAS, hipBLAS and the rest share it."""

import re
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.support import nvcc

import relax_blas
from relax_blas.backends import BACKENDS
from relax_blas.backends.base import ANY_M, Job
from relax_blas.backends.modules import create_module
from relax_blas.host.devices import device_of
from relax_blas.matching.functions import recover
from support.graphs import as_list, module_of
from support.values import assert_close

_HOPPER_TACTICS = ("pingpong", "cooperative", "streaming", "transposed", "prefill")


@dataclass
class Platform:
    """One backend on the device that runs it."""

    backend: str
    target: tvm.target.Target
    device: tvm.runtime.Device

    def offload(self, mod, **options):
        return relax_blas.Offload(self.target, [self.backend], **options)(mod)

    def explain(self, mod, **options):
        return relax_blas.explain(mod, self.target, [self.backend], **options)

    def lacks_a_feature(self, mod):
        """The shared cases say what a backend takes on Hopper, which has more than some GPUs."""
        architecture = str(self.target.attrs.get("arch", "sm_90"))
        if architecture.startswith("sm_90"):
            return False
        remarks = (entry.reason or entry.note or "" for entry in self.explain(mod).entries)
        return any(re.search(f"it has no .* on {architecture}", remark) for remark in remarks)

    def require_features(self, mod):
        if self.lacks_a_feature(mod):
            pytest.skip(f"{self.backend} lacks a feature on this GPU")
        return mod

    def load(self, offloaded):
        return relax.VirtualMachine(tvm.compile(offloaded, self.target), self.device)

    def compile(self, build, **sizes):
        """A VM for the graph of `build`, whose every matmul the backend must take."""
        offloaded = self.offload(self.require_features(module_of(build, **sizes)))
        assert "R.matmul(" not in offloaded["main"].script()
        return self.load(offloaded)

    def tensors(self, arrays):
        return [tvm.runtime.tensor(array, self.device) for array in arrays]

    def placed(self, array, offset):
        """A copy that starts `offset` bytes into a buffer, and a function that reads it back."""
        (buffer,) = self.tensors([np.frombuffer(bytes(offset) + array.tobytes(), np.uint8)])
        view = buffer._create_view(array.shape, str(array.dtype), offset)
        return view, lambda: buffer.numpy()[offset:].view(array.dtype).reshape(array.shape)

    def verify(self, vm, graph, outputs):
        results = vm["main"](*self.tensors(graph.inputs))
        for result, value in zip(results, as_list(outputs), strict=True):
            assert_close(result.numpy(), value)

    def check(self, graph, outputs, offloaded=True, **options):
        """Compiles, runs and compares. `offloaded=None` lets the backend decline, with a reason."""
        mod = graph.module(as_list(outputs))
        report = self.explain(self.require_features(mod) if offloaded else mod, **options)
        assert report.entries
        for entry in report.entries:
            assert entry.backend or entry.reason
            assert offloaded is None or (entry.backend == self.backend) == offloaded, report
        result = self.offload(mod, **options)
        fused = sum("matmul" in each.fused for each in report.operations if each.kind == "fusion")
        left = result["main"].script().count("R.matmul(") + fused
        # On a GPU, one without a result gets no kernel.
        is_empty = not any(value.exact.size for value in as_list(outputs))
        is_dropped = is_empty and self.target.kind.name != "llvm"
        assert is_dropped or left == sum(entry.backend is None for entry in report.entries)
        self.verify(self.load(result), graph, outputs)
        return report

    def function(self, graph, outputs):
        """The runtime module and the function of a graph that is offloaded whole."""
        mod = self.require_features(graph.module(as_list(outputs)))
        (module,) = self.offload(mod).attrs["external_mods"]
        return module, module[module["get_symbol"]()]

    def described(self, mod):
        (description,) = gemms_in(relax_blas.Partition(self.target, [self.backend])(mod))
        return description

    def function_of(self, description, tactic=None):
        """The function for a description, which the backend must accept."""
        backend, device = BACKENDS[self.backend], device_of(self.target)
        implementation = backend.implementations[description.kind]
        assert implementation.check(description, device) is None
        (lowered,) = implementation.lower(
            [Job(description, device, ((ANY_M, tactic),) if tactic else ())]
        )
        return create_module(backend, "main", description, lowered)["main"]


def platform_for(backend):
    if backend == "cblas":
        return Platform(backend, tvm.target.Target("llvm"), tvm.cpu())
    device = tvm.rocm() if backend == "hipblas" else tvm.cuda()
    return Platform(backend, tvm.target.Target.from_device(device), device)


def skip_on_a_gpu_without_fp8(target):
    if target.kind.name == "cuda" and int(target.attrs["arch"][3:].rstrip("af")) < 89:
        pytest.skip("needs a GPU with FP8")


def runs_on(tactic, architecture):
    return architecture == "sm_90" or not tactic.startswith(_HOPPER_TACTICS)


@contextmanager
def with_tactic(name, kind="gemm"):
    """Within this context the cutlass backend's untuned choice is `name`.

    The test skips where that is one of Hopper's own tactics, and the GPU is another.
    """
    lacking = []

    def tactics(_description, architecture, *_):
        if not runs_on(name, architecture):
            lacking.append(architecture)
            raise ValueError(f"{architecture} has no {name}")
        return [name]

    try:
        with mock.patch.object(BACKENDS["cutlass"].implementations[kind], "tactics", tactics):
            yield
    except ValueError:  # A skip could not pass through TVM's C++.
        if lacking:
            pytest.skip("needs a Hopper GPU")
        raise


def cuda_target(arch="sm_90a", **attributes):
    return tvm.target.Target({"kind": "cuda", "arch": arch, **attributes})


def compiles(source, arch="sm_90a"):
    """Whether nvcc takes the source of TVM's own CUDA module."""
    with cuda_target(arch):
        return nvcc.compile_cuda(source, "cubin", compiler="nvcc").startswith(b"\x7fELF")


def gemms_in(partitioned):
    return [recover(f)[0] for f in partitioned.functions.values() if "Codegen" in f.attrs]


def modules_of_kind(kind, root):
    return root._collect_from_import_tree(lambda module: module.kind == kind)


def load_payload(payload):
    return tvm.get_global_func("ffi.Module.load_from_bytes.relax_blas")(payload)
