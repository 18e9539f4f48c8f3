"""Language models whose activations are quantized too."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
import tvm
from torch import nn

import relax_blas
from relax_blas.backends import BACKENDS
from relax_blas.frontends.errors import ModelError
from relax_blas.generation.checkpoints import load_model
from relax_blas.generation.compiling import compile_checkpoint
from relax_blas.generation.quantized.activations import quantize_activations
from relax_blas.host.devices import best_target
from support import checkpoint_formats as formats
from support import language_models as lm
from support.models import compile_module
from support.platforms import cuda_target, skip_on_a_gpu_without_fp8

WIDE = {"hidden_size": 256, "intermediate_size": 256}
IDS = torch.tensor([[5, 9, 200, 17, 33, 8]])
needs_nvcc = pytest.mark.skipif(bool(BACKENDS["cutlass"].missing_tool()), reason="needs nvcc")


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


def loaded(folder, family, name, dtype="bfloat16"):
    model = lm.build(family, **WIDE, **({"moe_intermediate_size": 256} if "moe" in family else {}))
    if name in formats.FORMATS:
        formats.save_quantized(model, folder, name)
    model = load_model(
        folder if name in formats.FORMATS else lm.save(model, folder),
        dtype,
        None if name in formats.FORMATS else name,
    )
    model.config._experts_implementation = "batched_mm"
    return model


def quantized_layers(model):
    return [module for module in model.modules() if "input_scale" in module._buffers]


def rounded(x, activations):
    """To the values of its codes, by the definition of each kind of scale."""
    limit = 127 if activations.dtype == torch.int8 else 448
    blocks = x.float().unflatten(-1, (-1, activations.group or x.shape[-1]))
    scale = activations.scale or blocks.abs().amax(-1, keepdim=True) / limit
    levels = (blocks / scale).round().clamp(-128, 127) if limit == 127 else blocks / scale
    codes = levels.clamp(-448, 448).to(activations.dtype)
    return (codes.double() * scale).flatten(-2).numpy()


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "fp8-dynamic"),
        ("gpt2", "int8-dynamic"),
        exhaustive("llama", "compressed w8a8 static int8"),
        exhaustive("llama", "compressed w8a8 int8"),
        exhaustive("llama", "compressed w8a8 fp8"),
        exhaustive("llama", "fp8 with dynamic blocks"),
        ("llama", "fp8 with static scales"),
    ],
)
def test_a_layer_multiplies_its_codes(target, tmp_path, family, name):
    if "fp8" in name:
        skip_on_a_gpu_without_fp8(target)
    model = loaded(tmp_path, family, name)
    quantize_activations(model, cuda_target())
    layer = quantized_layers(model)[0]
    x = torch.randn(20, WIDE["hidden_size"], generator=torch.Generator().manual_seed(0)).bfloat16()
    x[1, 7] = 1e4
    mod = relax_blas.from_torch(nn.Sequential(layer), (x,))
    (entry,) = relax_blas.explain(mod, target).entries
    assert entry.backend and entry.dtypes.startswith(("i8 ->", "e4m3fn ->"))
    a, b = rounded(x, layer.weight_activations), formats.values_in(layer)
    exact = a @ b.T + (0 if layer.bias is None else layer.bias.detach().double().numpy())
    ours = compile_module(mod, target)(x)[0].double().cpu().numpy()
    assert (np.abs(ours - exact) <= np.abs(exact) * 2**-8 + np.abs(a) @ np.abs(b).T * 2**-10).all()


@needs_nvcc
@pytest.mark.parametrize(
    ("family", "name", "gemms"),
    [
        ("llama", "fp8-dynamic", 4),
        exhaustive("llama", "int8-dynamic", 4),
        exhaustive("llama", "fp8 with static scales", 4),
        exhaustive("llama", "compressed w8a8 static int8", 4),
        exhaustive("qwen3_moe", "fp8 with dynamic blocks", 4),
        exhaustive("qwen3_moe", "fp8-dynamic", 4),
    ],
)
def test_gemms_merge_on_hopper(tmp_path, family, name, gemms):
    model = loaded(tmp_path, family, name)
    quantize_activations(model, cuda_target())
    report = relax_blas.explain(relax_blas.from_torch(Logits(model), (IDS,)), cuda_target())
    narrow = {x.variable for x in report.entries if x.dtypes.startswith(("i8 ->", "e4m3fn ->"))}
    assert all(each.backend for each in report.operations), report
    assert sum(each.variables[0] in narrow for each in report.operations) == gemms, report
    assert not any("dequantize" in each.fused for each in report.entries)
    norms = [each.fused for each in report.operations if each.kind == "rows"]
    assert any({"rms_norm", "quantize"} <= set(each) for each in norms)
    (attention,) = (each for each in report.operations if each.kind == "attention")
    assert ("quantize" in attention.fused) == ("static" in name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8 with static scales", "compressed w8a8 static int8"])
def test_attention_writes_the_codes_that_a_launch_of_their_own_would(tmp_path, name):
    if "fp8" in name:
        skip_on_a_gpu_without_fp8(best_target())
    formats.save_quantized(lm.build("llama", **WIDE), tmp_path / "in", name)

    def replies(is_fused):
        folder = tmp_path / str(is_fused)
        report = compile_checkpoint(str(tmp_path / "in"), folder, 64, "bfloat16", best_target())
        attentions = [each for each in report.operations if each.kind == "paged_attention"]
        assert {"quantize" in each.fused for each in attentions} == {is_fused}
        (reply,) = relax_blas.TextGenerator(folder).generate([[*range(5, 45)]], 6, logprobs=5)
        return reply.top_logprobs

    fused = replies(True)
    with mock.patch("relax_blas.matching.attention.paged.quantization_of", return_value=None):
        assert fused == replies(False)


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("modelopt fp8", {"sm_89", "sm_90a"}),
        ("compressed w8a8 fp8", {"sm_89", "sm_90a"}),
        ("compressed w8a8 int8", {"llvm", "sm_80", "sm_89", "sm_90a"}),
        ("compressed channels", set()),
        ("fp8", set()),
    ],
)
def test_a_checkpoint_runs_as_published_where_the_hardware_can(tmp_path, name, kinds):
    model = loaded(tmp_path, "llama", name)
    for kind in "llvm", "sm_80", "sm_89", "sm_90a":
        own = copy.deepcopy(model)
        quantize_activations(own, tvm.target.Target(kind) if kind == "llvm" else cuda_target(kind))
        assert len(quantized_layers(own)) == 7 * (kind in kinds), kind


def test_fp8_that_is_asked_for_needs_the_hardware(tmp_path):
    with pytest.raises(ModelError, match=r"sm_80 cannot multiply in .*float8_e4m3fn"):
        quantize_activations(loaded(tmp_path, "llama", "fp8-dynamic"), cuda_target("sm_80"))
