"""The sm80 kernels without a GPU: each family compiles, for old and new chips."""

import pytest

import relax_blas
from relax_blas.backends import BACKENDS
from relax_blas.matching.graph import UPPER_BOUNDS
from support.cases.attention import ATTENTION_CASES, ATTENTION_FAMILIES, SIZES
from support.cases.hopper import swiglu_with_odd_columns
from support.cases.rows import CASES
from support.cases.weight_only import experts_in_mxfp4, merged_gate
from support.graphs import module_of
from support.platforms import cuda_target, with_tactic

pytestmark = pytest.mark.skipif(bool(BACKENDS["cutlass"].missing_tool()), reason="needs nvcc")


def assert_compiles(mod, architecture):
    offloaded = relax_blas.Offload(cuda_target(architecture), ["cutlass"])(mod)
    assert {module.kind for module in offloaded.attrs["external_mods"]} == {"relax_blas"}


@pytest.mark.parametrize(
    ("family", "architecture"),
    [("prefill, scanned", "sm_90a"), ("sm80, cache", "sm_80"), ("sm80, f32", "sm_120")],
)
def test_attention(family, architecture):
    case, tactic = ATTENTION_FAMILIES[family]
    with with_tactic(tactic, "attention"):
        assert_compiles(module_of(ATTENTION_CASES[case], **SIZES[0]), architecture)


@pytest.mark.parametrize(
    ("case", "architecture"),
    [
        ("qwen_rotary", "sm_80"),
        ("sum_used_again", "sm_100"),
        ("many_long_rows", "sm_90a"),
        ("channels_last", "sm_89"),
    ],
)
def test_rows(case, architecture):
    build, _, sizes = CASES[case]
    with with_tactic("16 per thread", "rows"):
        assert_compiles(module_of(build, **sizes), architecture)


@pytest.mark.parametrize(
    ("build", "architecture"),
    [(swiglu_with_odd_columns, "sm_120"), (experts_in_mxfp4, "sm_80"), (merged_gate, "sm_89")],
)
def test_gemm(build, architecture):
    mod = module_of(build, m=1)
    mod["main"] = mod["main"].with_attr(UPPER_BOUNDS, {"m": 16})
    assert_compiles(mod, architecture)
