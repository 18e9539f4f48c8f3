import dataclasses
import re
from unittest import mock

import numpy as np
import pytest
from tvm import relax

import relax_blas
from relax_blas.backends.generated.gemm import generator
from relax_blas.host.devices import DeviceInfo, best_target
from relax_blas.matching import graph as matching
from relax_blas.matching.gemm.finder import GemmFinder
from relax_blas.tuning import records, trials
from relax_blas.tuning.gemm_reference import GemmReference
from relax_blas.tuning.sizes import TrialSizes
from support.cases.attention import ATTENTION_CASES
from support.cases.fp8 import FP8_CASES
from support.cases.plain import CASES
from support.cases.rows import CASES as ROWS_CASES
from support.graphs import Graph, module_of
from support.platforms import cuda_target

BF16 = "bfloat16"
gpu = pytest.mark.gpu


def gelu_layer(g, m=64, dtype=BF16, k=256, transposed=True, activation="gelu"):
    y = g.linear(m, 128, k, dtype, transposed=transposed) + g.tensor([128], dtype)
    return y.activate(activation)


def _module(build=gelu_layer, **options):
    graph = Graph(m=16)
    return graph.module([build(graph, **options)])


def _explain(mod, folder):
    return relax_blas.explain(mod, cuda_target(), tune=True, records=folder)


@pytest.fixture
def made_up_gpu():
    """Tunes without a GPU. cuBLASLt alone is faster, but not with what it leaves to TVM."""

    def time_tactics(backend, gemm, device, symbols, tactics):
        fastest = 10 if backend.name == "cublas" else 12
        return {tactic: fastest + abs(index - 1) for index, tactic in enumerate(tactics)}

    def of_tactic(backend, *_):
        return 10 if backend.name == "cublas" else 12

    with (
        mock.patch.object(trials, "of_tactic", side_effect=of_tactic),
        mock.patch.object(trials, "of_function", return_value=5),
        mock.patch.object(trials, "take_turns", side_effect=lambda all, _: list(map(sum, all))),
        mock.patch("relax_blas.host.devices.device_count", return_value=1),
        mock.patch(
            "relax_blas.host.devices.device_info", return_value=DeviceInfo("Test GPU", (9, 0), 132)
        ),
        mock.patch("relax_blas.tuning.tuner.Tuner._compile"),
        mock.patch("relax_blas.tuning.stopwatch.on_gpu"),
        mock.patch.object(trials, "time_function", return_value=5),
        mock.patch.object(trials, "time_tactics", side_effect=time_tactics) as timed,
    ):
        yield timed


@pytest.fixture
def record(made_up_gpu, tmp_path):
    _explain(_module(), tmp_path)
    (path,) = tmp_path.glob("*.json")
    return path


@pytest.mark.parametrize(("library", "winner"), [(11, "cublas"), (11.95, "cutlass")])
def test_the_finalists_take_turns_and_the_untuned_one_wins_a_tie(
    made_up_gpu, tmp_path, library, winner
):
    assert relax_blas.explain(_module(), cuda_target()).entries[0].backend == "cutlass"
    with mock.patch.object(trials, "take_turns", return_value=[12, library]) as final:
        assert _explain(_module(), tmp_path).entries[0].backend == winner
    assert final.call_args.args[0] == [[12], [10, 5]]


def test_a_record_from_before_a_kernel_took_its_problem_is_used(made_up_gpu, tmp_path):
    with mock.patch.object(generator.GemmGenerator, "check_description", return_value="not yet"):
        tuned = _explain(_module(), tmp_path).entries[0]
    with mock.patch("relax_blas.host.devices.device_count", return_value=0):
        found = _explain(_module(), tmp_path).entries[0]
    assert (found.backend, found.tactic) == ("cublas", tuned.tactic)


def test_choice_counts_what_is_left_unfused(record):
    results = records.read(record).results
    assert [(r.backend, r.microseconds) for r in results] == [("cutlass", 12), ("cublas", 15)]
    report = _explain(_module(), record.parent)
    entry = report.entries[0]
    assert (entry.backend, entry.tactic, entry.microseconds) == (
        "cutlass",
        results[0].launches[0][0].tactic,
        12,
    )
    assert entry.tactic in str(report)


def test_record_is_reused_without_a_gpu(record, made_up_gpu):
    made_up_gpu.reset_mock()
    with mock.patch("relax_blas.host.devices.device_count", return_value=0):
        assert _explain(_module(), record.parent).entries[0].microseconds == 12
        with pytest.warns(UserWarning, match="stay untuned"):
            assert _explain(_module(m=65), record.parent).entries[0].microseconds is None
    made_up_gpu.assert_not_called()


@pytest.mark.parametrize(
    "change", [{"transposed": False}, {"dtype": "float16"}, {"k": 260}, {"activation": "silu"}]
)
def test_key_is_the_whole_description(record, change):
    _explain(_module(**change), record.parent)
    assert len(list(record.parent.glob("*.json"))) == 2


def test_key_holds_the_gpu_and_the_library_versions(record):
    with mock.patch(
        "relax_blas.host.devices.device_info", return_value=DeviceInfo("Other", (9, 0), 114)
    ):
        _explain(_module(), record.parent)
    with mock.patch("relax_blas.backends.vendor.cublas._library_version", return_value=139900):
        _explain(_module(), record.parent)
    assert len(list(record.parent.glob("*.json"))) == 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_record_saved_by_an_editor(record, encoding):
    record.write_text(record.read_text(), encoding=encoding, newline="\r\n")
    assert _explain(_module(), record.parent).entries[0].microseconds == 12


def test_record_with_the_former_name_of_the_sm80_kernels(record):
    old = re.sub(r'"tactic": ".*"', '"tactic": "portable 16x16/8"', record.read_text())
    record.write_text(old)
    results = records.read(record).results
    assert {x.tactic for y in results for timings in y.launches for x in timings} == {
        "sm80 16x16/8"
    }


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:200], "cannot read the tuning record"),
        (lambda text: text.replace('"format": 2', '"format": 3'), "format 3, so upgrade"),
        (lambda text: text.replace('"launches"', '"x"'), "lacks 'launches'"),
        (lambda text: text.replace('"tactic": "', '"tactic": "\\n#error '), "unknown tactic"),
    ],
)
def test_bad_record_is_named_and_kept(record, damage, cause):
    damaged = damage(record.read_text())
    record.write_text(damaged)
    with pytest.raises(ValueError, match=cause) as error:
        _explain(_module(), record.parent)
    assert record.name in str(error.value)
    assert record.read_text() == damaged


@pytest.mark.parametrize(
    "name",
    [
        "gated gelu",
        "Q, K, V",
        "linear as torch emits it",
        "MXFP8, batched",
        "block scales, batch ('b',)",
    ],
)
def test_reference_tells_right_from_wrong(cpu, name):
    case = (CASES | FP8_CASES)[name]
    mod = module_of(case.build, **case.sizes[0])
    bindings = matching.Graph(mod["main"].body.blocks[0].bindings)
    finder = GemmFinder(bindings)
    first = finder.anchors()[0]
    match = finder.together(first, lambda _: True) or next(finder.alone(first))[0]
    symbols = TrialSizes.with_m(bindings, match, 200).symbols(match)
    inputs, specs = trials.made_up_arguments(match.description, symbols)
    outputs = cpu.tensors([np.zeros(shape, dtype) for dtype, shape in specs[len(inputs) :]])
    (module,) = cpu.offload(mod).attrs["external_mods"]
    module[module["get_symbol"]()](*cpu.tensors(inputs), *outputs)
    reference, results = (
        GemmReference(match.description, symbols, inputs),
        [y.numpy() for y in outputs],
    )
    assert reference.accepts(results)
    assert not reference.accepts([np.roll(y, 1, axis=-2) for y in results])


def _accepts_only_right_results(cpu, mod):
    description = cpu.described(mod)
    inputs, specs = trials.made_up_arguments(description, [])
    outputs = cpu.tensors([np.zeros(shape, dtype) for dtype, shape in specs[len(inputs) :]])
    cpu.function_of(description)(*cpu.tensors(inputs), *outputs)
    reference = trials.REFERENCES[description.kind](description, [], inputs)
    results = [y.numpy() for y in outputs]
    return reference.accepts(results) and not reference.accepts([np.roll(y, 8) for y in results])


def _static(build, **sizes):
    return relax.transform.BindSymbolicVars(sizes)(module_of(build, **sizes))


@pytest.mark.parametrize("name", ["window", "masked_bias", "cache", "packed", "cap", "sinks"])
def test_attentions_reference_tells_right_from_wrong(cpu, name):
    assert _accepts_only_right_results(cpu, _static(ATTENTION_CASES[name], b=2, s=40, t=70))


@pytest.mark.parametrize("name", ["sum_used_again", "masked_softmax", "qwen_rotary"])
def test_the_rows_reference_tells_right_from_wrong(cpu, name):
    build, _, sizes = ROWS_CASES[name]
    assert _accepts_only_right_results(cpu, _static(build, **sizes))


@gpu
@pytest.mark.filterwarnings("error:.*gave a wrong result")
def test_attention_is_tuned_between_cudnn_and_our_kernels(cutlass, tmp_path):
    build, sizes = ATTENTION_CASES["left_padding"], {"b": 2, "s": 300, "t": 300}
    tune = relax_blas.Offload(cutlass.target, tune=True, records=tmp_path)
    vm, graph = cutlass.load(tune(_static(build, **sizes))), Graph(**sizes)
    (path,) = tmp_path.glob("*.json")
    assert {result.backend for result in records.read(path).results} == {"cudnn", "cutlass"}
    cutlass.verify(vm, graph, build(graph))


@gpu
def test_tuned_at_some_sizes_runs_at_others(cutlass, tmp_path):
    mod = _module(m="m")
    offloaded = relax_blas.Offload(cutlass.target, tune=True, records=tmp_path)(mod)
    (path,) = tmp_path.glob("*.json")
    results = records.read(path).results
    assert {result.backend for result in results} == {"cublas", "cutlass"}
    assert [timing.max_m for timing in results[0].launches[0]][:2] == [16, 64]
    vm = cutlass.load(offloaded)
    for m in (1, 16, 24, 32, 65, 5000):
        graph = Graph(m=m)
        cutlass.verify(vm, graph, gelu_layer(graph, m="m"))


@gpu
def test_wrong_candidate_is_rejected(cutlass, tmp_path):
    source = generator.GemmGenerator.source

    def broken(*arguments):
        good = source(*arguments)
        return dataclasses.replace(good, text=good.text.replace("return v", "return 1.1f * v"))

    with (
        mock.patch.object(generator.GemmGenerator, "source", broken),
        mock.patch("relax_blas.tuning.tuner._TACTICS_PER_SIZE", 1),
        pytest.warns(UserWarning, match="gave a wrong result"),
    ):
        report = relax_blas.explain(_module(), best_target(), tune=True, records=tmp_path)
        assert report.entries[0].backend == "cublas"
