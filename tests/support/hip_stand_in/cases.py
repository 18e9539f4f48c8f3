"""Where hipBLASLt departs from the shared cases, and cases for what only it has."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from relax_blas.descriptions.dtypes import FNUZ_FP8, OCP_FP8
from support.cases.case import Case
from support.cases.fp8 import fp8_cases, mx, scaled
from support.graphs import Graph


class Declined(Case):
    """Left to TVM whole, whose result is not ours to check."""

    def run(self, platform):
        graph = Graph()
        (entry,) = platform.explain(graph.module([self.build(graph)])).entries
        assert entry.backend is None and "scales" in entry.reason


def _fusing(build, *names, **options):
    return Case(build, fused={"hipblas": names}, **options)


def _biased(g, dtype, bias="float32", out=None, activation="silu", **layout):
    y = g.linear(24, 32, 48, dtype, "float32", **layout) * 0.25
    y = y + g.tensor([32], bias).astype("float32")
    return y.activate(activation).astype(out or dtype)


def _all_transposed(g):
    y = g.operand([24, 16], "float16", True) @ g.weight(16, 8, "float16")
    return y + g.tensor([8], "float16")


def _rows_of_one(g):
    """Where M or N is 1 at run time, both strides of that column-major operand are 1."""
    return g.operand(["m", 5], "float16", True) @ g.operand([5, "n"], "float16")


OWN_CASES = {
    "Swish": _fusing(lambda g: g.linear(8, 16, 32).activate("silu"), "silu"),
    "ReLU is left": _fusing(partial(_biased, dtype="float32", activation="relu"), "scale", "bias"),
    "exact GELU is left": _fusing(
        partial(_biased, dtype="float32", activation="gelu"), "scale", "bias"
    ),
    "f32 bias for bf16": _fusing(
        partial(_biased, dtype="bfloat16"), "scale", "bias", "silu", "cast"
    ),
    "f16 bias into f32": _fusing(
        partial(_biased, dtype="float16", bias="float16", out="float32", activation="gelu_tanh"),
        *("scale", "bias", "gelu_tanh"),
    ),
    "TVM widens a bf16 bias for f16": _fusing(
        partial(_biased, dtype="float16", bias="bfloat16"), "scale", "bias", "silu", "cast"
    ),
    "bias with all transposed": Case(_all_transposed),
    "M or N of one": Case(_rows_of_one, sizes=[{"m": 1, "n": 4}, {"m": 3, "n": 1}]),
}


def _fp8_cases(e4m3, e5m2):
    def quantized(g):
        y = g.linear(24, 32, 48, e4m3, "float32") * g.scale([]) * g.scale([])
        y = (y + g.tensor([32], "float16").astype("float32")).activate("silu")
        return (y * g.given(np.array([80], "float32"))).astype(e4m3)

    same = partial(scaled, m=24, n=32, k=48, dtypes=(e4m3, e4m3))
    return fp8_cases(e4m3, e5m2) | {
        "e5m2 by e5m2": Case(partial(same, mode="tensor", dtypes=(e5m2, e5m2))),
        "scalars are fused": _fusing(partial(same, mode="tensor"), "scale", "cast"),
        "vectors are fused": _fusing(partial(same, mode="vector"), "scale", "cast"),
        "vectors into f16 are left": _fusing(partial(same, mode="vector", out="float16")),
        "vectors for e5m2 are left": _fusing(partial(same, mode="vector", dtypes=(e5m2, e4m3))),
        "f32 bias": _fusing(
            partial(_biased, dtype=e4m3, out="float16"), "scale", "bias", "silu", "cast"
        ),
        "FP8 in and out": _fusing(quantized, "scale", "bias", "silu", "scale", "cast"),
    }


FNUZ_CASES = _fp8_cases(*FNUZ_FP8)
OCP_CASES = _fp8_cases(*OCP_FP8) | {
    "native MXFP8": Case(partial(mx, m=48, n=96, k=256)),
    "native MXFP8, batched": Case(partial(mx, batch=(3,), m=16, n=160, k=128, dtype=OCP_FP8[1])),
}


def adapted(name, cases, platform):
    case, architecture = cases[name], str(platform.target.attrs["mcpu"]).split(":")[0]
    if cases is FNUZ_CASES and architecture != "gfx942":
        pytest.skip("only gfx942 has FNUZ FP8")
    if cases is OCP_CASES and not architecture.startswith(("gfx950", "gfx12")):
        pytest.skip("only gfx950 and gfx12 have OCP FP8")
    if name in ("dequantized operands", "R.dequantize of operands"):
        # hipBLASLt cannot apply these scales. TVM then sums in bfloat16, or truncates FP8.
        return Declined(case.build)
    if architecture == "gfx90a" and name.startswith("bfloat16-float32"):
        return replace(case, taken_by=())  # The library has no such kernels there.
    if architecture == "gfx950" and name.startswith("native MXFP8"):
        return replace(case, fused={"hipblas": ("block_scale", "cast")})
    return case
