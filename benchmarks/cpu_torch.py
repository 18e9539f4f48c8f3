"""Whole models on the CPU through `torch.compile`, beside eager on the same threads."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
import transformers
from torch import nn

from contestant import errors
from cpu_contender import thread_counts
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


class _Embedder(nn.Module):
    """As sentence-transformers has it: the normalized mean of the tokens that are no padding."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        weights = mask[..., None].float()
        mean = (self.encoder(ids, mask) * weights).sum(1) / weights.sum(1).clamp(min=1e-9)
        return nn.functional.normalize(mean)


def sentences():
    def batch(count: int, longest: int) -> tuple:
        lengths = torch.randint(longest // 2, longest + 1, (count, 1))
        return torch.randint(30000, (count, longest)), (torch.arange(longest) < lengths).long()

    return _Embedder(minilm()[0]), *(batch(*x) for x in [(16, 9), (8, 23), (5, 50), (3, 120)])


def smollm2():
    return Decoder(transformers.LlamaConfig(**_SMOLLM2), 1, 128, 512), (torch.tensor([[1]]),)


def linear():
    return nn.Linear(2048, 2048), (torch.randn(1, 2048),)


MODELS = {
    "MiniLM-L6, 1 x 128": (minilm, torch.float32),
    "MiniLM-L6 with pooling, four batches of mixed lengths": (sentences, torch.float32),
    "ResNet-18, 1 x 224": (partial(resnet, 18, 1, 224), torch.float32),
    "MobileNetV2, 1 x 224": (partial(mobilenet, 1, 224), torch.float32),
    "ConvNeXt-T, 1 x 224": (partial(convnext, 18, 1, 224), torch.float32),
    "SmolLM2-135M, a step": (smollm2, torch.float32),
    "SmolLM2-135M in bf16, a step": (smollm2, torch.bfloat16),
    "Linear 2048, one row": (linear, torch.float32),
    "Linear 2048 in bf16, one row": (linear, torch.bfloat16),
}


def _in_turn(function: Callable, model: nn.Module, sets: list[tuple]) -> list[torch.Tensor]:
    getattr(model, "rewind", lambda: None)()
    return [function(*inputs) for inputs in sets]


@torch.no_grad()
def rows() -> Iterator[dict]:
    warnings.filterwarnings("error", "relax_blas leaves")
    for name, (make, dtype) in MODELS.items():
        torch.manual_seed(0)
        model, *sets = make()
        model = model.eval().to(dtype)
        sets = [tuple(x.to(dtype) if x.is_floating_point() else x for x in own) for own in sets]
        fast = torch.compile(model, backend="relax_blas", fullgraph=True, dynamic=len(sets) > 1)
        calls = {
            "eager": partial(_in_turn, model, model, sets),
            "untuned": partial(_in_turn, fast, model, sets),
        }
        for threads in thread_counts():
            torch.set_num_threads(threads)
            typical, _ = errors(calls["untuned"](), [y.float() for y in calls["eager"]()])
            if not typical < (1e-4 if dtype == torch.float32 else 0.05):
                raise AssertionError(f"{name} differs from torch by {typical}")
            # The pause lets the others' threads stop spinning.
            times = wall_microseconds(calls, 5, pause=0.25)
            rounded = {contender: round(time, 1) for contender, time in times.items()}
            yield {"workload": name, "size": threads, "microseconds": rounded}
