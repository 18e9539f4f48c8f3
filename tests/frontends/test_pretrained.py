"""Published weights, on the CPU, against torch and onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model
from torch.export import Dim

import relax_blas
from support.models import (
    FirstOutput,
    assert_as_accurate_as_torch,
    compile_module,
    fused_attentions,
)
from support.onnx_nodes import build

pytestmark = pytest.mark.pretrained

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A padded one.", "The fastest way to multiply two matrices is to ask a library."]


def assert_whole(mod, attentions):
    report = relax_blas.explain(mod, "llvm")
    assert [entry.reason for entry in report.entries if entry.backend is None] == []
    assert fused_attentions(report) == attentions


def tokens(name):
    return transformers.AutoTokenizer.from_pretrained(name)(
        SENTENCES, padding=True, return_tensors="pt"
    )


@pytest.mark.parametrize("optimized", [False, True])
def test_minilm_as_an_onnx_file(optimized):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session, given = onnxruntime.InferenceSession(path), tokens(MINILM)
    feeds = {each.name: given[each.name].numpy() for each in session.get_inputs()}
    if optimized:
        model = optimize_model(path, "bert", num_heads=12, hidden_size=384, opt_level=0).model
        assert {"Attention", "SkipLayerNormalization"} <= {n.op_type for n in model.graph.node}
    else:
        model = onnx.load(path)
    assert_whole(relax_blas.from_onnx(model), 6)
    (result,) = build(model, "llvm")(*feeds.values())
    np.testing.assert_allclose(result, *session.run(None, feeds), rtol=0, atol=1e-4)


def test_minilm():
    model, given = (
        FirstOutput(transformers.AutoModel.from_pretrained(MINILM).eval()),
        tokens(MINILM),
    )
    args = given.input_ids, given.attention_mask
    mod = relax_blas.from_torch(model, args, ({0: Dim("batch"), 1: Dim("length", max=512)},) * 2)
    assert_whole(mod, 6)
    assert_as_accurate_as_torch(*compile_module(mod, "llvm")(*args), model, args)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_smollm2(dtype):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    pretrained = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    model, given = FirstOutput(pretrained, use_cache=False), tokens(name)
    args = given.input_ids, given.attention_mask
    mod = relax_blas.from_torch(model, args)
    assert_whole(mod, 30)
    assert_as_accurate_as_torch(*compile_module(mod, "llvm")(*args), model, args)


def test_whisper_tiny():
    name = "openai/whisper-tiny"
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()

    class Transcriber(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.whisper = whisper

        def forward(self, features, ids):
            return self.whisper(features, decoder_input_ids=ids, use_cache=False).logits

    seconds = np.arange(48000) / 16000
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    chirp = extractor(np.sin(900 * seconds**2), sampling_rate=16000, return_tensors="pt")
    # The start of a transcript, in English, without timestamps.
    model, args = (
        Transcriber(),
        (chirp.input_features, torch.tensor([[50258, 50259, 50359, 50363]])),
    )
    mod = relax_blas.from_torch(model, args)
    assert_whole(mod, 4 + 2 * 4)
    assert_as_accurate_as_torch(*compile_module(mod, "llvm")(*args), model, args)
