"""Each family of our kernels under compute-sanitizer, one below and one above its tile."""

import re
import shutil
from functools import partial

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from tvm import relax

import relax_blas
from relax_blas.backends.generated.attention.tactics import parse
from relax_blas.backends.generated.gemm.hopper_tactics import HopperTactic
from relax_blas.backends.generated.gemm.multistage_tactics import MultistageTactic
from support.cases import multistage, weight_only
from support.cases.attention import ATTENTION_CASES, ATTENTION_FAMILIES
from support.cases.fp8 import mx, scaled
from support.cases.hopper import FAMILIES, bias_gelu_residual, qkv
from support.cases.rows import CASES as ROWS_CASES
from support.graphs import Graph, module_of
from support.platforms import platform_for, runs_on, with_tactic
from support.processes import run_python
from support.values import Value

pytestmark = [pytest.mark.gpu, pytest.mark.sanitizer]
# What `cublas` launches around the library.
HELPERS = [
    lambda g: scaled(g, "vector", batch=(2,), n=48, k=64),
    lambda g: scaled(g, "block", n=256, k=256),
    lambda g: mx(g, n=96, k=160),
]

PAGED_FAMILIES = {"paged": "smallest_heads", "paged, FP8": "fp8"}
SM80_FAMILIES = {"sm80 16x16/8": bias_gelu_residual, "sm80 32x32/4": qkv}
WEIGHT_ONLY_FAMILIES = {
    "weight-only, sm80": (weight_only.merged_gate, "sm80 8x16/8"),
    "weight-only, Hopper": (weight_only.quantized_qkv, "transposed 128x128/2"),
    "weight-only, transposed": (weight_only.merged_gate, "transposed 64x128/2 split 2"),
    "routed, transposed": (weight_only.experts_in_int4, "transposed 16x128/2"),
    "routed, sm80": (weight_only.experts_in_mxfp4, "sm80 16x32/4"),
    "routed, Hopper": (weight_only.experts_swiglu, "pingpong 64x128"),
}
MULTISTAGE_FAMILIES = {
    f"{tactic}, {build.__name__}": (build, tactic)
    for build, tactic in multistage.CASES
    if build is not multistage.tf32
}
ROWS_FAMILIES = [
    "sum_used_again",
    "awkward_lengths",
    "rows_for_clusters",
    "qwen_rotary",
    "channels_last",
]


def depthwise(g, channels):
    x, w = g.tensor([2, "h", "w", channels]), g.tensor([channels, 3, 3, 1])
    options = {"groups": channels, "padding": 1, "data_layout": "NHWC", "kernel_layout": "OHWI"}
    padded = np.pad(x.exact, [(0, 0), (1, 1), (1, 1), (0, 0)])
    terms = sliding_window_view(padded, (3, 3), (1, 2)) * w.exact[..., 0]
    error = 9 * np.finfo("float32").eps * abs(terms).sum((-2, -1))
    sums = Value(g, relax.op.nn.conv2d(x.expr, w.expr, **options), terms.sum((-2, -1)), error)
    return (sums + g.tensor([channels]) + x).activate("silu") * g.tensor([2, 1, 1, channels])


def run_sizes(platform, build, all_sizes):
    vm = platform.compile(build, **all_sizes[0])
    for sizes in all_sizes:
        graph = Graph(**sizes)
        platform.verify(vm, graph, build(graph))


def run_steps(platform, name):
    from support.paged_attention import LAYERS, STEPS, Step  # It imports torch, which is slow.

    main = platform.load(platform.offload(LAYERS[name].imported()))["main"]
    for sequences in STEPS.values():
        Step(LAYERS[name], sequences).check(platform, main)


def run_family(family):
    if family == "helpers":
        cublas = platform_for("cublas")
        builds = [x for x in HELPERS if not cublas.lacks_a_feature(module_of(x, m=3))]
        assert builds
        for build in builds:
            run_sizes(cublas, build, [{"m": 3}, {"m": 129}])
    elif family == "depthwise":
        for channels in 100, 101:
            build = partial(depthwise, channels=channels)
            run_sizes(platform_for("cutlass"), build, [{"h": 3, "w": w} for w in (7, 9)])
    elif family in SM80_FAMILIES:
        with with_tactic(family):
            run_sizes(platform_for("cutlass"), SM80_FAMILIES[family], [{"m": m} for m in (15, 33)])
    elif family in WEIGHT_ONLY_FAMILIES:
        build, tactic = WEIGHT_ONLY_FAMILIES[family]
        with with_tactic(tactic):
            run_sizes(platform_for("cutlass"), build, [{"m": m} for m in (1, 63, 65)])
    elif family in MULTISTAGE_FAMILIES:
        build, tactic = MULTISTAGE_FAMILIES[family]
        rows = MultistageTactic.parse(tactic).tile_m
        with with_tactic(tactic):
            run_sizes(platform_for("cutlass"), build, [{"m": rows - 1}, {"m": rows + 1}])
    elif family in ROWS_FAMILIES:
        build, _, sizes = ROWS_CASES[family]
        run_sizes(platform_for("cutlass"), build, [sizes])
    elif family in PAGED_FAMILIES:
        run_steps(platform_for("cutlass"), PAGED_FAMILIES[family])
    elif family in ATTENTION_FAMILIES:
        case, tactic = ATTENTION_FAMILIES[family]
        tile = parse(tactic)
        sizes = [{"b": 2, "s": tile.rows + step, "t": 7 * tile.keys + step} for step in (-1, 1)]
        with with_tactic(tactic, "attention"):
            run_sizes(platform_for("cutlass"), ATTENTION_CASES[case], sizes)
    else:
        build, tactic = FAMILIES[family]
        rows = HopperTactic.parse(tactic).tile_m
        with with_tactic(tactic):
            run_sizes(platform_for("cutlass"), build, [{"m": rows - 1}, {"m": rows + 1}])


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize(
    "family",
    [
        *FAMILIES,
        *SM80_FAMILIES,
        *WEIGHT_ONLY_FAMILIES,
        *MULTISTAGE_FAMILIES,
        *ATTENTION_FAMILIES,
        *PAGED_FAMILIES,
        *ROWS_FAMILIES,
        "depthwise",
        "helpers",
    ],
)
def test_no_fault_is_found(cutlass, family, tool):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("needs compute-sanitizer")
    architecture = relax_blas.device_info().arch
    build, tactic = (FAMILIES | WEIGHT_ONLY_FAMILIES | MULTISTAGE_FAMILIES).get(family, (None, ""))
    if not runs_on(ATTENTION_FAMILIES.get(family, (None, tactic))[1], architecture):
        pytest.skip("needs a Hopper GPU")
    has_fp8 = build in multistage.WITH_FP8 or family == "helpers"
    if has_fp8 and relax_blas.device_info().capability < (8, 9):
        pytest.skip("needs sm_89 or later")
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    # Told to leave out cuBLASLt's kernels, racecheck crashes in them.
    options += [] if family == "helpers" else ["--kernel-name", "kns=relax_blas"]
    code = "from backends.generated import test_sanitizer; test_sanitizer.run_family(sys.argv[1])"
    code = f"import torch; {code}" if family in PAGED_FAMILIES else code  # Or it would be hidden.
    # Fills the cache, so that no compiler runs under the tool and holds a lock that others need.
    run_python(code, family)
    done = run_python(code, family, under=[sanitizer, *options])
    assert re.search(r"SUMMARY: 0 (errors|hazards)", done.stdout), done.stdout
