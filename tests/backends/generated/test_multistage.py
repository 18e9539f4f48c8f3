"""The multistage GEMM: where it is chosen, its tiles on each chip, and its results."""

from functools import partial

import numpy as np
import pytest

import relax_blas
from relax_blas.backends import BACKENDS
from relax_blas.backends.generated import compiler
from relax_blas.backends.generated.gemm import multistage
from relax_blas.backends.generated.gemm.multistage_tactics import MultistageTactic
from relax_blas.host import arch
from support.cases import hopper, weight_only
from support.cases.multistage import CASES, WITH_FP8, int8, long_k, qkv_with_constant_scales, tf32
from support.functions import candidates
from support.graphs import Graph, as_list, module_of
from support.platforms import cuda_target, gemms_in, with_tactic
from support.values import assert_close

needs_nvcc = pytest.mark.skipif(bool(BACKENDS["cutlass"].missing_tool()), reason="needs nvcc")
# The default run has these on the CPU: stream-K, a gate with weights along N, and routed codes.
EMULATED = {(long_k, 16), (hopper.gated_with_biases, 16), (weight_only.experts_in_mxfp4, 32)}


def name_of(value):
    return getattr(value, "__name__", value)


@pytest.mark.parametrize(
    ("architecture", "fuses"),
    [("sm_80", True), ("sm_89", True), ("sm_120", True), ("sm_100", False)],
)
def test_it_is_chosen_where_it_saves_a_launch_and_no_mma_is_faster(architecture, fuses):
    def launches(build):
        report = relax_blas.explain(module_of(build, m=1), cuda_target(architecture))
        return [each.backend for each in candidates(report) if each.kind == "gemm"]

    assert launches(hopper.qkv) == (["cutlass"] if fuses else ["cublas"] * 3)
    assert launches(hopper.bias_gelu_residual) == ["cutlass" if fuses else "cublas"]
    assert launches(hopper.many_tiles) == ["cublas"]
    assert launches(weight_only.quantized_qkv) == ["cutlass"]


@pytest.mark.parametrize("architecture", ["sm_89", "sm_90a"])
def test_products_whose_constant_scales_differ_share_a_launch(architecture):
    mod = module_of(qkv_with_constant_scales, m=1)
    (gemm,) = gemms_in(relax_blas.Partition(cuda_target(architecture))(mod))
    assert len(gemm.products) == 3


def test_float32_needs_the_option():
    explain = partial(relax_blas.explain, module_of(tf32, m=1), cuda_target("sm_80"), ["cutlass"])
    assert "needs the option tf32" in explain().entries[0].reason
    assert explain(tf32=True).entries[0].fused == ("bias", "gelu", "residual")


@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_120"])
@pytest.mark.parametrize(
    ("build", "a_bits", "b_bits"),
    [(long_k, 16, 16), (int8, 8, 8), (weight_only.merged_gate, 16, 4)],
)
def test_the_stages_fit_each_chip(architecture, build, a_bits, b_bits):
    partition = relax_blas.Partition(cuda_target(architecture), ["cutlass"])
    (gemm,) = gemms_in(partition(module_of(build, m=1)))
    tactics = list(map(MultistageTactic.parse, multistage.tactics(gemm, architecture, 4096, 1, 64)))
    stages = [x.stages * x.block_k * (x.tile_m * a_bits + x.tile_n * b_bits) // 8 for x in tactics]
    used = max((own + 1024) * x.blocks_per_sm for x, own in zip(tactics, stages, strict=True))
    assert 0.8 < used / (arch.shared_memory_bytes(architecture) + 1024) <= 1


@needs_nvcc
@pytest.mark.parametrize(
    ("build", "architecture"),
    [
        (hopper.FP8_BLOCKS, "sm_89"),
        *(
            pytest.param(build, name, marks=pytest.mark.exhaustive)
            for build in dict(CASES)
            for name in ("sm_80", "sm_86", "sm_100", "sm_120")
            if build not in WITH_FP8
        ),
    ],
    ids=name_of,
)
def test_it_compiles(build, architecture):
    partition = relax_blas.Partition(cuda_target(architecture), ["cutlass"], tf32=True)
    (gemm,) = gemms_in(partition(module_of(build, m=1)))
    tactic = multistage.tactics(gemm, architecture, 4096, 1, 64)[0]
    (binary,) = compiler.build([multistage.source(gemm, architecture, tactic)])
    assert binary.startswith(b"\x7fELF")


@needs_nvcc
@pytest.mark.parametrize(
    ("build", "tactic"),
    [
        pytest.param(build, tactic, marks=[] if key in EMULATED else pytest.mark.exhaustive)
        for build, tactic in CASES
        for key in [(build, MultistageTactic.parse(tactic).tile_m)]
    ],
    ids=name_of,
)
def test_on_the_emulator(emulator, build, tactic):
    main, graph = emulator.function(module_of(build, m=1), tactic, tf32=True), Graph(m=19)
    outputs = as_list(build(graph))
    for result, value in zip(main(*graph.inputs, sm_count=7), outputs, strict=True):
        assert_close(result, value)
    if build is long_k:
        assert emulator.launches[0].blocks > 4, "its tiles were not shared"


def load(platform, build, tactic):
    if build in WITH_FP8 and relax_blas.device_info().capability < (8, 9):
        pytest.skip("needs sm_89 or later")
    with with_tactic(tactic):
        offloaded = platform.offload(module_of(build, m=1), tf32=True)
    assert len(offloaded.attrs["external_mods"]) == 1
    return platform.load(offloaded)


@pytest.mark.gpu
@pytest.mark.parametrize(("build", "tactic"), CASES, ids=name_of)
def test_tail_tiles(cutlass, build, tactic):
    vm = load(cutlass, build, tactic)
    for m in (1, 63, 129, 1100):
        graph = Graph(m=m)
        cutlass.verify(vm, graph, build(graph))


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("build", dict(CASES), ids=name_of)
def test_every_tile_that_is_offered(cutlass, build):
    architecture, graph = relax_blas.device_info().arch, Graph(m=150)
    partition = relax_blas.Partition(cutlass.target, ["cutlass"], tf32=True)
    (gemm,) = gemms_in(partition(cutlass.require_features(module_of(build, m=1))))
    outputs = build(graph)
    for tactic in multistage.tactics(gemm, architecture, 150, 1, 64):
        cutlass.verify(load(cutlass, build, tactic), graph, outputs)


@pytest.mark.gpu
def test_shared_tiles_repeat_exactly(cutlass):
    """Sizes alternate, so that one's partial sums lie where the other has its flags."""
    vm, graphs = load(cutlass, long_k, dict(CASES)[long_k]), [Graph(m=40), Graph(m=300)]
    outputs = [long_k(graph) for graph in graphs]
    inputs = [cutlass.tensors(graph.inputs) for graph in graphs]
    results = [vm["main"](*inputs[i % 2])[0].numpy() for i in range(100)]
    for i, value in enumerate(outputs):
        assert_close(results[i], value)
        assert len({result.tobytes() for result in results[i::2]}) == 1


@pytest.mark.gpu
def test_tf32_rounds_to_the_nearest(cutlass):
    graph = Graph()
    y = graph.given(np.full((16, 16), 1 + 0.75 * 2**-10, "float32"))
    y = y @ graph.given(np.eye(16, dtype="float32")).T
    y.exact, y.error = np.full((16, 16), 1 + 2**-10), np.zeros((16, 16))
    with with_tactic("multistage 16x128x16/1x4 s4 r2"):
        cutlass.check(graph, y, tf32=True)
