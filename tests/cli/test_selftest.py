"""`relax-blas selftest`."""

import re
from unittest import mock

import pytest
import tvm

from relax_blas.backends import BACKENDS
from relax_blas.cli import main, selftest
from relax_blas.cli.samples import SAMPLES
from relax_blas.tuning import trials
from support.platforms import cuda_target


@pytest.fixture
def _cpu_only(cpu, monkeypatch):
    monkeypatch.setattr(selftest, "_devices", lambda: [tvm.cpu()])


@pytest.mark.usefixtures("_cpu_only")
def test_the_cpu_is_right_on_each_kind(capsys):
    assert main(["selftest"]) == 0
    table = capsys.readouterr().out
    assert "Backends" in table
    assert {*re.findall(r"^  (\w+) .* ok", table, re.MULTILINE)} == {
        "gemm",
        "attention",
        "paged_attention",
        "rows",
        "conv",
        "fusion",
    }


@pytest.mark.usefixtures("_cpu_only")
def test_each_wrong_result_and_each_failure_is_shown(capsys, monkeypatch):
    def off_by_a_tenth(function, description, device):
        def wrong(*tensors):
            function(*tensors)
            tensors[-1].copyfrom((tensors[-1].numpy() * 1.1).astype(str(tensors[-1].dtype)))

        if description.kind == "conv":
            raise RuntimeError("no kernel image")
        return is_right(wrong, description, device)

    is_right = trials.is_right
    monkeypatch.setattr(trials, "is_right", off_by_a_tenth)
    assert main(["selftest"]) == 1
    printed = capsys.readouterr()
    assert "cblas, depthwise: FAILED: no kernel image" in printed.out
    assert re.findall(r"^  (\w+) .* ok", printed.out, re.MULTILINE) == ["fusion"]
    assert re.search(r"\d+ of \d+ samples are wrong", printed.err)


@pytest.mark.parametrize(
    ("backend", "target", "names"),
    [
        ("cublas", cuda_target("sm_89"), {"FP8 bmm", "FP8 bmm, e5m2, row scales", "MXFP8"}),
        ("cutlass", cuda_target("sm_89"), {"FP8 bmm", "FP8, block scales", "TF32", "int8"}),
        ("cutlass", cuda_target("sm_120"), {"FP8 bmm", "MXFP8", "4-bit weights, 200 rows"}),
        ("hipblas", {"kind": "rocm", "mcpu": "gfx942"}, {"FP8 bmm, FNUZ", "f32", "int8"}),
        ("hipblas", {"kind": "rocm", "mcpu": "gfx950"}, {"FP8 bmm", "MXFP8, linear scales"}),
    ],
    ids=["cublas on Ada", "cutlass on Ada", "sm_120", "gfx942", "gfx950"],
)
def test_it_covers_what_has_never_run(backend, target, names):
    chosen = [sample for sample in SAMPLES if sample.name in names]
    jobs = [selftest._job(BACKENDS[backend], x, tvm.target.Target(target)) for x in chosen]
    assert {x.name for x, job in zip(chosen, jobs, strict=True) if job} == names


@pytest.mark.gpu
def test_the_gpu_is_right(cutlass, capsys):
    with mock.patch.object(selftest, "_devices", lambda: [tvm.cuda()]):
        status = main(["selftest"])
    table = capsys.readouterr().out
    assert status == 0, table
    assert re.search(r"cuda:0 +cublas +cudnn +cutlass +TVM", table), table
