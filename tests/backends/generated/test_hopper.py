"""The Hopper kernel: the shared cases, then each kind of tactic on ragged shapes."""

import numpy as np
import pytest

from support.cases.fp8 import FP8_CASES
from support.cases.hopper import TACTICS
from support.cases.plain import CASES
from support.graphs import Graph
from support.platforms import with_tactic

pytestmark = pytest.mark.gpu

BF16 = "bfloat16"
_SHARED = {name: case for name, case in (CASES | FP8_CASES).items() if "cutlass" in case.taken_by}


@pytest.mark.parametrize("name", _SHARED)
def test_case(cutlass, name):
    _SHARED[name].run(cutlass)


@pytest.mark.parametrize(
    ("build", "tactic"),
    [(build, tactic) for build, tactics in TACTICS.items() for tactic in tactics],
    ids=lambda value: value if isinstance(value, str) else getattr(value, "__name__", "fp8"),
)
def test_tail_tiles(cutlass, build, tactic):
    with with_tactic(tactic):
        vm = cutlass.compile(build, m=1)
    for m in (1, 100, 129, 257):
        graph = Graph(m=m)
        cutlass.verify(vm, graph, build(graph))


@pytest.mark.parametrize("transposed", [False, True])
def test_symbolic_n_and_k(cutlass, transposed):
    def build(g):
        y = g.tensor(["m", "k"], BF16) @ g.operand(["k", "n"], BF16, transposed)
        return y + g.tensor(["n"], BF16)

    vm = cutlass.compile(build, m=70, n=3, k=5)
    for n, k in (64, 128), (131, 77), (1, 1), (8, 0), (0, 8):
        graph = Graph(m=70, n=n, k=k)
        cutlass.verify(vm, graph, build(graph))


def test_several_batch_axes(cutlass):
    """The kernel strides along the longest, and its host code loops over the others."""
    g = Graph()
    y = g.tensor([2, 1, 3, 20, 32], BF16) @ g.tensor([1, 5, 3, 32, 24], BF16)
    cutlass.check(g, y + g.tensor([2, 5, 1, 1, 24], BF16))


def test_gated_fp8_with_block_scales(cutlass):
    g = Graph()

    def dequantized(rows, block_rows):
        scales = g.scale([rows // block_rows, 2]).repeat(128, 1).repeat(block_rows, 0)
        return g.tensor([rows, 256], "float8_e4m3fn").astype("float32") * scales

    x = dequantized(70, 1)
    y = (x @ dequantized(384, 128).T).activate("silu") * (x @ dequantized(384, 128).T)
    assert cutlass.check(g, y).entries[0].fused == ("block_scale", "silu", "gate")


def test_split_k_repeats_exactly(cutlass):
    graph = Graph()
    y = graph.linear(16, 512, 4096, BF16, "float32")
    with with_tactic("streaming 16x64 split 4"):
        vm = cutlass.load(cutlass.offload(graph.module([y])))
    inputs = cutlass.tensors(graph.inputs)
    results = {vm["main"](*inputs)[0].numpy().tobytes() for _ in range(50)}
    assert len(results) == 1


def test_gelu_is_within_one_rounding_for_every_f16(cutlass):
    values = np.arange(0x7C00, dtype=np.uint16).view("float16")
    graph = Graph()
    x = graph.given(np.concatenate([values, -values]).reshape(-1, 64))
    y = (x @ graph.given(np.eye(64, dtype="float16"))).activate("gelu")
    y.error = np.abs(y.exact) * (2**-11 + 3e-5) + 4e-6
    cutlass.check(graph, y)


def test_back_to_back_launches_see_each_other(cutlass):
    """Launches overlap, so each must wait for the one that writes its operands."""
    graph = Graph()
    x = graph.tensor([256, 256], BF16)
    for _ in range(12):
        shuffle = graph.given(np.eye(256, dtype=BF16)[graph.random.permutation(256)])
        x = shuffle @ x.T
    x.error = np.zeros_like(x.exact)
    cutlass.check(graph, x)
