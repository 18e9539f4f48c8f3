"""Files that release 0.1 wrote. Every later release must read them, so never write them again."""

import shutil
from platform import machine
from unittest import mock

import numpy as np
import pytest
import tvm

import relax_blas
from relax_blas.backends import BACKENDS
from relax_blas.tuning import records
from support.graphs import Graph
from support.platforms import cuda_target, load_payload
from support.processes import ROOT
from support.values import assert_close

FOLDER = ROOT / "tests/fixtures/format_1"
F16, BF16 = "float16", "bfloat16"


def stored_layer(g):
    """What the payloads compute."""
    y = g.tensor([2, "m", 32], F16) @ g.operand([2, 32, 24], F16, transposed=True)
    return (y * 0.5 + g.tensor([24], F16)).activate("relu")


def tuned_layer(g):
    """What the record is for."""
    return (g.linear("m", 1024, 512, BF16) + g.tensor([1024], BF16)).activate("gelu")


def load(backend):
    payload = (FOLDER / f"{backend}.payload").read_bytes()
    assert payload[:16] == b"RELAXBLS" + (1).to_bytes(8, "little")
    return load_payload(payload)


@pytest.mark.parametrize("backend", ["cblas", "cublas"])
def test_payload_opens_without_its_device(backend):
    assert load(backend)["get_symbol"]() == f"{backend}_matmul_scale_bias_relu"


@pytest.mark.parametrize("fixture", ["cpu", pytest.param("cublas", marks=pytest.mark.gpu)])
def test_payload_computes_what_it_did(request, fixture):
    platform = request.getfixturevalue(fixture)
    module = load(platform.backend)
    for m in (1, 37):
        graph = Graph(m=m)
        y = stored_layer(graph)
        arguments = platform.tensors([*graph.inputs, np.zeros((2, m, 24), F16)])
        module[module["get_symbol"]()](*arguments)
        assert_close(arguments[-1].numpy(), y)


def test_payload_is_stored_again_as_it_was():
    assert bytes(load("cblas")["get_payload"]()) == (FOLDER / "cblas.payload").read_bytes()


@pytest.fixture
def library(tmp_path):
    """A whole exported library, with a kernel that was generated for sm_90."""
    if machine() != "x86_64":
        pytest.skip("the library holds x86-64 code")
    stored = ROOT / "tests/fixtures/format_1_library/cutlass_sm90.library"
    return tvm.runtime.load_module(str(shutil.copy(stored, tmp_path / "model.so")))


def test_library_with_a_generated_kernel_opens(library):
    assert library.get_function("cutlass_matmul_bias_gelu_residual", query_imports=True)


@pytest.mark.gpu
@pytest.mark.hopper
def test_library_with_a_generated_kernel_computes_what_it_did(cutlass, library):
    vm = tvm.relax.VirtualMachine(library, cutlass.device)
    for m in (1, 200):
        g = Graph(m=m)
        y = g.tensor([2, "m", 64], BF16) @ g.operand([2, 64, 72], BF16, True, spread=0.125)
        y = (y + g.tensor([72], BF16)).activate("gelu") + g.tensor([2, "m", 72], BF16)
        cutlass.verify(vm, g, y)


def test_tuning_record_decides_the_choice(monkeypatch):
    (path,) = FOLDER.glob("*.json")
    record = records.read(path)
    # A record serves only the library versions that it names, and here no GPU may measure anew.
    for name, version in record.key["libraries"].items():
        monkeypatch.setattr(BACKENDS[name], "version", mock.Mock(return_value=version))
    monkeypatch.setattr("relax_blas.host.devices.device_count", lambda: 0)

    graph = Graph(m=1)
    mod = graph.module([tuned_layer(graph)])
    (entry,) = relax_blas.explain(mod, cuda_target(), tune=True, records=FOLDER).entries
    fastest = record.results[0]
    assert (entry.backend, entry.microseconds) == (fastest.backend, fastest.microseconds)
    (timings,) = fastest.launches
    assert entry.tactic == "; ".join(f"M≤{each.max_m}: {each.tactic}" for each in timings)
