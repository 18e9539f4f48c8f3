"""Tiny models with random weights, and the comparison with torch, for the frontends' tests."""

import copy
import inspect
from unittest import mock

import numpy as np
import torch
import transformers
import tvm
from onnx import helper, numpy_helper
from torch import nn
from transformers.models.llama import modeling_llama
from tvm import relax

from relax_blas.frontends.torch.aten import to_numpy

VOCABULARY = 97
WIDTH = 32
LAYERS = 2


class FirstOutput(nn.Module):
    """A `transformers` model as a function from tensors to its first output."""

    def __init__(self, model, **options):
        super().__init__()
        self.model = model
        self.options = options

    def forward(self, x, attention_mask=None):
        mask = {} if attention_mask is None else {"attention_mask": attention_mask}
        return self.model(x, **mask, **self.options)[0]


def _common(**more):
    return {
        "hidden_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        # The default of 0.02 makes attention uniform, which would hide a wrong mask or scale.
        "initializer_range": 0.2,
        **more,
    }


def bert():
    config = transformers.BertConfig(**_common(vocab_size=VOCABULARY, intermediate_size=64))
    return FirstOutput(transformers.BertModel(config, add_pooling_layer=False))


def gpt2():
    config = transformers.GPT2Config(
        **_common(vocab_size=VOCABULARY, n_inner=64, bos_token_id=0, eos_token_id=0)
    )
    return FirstOutput(transformers.GPT2LMHeadModel(config), use_cache=False)


def llama():
    config = transformers.LlamaConfig(
        **_common(vocab_size=VOCABULARY, intermediate_size=64, num_key_value_heads=2)
    )
    return FirstOutput(transformers.LlamaForCausalLM(config), use_cache=False)


def vit():
    config = transformers.ViTConfig(**_common(intermediate_size=64, image_size=16, patch_size=4))
    return FirstOutput(transformers.ViTModel(config, add_pooling_layer=False))


MODELS = {"bert": bert, "gpt2": gpt2, "llama": llama, "vit": vit}
# Older releases of transformers compute the rotary angles with a matmul.
_ROTARY = " @ " in inspect.getsource(modeling_llama.LlamaRotaryEmbedding)
# Each layer has two in attention. Then come the heads, Llama's rotary angles and ViT's patches.
MATMULS = {
    "bert": 8 * LAYERS,
    "gpt2": 6 * LAYERS + 1,
    "llama": 9 * LAYERS + 1 + _ROTARY,
    "vit": 8 * LAYERS + 1,
}


def build(name, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    model = MODELS[name]().eval()
    # Biases start as zeros and norms as ones, which would hide their being dropped.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.to(device, dtype)


def inputs(name, batch, length, dtype=torch.float32, device="cpu"):
    """Pixels, or token ids and a mask that pads the last sequence."""
    if name == "vit":
        return (torch.randn(batch, 3, 16, 16).to(device, dtype),)
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, length // 2 + 1 :] = 0
    return torch.randint(VOCABULARY, (batch, length)).to(device), mask.to(device)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def device_of(target):
    return "cuda" if target.kind.name == "cuda" else "cpu"


def load(mod, target, pipeline="blas"):
    executable = tvm.compile(mod, target, relax_pipeline=pipeline)
    return relax.VirtualMachine(executable, tvm.device_from_target(target))


def compile_module(mod, target):
    """Build a module, as a function from torch tensors to a list of tensors on the CPU."""
    device = tvm.device_from_target(target)
    main = load(mod, target)["main"]

    def call(*args):
        results = main(*(tvm.runtime.tensor(to_numpy(x), device) for x in args))
        results = [results] if isinstance(results, tvm.runtime.Tensor) else results
        return [torch.from_dlpack(result.copyto(tvm.cpu())) for result in results]

    return call


def allocated_by(function):
    """The sizes in bytes of what torch allocates during a call."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        function()
    return [max(e.self_cpu_memory_usage, e.self_device_memory_usage) for e in profile.events()]


def assert_offloaded(report, matmuls):
    assert [entry.reason for entry in report.entries if entry.backend is None] == []
    assert len(report.entries) == matmuls


def assert_model_offloaded(report, name):
    """The CPU convolves ViT's patches directly, where a GPU makes a matmul of them."""
    direct = [each.backend for each in report.operations if each.kind == "conv"]
    assert direct in ([], ["cblas"])
    assert_offloaded(report, MATMULS[name] - len(direct))


def fused_attentions(report):
    return sum(each.kind == "attention" and bool(each.backend) for each in report.operations)


def assert_as_accurate_as_torch(actual, model, args):
    """Hold every element to the float64 result, within a few times torch's own worst error."""
    # On CUDA, torch's fused encoder layer has the tanh GELU, even in float64.
    unfused = mock.patch("torch.backends.mha.get_fastpath_enabled", return_value=False)
    with torch.no_grad(), unfused:
        own = model(*args).cpu()
        exact_args = [x.double() if x.is_floating_point() else x for x in args]
        exact = copy.deepcopy(model).double()(*exact_args).cpu()
    assert actual.dtype == own.dtype
    # A GPU's fast exp and tanh are a few bits short of float32.
    floor = 1e-4 if own.dtype == torch.float32 else 0
    allowed = max(3 * (own - exact).abs().max().item(), floor)
    torch.testing.assert_close(actual.cpu().double(), exact, rtol=0, atol=allowed)


def onnx_model(nodes, inputs, weights=None, dtype="float32", opset=20):
    """A model from `inputs`, a dict of shapes, to the tensor that `nodes` name y."""
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, element, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info("y", element, None)],
        [numpy_helper.from_array(value, name) for name, value in (weights or {}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def onnx_layer():
    """A linear layer with a ReLU and an axis named batch, and the same as a numpy function."""
    generator = np.random.default_rng(0)
    w, b = (generator.standard_normal(shape, "float32") for shape in [(48, 32), 48])
    nodes = [
        helper.make_node("Gemm", ["x", "w", "b"], ["h"], transB=1),
        helper.make_node("Relu", ["h"], ["y"]),
    ]
    model = onnx_model(nodes, {"x": ["batch", 32]}, {"w": w, "b": b})
    return model, lambda x: np.maximum(np.asarray(x, "float64") @ w.T + b, 0)
