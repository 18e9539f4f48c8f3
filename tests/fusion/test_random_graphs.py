"""Seeded graphs, in each schedule."""

import pytest
import tvm

from relax_blas import Offload
from relax_blas.host.processor import cpu_target
from support.gpu_schedules import emulated, gpu_schedules
from support.platforms import compiles, cuda_target, modules_of_kind
from support.random_graphs import random_graphs


def seeds(quick, count=4):
    """The first `quick` groups run by default."""
    return [
        pytest.param(
            range(i * count, (i + 1) * count),
            id=str(i),
            marks=[pytest.mark.exhaustive] * (i >= quick),
        )
        for i in range(100)
    ]


@pytest.mark.parametrize("group", seeds(3))
def test_on_the_cpu(group):
    random_graphs(group).check(cpu_target())


@pytest.mark.parametrize("group", seeds(3))
def test_a_gpus_schedules_on_the_cpu(group):
    with gpu_schedules():
        random_graphs(group).check(cpu_target())


def test_rocms_kernels_on_the_cpu(monkeypatch):
    g = random_graphs(range(16, 20))
    mod = Offload(tvm.target.Target({"kind": "rocm", "mcpu": "gfx942"}), [])(g.module())
    assert "threadIdx.x" in mod.script()
    monkeypatch.setattr(g, "compile", lambda target, _: tvm.compile(emulated(mod), target))
    g.check(cpu_target())


@pytest.mark.gpu
@pytest.mark.parametrize("group", seeds(16))
def test_on_a_gpu(group):
    random_graphs(group, 1_000_000).check(tvm.target.Target.from_device(tvm.cuda()))


@pytest.mark.parametrize("arch", ["sm_75", "sm_90a"])
def test_they_compile_for_cuda(arch):
    (kernels,) = modules_of_kind("cuda", random_graphs(range(4)).compile(cuda_target(arch)).mod)
    assert compiles(kernels.inspect_source("cuda"), arch)
