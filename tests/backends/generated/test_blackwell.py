"""The Blackwell kernels: what they accept, what they compile to, and their results."""

import math
import re
from dataclasses import replace
from functools import partial, reduce
from operator import add
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tvm
from tvm import relax

import relax_blas
from relax_blas import ops
from relax_blas.backends.generated import compiler
from relax_blas.backends.generated.gemm import blackwell, generator, hopper
from support import cuda_recorder
from support.cases.case import Case
from support.cases.fp8 import built, mx, scaled, swizzled
from support.graphs import module_of
from support.platforms import cuda_target, gemms_in, platform_for, with_tactic
from support.processes import run_python
from support.values import E4M3, E5M2

SM_COUNT = 148
# M on both sides of each tile's edge. The last has more tiles than a GPU has SMs.
SIZES = [{"m": m, "b": b} for m, b in ((129, 3), (1, 2), (128, 1), (257, 2), (515, 20))]


def fp8_product(g, n=272, k=400, dtypes=(E4M3, E4M3), shared=None):
    """A batched product in float32. The `shared` operand has one matrix for all batches."""
    a = g.tensor([1 if shared == "a" else "b", "m", k], dtypes[0])
    b = g.tensor([1 if shared == "b" else "b", n, k], dtypes[1])
    return a.matmul(b.T, "float32")


def every_step(g, out="bfloat16", **options):
    y = fp8_product(g, **options) * g.scale(["b", "m", 1]) * g.scale(["b", 1, 272])
    y = y / g.scale(["b", 1, 1], "float16").astype("float32") * 0.125
    y = y + g.tensor([272], "bfloat16").astype("float32")
    return y if out == "float32" else y.astype(out)


def mx_with_shared_weight(g, out, m=130, n=288, k=256):
    arguments, dequantized = [], []
    for batch, rows in ((3, m), (1, n)):
        values = g.tensor([batch, rows, k], E4M3)
        exponents = g.random.integers(121, 133, [batch, rows, k // 32], np.uint8)
        arguments.append((values.expr, g.given(swizzled(exponents)).expr))
        dequantized.append(values.exact * 2.0 ** (exponents.astype(int) - 127).repeat(32, -1))
    (a, a_scale), (b, b_scale) = arguments
    return built(g, ops.bmm_mxfp8(a, b, a_scale, b_scale, out), *dequantized, out)


def mx_with_steps(g):
    return mx_with_shared_weight(g, "float32") * g.scale([130, 1]) + g.tensor([288])


def taken(build, *fused, sizes=SIZES):
    return Case(build, ("cutlass",), {"cutlass": fused}, sizes)


CASES = {
    "FP8": {
        "every step": taken(every_step, "scale", "bias", "cast"),
        "no steps": taken(partial(fp8_product, n=12, k=16)),
        "shared a": taken(partial(every_step, out="float32", shared="a"), "scale", "bias"),
        "shared b": taken(partial(every_step, out="float16", shared="b"), "scale", "bias", "cast"),
        "one matrix": taken(partial(scaled, mode="tensor"), "scale", "cast"),
        "more batches than a grid": taken(
            partial(scaled, mode="vector", batch=(65540,), m=2, n=8, k=16),
            "scale",
            "cast",
            sizes=[{}],
        ),
        "e5m2": taken(partial(fp8_product, dtypes=(E5M2, E4M3))),
    },
    "MXFP8": {
        "batched": taken(partial(mx, batch=(3,), n=288, k=256), "block_scale", "cast"),
        "one matrix": taken(partial(mx, n=512, k=1024, out="float16"), "block_scale", "cast"),
        "shared b": taken(mx_with_steps, "block_scale", "scale", "bias", sizes=[{}]),
        "e5m2": taken(partial(mx, k=128, dtype=E5M2), "block_scale", "cast"),
    },
}
# The graphs of a kind share one kernel. Each is given with its sizes and its number of launches.
CROSS_COMPILED = {
    "FP8": [
        (every_step, {"m": 129, "b": 3}, 1),
        (every_step, {"m": 2, "b": 1}, 1),
        (partial(every_step, shared="a"), {"m": 515, "b": 2}, 1),
        (partial(every_step, shared="b"), {"m": 257, "b": 2}, 1),
    ],
    "MXFP8": [
        (partial(mx, batch=(3,), n=288, k=256), {"m": 129}, 1),
        (partial(mx, m=1, n=32, k=128), {}, 1),
        (partial(mx, m=515, n=160, k=384), {}, 1),
        (partial(mx_with_shared_weight, out="bfloat16"), {}, 3),
    ],
}
COMPILED_BY_DEFAULT = [
    ("sm_100", "MXFP8", "256x256x128 on 2 SMs"),
    ("sm_120", "FP8", "256x128x128"),
]


def module_at(build, sizes=SIZES[0]):
    return module_of(build, **sizes)


def explained(mod, architecture, backends=("cutlass",)):
    return relax_blas.explain(mod, cuda_target(architecture), backends).entries


def described(build):
    return description_in(module_at(build))


def description_in(mod):
    (gemm,) = gemms_in(relax_blas.Partition(cuda_target("sm_100"), ["cutlass"])(mod))
    return gemm


def every_tactic():
    """(architecture, kind, tactic)"""
    for architecture in blackwell.SUPPORT:
        for kind in CASES:
            for tactic in blackwell.offered(architecture, is_mx=kind == "MXFP8"):
                yield architecture, kind, tactic


def cases_on(architecture, kind):
    has_e5m2 = "e5m2" in blackwell.SUPPORT[architecture].features
    return {name: case for name, case in CASES[kind].items() if has_e5m2 or name != "e5m2"}


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in CASES for name in CASES[kind]])
def test_accepts_the_case_whole(kind, name):
    case = CASES[kind][name]
    mod = module_at(case.build, case.sizes[0])
    for architecture in blackwell.SUPPORT:
        if name in cases_on(architecture, kind):
            (entry,) = explained(mod, architecture)
            assert (entry.backend, entry.fused) == ("cutlass", case.fused["cutlass"]), architecture


@pytest.mark.parametrize("kind", CASES)
def test_cublas_is_preferred(kind):
    mod = module_at(CASES[kind]["one matrix"].build)
    for architecture in blackwell.SUPPORT:
        (entry,) = explained(mod, architecture, None)
        assert entry.backend == "cublas", architecture


@pytest.fixture
def _alone(monkeypatch):
    """The multistage kernel takes much of what these decline."""
    monkeypatch.setattr(generator, "FAMILIES", (blackwell,))


def linear(g, n=48, k=64, out="float32", **options):
    return g.linear(40, n, k, E4M3, out, **options)


@pytest.mark.parametrize(
    ("architecture", "build", "reason"),
    [
        ("sm_110", CASES["FP8"]["e5m2"].build, "no e5m2 on sm_110"),
        ("sm_100", partial(linear, k=72), "multiples of 16"),
        ("sm_100", partial(mx, k=160), "K to be a multiple of 128"),
        ("sm_100", partial(linear, n=50), "multiple of 16 bytes"),
        ("sm_120", partial(linear, n=12, out="float16"), "multiple of 16 bytes"),
        ("sm_120", partial(linear, transposed=False), "contiguous along K"),
        ("sm_120", partial(linear, out=E4M3), "cannot write float8_e4m3fn"),
        ("sm_120", partial(linear, k=(16, "b")), "must be static"),
        ("sm_120", partial(linear, n=(16, "b")), "must be static"),
        ("sm_120", partial(linear, k=0), "must be static"),
    ],
)
@pytest.mark.usefixtures("_alone")
def test_declines_with_a_reason(architecture, build, reason):
    (entry,) = explained(module_at(build), architecture)
    assert entry.backend is None and reason in entry.reason


@pytest.mark.parametrize(
    ("rest", "note"),
    [
        (lambda g, y: y.activate("relu"), "does not fuse relu"),
        (lambda g, y: y + g.tensor([40, 48]), "only scalars and contiguous vectors"),
        (lambda g, y: reduce(add, [g.tensor([48]) for _ in range(6)], y), "at most 6 steps"),
    ],
)
@pytest.mark.usefixtures("_alone")
def test_leaves_the_rest_of_an_epilogue_to_tvm(rest, note):
    (entry,) = explained(module_at(lambda g: rest(g, linear(g) * g.scale([40, 1]))), "sm_100")
    assert entry.backend == "cutlass" and entry.fused[0] == "scale" and note in entry.note


@pytest.mark.usefixtures("_alone")
def test_runs_matmuls_that_share_an_input_one_by_one():
    def gated(g):
        x = g.tensor([40, 64], E4M3)
        gate, up = (x.matmul(g.weight(64, 48, E4M3), "float32") for _ in range(2))
        return gate * up

    entries = explained(module_at(gated), "sm_100")
    assert [(entry.backend, entry.fused) for entry in entries] == [("cutlass", ())] * 2


def test_the_multistage_kernel_takes_only_what_they_decline():
    def first_tactic(build):
        return generator.GemmGenerator().tactics(described(build), "sm_120", 40, 1, SM_COUNT)[0]

    assert first_tactic(linear) == "128x128x128"
    assert first_tactic(lambda g: linear(g).activate("relu")).startswith("multistage")


def test_declines_mx_scales_in_another_layout():
    gemm = described(partial(mx, k=256))
    scale = gemm.a.scale
    along_rows, along_k = scale.operand.strides
    spaced = [
        replace(scale, operand=replace(scale.operand, strides=strides))
        for strides in ((along_rows, along_k * along_k), (along_rows * along_k, along_k))
    ]
    for wrong in (*spaced, replace(scale, columns=64)):
        assert "128x4" in blackwell.check(replace(gemm, a=replace(gemm.a, scale=wrong)), "sm_100")


def test_source_keeps_the_order_of_steps_and_inputs():
    text = blackwell.source(described(every_step), "sm_121", "128x256x128").text
    assert "Matmul<Sm120<128, 256, 128>, Fp8<E4m3, E4m3>, Config>" in text
    assert "kOutput = Element::kBF16;" in text
    assert re.findall(r"index == (\d)\) return {Access::k(\w+), Element::k(\w+)}", text) == [
        ("0", "PerRow", "F32"),
        ("1", "PerColumn", "F32"),
        ("2", "PerBatch", "F16"),
        ("3", "PerColumn", "BF16"),
    ]
    steps = [
        "x * in[0]",
        "v0 * in[1]",
        "DivideByScale(v1, in[2])",
        "v2 * float(0.125)",
        "v3 + in[3]",
    ]
    assert re.findall(r"const auto v\d = (.*);", text) == steps


def test_two_sms_share_a_tile_only_in_large_problems():
    tactics = partial(blackwell.tactics, described(every_step), "sm_100", sm_count=SM_COUNT)
    alone, paired = "128x128x128", "256x256x128 on 2 SMs"
    assert tactics(16384, 1) == tactics(256, 64) == [paired, alone]
    assert tactics(512, 1) == tactics(16, 1024) == [alone, paired]


def test_large_sm120_tiles_are_for_fp8_only():
    tactics = partial(blackwell.tactics, architecture="sm_120", m=4096, batch=1, sm_count=SM_COUNT)
    assert tactics(described(every_step)) == ["128x128x128", "256x128x128", "128x256x128"]
    assert tactics(described(partial(mx, k=256))) == ["128x128x128"]
    with pytest.raises(ValueError, match="choose from 128x128x128"):
        blackwell.source(described(partial(mx, k=256)), "sm_120", "256x128x128")


def mma_instruction(architecture, kind, tactic):
    if architecture.startswith("sm_12"):
        variant = "mxf8f6f4.block_scale.scale_vec::1X" if kind == "MXFP8" else "f8f6f4"
        return f"mma.sync.aligned.kind::{variant}.m16n8k32.row.col.f32.e4m3.e4m3.f32"
    variant = "mxf8f6f4.block_scale" if kind == "MXFP8" else "f8f6f4"
    return f"tcgen05.mma.cta_group::{2 if '2 SMs' in tactic else 1}.kind::{variant}"


def check_launches(architecture, kind, tactic, kernel):
    """The runtime and the kernel's host code map each matrix whole, and start every tile."""
    tile = blackwell.offered(architecture, kind == "MXFP8")[tactic]
    is_sm12x = architecture.startswith("sm_12")
    build_kernel = mock.Mock(return_value=[Path(kernel).read_bytes()])
    for build, sizes, launch_count in CROSS_COMPILED[kind]:
        mod = relax.transform.BindSymbolicVars(sizes)(module_at(build, sizes))
        with with_tactic(tactic), mock.patch.object(compiler, "build", build_kernel):
            offloaded = relax_blas.Offload(cuda_target(architecture), ["cutlass"])(mod)
        assert build_kernel.call_args == build_kernel.call_args_list[0]
        (module,), gemm = offloaded.attrs["external_mods"], description_in(mod)
        launches, mapped = cuda_recorder.record(module[module["get_symbol"]()], gemm)

        (product,) = gemm.products
        operands = [matrix.operand for matrix in gemm.matrices]
        operands += [matrix.scale.operand for matrix in gemm.matrices if matrix.scale]
        if not is_sm12x or tactic == "128x128x128":  # Larger tiles there are stored without TMA.
            operands.append(product.output)
        expected = {operand.argument for operand in operands}
        assert all((marks == (index in expected)).all() for index, marks in enumerate(mapped))

        tiles = math.ceil(gemm.m.static / tile.m) * math.ceil(product.n.static / tile.n)
        blocks = math.prod(size.static for size in gemm.batch) * tiles * tile.sms
        assert len(launches) == launch_count
        assert sum(math.prod(launch["grid"]) for launch in launches) == blocks
        assert launches[0]["shared_bytes"] <= (99 if is_sm12x else 227) << 10


@pytest.mark.parametrize(
    ("architecture", "kind", "tactic"),
    [
        pytest.param(*key, marks=() if key in COMPILED_BY_DEFAULT else pytest.mark.exhaustive)
        for key in every_tactic()
    ],
)
def test_cross_compiles(architecture, kind, tactic, tmp_path, monkeypatch):
    """One run of nvcc gives both the PTX and the shared object that the library embeds."""
    run_nvcc = compiler.run_nvcc
    kernel, library = tmp_path / "kernel.so", tmp_path / "library.so"

    def keep_outputs(source, *flags):
        kernel.write_bytes(run_nvcc(source, *flags, "--keep", f"--keep-dir={tmp_path}"))
        return kernel.read_bytes()

    monkeypatch.setenv("RELAX_BLAS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "run_nvcc", keep_outputs)
    target = cuda_target(architecture)
    with with_tactic(tactic):
        build, sizes, _ = CROSS_COMPILED[kind][0]
        mod = relax_blas.Offload(target, ["cutlass"])(module_at(build, sizes))

    ptx = (tmp_path / "kernel.ptx").read_text()
    assert f".target {architecture}a" in ptx
    assert mma_instruction(architecture, kind, tactic) in ptx
    # Where CUTLASS lacks an instruction for the architecture, it prints and stops instead.
    assert not re.search(r"vprintf|brkpt", ptx)

    tvm.compile(mod, target).export_library(str(library))
    assert kernel.read_bytes() in library.read_bytes()
    assert tvm.runtime.load_module(str(library)).implements_function("vm_load_executable")
    run_python(
        "from backends.generated import test_blackwell as t; t.check_launches(*sys.argv[1:])",
        *(architecture, kind, tactic, kernel),
        env=cuda_recorder.environment(tmp_path, architecture),
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("tile", ["256, 128, 128", "128, 256, 128"])
def test_large_sm120_tiles_cannot_hold_mx_scales(tile):
    source = blackwell.source(described(partial(mx, k=256)), "sm_120", "128x128x128")
    source = replace(source, text=source.text.replace("128, 128, 128", tile))
    with pytest.raises(RuntimeError, match="kNeededBytes=103424, kAvailableBytes=101376"):
        compiler.run_nvcc(source, "-ptx")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("architecture", "kind", "tactic", "case"),
    [(*key, name) for key in every_tactic() for name in cases_on(*key[:2])],
)
def test_results(architecture, kind, tactic, case):
    if relax_blas.device_info().arch != architecture:
        pytest.skip(f"needs an {architecture} GPU")
    with with_tactic(tactic):
        CASES[kind][case].run(platform_for("cutlass"))


def source_on_hopper(gemm, architecture, tactic):
    """The sm_120 kernel with Hopper's mainloop; the two share the rest of CUTLASS's kernel."""
    source = blackwell.source(gemm, "sm_120", tactic)
    stand_in = """
        template <int... kTile>
        struct OnHopper : Sm120<kTile...> {
          using Arch = cutlass::arch::Sm90;
          static constexpr int kSharedBytes = 227 << 10;
        };
    """
    text = source.text.replace("Sm120", "OnHopper")
    text = text.replace("RELAX_BLAS_ENTRY", f"{stand_in}RELAX_BLAS_ENTRY")
    return replace(source, text=text, architecture=architecture)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES["FP8"])
@pytest.mark.parametrize("tactic", ["128x128x128", "256x128x128"])
def test_arguments_and_epilogues_on_hopper(cutlass, tactic, case, monkeypatch):
    monkeypatch.setattr(hopper, "TACTIC", blackwell.TACTIC)
    monkeypatch.setattr(hopper, "check", blackwell.check)
    monkeypatch.setattr(hopper, "source", source_on_hopper)
    with with_tactic(tactic):
        CASES["FP8"][case].run(cutlass)
