"""The benchmark command's bookkeeping. Nothing here is timed."""

import importlib
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from support.processes import ROOT, run_python

BENCHMARKS = ROOT / "benchmarks"
RECORDED = json.loads((BENCHMARKS / "results/results.json").read_bytes())


@pytest.fixture
def run(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("run")


@pytest.fixture
def interrupted(run, monkeypatch, tmp_path):
    """A results file with eight rows of `plain`, and a machine that replays the recorded rows."""
    suite = RECORDED["plain"]
    rows = {row["size"]: row for row in suite["rows"][8:]}
    monkeypatch.setattr(run.torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(run, "_machine", lambda _: suite["machine"])
    monkeypatch.setattr(run.gemms, "measure", lambda workload, _: rows.pop(workload.size))
    path = tmp_path / "results.json"
    path.write_text(json.dumps({"plain": suite | {"rows": suite["rows"][:8]}}))
    return path


def test_the_tables_are_those_of_the_recorded_results(run, tmp_path):
    shutil.copy(BENCHMARKS / "results/results.json", tmp_path)
    run.main(["--suites", "--output", str(tmp_path)])
    assert (tmp_path / "README.md").read_bytes() == (BENCHMARKS / "results/README.md").read_bytes()


def test_our_contender_reuses_its_output_buffer(run, cpu, monkeypatch):
    monkeypatch.setattr(run.gemms, "best_target", lambda: cpu.target)
    mod = importlib.import_module("workloads").plain(8, 8, 8, "float32").module()
    main = run.gemms.with_one_output_buffer(mod)
    (x,) = cpu.tensors([np.ones((8, 8), "float32")])
    assert len({main(x, x).data_ptr() for _ in range(3)}) == 1
    assert (main(x, x).numpy() == 8).all()


def test_resuming_measures_only_the_missing_rows(run, interrupted):
    run.main(["--suites", "plain", "--resume", "--output", str(interrupted.parent)])
    assert json.loads(interrupted.read_bytes()) == {"plain": RECORDED["plain"]}


def test_resuming_on_another_machine_is_refused(run, interrupted, monkeypatch, capsys):
    before = interrupted.read_bytes()
    monkeypatch.setattr(run, "_machine", lambda _: "NVIDIA H200")
    with pytest.raises(SystemExit):
        run.main(["--suites", "plain", "--resume", "--output", str(interrupted.parent)])
    assert "this is NVIDIA H200" in capsys.readouterr().err
    assert interrupted.read_bytes() == before


def test_each_mode_meets_its_own_peer(run):
    times = {"untuned": 10, "tuned": 8, "eager": 30, "torch.compile": 20, "max-autotune": 16}
    row = {"microseconds": times | {"torch.compile, one GEMM": 15, "max-autotune, one GEMM": 10}}
    assert [run.report.speedup(row, mode) for mode in ("untuned", "tuned")] == [1.5, 1.25]
    eager_only = {"microseconds": {"untuned": 1, "tuned": 1, "eager": 9}}
    assert run.report.with_compiled_peer([row, eager_only]) == [row]


def forward_row(workload, size, **times):
    peaks = dict.fromkeys(times, 1 << 30)
    return {"workload": workload, "size": size, "microseconds": times, "peak_bytes": peaks}


def test_a_model_meets_its_fastest_peer_and_needs_them_all_to_count(run):
    peers = {"eager": 30, "torch.compile": 20, "max-autotune": 15}
    rows = [
        forward_row("ViT-B/16", "64 x 197", untuned=10, **peers),
        forward_row("BERT-base in f32, padded", "8 x 128", untuned=5, **peers),
        forward_row("BERT-base, padded", "1 x 128", untuned=1, eager=30),
    ]
    assert run.report.mean_lead("forward", rows) == pytest.approx(1.5)
    missing = [run.label(each) for each in run.missing_from("forward", rows)]
    assert "BERT-base, padded (1 x 128)" in missing and "ViT-B/16 (64 x 197)" not in missing
    assert "**1.50x**" in run.report.tables({"forward": {"machine": "", "rows": rows}})


def test_selected_rows_replace_their_own_and_keep_the_rest(run, interrupted, monkeypatch):
    kept = RECORDED["plain"]["rows"][:8]
    again = kept[1] | {"choice": "another"}
    monkeypatch.setattr(
        run.gemms, "measure", lambda workload, _: {again["size"]: again}[workload.size]
    )
    run.main(["--suites", "plain", "--only", again["size"], "--output", str(interrupted.parent)])
    assert json.loads(interrupted.read_bytes())["plain"]["rows"] == [kept[0], again, *kept[2:]]


@pytest.mark.parametrize("ours", [(0.03, 0.1), (0.01, 0.4), (float("nan"), 0.1)])
def test_a_result_far_worse_than_torchs_is_refused(run, ours):
    run.race.check({"untuned": (0.015, 0.2), "eager": (0.01, 0.1)})
    with pytest.raises(run.race.Failure, match="untuned is wrong"):
        run.race.check({"untuned": ours, "eager": (0.01, 0.1)})


def test_a_race_gives_rows_only_for_what_was_offloaded(run, cpu):
    run_python(
        """
        from dataclasses import replace
        import torch
        from support.cpu_contestant import CpuContestant
        import layers, race, report

        small = layers.attention(1, 4, 2, 24, 24, 16, causal=True)
        small = replace(small, processes=(("untuned", "tuned"), ("eager",)))
        other = replace(small, kind="rows", processes=(("untuned", "eager"),))
        results = race.rows([small, other], ["tuned"], make=CpuContestant)
        row, failure = sorted(results, key=lambda result: not isinstance(result, dict))
        assert isinstance(failure, race.Failure)
        assert row["operations"] == {"untuned": {"attention: cblas": 1}}, row
        assert 0 < row["relative_error"]["untuned"] < 2**-8, row
        assert list(row["microseconds"]) == list(row["kernels"]) == ["untuned", "eager"]
        row["bytes_per_microsecond"] = 1
        report.tables({name: {"machine": "", "rows": [row]} for name in ("attention", "rows")})
        """
    )


def test_a_sweep_outlives_rows_that_fail_crash_or_hang(run, cpu):
    run_python(
        f"""
        import os, sys, time
        from dataclasses import replace
        from functools import partial
        sys.path.append({str(BENCHMARKS)!r})
        import torch
        import between, sweep

        graphs = between.graphs(torch.float32, ("untuned", "eager", "torch.compile"), 4096)
        (good,) = (each for each in graphs if each.name == "L2 normalization")
        unsupported = partial(tuple, [torch.lgamma, [[torch.ones(4)]]])
        left = replace(good, name="left", make=unsupported)
        crash = replace(good, name="crash", make=partial(os._exit, 1))
        settings = sweep.Settings("cpu", ["torch.compile"], workers=1)
        fail = replace(good, make=partial(exec, "import os; raise ValueError(os.getpid())"))
        first, fell_back, second, crashed, row = sweep.rows(
            [fail, left, fail, good, crash], settings
        )
        assert "ValueError" in str(first) and str(first) == str(second), "it is the same process"
        assert "relax_blas leaves" in str(fell_back), fell_back
        assert str(crashed) == "crash (4 x 1024): its process ended"
        assert list(row["microseconds"]) == ["eager", "untuned"], row
        assert 0 < row["relative_error"]["untuned"] < 1e-6, row
        hang = replace(good, make=partial(time.sleep, 600))
        unfit = []
        assert not [*sweep.rows([hang], replace(settings, patience=0.1, instead_of=unfit.append))]
        assert unfit == [hang]
        """
    )


def test_a_second_sweep_keeps_the_peer_that_it_leaves_out(run, monkeypatch, tmp_path, capsys):
    times = {"untuned": 10, "eager": 40, "torch.compile": 20}

    def rows(programs, settings):
        own = {name: time for name, time in times.items() if name not in settings.left_out}
        return ({"workload": x.name, "size": x.size, "microseconds": own} for x in programs)

    monkeypatch.setattr(run.torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(run, "_machine", lambda _: "a GPU")
    monkeypatch.setattr(run.sweep, "rows", rows)
    arguments = ["--suites", "between", "--sample", "3", "--output", str(tmp_path)]
    run.main(arguments)
    assert "Geometric mean of 3 rows: 2.00x" in capsys.readouterr().out
    times["untuned"] = 5
    run.main([*arguments, "--without", "torch.compile"])
    assert "Geometric mean of 3 rows: 4.00x" in capsys.readouterr().out
    assert "torch.compile are from an earlier run" in (tmp_path / "README.md").read_text("utf-8")


# What the frontend registers, but no row of `operators` needs to call.
UNSWEPT = {
    "runs no kernel": "alias detach empty empty_permuted empty_strided lift_fresh_copy",
    "is torch's spelling of a row": """
        _unsafe_index _unsafe_index_put _fused_rms_norm _safe_softmax convert_element_type
        _native_batch_norm_legit _native_batch_norm_legit_no_training
        grouped_mm_fallback scalar_tensor
        _efficient_attention_forward _flash_attention_forward _scaled_dot_product_cudnn_attention
        _scaled_dot_product_efficient_attention _scaled_dot_product_flash_attention
    """,
    "is a part of whole models, in other suites": """
        out_dtype blockwise_fp8_gemm fake_quantize paged_attention
        linear_attention packed_linear_attention packed_convolution recurrent
    """,
    "takes weights that are packed for one device or one checkpoint": """
        _weight_int4pack_mm _weight_int4pack_mm_for_cpu _scaled_grouped_mm dequantize
    """,
}


def test_the_sweep_calls_every_operator_that_the_frontend_registers(run):
    from torch.overrides import TorchFunctionMode
    from torch.utils._python_dispatch import TorchDispatchMode

    from relax_blas.frontends.torch.aten.registry import LOWERINGS

    called = set()

    def record(_mode, function, _types, args=(), kwargs=None):
        called.add(function.__name__.split(".")[0])
        return function(*args, **kwargs or {})

    # torch takes some operators apart before it dispatches them, and renames others.
    functions = type("Functions", (TorchFunctionMode,), {"__torch_function__": record})
    kernels = type("Kernels", (TorchDispatchMode,), {"__torch_dispatch__": record})
    programs = list(importlib.import_module("operators").programs((8, 16, 10, 12), 64))
    for program in programs:
        function, (inputs,) = program.make()
        with functions(), kernels():
            function(*inputs)
    assert len(set(map(str, programs))) == len(programs)
    # An operator in place, such as `copy_`, reaches the frontend without its underscore.
    called |= {name.removesuffix("_") for name in called}
    registered = {name.split(".")[:2][-1] for name in LOWERINGS}
    assert registered - called - set(" ".join(UNSWEPT.values()).split()) == set()


def test_a_drawn_model_keeps_its_widths_and_two_layers_of_a_kind(run):
    with run.torch.no_grad():
        model, [(ids, mask)] = run.draw.from_transformers("electra", batch=2)
        assert model(ids, mask).shape == (1, 512, 256)
    assert len(model.model.encoder.layer) == 2
    with pytest.raises(ValueError, match="made of other models"):
        run.draw.from_transformers("clip")
    nn = run.torch.nn
    stages = nn.Sequential(*(nn.Linear(*sizes) for sizes in [(4, 4)] * 5 + [(4, 8)] + [(8, 8)] * 3))
    assert [x.in_features for x in run.draw.without_repeats(stages)] == [4, 4, 4, 8, 8]


def test_vit_gives_the_peers_no_mask_to_stumble_on(run):
    model, inputs = importlib.import_module("forward").vit(1, 1, 5)
    graph = run.torch.export.export(model.eval(), inputs).graph
    (call,) = (node for node in graph.nodes if "scaled_dot_product" in str(node.target))
    assert call.args[3:4] in ((), (None,)) and "attn_mask" not in call.kwargs


def test_the_readme_has_the_recorded_headline(run):
    assert run.report.summary(RECORDED) in (ROOT / "README.md").read_text("utf-8")


def test_fitting_finds_the_constants_behind_the_times(run):
    model = importlib.import_module("cost_model")
    true = replace(model.Costs(), launch=3000, activation=25)
    timed = []
    for form, size in [("plain", [128, 512, 512]), ("bias_gelu", [2048, 3072, 256])]:
        gemm = model.describe(form, size)
        names = dict.fromkeys(map(str, model.fitting(gemm, size[0])))
        times = model.Timed(gemm, 132, names).cycles(true) / 1700
        timed.append(model.Timed(gemm, 132, dict(zip(names, times, strict=True))))
    fitted = model.fit(timed, model.Costs())
    for each in timed:
        assert not np.allclose(each.cycles(model.Costs()), each.cycles(true), rtol=0.1)
        np.testing.assert_allclose(each.cycles(fitted), each.cycles(true), rtol=0.05)
