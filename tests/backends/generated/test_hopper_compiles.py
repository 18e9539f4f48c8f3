"""Hopper's kernels without a GPU: each family compiles, and its host code starts the right grid."""

import math
import subprocess
from pathlib import Path

import pytest
from tvm import relax

import relax_blas
from relax_blas.backends import BACKENDS
from relax_blas.backends.generated import compiler
from support import cuda_recorder
from support.cases.attention import ATTENTION_CASES
from support.cases.hopper import FAMILIES
from support.cases.weight_only import experts_in_int4
from support.graphs import module_of
from support.platforms import cuda_target, gemms_in, with_tactic
from support.processes import run_python

pytestmark = pytest.mark.skipif(bool(BACKENDS["cutlass"].missing_tool()), reason="needs nvcc")
# At M = 129, on the recorder's 148 SMs: batches, tiles along M and N, and parts of K.
BLOCKS = {
    "streaming": (2, 9, 5, 1),
    "split K": (1, 2, 2, 2),
    "block scales": (1, 2, 4, 1),
}


def check_launches():
    for family, blocks in BLOCKS.items():
        build, tactic = FAMILIES[family]
        mod = relax.transform.BindSymbolicVars({"m": 129})(module_of(build, m=129))
        with with_tactic(tactic):
            partitioned = relax_blas.Partition(cuda_target(), ["cutlass"])(mod)
            (module,) = relax.transform.RunCodegen()(partitioned).attrs["external_mods"]
        (gemm,) = gemms_in(partitioned)
        (launch,), mapped = cuda_recorder.record(module[module["get_symbol"]()], gemm)
        assert launch["grid"] == [math.prod(blocks), 1, 1], (family, launch)
        assert launch["shared_bytes"] <= 227 << 10
        assert all(mapped[matrix.operand.argument].all() for matrix in gemm.matrices), family


def test_families_compile_and_map_their_operands(tmp_path):
    code = f"from backends.generated import {Path(__file__).stem} as t; t.check_launches()"
    run_python(code, env=cuda_recorder.environment(tmp_path, "sm_90"))


def test_the_loaders_of_routed_rows_and_quantized_weights_compile():
    with with_tactic("transposed 16x128/2"):
        offloaded = relax_blas.Offload(cuda_target(), ["cutlass"])(module_of(experts_in_int4, m=1))
    assert len(offloaded.attrs["external_mods"]) == 1


@pytest.mark.parametrize("case", ["position_bias", "cap", "head_dim_256"])
def test_ptxas_leaves_attentions_mmas_asynchronous(case, tmp_path, monkeypatch):
    """Where it cannot follow their registers it waits after each, and says so only in a remark."""
    run, outputs = subprocess.run, []

    def listening(*arguments, **options):
        done = run(*arguments, **options)
        outputs.append(str(done.stdout))
        return done

    monkeypatch.setenv("RELAX_BLAS_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "_FLAGS", (*compiler._FLAGS, "-Xptxas=--verbose"))
    monkeypatch.setattr(subprocess, "run", listening)
    mod = module_of(ATTENTION_CASES[case], b=1, s=300, t=300)
    with with_tactic(f"prefill 128x{64 if '256' in case else 128} turns", "attention"):
        relax_blas.Offload(cuda_target(), ["cutlass"])(mod)
    (remarks,) = (x for x in outputs if "relax_blas_attention" in x)
    assert "serialized" not in remarks
