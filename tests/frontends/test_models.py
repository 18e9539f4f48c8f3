"""Whole `transformers` models through `from_torch`."""

import functools
import shlex

import pytest
import torch
import transformers
import tvm
from torch.export import Dim
from tvm.support import nvcc

import relax_blas
from relax_blas.host import libraries
from relax_blas.transform.canonical import canonicalize
from support import models
from support.functions import operators
from support.models import assert_as_accurate_as_torch, assert_offloaded, compile_module, device_of
from support.platforms import modules_of_kind


def dynamic_axes(name):
    batch, length = Dim("batch"), Dim("length", max=64)
    return ({0: batch},) if name == "vit" else ({0: batch, 1: length},) * 2


@functools.cache
def imported(name, dtype, dynamic, device):
    model = models.build(name, dtype, device)
    example = models.inputs(name, 2, 8, dtype, device)
    return model, relax_blas.from_torch(model, example, dynamic_axes(name) if dynamic else None)


# Torch takes five times as long to export dynamic shapes, so by default one dtype has them.
DYNAMIC = {"bert": "float16", "gpt2": "float32", "llama": "bfloat16", "vit": "float32"}
BUILDS = [
    pytest.param(
        name,
        getattr(torch, dtype),
        dynamic,
        id=f"{name}-{dtype}-{'dynamic' if dynamic else 'static'}",
        marks=pytest.mark.exhaustive if dynamic and dtype != DYNAMIC[name] else (),
    )
    for name in models.MODELS
    for dtype in ("float32", "float16", "bfloat16")
    for dynamic in (False, True)
    if dynamic or dtype != DYNAMIC[name]
]


@pytest.mark.parametrize(("name", "dtype", "dynamic"), BUILDS)
def test_every_matmul_is_offloaded_and_the_model_matches_torch(target, name, dtype, dynamic):
    device = device_of(target)
    model, mod = imported(name, dtype, dynamic, device)
    models.assert_model_offloaded(relax_blas.explain(mod, target), name)
    main = compile_module(mod, target)
    for batch, length in [(3, 13), (1, 4)] if dynamic else [(2, 8)]:
        args = models.inputs(name, batch, length, dtype, device)
        assert_as_accurate_as_torch(*main(*args), model, args)


@pytest.mark.parametrize("name", [pytest.param("bert", marks=pytest.mark.exhaustive), "llama"])
def test_the_import_is_ordinary_relax_and_right_without_our_passes(name):
    model, mod = imported(name, torch.float32, False, "cpu")
    names = operators(canonicalize(mod, tvm.target.Target("llvm")))
    assert names.count("attention") == models.LAYERS
    assert sum(name.endswith("_norm") for name in names) == 2 * models.LAYERS + 1
    args = models.inputs(name, 2, 8)
    main = tvm.relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())["main"]
    result = main(*(tvm.runtime.tensor(x.numpy()) for x in args))
    assert_as_accurate_as_torch(torch.from_dlpack(result), model, args)


def test_a_decoder_without_a_mask(target):
    model = models.build("llama", torch.bfloat16, device_of(target))
    ids, _ = models.inputs("llama", 2, 16, device=device_of(target))
    main = compile_module(relax_blas.from_torch(model, (ids,)), target)
    assert_as_accurate_as_torch(*main(ids), model, (ids,))


@pytest.mark.parametrize(("name", "dtype"), [("bert", torch.float16), ("llama", torch.bfloat16)])
def test_what_stays_with_tvm_compiles_for_cuda(monkeypatch, name, dtype):
    """Without a GPU, `tvm.compile` stops at CUDA source, so hand that to NVRTC."""
    headers = libraries.installed("nvidia/cu13/include/cccl")
    if headers is None:
        pytest.skip("needs NVIDIA's header wheels, from the cuda extra")
    monkeypatch.setenv("CUDA_PATH", str(headers.parent.parent))
    monkeypatch.setenv("TVM_CUDA_NVRTC_EXTRA_OPTS", shlex.quote(f"-I{headers}"))
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_90a", "libs": ["cublas"]})
    _, mod = imported(name, dtype, True, "cpu")
    models.assert_model_offloaded(relax_blas.explain(mod, target), name)
    (kernels,) = modules_of_kind("cuda", tvm.compile(mod, target).mod)
    assert nvcc.compile_cuda(kernels.inspect_source("cuda"), "cubin", "sm_90a").startswith(
        b"\x7fELF"
    )


@pytest.mark.pretrained
def test_distilgpt2_gives_torchs_next_tokens(target):
    name = "distilbert/distilgpt2"
    pretrained = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    model = models.FirstOutput(pretrained, use_cache=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("The fastest way to multiply two matrices is", return_tensors="pt").input_ids
    mod = relax_blas.from_torch(model, (prompt,), ({1: Dim("length", max=1024)},))
    assert_offloaded(relax_blas.explain(mod, target), 6 * pretrained.config.n_layer + 1)
    main = compile_module(mod, target)

    ids = prompt
    for _ in range(12):
        (logits,) = main(ids)
        ids = torch.cat([ids, logits[:, -1:].argmax(-1)], 1)
    assert torch.equal(ids, pretrained.generate(prompt, max_new_tokens=12, do_sample=False))
