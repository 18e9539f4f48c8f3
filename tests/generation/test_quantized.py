"""Quantized checkpoints, against the model whose weights are their dequantized values."""

import copy
import json

import numpy as np
import pytest
import torch

from relax_blas import TextGenerator
from relax_blas.cli import main
from relax_blas.frontends.errors import ModelError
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
    expected = formats.save_quantized(lm.build("llama", **WIDE), tmp_path, name)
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
        exhaustive("llama", "fp8 from GPTQModel"),
        exhaustive("llama", "modelopt fp8"),
        exhaustive("llama", "modelopt nvfp4"),
        exhaustive("gpt_neox", "gptq"),
    ],
)
def test_greedy_tokens(target, tmp_path, family, name):
    expected = formats.save_quantized(lm.build(family, **WIDE), tmp_path / "in", name)
    report = compile_checkpoint(str(tmp_path / "in"), tmp_path / "out", 16, target=target)
    if target.kind.name == "llvm":  # A GPU widens them for float32 activations.
        assert sum("dequantize" in each.fused for each in report.entries) >= 4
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
    lm.assert_as_accurate(TextGenerator(out), copy.deepcopy(exact).half(), exact, [PROMPT], 3)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gptq", {"bits": 3}, "gptq weights with bits=3"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format=marlin"),
        ("awq", {"version": "GEMV"}, "awq weights with version=gemv"),
        ("compressed int4", {"format": "marlin-24"}, "format=marlin-24"),
        ("compressed int4", {"transform_config": {"R1": {}}}, "transform_config"),
        ("fp8", {"weight_block_size": [8, 8]}, "do not fit a weight of 64 x 64"),
        ("fp8", {"quant_method": "bitsandbytes"}, "quantized by bitsandbytes"),
        ("fp8", {"quant_method": None}, "no quant_method"),
        ("fp8", {"weight_scale_semantics": "log"}, "weight_scale_semantics=log"),
        ("fp8", {"dynamic": {"q": {"weight_scale_semantics": "inverse"}}}, "semantics=inverse"),
        ("fp8", {"expert_dtype": "fp4"}, "expert_dtype=fp4"),
        ("fp8 from GPTQModel", {"rotation": "hadamard"}, "rotation=hadamard"),
        ("gptq", {"is_marlin_format": True}, "is_marlin_format=True"),
        ("gptq", {"checkpoint_format": "gptq", "format": "gptq_v2"}, "format=gptq_v2"),
        ("gptq", {"dynamic": {"+:q_proj": {"bits": 2}}}, "bits=2"),
        ("awq", {"backend": "llm-awq"}, "backend=llm-awq"),
        ("awq", {"rotation": "random"}, "rotation=random"),
        ("compressed int4", {"moe_sparsity_config": {"method": "prune"}}, "moe_sparsity_config"),
        ("modelopt nvfp4", {"quant_algo": "W4A16_AWQ"}, "quant_algo=w4a16_awq"),
    ],
)
def test_an_unknown_variant_is_refused_by_name(tmp_path, name, changes, words):
    formats.save_quantized(lm.build("llama", **WIDE), tmp_path, name)
    settings = json.loads((tmp_path / "config.json").read_bytes())
    settings["quantization_config"] |= changes
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(ModelError, match=words):
        load_model(tmp_path, None)


def test_nothing_is_rounded_twice(tmp_path):
    formats.save_quantized(lm.build("llama", **WIDE), tmp_path, "awq")
    with pytest.raises(ValueError, match="already quantized"):
        load_model(tmp_path, None, "int4")


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("awq", "qzeros"),
        ("gptq in another order", "g_idx"),
        ("compressed int4", "weight_zero_point"),
        ("nvfp4", "weight_global_scale"),
    ],
)
def test_a_missing_tensor_is_named(tmp_path, name, part):
    formats.save_quantized(lm.build("llama", **WIDE), tmp_path, name)
    with formats.changed_tensors(tmp_path) as tensors:
        del tensors[f"model.layers.0.mlp.up_proj.{part}"]
    with pytest.raises(ModelError, match=f"up_proj lacks its {part}"):
        load_model(tmp_path, None)


def without_settings(folder):
    settings = json.loads((folder / "config.json").read_bytes())
    del settings["quantization_config"]
    (folder / "config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize("name", ["fp8", "compressed channels", "gptq"])
def test_codes_without_settings_are_refused(tmp_path, name):
    formats.save_quantized(lm.build("llama", **WIDE), tmp_path, name)
    without_settings(tmp_path)
    with pytest.raises(
        ModelError, match=r"down_proj.q?weight holds codes .* no quantization_config"
    ):
        load_model(tmp_path, None)


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("modelopt fp8", "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": formats.GROUP}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": formats.GROUP}),
    ],
)
def test_settings_in_a_file_of_their_own(tmp_path, name, file, settings):
    expected = formats.save_quantized(lm.build("llama", **WIDE), tmp_path, name)
    without_settings(tmp_path)
    (tmp_path / file).write_text(json.dumps(settings))
    formats.assert_same_weights(load_model(tmp_path, None), expected)


@pytest.mark.parametrize(
    ("family", "activation"),
    [("bloom", "gelu_impl"), exhaustive("gpt_neox", "act")],
)
def test_awq_divides_an_activation_by_its_scales(target, tmp_path, family, activation):
    expected = formats.save_quantized(lm.build(family, **WIDE), tmp_path / "in", "awq")
    unscaled = lm.greedy(expected, PROMPT, 8)
    path, mlp = next(x for x in expected.named_modules() if x[0].endswith(".mlp"))
    # So small that the layer decides the tokens, which shows whether they were applied.
    scales = (
        torch.rand(mlp.dense_4h_to_h.in_features, generator=torch.Generator().manual_seed(0)) + 0.1
    ) / 64
    mlp.dense_4h_to_h.weight.data /= scales
    with formats.changed_tensors(tmp_path / "in") as tensors:
        tensors[f"{path}.{activation}.scales"] = scales
    compile_checkpoint(str(tmp_path / "in"), tmp_path / "out", 16, target=target)
    (tokens,) = lm.by_prompt(TextGenerator(tmp_path / "out").tokens([PROMPT], 8), 1)
    assert tokens == lm.greedy(expected, PROMPT, 8) != unscaled


def test_experts_whose_codes_are_stacked(tmp_path):
    expected = formats.save_quantized(lm.build("qwen3_moe", **WIDE), tmp_path, "fp8")
    path = "model.layers.0.mlp.experts"
    with formats.changed_tensors(tmp_path) as tensors:
        for part, suffix in ("weight", ""), ("weight_scale_inv", "_scale_inv"):
            gate, up, down = (
                torch.stack([tensors.pop(f"{path}.{i}.{name}_proj.{part}") for i in range(8)])
                for name in ("gate", "up", "down")
            )
            tensors[f"{path}.gate_up_proj{suffix}"] = torch.cat([gate, up], 1)
            tensors[f"{path}.down_proj{suffix}"] = down
    formats.assert_same_weights(load_model(tmp_path, None), expected)


def test_a_missing_expert_is_refused(tmp_path):
    formats.save_quantized(lm.build("mixtral", **WIDE), tmp_path, "fp8")
    with formats.changed_tensors(tmp_path) as tensors:
        for key in [key for key in tensors if ".experts.2.w3." in key]:
            del tensors[key]
    with pytest.raises(ModelError, match=r"gate_up_proj: .* all layers of 4 experts"):
        load_model(tmp_path, None)


def test_what_transformers_keeps_in_float32_stays_so(tmp_path):
    formats.save_quantized(lm.build("deepseek_v3", **WIDE), tmp_path / "codes", "fp8")
    plain = lm.save(lm.build("deepseek_v3", **WIDE), tmp_path / "plain")
    read, wanted = (load_model(x, "float16").state_dict() for x in (tmp_path / "codes", plain))
    dtypes = {name: x.dtype for name, x in wanted.items() if name in read}
    assert {name: read[name].dtype for name in dtypes} == dtypes
    assert set(dtypes.values()) == {torch.float16, torch.float32}
