"""The support table is current, the backends do as it says, and none refuses late."""

import runpy
from functools import partial

import pytest
from tvm import relax

import relax_blas
from relax_blas.backends import BACKENDS
from relax_blas.backends.base import Job
from relax_blas.backends.generated import compiler
from relax_blas.descriptions.dtypes import FNUZ_FP8
from relax_blas.descriptions.gemm import FEATURES, INTEGER_FEATURES
from relax_blas.host.devices import device_of
from support.cases.fp8 import FP8_CASES, mx, scaled
from support.cases.weight_only import draw_routes, routed, weight
from support.graphs import module_of
from support.platforms import cuda_target, gemms_in
from support.processes import ROOT
from support.values import E4M3, E5M2

WITHOUT_FP8 = ["sm_75", "sm_80", "sm_86", "sm_87"]
WITH_FP8 = ["sm_89", "sm_90", "sm_100", "sm_103", "sm_110", "sm_120", "sm_121"]
FAMILY_MEMBERS = {"gfx11": "gfx1100", "gfx12": "gfx1201"}


def plain(dtype, out=None):
    return lambda g: g.linear(32, 48, 64, dtype, out)


def bmm_fp8(*dtypes, mode="tensor"):
    return partial(scaled, mode=mode, batch=(3,), m=32, n=48, k=64, dtypes=dtypes)


def blocks_of_64(g):
    a = g.tensor([32, 2, 64], E4M3).astype("float32") * g.scale([32, 2, 1])
    b = g.tensor([48, 2, 64], E4M3).astype("float32") * g.scale([48, 2, 1])
    return a.reshape(32, 128) @ b.reshape(48, 128).T


def weight_only(g, code):
    return g.tensor([32, 64], "float16") @ weight(g, [48, 64], "float16", code).T


EXAMPLES = {
    "f16": plain("float16"),
    "bf16": plain("bfloat16"),
    "f32": plain("float32"),
    "f64": plain("float64"),
    "int8": plain("int8", "int32"),
    "e4m3": bmm_fp8(E4M3, E4M3),
    "e5m2": bmm_fp8(E5M2, E4M3),
    "e4m3fnuz": bmm_fp8(FNUZ_FP8[0], FNUZ_FP8[0]),
    "e5m2fnuz": bmm_fp8(*FNUZ_FP8),
    "block scales": partial(scaled, mode="block", m=32, n=256, k=256),
    "MXFP8": partial(mx, m=32, n=32, k=128),
    "other block scales": blocks_of_64,
    "4-bit weights": partial(weight_only, code="uint4"),
    "8-bit weights": partial(weight_only, code="int8"),
    "experts": lambda g: routed(
        g.tensor([8, 64], "float16"), g.tensor([4, 48, 64], "float16"), draw_routes(g, [8], 4)
    ),
}
# TVM does these for a backend that cannot, and then offers it the rest.
FUSED_AS = {
    **dict.fromkeys(["block scales", "MXFP8", "other block scales"], "block_scale"),
    **dict.fromkeys(["4-bit weights", "8-bit weights"], "dequantize"),
}


def target_for(architecture):
    if architecture.startswith("gfx"):
        return {"kind": "rocm", "mcpu": FAMILY_MEMBERS.get(architecture, architecture)}
    return "llvm" if architecture == "cpu" else cuda_target(architecture)


def entry_for(mod, architecture, backends=None, **options):
    (entry,) = relax_blas.explain(mod, target_for(architecture), backends, **options).entries
    return entry


@pytest.fixture
def generated(monkeypatch):
    """The architectures that kernels were generated for. Other tests spend the time on nvcc."""
    architectures = set()

    def build(sources):
        architectures.update(source.architecture for source in sources)
        return [b"kernel"] * len(sources)

    monkeypatch.setattr(compiler, "build", build)
    return architectures


def test_the_page_is_current():
    generator = runpy.run_path(str(ROOT / "docs/make_support.py"))
    page = generator["PAGE"].read_text()
    assert generator["updated"](page) == page, "run `python docs/make_support.py`"
    assert generator["updated"](page.replace("| sm_75 |", "| sm_74 |")) == page


@pytest.mark.parametrize("feature", [x for x in FEATURES if x not in INTEGER_FEATURES])
def test_a_named_backend_has_what_it_lists_and_says_what_it_lacks(feature):
    mod = module_of(EXAMPLES[feature])
    for name, backend in BACKENDS.items():
        gemms = backend.implementations.get("gemm")
        for architecture, support in gemms.support.items() if gemms else ():
            entry = entry_for(mod, architecture, [name], tf32=name == "cutlass")
            taken = entry.backend == name and FUSED_AS.get(feature) in (None, *entry.fused)
            assert taken == (feature in support.features), (architecture, entry)
            if not taken:
                why = entry.reason or entry.note
                assert why.startswith(f"{name}: it has no "), (architecture, entry)
                assert feature in why and architecture in why, (architecture, entry)


@pytest.mark.parametrize("architecture", WITHOUT_FP8 + WITH_FP8)
def test_what_is_chosen_is_generated(architecture, generated):
    """Code generation asks the backend again, about the function that it was really given."""
    graphs = [module_of(build) for build in EXAMPLES.values()]
    names = ["e5m2 by e5m2", "vector scales, batch ()", "untransposed", "K of 60", "FP8 into FP8"]
    graphs += [module_of(FP8_CASES[name].build, **FP8_CASES[name].sizes[0]) for name in names]
    chosen = set()
    for mod in graphs:
        entry = entry_for(mod, architecture)
        offloaded = relax_blas.Offload(target_for(architecture))(mod)
        assert len(offloaded.attrs.get("external_mods", ())) == bool(entry.backend), entry
        is_left = any(call in offloaded["main"].script() for call in ("R.matmul(", "routed"))
        assert is_left == bool(entry.reason), entry
        chosen.add(entry.backend)
    assert "cublas" in chosen
    assert generated == ({architecture} if "cutlass" in chosen else set())


@pytest.mark.parametrize("mode", ["tensor", "batch", "vector"])
def test_fp8_bmm_is_offloaded_from_sm_89_on(mode):
    mod = module_of(bmm_fp8(E4M3, E4M3, mode=mode))
    for architecture in WITH_FP8:
        entry = entry_for(mod, architecture)
        assert entry.backend and entry.fused == ("scale", "cast"), architecture
    for architecture in WITHOUT_FP8:
        ours = "does not run" if architecture == "sm_75" else "has no e4m3"
        assert entry_for(mod, architecture).reason == (
            f"cublas: it has no e4m3 on {architecture}; cutlass: it {ours} on {architecture}"
        )


def test_e5m2_is_declined_on_sm_110_alone():
    mod = module_of(EXAMPLES["e5m2"])
    assert [name for name in WITH_FP8 if not entry_for(mod, name).backend] == ["sm_110"]
    reason = "cublas: it has no e5m2 on sm_110; cutlass: it has no e5m2 on sm_110"
    assert entry_for(mod, "sm_110").reason == reason
    assert entry_for(mod, "sm_100", architectures=["sm_110"]).reason == reason


def test_a_function_for_another_architecture_is_refused_when_it_is_generated():
    partitioned = relax_blas.Partition(cuda_target("sm_100"))(module_of(EXAMPLES["e5m2"]))
    for var, function in partitioned.functions_items():
        partitioned[var] = function.without_attr("relax_blas.options")  # As others partition.
    with cuda_target("sm_110"), pytest.raises(ValueError, match="no e5m2 on sm_110"):
        relax.transform.RunCodegen()(partitioned)


def test_the_other_backend_takes_what_the_preferred_one_refuses():
    mod = module_of(bmm_fp8(E5M2, E5M2))
    assert entry_for(mod, "sm_120", ["cublas"]).reason == "cublas: it cannot multiply e5m2 by e5m2"
    assert entry_for(mod, "sm_120").backend == "cutlass"


@pytest.mark.parametrize("architecture", WITH_FP8)
def test_cublaslt_is_given_row_scales_only_on_sm_90(architecture):
    """It would refuse them at run time elsewhere, so a kernel of ours applies them."""
    target, mod = cuda_target(architecture), module_of(partial(scaled, mode="vector", m=32))
    assert entry_for(mod, architecture, ["cublas"]).fused == ("scale", "cast")
    partitioned = relax_blas.Partition(target, ["cublas"])(mod)
    (gemm,) = gemms_in(partitioned)
    (lowered,) = BACKENDS["cublas"].implementations["gemm"].lower([Job(gemm, device_of(target))])
    if architecture == "sm_90":
        assert lowered.plan["fused"]["vector_scales"]
    else:
        assert "fused" not in lowered.plan
