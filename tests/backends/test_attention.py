"""The hard inputs of attention, on each backend that has it."""

from functools import partial

import pytest

from relax_blas.transform.canonical import canonicalize
from relax_blas.transform.expansion import EXPANSIONS
from support.cases.attention import ATTENTION_CASES, SIZES, operator
from support.functions import candidates, operators
from support.graphs import Graph, module_of
from support.platforms import cuda_target
from support.processes import run_python


@pytest.fixture(params=["cpu", pytest.param("cutlass", marks=pytest.mark.gpu)])
def platform(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("case", ATTENTION_CASES)
def test_cases(platform, case):
    build = ATTENTION_CASES[case]
    mod = module_of(build, **SIZES[0])
    (operation,) = candidates(platform.explain(mod))
    assert (operation.kind, operation.backend) == ("attention", platform.backend), operation
    offloaded = platform.offload(mod)
    # Nothing is left to TVM: no copy, and no mask.
    assert "R.call_tir" not in (text := offloaded["main"].script())
    assert text.count(" = R.") == 1, text
    vm = platform.load(offloaded)
    for sizes in SIZES:
        graph = Graph(**sizes)
        platform.verify(vm, graph, build(graph))


@pytest.mark.parametrize(
    "sizes",
    [
        {"head_dim": 20, "corner": "BottomRight"},
        {"head_dim": 6, "value_head_dim": 4, "dtype": "float32"},
        {"head_dim": 16, "value_head_dim": 3, "scale": 0.5},
    ],
)
def test_heads_are_padded_for_a_gpu(platform, sizes):
    build = partial(operator, **sizes)
    mod, gpu = module_of(build, **SIZES[0]), cuda_target()
    if platform.backend == "cblas":
        mod = EXPANSIONS.apply(canonicalize(mod, gpu), gpu)
        assert "nn.pad" in operators(mod)
    (operation,) = candidates(platform.explain(mod))
    assert (operation.kind, operation.backend) == ("attention", platform.backend), operation
    vm = platform.load(platform.offload(mod))
    for each in SIZES:
        graph = Graph(**each)
        platform.verify(vm, graph, build(graph))


def test_the_cpu_needs_memory_linear_in_the_length(cpu):
    """The scores of 12,000 queries on as many keys would take 576 MB."""
    run_python(
        """
        import resource
        import numpy as np
        from support.cases.attention import operator
        from support.platforms import platform_for

        def peak_bytes():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

        cpu = platform_for("cblas")
        vm = cpu.compile(lambda g: operator(g, "float32", 1, 1, 8), b=1, s=1, t=1)
        ones, before = cpu.tensors([np.ones((1, 12000, 1, 8), "float32")]), peak_bytes()
        np.testing.assert_allclose(vm["main"](*ones * 3)[0].numpy(), 1, rtol=1e-4)
        assert peak_bytes() - before < 64 << 20
        """
    )
