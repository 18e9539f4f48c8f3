"""Tuning records that commit 6e9cc0b made on a Hopper GPU. They are never regenerated."""

import json
from functools import partial
from unittest import mock

import pytest
from tvm import relax
from tvm.relax import op

import relax_blas
from relax_blas.backends import BACKENDS
from support.functions import candidates
from support.platforms import cuda_target
from support.processes import ROOT

FOLDER = ROOT / "tests/fixtures/format_2/records"


def module(build, **shapes):
    """`main` of bf16 tensors."""
    given = [relax.Var(name, relax.TensorType(shape, "bfloat16")) for name, shape in shapes.items()]
    blocks = relax.BlockBuilder()
    with blocks.function("main", given):
        with blocks.dataflow():
            result = blocks.emit_output(build(blocks.emit, *given))
        blocks.emit_func_output(result)
    return blocks.get()


def bias_gelu(emit, x, weight, bias):
    return op.nn.gelu(op.linear(x, weight) + bias)


def gated_pair(emit, x, gate, up):
    return op.nn.silu(op.linear(x, gate)) * op.linear(x, up)


def norm_of_sum(emit, x, residual, weight):
    total = emit(x + residual)
    scale = op.astype(weight, "float32") + relax.const(1, "float32")
    normed = op.nn.rms_norm(op.astype(total, "float32"), scale, [-1])
    return relax.Tuple([op.astype(normed, "bfloat16"), total])


def causal_attention(emit, query, key, value):
    return op.nn.attention(query, key, value, causal_mask="BottomRight")


MODULES = {
    "bias_gelu": partial(module, bias_gelu, x=[16, 512], weight=[1024, 512], bias=[1024]),
    "gated_pair": partial(module, gated_pair, x=[8, 512], gate=[1024, 512], up=[1024, 512]),
    "norm_of_sum": partial(module, norm_of_sum, x=[64, 1024], residual=[64, 1024], weight=[1024]),
    "causal_attention": partial(
        module, causal_attention, query=[2, 4, 8, 64], key=[2, 512, 2, 64], value=[2, 512, 2, 64]
    ),
}


@pytest.mark.filterwarnings("error:some operations stay untuned")
@pytest.mark.parametrize("backend", [None, "cutlass"], ids=["fastest", "generated"])
@pytest.mark.parametrize("name", MODULES)
def test_record_decides_the_choice(monkeypatch, tmp_path, name, backend):
    (path,) = (FOLDER / name).glob("*.json")
    record = json.loads(path.read_bytes())
    # Without the libraries' results, the generated kernel's tactic is used even where it lost.
    record["results"] = [x for x in record["results"] if backend in (None, x["backend"])]
    (tmp_path / path.name).write_text(json.dumps(record))
    # A record serves only the library versions that it names, and here no GPU may measure anew.
    for library, version in record["key"]["libraries"].items():
        monkeypatch.setattr(BACKENDS[library], "version", mock.Mock(return_value=version))
    monkeypatch.setattr("relax_blas.host.devices.device_count", lambda: 0)

    report = relax_blas.explain(MODULES[name](), cuda_target(), tune=True, records=tmp_path)
    fastest = record["results"][0]
    chosen = [(each.backend, each.microseconds) for each in candidates(report)]
    assert chosen == [(fastest["backend"], fastest["microseconds"])] * len(fastest["launches"])
    recorded = [timing["tactic"] for (timing,) in fastest["launches"]]
    renamed = [tactic.replace("portable", "sm80") for tactic in recorded]
    assert [each.tactic for each in candidates(report)] == renamed
