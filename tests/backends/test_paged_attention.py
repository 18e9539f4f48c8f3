"""Attention over a paged KV cache: in torch, in each backend, and as plain Relax."""

from dataclasses import replace

import pytest
import torch

import relax_blas
from support.functions import candidates
from support.paged_attention import LAYERS, STEPS, Layer, Model, Step, as_torch


@pytest.fixture(params=["cpu", pytest.param("cutlass", marks=pytest.mark.gpu)])
def platform(request):
    return request.getfixturevalue(request.param)


def _cases():
    """The CPU has one kernel for every layer, so a sample serves. A GPU compiles one for each."""
    for name in LAYERS:
        is_sample = name in ("qwen3_f32", "window_and_sinks", "fp8", "alibi_narrow_values")
        yield pytest.param("cpu", name, marks=[] if is_sample else pytest.mark.exhaustive)
        yield pytest.param("cutlass", name, marks=pytest.mark.gpu)


@pytest.mark.parametrize(("platform", "name"), list(_cases()), indirect=["platform"])
def test_layers(platform, name):
    layer = LAYERS[name]
    mod = layer.imported()
    *others, last = candidates(platform.explain(mod))
    assert (last.kind, last.backend) == ("paged_attention", platform.backend), last
    assert platform.backend == "cblas" or not others
    main = platform.load(platform.offload(mod))["main"]
    for sequences in STEPS.values():
        Step(layer, sequences).check(platform, main)
    Step(layer, STEPS["mixed"], gap=7).check(platform, main)


def test_the_cpu_takes_pages_of_any_size(cpu):
    layer = Layer(head_dim=12, dtype="float32", page_size=5, window=13)
    Step(layer, STEPS["mixed"]).check(cpu, cpu.load(cpu.offload(layer.imported()))["main"])


_SMALL = Layer(head_dim=8, dtype="float32", page_size=4)
_OPTIONS = [
    replace(_SMALL, window=6, sinks=True, softcap=2.0, value_head_dim=4),
    replace(_SMALL, dtype="bfloat16", fp8=True, chunk=8, alibi=True),
]
_SMALL_STEP = [(1, 19), (0, 0), (9, 9), (5, 16)]


@pytest.mark.parametrize("layer", _OPTIONS)
def test_the_plain_body(platform, layer):
    """As on a target with no attention kernel."""
    backends = [] if platform.backend == "cblas" else ["cublas"]
    offloaded = relax_blas.Offload(platform.target, backends)(layer.imported())
    assert "external_mods" not in offloaded.attrs
    Step(layer, _SMALL_STEP, gap=3).check(platform, platform.load(offloaded)["main"])


def test_tvm_alone_compiles_it(cpu):
    Step(_OPTIONS[0], _SMALL_STEP).check(cpu, cpu.load(_OPTIONS[0].imported())["main"])


@pytest.mark.parametrize("layer", [*_OPTIONS, replace(_SMALL, causal=False, writes=False)])
def test_torch_runs_it(layer):
    step = Step(layer, _SMALL_STEP, gap=3)
    arrays = {name: x.copy() for name, x in step.inputs.items()}
    result = Model(layer)(*map(as_torch, arrays.values()))
    step.verify(result.float().numpy(), arrays["keys"], arrays["values"])


def test_indices_out_of_range_are_no_fault(platform):
    layer = LAYERS["window_and_sinks"]
    main = platform.load(platform.offload(layer.imported()))["main"]
    for name in ("slots", "table", "starts", "lengths"):
        for value in (2**31 - 1, -(2**31)):
            inputs = Step(layer, STEPS["mixed"]).inputs
            inputs[name].flat[::2] = value
            main(*platform.tensors(inputs.values())).numpy()
    Step(layer, STEPS["mixed"]).check(platform, main)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("slots", torch.Tensor.long, "slots must be torch.int32, not torch.int64"),
        ("starts", lambda x: x[1:], r"query_starts must have the shape \(5,\), not \(4,\)"),
        ("values", torch.Tensor.half, "value_pages must be torch.float32, not torch.float16"),
    ],
)
def test_bad_arguments_are_named(name, change, message):
    inputs = {key: as_torch(x) for key, x in Step(_SMALL, _SMALL_STEP).inputs.items()}
    with pytest.raises((TypeError, ValueError), match=message):
        Model(_SMALL)(**inputs | {name: change(inputs[name])})
