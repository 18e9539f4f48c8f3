"""Quantized weights and experts on the CPU and in each generated kernel."""

import numpy as np
import pytest
import tvm
from tvm import relax

import relax_blas
from relax_blas import ops
from relax_blas.tuning.gemm_reference import GemmReference
from relax_blas.tuning.trials import made_up_arguments
from support.cases.weight_only import (
    BF16,
    E2M1,
    E8M0,
    F16,
    FORMATS,
    WEIGHT_ONLY_TACTICS,
    biased,
    of_each,
    packed,
    routed,
    weight,
)
from support.functions import candidates, function_of, without_libs
from support.graphs import Graph, module_of
from support.platforms import Platform, cuda_target, with_tactic
from support.values import E4M3, E5M2, Value

gpu = pytest.mark.gpu
BUILDS = {name: biased(name) for name in FORMATS} | {x.__name__: x for x in WEIGHT_ONLY_TACTICS}
KERNELS = [
    "sm80 8x16/8",
    "transposed 16x128/2 split 2",
    "transposed 128x128/2",
    "multistage 32x128x64/1x4 s4 r2",
]


def load_whole(platform, mod):
    """One launch must compute everything."""
    offloaded = platform.offload(platform.require_features(mod))
    calls = [line for line in offloaded["main"].script().splitlines() if "= R." in line]
    assert [line for line in calls if "R.reshape" not in line] == [
        line for line in calls if "call_dps_packed" in line
    ][:1], calls
    return platform.load(offloaded)


def run_sizes(platform, build, sizes):
    vm = load_whole(platform, module_of(build, m=1))
    for m in sizes:
        graph = Graph(m=m)
        platform.verify(vm, graph, build(graph))


@pytest.mark.parametrize("name", BUILDS)
def test_on_the_cpu(cpu, name):
    run_sizes(cpu, BUILDS[name], (0, 1, 37))


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cutlass", marks=gpu)])
@pytest.mark.parametrize("name", ["with_biases", "along_n", "in_mxfp4", "in_fp8_blocks"])
def test_a_lone_route_does_not_copy_its_expert(request, backend, name):
    platform, build = request.getfixturevalue(backend), BUILDS[f"experts_{name}"]
    vm = load_whole(platform, relax.transform.BindSymbolicVars({"m": 1})(module_of(build, m=1)))
    for seed in range(4):
        graph = Graph(seed, m=1)
        platform.verify(vm, graph, build(graph))


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("is_reshaped", [False, True])
def test_a_lone_routes_scales_are_its_own(cpu, rows, is_reshaped):
    graph = Graph()
    route, a = graph.given(np.array([2])), graph.tensor([1, rows, 16])
    codes = of_each(graph.tensor([4, 8, 16], "int8"), route).astype("float32")
    scales = of_each(graph.tensor([4, 8] if is_reshaped else [4, 8, 1]), route)
    weights = codes * (scales.reshape(1, 8, 1) if is_reshaped else scales)
    (entry,) = cpu.check(graph, a @ weights.T).entries
    assert ("routes" in entry.fused) == (rows == 1 and not is_reshaped)


@pytest.mark.parametrize("architecture", ["sm_89", "sm_90"])
@pytest.mark.parametrize("name", BUILDS)
def test_a_gpu_takes_each_in_one_launch(name, architecture):
    report = relax_blas.explain(module_of(BUILDS[name], m=1), cuda_target(architecture))
    assert [each.backend for each in candidates(report)] == ["cutlass"], report
    assert not candidates(report)[0].note


@gpu
@pytest.mark.parametrize("tactic", KERNELS)
@pytest.mark.parametrize("name", FORMATS)
def test_formats(cutlass, name, tactic):
    with with_tactic(tactic):
        run_sizes(cutlass, BUILDS[name], (1, 9, 65))


@gpu
@pytest.mark.parametrize("tactic", KERNELS)
@pytest.mark.parametrize("exponent", [-100, -85, 42, 100])
def test_bf16_scales_far_from_one(cutlass, exponent, tactic):
    def build(g):
        w = weight(g, [136, 1024], BF16, group=128, zero=8, magnitude=2.0**exponent)
        return (g.tensor(["m", 1024], BF16) @ w.T,)

    with with_tactic(tactic):
        run_sizes(cutlass, build, (1, 65))


@gpu
@pytest.mark.parametrize(
    ("build", "tactic"),
    [(build, tactic) for build, tactics in WEIGHT_ONLY_TACTICS.items() for tactic in tactics],
    ids=lambda value: value if isinstance(value, str) else value.__name__,
)
def test_tail_tiles(cutlass, build, tactic):
    with with_tactic(tactic):
        run_sizes(cutlass, build, (0, 1, 2, 7, 17, 63, 129, 257, 4500))


def check_every_code(platform, code, scale_dtype, dtype):
    """Row n has one code other than 0, so that NaN and infinity stay in their own columns."""
    is_nibble = code in ("uint4", "int4", E2M1)
    scales = np.arange(256, dtype="uint8").view(scale_dtype) if "float8" in scale_dtype else None
    bits = np.zeros((256, 64), "uint8")
    bits[np.arange(256), np.arange(256) * 7 % 64] = np.arange(256) % (16 if is_nibble else 256)
    scales = np.full(256, 0.5, scale_dtype) if scales is None else scales
    graph = Graph()
    given = np.ones((1, 64), dtype), packed(bits) if is_nibble else bits.view(code)
    a, codes, blocks = map(graph.given, [*given, np.stack([scales, scales], 1)])
    y = ops.mm_quantized(a.expr, codes.expr, blocks.expr, code=code if is_nibble else None)
    vm = load_whole(platform, graph.module([Value(graph, y, np.zeros((1, 256)))]))
    with np.errstate(all="ignore"):
        values = bits.view(code).astype(float) * scales.astype(float)[:, None]
        expected = values.sum(1).astype(dtype).astype(float)
    actual = vm["main"](*platform.tensors(graph.inputs))[0].numpy()[0].astype(float)
    # Tensor cores may flush what is subnormal in float32.
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2.0**-126)


CODES = [
    *((code, None) for code in ("uint4", "int4", "int8", "uint8", E4M3, E5M2)),
    (E2M1, E8M0),
    (E2M1, E4M3),
]


@pytest.mark.parametrize(("code", "scale"), CODES)
def test_every_code_on_the_cpu(cpu, code, scale):
    check_every_code(cpu, code, scale or BF16, BF16)


@gpu
@pytest.mark.parametrize("tactic", ["sm80 8x16/4", "transposed 8x64/1"])
@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize(("code", "scale"), CODES)
def test_every_code(cutlass, code, scale, dtype, tactic):
    with with_tactic(tactic):
        check_every_code(cutlass, code, scale or dtype, dtype)


@pytest.mark.parametrize("name", BUILDS)
def test_the_tuners_reference_tells_right_from_wrong(cpu, name):
    gemm = cpu.described(module_of(BUILDS[name], m=1))
    inputs, specs = made_up_arguments(gemm, [21])
    outputs = cpu.tensors([np.zeros(shape, dtype) for dtype, shape in specs[len(inputs) :]])
    cpu.function_of(gemm)(*cpu.tensors(inputs), *outputs)
    reference, results = GemmReference(gemm, [21], inputs), [x.numpy() for x in outputs]
    assert reference.accepts(results)
    assert not reference.accepts([np.roll(x, 1, -1) for x in results])


@gpu
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["NVFP4", "experts_in_int4"])
def test_tuning(cutlass, tmp_path, name):
    graph = Graph(m=40)
    outputs = BUILDS[name](graph)
    mod = relax.transform.BindSymbolicVars({"m": 40})(graph.module(outputs))
    assert cutlass.explain(mod, tune=True, records=tmp_path).entries[0].tactic
    cutlass.verify(cutlass.load(cutlass.offload(mod, tune=True, records=tmp_path)), graph, outputs)


@pytest.mark.parametrize("name", ["int4 with zero points", "NVFP4", "experts_in_mxfp4"])
def test_the_builders_are_right_where_nothing_is_offloaded(target, name):
    graph = Graph(m=5)
    outputs = BUILDS[name](graph)
    mod = relax_blas.Offload(target, [])(graph.module(outputs))
    device = tvm.device_from_target(target)
    vm = relax.VirtualMachine(tvm.compile(mod, without_libs(target)), device)
    Platform("", target, device).verify(vm, graph, outputs)


def test_the_report_says_when_a_weight_is_dequantized_on_each_call():
    def report(architecture):
        return relax_blas.explain(module_of(BUILDS["int4 in f16"], m=1), cuda_target(architecture))

    words = "the whole weight is dequantized on each call"
    assert report("sm_75").entries[0].overhead == words
    assert str(report("sm_75")).endswith(f"1 of 1 matmuls offloaded; for 1 of the matmuls {words}")
    assert "each call" not in str(report("sm_80"))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"code": "int3"}, "code must be one of"),
        ({"code": None}, r"a \[2, 64\] must be"),
        ({"group_size": 16}, r"scale has shape \[8, 2\]; .* must be \[8, 4\]"),
        ({"codes": np.zeros((8, 32), "int32")}, "must be packed in uint8"),
        ({"scale": np.ones((8, 3), F16)}, "give a group_size"),
    ],
)
def test_a_builder_names_what_does_not_fit(changes, words):
    given = {"a": np.ones((2, 64), F16), "codes": np.zeros((8, 32), "uint8"), "code": "uint4"}
    given |= {"scale": np.ones((8, 2), F16)} | changes
    with pytest.raises((TypeError, ValueError), match=words):
        ops.mm_quantized(
            **{k: relax.const(x) if isinstance(x, np.ndarray) else x for k, x in given.items()}
        )


def test_groups_given_by_their_ends(cpu):
    graph = Graph()
    a, weights = graph.tensor([9, 16]), graph.tensor([4, 8, 16])
    by_row = routed(a, weights, graph.given(np.array([0, 0, 2, 2, 2, 2, 3, 3, 3])))
    ends = graph.given(np.array([2, 2, 6, 8], "int32"))
    y = Value(graph, ops.mm_grouped(a.expr, weights.expr, ends.expr), by_row.exact, by_row.error)
    assert all("routes" in each.fused for each in cpu.check(graph, y).entries)


@pytest.mark.parametrize(("n", "is_fused"), [(2**17, True), (2**18, False)])
def test_scales_beyond_32_bits_of_offset_are_declined(n, is_fused):
    forms = {"a": ([1, 2**16], F16), "w": ([n, 2**16], "int8"), "scales": ([n, 2**12], "float32")}
    arrays = {x: np.broadcast_to(np.zeros((), dtype), shape) for x, (shape, dtype) in forms.items()}
    mod = function_of(lambda a, w, scales: {"y": ops.mm_quantized(a, w, scales)}, arrays)
    (entry,) = relax_blas.explain(mod, cuda_target()).entries
    assert ("dequantize" in entry.fused) == is_fused
