"""Norms, softmax and rotary embeddings, on the CPU and in the generated kernel."""

import pytest

from support.cases.rows import CASES
from support.functions import candidates, operators
from support.graphs import Graph, as_list
from support.platforms import platform_for, skip_on_a_gpu_without_fp8


@pytest.fixture(params=["cblas", pytest.param("cutlass", marks=pytest.mark.gpu)])
def backend(request):
    return request.getfixturevalue("cpu") if request.param == "cblas" else platform_for("cutlass")


def launches(report):
    assert [each.reason for each in candidates(report) if each.backend is None] == []
    return [" ".join(each.fused) for each in candidates(report)]


@pytest.mark.parametrize("name", CASES)
def test_cases(backend, name):
    if name == "many_long_rows" and backend.backend == "cblas":
        pytest.skip("only a GPU treats them differently from a few")
    if name == "fp8_outputs":
        skip_on_a_gpu_without_fp8(backend.target)
    build, fused, sizes = CASES[name]
    graph = Graph(**sizes)
    outputs = as_list(build(graph))
    mod = graph.module(outputs)
    assert launches(backend.explain(mod)) == fused
    offloaded = backend.offload(mod)
    assert operators(offloaded) == ["call_dps_packed"] * len(fused)
    backend.verify(backend.load(offloaded), graph, outputs)
