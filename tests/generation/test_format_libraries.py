"""Checkpoints as their formats' own libraries write or read them.

The `test` extra has compressed-tensors. The exhaustive tests need libraries that it lacks.
"""

import numpy as np
import pytest
import safetensors.torch
import torch

from relax_blas.generation.checkpoints import load_model
from support import checkpoint_formats as formats
from support import language_models as lm

LAYER, N, K = "model.layers.0.mlp.up_proj", 256, 128


def built():
    return lm.build("llama", hidden_size=K, intermediate_size=N)


def assert_read(folder, expected, rtol):
    actual = formats.values_in(load_model(folder, None).get_submodule(LAYER))
    np.testing.assert_allclose(actual, expected.double().numpy(), rtol=rtol)


def stored(folder, name):
    formats.save_quantized(built(), folder, name)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    return {key.rpartition(".")[2]: x for key, x in tensors.items() if key.startswith(LAYER)}


@pytest.mark.parametrize(
    "scheme", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_BLOCK", "NVFP4A16", "MXFP4A16"]
)
def test_compressed_tensors(tmp_path, scheme):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization

    model = built()
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, x in model.named_parameters():
        if name.endswith("global_scale"):
            x.data.fill_(24)
        elif name.endswith("scale"):
            x.data.copy_(2.0 ** torch.randint(-4, -1, x.shape))
        elif name.endswith("zero_point"):
            x.data.copy_(torch.randint(-8, 8, x.shape) * scheme.endswith("ASYM"))
    layer = model.get_submodule(LAYER)
    expected = quantization.fake_quantize(
        layer.weight.data,
        layer.weight_scale.data,
        getattr(layer, "weight_zero_point", None),
        layer.quantization_scheme.weights,
        global_scale=getattr(layer, "weight_global_scale", None),
    )
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert_read(tmp_path, expected.detach(), 1e-6)


@pytest.mark.exhaustive
def test_autoawq(tmp_path):
    library, layer = pytest.importorskip("awq.utils.packing_utils"), stored(tmp_path, "awq")
    given = layer["qweight"], layer["qzeros"], layer["scales"].double()
    assert_read(tmp_path, library.dequantize_gemm(*given, 4, formats.GROUP).T, 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "bits"), [("gptq from GPTQModel", 4), ("gptq 2 in bytes", 8)])
def test_gptqmodel(tmp_path, name, bits):
    library = pytest.importorskip("gptqmodel.nn_modules.qlinear.torch")
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    settings = {"bits": bits, "group_size": formats.GROUP, "sym": False, "desc_act": False}
    layer = library.TorchLinear(**settings, in_features=K, out_features=N, register_buffers=True)
    layer.load_state_dict(stored(tmp_path, name), strict=False)
    if "2" not in name:
        convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
    layer.post_init()
    assert_read(tmp_path, layer.dequantize_weight().T, 2**-10)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("method", "block"), [("tensor", None), ("row", None), ("block", [128, 64])]
)
def test_gptqmodels_fp8(tmp_path, method, block):
    library, model = pytest.importorskip("gptqmodel.nn_modules.qlinear.fp8"), built()
    from gptqmodel.quantization.config import FP8Config

    settings = {"weight_scale_method": method, "weight_block_size": block}
    layer = library.TorchFP8Linear(8, -1, True, False, K, N, **settings)
    layer.pack(model.get_submodule(LAYER), None, None)
    model.set_submodule(LAYER, layer)
    lm.save(model, tmp_path)
    settings = FP8Config(**settings).to_dict()
    formats.change_json(tmp_path / "config.json", quantization_config=settings)
    assert_read(tmp_path, layer.dequantize_weight(dtype=torch.float32).T, 1e-6)


@pytest.mark.exhaustive
@torch.no_grad()
def test_modelopts_fp8(tmp_path):
    library, model = pytest.importorskip("modelopt.torch.quantization"), built()
    from modelopt.torch.export import export_hf_checkpoint

    ids = torch.randint(lm.VOCABULARY, (2, 9))
    library.quantize(model, library.FP8_DEFAULT_CFG, lambda model: model(ids))
    layer = model.get_submodule(LAYER)
    expected, scale = layer.weight_quantizer(layer.weight), layer.input_quantizer.amax / 448
    model.config.architectures = [type(model).__name__]
    export_hf_checkpoint(model, export_dir=tmp_path)
    assert_read(tmp_path, expected, 1e-6)
    activations = load_model(tmp_path, None).get_submodule(LAYER).weight_activations
    assert activations.scale == pytest.approx(float(scale))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear", "alpha_pattern": {"mlp.up_proj": 3}}),
        ("llama", {"rank_pattern": {"v_proj": 2}, "use_rslora": True}),
        ("llama", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("llama", {"target_modules": ["lm_head"]}),
        ("llama", {"modules_to_save": ["embed_tokens", "norm"]}),
        ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2", {"bias": "all"}),
        ("gemma", {"target_modules": ["embed_tokens"]}),
        ("gpt2", {"fan_in_fan_out": True}),
    ],
)
@torch.no_grad()
def test_peft(tmp_path, family, options):
    library, model = pytest.importorskip("peft"), lm.build(family)
    lm.save(model, tmp_path)
    model = library.get_peft_model(model, library.LoraConfig(r=4, lora_alpha=6, **options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.normal_(std=0.2)
    model.save_pretrained(tmp_path)
    ids = torch.randint(lm.VOCABULARY, (2, 9))
    actual, expected = (each(ids).logits for each in (load_model(tmp_path, None), model.eval()))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
