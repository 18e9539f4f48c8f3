"""Quantised checkpoints, against the model whose weights are their dequantised values."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch

from relax_blas import TextGenerator
from relax_blas.cli import main
from relax_blas.errors import ModelError
from relax_blas.generation.checkpoints import load_model
from relax_blas.generation.compiling import compile_checkpoint
from support import checkpoint_formats as formats
from support import language_models as lm

PROMPT = [5, 9, 200, 17, 33, 8]
WIDE = {"hidden_size": 64, "intermediate_size": 128}


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize("name", formats.FORMATS)
def test_each_reader_gives_the_values_that_were_packed(tmp_path, name):
    expected = formats.save_quantised(lm.build("llama", **WIDE), tmp_path, name)
    read = dict(load_model(tmp_path, None).named_modules())
    layers = {x: y for x, y in expected.named_modules() if x.endswith("_proj")}
    assert len(layers) == 7
    for path, layer in layers.items():
        np.testing.assert_allclose(formats.values_in(read[path]), layer.weight.detach(), rtol=1e-6)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "gptq in another order"),
        ("gpt_oss", "mxfp4"),
        exhaustive("mixtral", "awq"),
        exhaustive("qwen3_moe", "nvfp4"),
        exhaustive("deepseek_v3", "fp8"),
        exhaustive("qwen2", "compressed int8"),
    ],
)
def test_greedy_tokens(target, tmp_path, family, name):
    expected = formats.save_quantised(lm.build(family, **WIDE), tmp_path / "in", name)
    report = compile_checkpoint(str(tmp_path / "in"), tmp_path / "out", 16, target=target)
    if target.kind.name == "llvm":  # A GPU widens them for float32 activations.
        assert sum("dequantize" in each.fused for each in report.entries) >= 8
    tokens = lm.by_prompt(TextGenerator(tmp_path / "out").tokens([PROMPT], 8), 1)
    assert tokens == [lm.greedy(expected, PROMPT, 8)]
    sizes = [
        (tmp_path / x).stat().st_size for x in ("in/model.safetensors", "out/weights.safetensors")
    ]
    assert sizes[1] < 1.1 * sizes[0]


@pytest.mark.parametrize(("kind", "bits"), [("int4", 4), ("int8", 8), ("fp8", 4)])
def test_rounding_is_to_the_nearest_code(tmp_path, kind, bits):
    model = lm.build("gpt2", hidden_size=48)
    read = load_model(lm.save(model, tmp_path), None, kind)
    original = model.transformer.h[0].mlp.c_fc.weight.detach().T.double().numpy()
    error = np.abs(formats.values_in(read.transformer.h[0].mlp.c_fc) - original)
    assert (
        error.any()
        and (error <= 1.07 * np.abs(original).max(1, keepdims=True) / (2**bits - 2)).all()
    )
    assert torch.equal(read.lm_head.weight, model.lm_head.weight)


@pytest.mark.parametrize(("family", "kind"), [("qwen3_moe", "int4"), exhaustive("llama", "fp8")])
def test_the_command_rounds_and_offloads(target, tmp_path, capsys, family, kind):
    from relax_blas.generation.steps import Batch

    model = lm.build(family, torch.float16, **WIDE, initializer_range=0.1, num_experts_per_tok=8)
    source, out = lm.save(model, tmp_path / "in"), tmp_path / "out"
    where = "llvm" if target.kind.name == "llvm" else str(target.attrs["arch"])
    arguments = ["compile", source, "-o", out, "--quantize", kind, "--max-length", 16]
    assert not main([*map(str, arguments), "--target", where])
    assert "declined" not in capsys.readouterr().out

    rounded = dict(load_model(source, None, kind).named_modules())
    exact = model.double()
    for path, weight in exact.named_parameters():
        owner, _, name = path.rpartition(".")
        if hasattr(rounded[owner], f"{name}_codes"):
            weight.data = torch.from_numpy(formats.values_in(rounded[owner], name))
    exact.set_experts_implementation("eager")
    batch = Batch(TextGenerator(out)._model, 1)
    batch.prefill([PROMPT[:-1]])
    logits = [batch.logits]
    batch.set_tokens(PROMPT[-1:])
    batch.decode()
    with torch.no_grad():
        wanted = exact(torch.tensor([PROMPT])).logits[0, -2:].numpy()
        own = exact.half()(torch.tensor([PROMPT])).logits[0, -2:].double().numpy()
    error = np.abs(np.concatenate([*logits, batch.logits]) - wanted).max()
    assert error <= 2 * np.abs(own - wanted).max()


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gptq", {"bits": 3}, "gptq weights with bits=3"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format=marlin"),
        ("awq", {"version": "GEMV"}, "awq weights with version=gemv"),
        ("compressed int4", {"format": "marlin-24"}, "format=marlin-24"),
        ("compressed int4", {"transform_config": {"R1": {}}}, "transform_config"),
        ("fp8", {"weight_block_size": [8, 8]}, "do not fit a weight of 64 x 64"),
        ("fp8", {"quant_method": "bitsandbytes"}, "quantised by bitsandbytes"),
    ],
)
def test_an_unknown_variant_is_refused_by_name(tmp_path, name, changes, words):
    formats.save_quantised(lm.build("llama", **WIDE), tmp_path, name)
    settings = json.loads((tmp_path / "config.json").read_bytes())
    settings["quantization_config"] |= changes
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(ModelError, match=words):
        load_model(tmp_path, None)


def test_a_missing_tensor_is_named_and_nothing_is_rounded_twice(tmp_path):
    formats.save_quantised(lm.build("llama", **WIDE), tmp_path, "awq")
    with pytest.raises(ValueError, match="already quantised"):
        load_model(tmp_path, None, "int4")
    tensors = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    del tensors["model.layers.0.mlp.up_proj.qzeros"]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match="up_proj lacks its qzeros"):
        load_model(tmp_path, None)
