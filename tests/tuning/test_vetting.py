"""A generated kernel is checked and timed before it is first chosen on a new architecture."""

import dataclasses
from contextlib import ExitStack
from unittest import mock

import pytest

import relax_blas
from relax_blas import DeviceInfo
from relax_blas.backends import BACKENDS
from relax_blas.backends.base import Priority
from relax_blas.backends.generated import compiler
from relax_blas.tuning import records, trials, vetting
from support.cases.weight_only import biased
from support.graphs import Graph, module_of
from support.platforms import cuda_target

pytestmark = pytest.mark.skipif(bool(BACKENDS["cutlass"].missing_tool()), reason="needs nvcc")
GENERATOR = BACKENDS["cutlass"].implementations["gemm"]


def plain(g):
    return g.linear(200, 136, 264, "bfloat16")


def fused(g):
    return plain(g).activate("gelu")


@pytest.fixture(autouse=True)
def _enabled(monkeypatch):
    monkeypatch.setenv(vetting.VARIABLE, "1")


@pytest.fixture
def gpu(tmp_path):
    """A made-up A100. `times` has each backend's time, and lacks one that is wrong."""

    class Gpu:
        times, timed = {"cutlass": 10, "cublas": 20}, []
        info = DeviceInfo("Test GPU", (8, 0))

        def entry(self, build, **options):
            target, mod = cuda_target(self.info.arch), module_of(build, m=1)
            return relax_blas.explain(mod, target, records=tmp_path, **options).entries[0]

    def time_tactics(backend, _gemm, _device, _symbols, tactics):
        gpu.timed.append((backend.name, len(tactics)))
        return dict.fromkeys(tactics, gpu.times[backend.name]) if backend.name in gpu.times else {}

    gpu = Gpu()
    with ExitStack() as patches:
        for patch in (
            mock.patch("relax_blas.host.devices.device_count", return_value=1),
            mock.patch("relax_blas.host.devices.device_info", lambda _: gpu.info),
            mock.patch("relax_blas.tuning.tuner.Tuner._compile"),
            mock.patch("relax_blas.tuning.stopwatch.on_gpu"),
            mock.patch.object(compiler, "build", lambda sources: [b"unused"] * len(sources)),
            mock.patch.object(trials, "time_function", return_value=5),
            mock.patch.object(trials, "time_tactics", time_tactics),
        ):
            patches.enter_context(patch)
        yield gpu


def test_the_untuned_kernel_is_timed_once_and_kept_as_a_record(gpu, tmp_path):
    assert gpu.entry(fused) == gpu.entry(fused)
    assert gpu.entry(fused).backend == "cutlass"
    assert gpu.timed == [("cutlass", 1), ("cublas", 1)]
    (path,) = tmp_path.glob("*.json")
    assert [(x.backend, x.microseconds) for x in records.read(path).results] == [
        ("cutlass", 10),
        ("cublas", 25),
    ]
    assert gpu.entry(fused, tune=True).tactic
    assert gpu.timed[2][1] > 1, "tuning must not settle for that record"


@pytest.mark.parametrize(("times", "word"), [({"cutlass": 40}, "slower"), ({}, "wrong")])
def test_the_library_takes_over(gpu, times, word):
    gpu.times = {"cublas": 20, **times}
    entry = gpu.entry(fused)
    assert (entry.backend, entry.note) == ("cublas", f"cutlass: it was {word} on this GPU")


def test_a_wrong_kernel_that_no_library_has_is_replaced_by_simpler_ones(gpu):
    gpu.times = {"cublas": 20}
    entry = gpu.entry(biased("MXFP4"))
    assert entry.backend == "cublas"
    assert "cutlass: it was wrong on this GPU" in entry.note
    assert "dequantized on each call" in entry.overhead


def test_a_trial_that_cannot_run_leaves_it_to_the_library(gpu, tmp_path):
    with (
        mock.patch.object(trials, "time_tactics", side_effect=RuntimeError("out of memory")),
        pytest.warns(UserWarning, match="could not be checked.*out of memory"),
    ):
        assert gpu.entry(fused).backend == "cublas"
    assert not list(tmp_path.glob("*.json"))


def test_nothing_is_timed_without_need(gpu, monkeypatch):
    assert gpu.entry(plain).backend == "cublas"
    gpu.info = DeviceInfo("Test GPU", (9, 0))
    assert gpu.entry(fused).backend == "cutlass"
    gpu.info = DeviceInfo("Test GPU", (8, 0))
    monkeypatch.setenv(vetting.VARIABLE, "0")
    assert gpu.entry(fused).backend == "cutlass"
    assert not gpu.timed


@pytest.mark.parametrize(("architecture", "backend"), [("sm_90", "cutlass"), ("sm_80", "cublas")])
def test_without_the_gpu_a_claim_of_speed_counts_only_where_it_was_measured(architecture, backend):
    with (
        mock.patch("relax_blas.host.devices.device_count", return_value=0),
        mock.patch.object(GENERATOR, "priority", return_value=Priority.FASTER_THAN_LIBRARY),
    ):
        report = relax_blas.explain(module_of(plain), cuda_target(architecture))
    assert report.entries[0].backend == backend


@pytest.mark.gpu
@pytest.mark.parametrize("is_broken", [False, True])
def test_on_a_gpu(cutlass, tmp_path, monkeypatch, recwarn, is_broken):
    source, graph = GENERATOR.source, Graph()
    y = fused(graph)

    def broken(*arguments):
        good = source(*arguments)
        return dataclasses.replace(good, text=good.text.replace("return v", "return 1.1f * v"))

    monkeypatch.setattr(vetting, "is_untried", lambda launch, _: launch.backend.compiles)
    monkeypatch.setattr(vetting, "applies", lambda *_: True)
    monkeypatch.setattr(GENERATOR, "source", broken if is_broken else source)
    offloaded = relax_blas.Offload(cutlass.target, records=tmp_path)(graph.module([y]))
    cutlass.verify(cutlass.load(offloaded), graph, y)
    (path,) = tmp_path.glob("*.json")
    assert ("cutlass" in {x.backend for x in records.read(path).results}) != is_broken
    assert any("gave a wrong result" in str(x.message) for x in recwarn) == is_broken
