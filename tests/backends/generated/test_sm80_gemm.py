"""The sm80 GEMM: where it is chosen, and each kind of tactic on ragged shapes."""

import numpy as np
import pytest

import relax_blas
from relax_blas.backends.base import m_buckets
from relax_blas.backends.generated.gemm.generator import GemmGenerator
from relax_blas.matching.graph import UPPER_BOUNDS
from support.cases.hopper import SM80_TACTICS, qkv, swiglu_with_odd_columns
from support.functions import candidates, function_of
from support.graphs import Graph, module_of
from support.platforms import cuda_target, gemms_in, with_tactic

F16 = "float16"


def bounded(build, most):
    mod = module_of(build, m=1)
    mod["main"] = mod["main"].with_attr(UPPER_BOUNDS, {"m": most})
    return mod


def test_few_rows_are_fused_even_where_mma_sync_is_not_the_fastest_mma():
    def launches(mod):
        return [each.backend for each in candidates(relax_blas.explain(mod, cuda_target("sm_100")))]

    assert launches(bounded(qkv, 64)) == ["cutlass"]
    assert launches(bounded(qkv, 65)) == ["cublas"] * 3


@pytest.mark.parametrize(("size", "most"), [(1024, 16), (3584, 4), (4096, 0)])
def test_it_takes_fewer_rows_of_large_weights(size, most):
    zeros = np.zeros((size, size), F16)
    mod = module_of(lambda g: g.tensor(["m", size], F16) @ g.given(zeros).T, m=1)
    (gemm,) = gemms_in(relax_blas.Partition(cuda_target(), ["cutlass"])(mod))
    chosen = {m: GemmGenerator().tactics(gemm, "sm_90", m, 1, 132)[0] for m in m_buckets(gemm)}
    assert max((m for m, x in chosen.items() if x.startswith("sm80")), default=0) == most


@pytest.mark.parametrize(
    ("architecture", "n", "routes", "first"),
    [
        ("sm_90", 1536, 8, "sm80"),
        ("sm_90", 1536, 16, "pingpong 64x128"),
        ("sm_90", 28672, 2, "pingpong 64x128"),
        ("sm_80", 28672, 16, "sm80"),
    ],
)
def test_it_takes_fewer_routes_of_large_experts(architecture, n, routes, first):
    forms = {"a": ([routes, 4096], F16), "w": ([8, n, 4096], F16), "ids": ([routes], "int32")}
    arrays = {x: np.broadcast_to(np.zeros((), dtype), shape) for x, (shape, dtype) in forms.items()}
    mod = function_of(lambda a, w, ids: {"y": relax_blas.ops.mm_routed(a, w, ids)}, arrays)
    (gemm,) = gemms_in(relax_blas.Partition(cuda_target(), ["cutlass"])(mod))
    assert GemmGenerator().tactics(gemm, architecture, routes, 8, 132)[0].startswith(first)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("build", "tactic"),
    [(build, tactic) for build, tactics in SM80_TACTICS.items() for tactic in tactics],
    ids=lambda value: value if isinstance(value, str) else value.__name__,
)
def test_tail_tiles(cutlass, build, tactic):
    """A bound only guides the choice, so more rows are right too."""
    with with_tactic(tactic):
        vm = cutlass.load(cutlass.offload(bounded(build, 16)))
    for m in (1, 8, 9, 15, 17, 63, 130):
        graph = Graph(m=m)
        cutlass.verify(vm, graph, build(graph))


@pytest.mark.gpu
def test_it_repeats_exactly(cutlass):
    graph = Graph(m=5)
    swiglu_with_odd_columns(graph)
    vm = cutlass.load(cutlass.offload(bounded(swiglu_with_odd_columns, 8)))
    inputs = cutlass.tensors(graph.inputs)
    assert len({vm["main"](*inputs)[0].numpy().tobytes() for _ in range(50)}) == 1


@pytest.mark.gpu
def test_a_weight_that_the_previous_kernel_writes(cutlass):
    """It asks for its weights early, but must read them only once they are written."""
    graph = Graph()
    x = graph.tensor([16, 16], "bfloat16")
    for _ in range(12):
        x = graph.given(np.eye(16, dtype="bfloat16")[graph.random.permutation(16)]) @ x.T
    x.error = np.zeros_like(x.exact)
    cutlass.check(graph, x)
