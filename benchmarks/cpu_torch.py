"""Whole models on the CPU, called from Python, with the same threads for every contender."""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import onnxruntime
import torch
import transformers
from torch import nn

from contestant import errors
from decode import Decoder
from forward import FirstOutput
from timing import wall_microseconds
from vision import convnext, mobilenet, resnet

_SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def minilm():
    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    model = transformers.BertModel(config, add_pooling_layer=False)
    return FirstOutput(model), (
        torch.randint(30000, (1, 128)),
        torch.ones(1, 128, dtype=torch.long),
    )


def smollm2():
    return Decoder(transformers.LlamaConfig(**_SMOLLM2), 1, 128, 512), (torch.tensor([[1]]),)


def linear():
    return nn.Linear(2048, 2048), (torch.randn(1, 2048),)


MODELS = {
    "MiniLM-L6, 1 x 128": (minilm, torch.float32),
    "ResNet-18, 1 x 224": (partial(resnet, 18, 1, 224), torch.float32),
    "MobileNetV2, 1 x 224": (partial(mobilenet, 1, 224), torch.float32),
    "ConvNeXt-T, 1 x 224": (partial(convnext, 18, 1, 224), torch.float32),
    "SmolLM2-135M, a step": (smollm2, torch.float32),
    "SmolLM2-135M in bf16, a step": (smollm2, torch.bfloat16),
    "Linear 2048, one row": (linear, torch.float32),
    "Linear 2048 in bf16, one row": (linear, torch.bfloat16),
}


def _in_onnxruntime(model: nn.Module, inputs: tuple, threads: int) -> Callable[[], object]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(model, inputs, path := os.path.join(folder, "model.onnx"), verbose=False)
        session = onnxruntime.InferenceSession(path, options)
    feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
    return partial(session.run, None, feed)


def _from_the_start(function: Callable, model: nn.Module, inputs: tuple) -> torch.Tensor:
    getattr(model, "rewind", lambda: None)()
    return function(*inputs)


@torch.no_grad()
def rows() -> Iterator[dict]:
    warnings.filterwarnings("error", "relax_blas leaves")
    for name, (make, dtype) in MODELS.items():
        torch.manual_seed(0)
        model, inputs = make()
        model = model.eval().to(dtype)
        inputs = tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)
        fast = torch.compile(model, backend="relax_blas", fullgraph=True, dynamic=False)
        calls = {
            "eager": partial(_from_the_start, model, model, inputs),
            "untuned": partial(_from_the_start, fast, model, inputs),
        }
        for threads in sorted({1, len(os.sched_getaffinity(0))}):
            torch.set_num_threads(threads)
            typical, _ = errors(calls["untuned"](), [calls["eager"]().float()])
            if not typical < (1e-4 if dtype == torch.float32 else 0.05):
                raise AssertionError(f"{name} differs from torch by {typical}")
            if dtype == torch.float32 and not isinstance(model, Decoder):
                calls["onnxruntime"] = _in_onnxruntime(model, inputs, threads)
            # The pause lets the others' threads stop spinning.
            times = wall_microseconds(calls, 5, pause=0.25)
            rounded = {contender: round(time, 1) for contender, time in times.items()}
            yield {"workload": name, "size": threads, "microseconds": rounded}
