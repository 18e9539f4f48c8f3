"""What a call costs on the host: its Python, its replay as a CUDA graph, and its first build."""

import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from relax_blas.backends import BACKENDS
from relax_blas.frontends.torch import builds, compiled, runner
from relax_blas.transform import building
from support.models import assert_offloaded, device_of
from support.processes import run_python

pytestmark = [
    pytest.mark.filterwarnings("error:relax_blas leaves"),
    pytest.mark.usefixtures("fresh_dynamo"),
]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs torch built for CUDA")


def stack(layers, device="cpu"):
    pairs = ((nn.Linear(16, 16), nn.LayerNorm(16)) for _ in range(layers))
    return nn.Sequential(*(layer for pair in pairs for layer in pair)).to(device)


def test_no_python_runs_for_each_weight_or_buffer(target):
    def python_calls(layers):
        fast = torch.compile(stack(layers, device_of(target)), backend="relax_blas")
        x, calls = torch.randn(4, 16, device=device_of(target)), []
        fast(x)
        sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_filename))
        fast(x)
        sys.setprofile(None)
        return sum("/relax_blas/" in name or "/tvm" in name for name in calls)

    assert python_calls(1) == python_calls(6) > 0


def first_call(is_warm):
    if is_warm:
        builds.build_library = compiled.Translator = None
    warnings.filterwarnings("error", "relax_blas leaves")
    model, x = stack(2), torch.randn(4, 16)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(model, backend="relax_blas")(x), model(x))


def test_a_second_process_builds_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("RELAX_BLAS_CACHE", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run_python(
        """
        import multiprocessing, torch._dynamo
        from frontends.torch.test_host_path import first_call
        for is_warm in (False, True):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                pool.apply(first_call, [is_warm])
        """
    )


def test_what_is_kept_is_used_only_for_the_same_graph(tmp_path, monkeypatch, reports):
    monkeypatch.setenv("RELAX_BLAS_CACHE", str(tmp_path))
    built, build, x = [], builds.build_library, torch.randn(4, 4)
    monkeypatch.setattr(builds, "build_library", lambda *a: built.append(a) or build(*a))

    def count_builds(factor, with_view=False, **options):
        def function(x):
            y = x @ x * factor
            return (y, y[0]) if with_view else y

        torch.compiler.reset()
        built.clear()
        fast = torch.compile(function, backend="relax_blas", options=options)
        torch.testing.assert_close(fast(x), function(x))
        assert_offloaded(reports()[-1], 1)
        return len(built)

    assert [count_builds(2), count_builds(2), count_builds(3), count_builds(2, tf32=True)] == [
        1,
        0,
        1,
        1,
    ]
    assert [count_builds(5, True), count_builds(5, True)] == [1, 0]
    for entry in (tmp_path / "graphs").iterdir():
        entry.write_bytes(entry.read_bytes()[:-100])
    assert [count_builds(2), count_builds(2)] == [1, 0]


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch):
    (tmp_path / "graphs").touch()
    monkeypatch.setenv("RELAX_BLAS_CACHE", str(tmp_path))
    assert torch.compile(lambda x: x @ x, backend="relax_blas")(torch.ones(2, 2)).eq(2).all()


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("dynamic", [False, True])
def test_reduce_overhead_replays_a_graph(monkeypatch, dynamic):
    model, calls, call = stack(2, "cuda"), [], runner._call_with_allocator
    monkeypatch.setattr(runner, "_call_with_allocator", lambda *a: calls.append(1) or call(*a))
    fast = torch.compile(model, backend="relax_blas", mode="reduce-overhead", dynamic=dynamic)
    inputs = [torch.randn(4 + i % 2 * dynamic, 16, device="cuda") for i in range(12)]
    torch.testing.assert_close([fast(x) for x in inputs], [model(x) for x in inputs])
    assert len(calls) == 2 + 2 * dynamic

    model[0].weight.mul_(2)
    torch.testing.assert_close(fast(inputs[0]), model(inputs[0]))
    assert len(calls) == 2 + 2 * dynamic
    model[2].bias.data = torch.ones(16, device="cuda")
    torch.cuda.empty_cache()
    torch.testing.assert_close([fast(x) for x in inputs], [model(x) for x in inputs])

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fast(inputs[0])
    inputs[0].normal_()
    graph.replay()
    torch.testing.assert_close(result, model(inputs[0]))


@pytest.mark.gpu
@needs_cuda
def test_a_recording_holds_no_kernel_of_another_thread(monkeypatch):
    model, x = stack(1, "cuda"), torch.randn(4, 16, device="cuda")
    counts, streams = torch.zeros(32, device="cuda"), [torch.cuda.Stream() for _ in range(32)]

    def count():
        for index, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                counts[index : index + 1].add_(1)

    def call_beside_a_thread(*arguments):
        if torch.cuda.is_current_stream_capturing():
            with ThreadPoolExecutor(1) as pool:
                pool.submit(count).result()
        return call(*arguments)

    counts.add_(0)  # Loads the kernel.
    torch.cuda.synchronize()
    call = runner._call_with_allocator
    monkeypatch.setattr(runner, "_call_with_allocator", call_beside_a_thread)
    fast = torch.compile(model, backend="relax_blas", mode="reduce-overhead")
    for _ in range(5):
        torch.testing.assert_close(fast(x), model(x))
    torch.cuda.synchronize()
    assert counts.tolist() == [1] * 32


def test_tvm_compiles_while_the_kernels_are_built(tmp_path, monkeypatch, reports):
    monkeypatch.setenv("RELAX_BLAS_CACHE", str(tmp_path))
    backend, has_compiled = BACKENDS["cblas"], threading.Event()
    lower, compile_rest = backend.lower, building.compile_with_external_allocator

    def lower_last(jobs):
        assert has_compiled.wait(60)
        return lower(jobs)

    def compile_first(*args):
        executable = compile_rest(*args)
        has_compiled.set()
        return executable

    monkeypatch.setattr(type(backend), "compiles", True)
    monkeypatch.setattr(type(backend), "lower", staticmethod(lower_last))
    monkeypatch.setattr(building, "compile_with_external_allocator", compile_first)
    x = torch.randn(4, 4)
    for function in (lambda x: x @ x, lambda x: (x @ x).cumsum(0)):
        has_compiled.clear()
        torch.testing.assert_close(torch.compile(function, backend="relax_blas")(x), function(x))
        assert_offloaded(reports()[-1], 1)
