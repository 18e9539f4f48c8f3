"""The rows of the two suites of experts: a layer from given routes, and a model."""

from collections.abc import Callable
from functools import cache, partial

import torch
import transformers
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from forward import FirstOutput, forward
from programs import CONTENDERS, Program

_ROUTINGS = 4


def _liger(layer: Qwen3MoeExperts) -> Callable:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    def run(x: torch.Tensor, routes: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        matrices = layer.gate_up_proj, layer.down_proj
        return LigerFusedMoEFunction.apply(x, *matrices, narrowed(routes), weights)

    narrowed = cache(lambda routes: routes.int())  # Outside the timing.
    run.waits_for_the_gpu = True
    return run


CONTENDERS["Liger"] = _liger


def _layer(hidden: int, inner: int, experts: int, top: int, tokens: int):
    config = transformers.Qwen3MoeConfig(
        hidden_size=hidden,
        moe_intermediate_size=inner,
        num_experts=experts,
        experts_implementation="grouped_mm",
    )
    with torch.device("meta"):
        layer = Qwen3MoeExperts(config).bfloat16()
    for weight in layer.to_empty(device=torch.get_default_device()).parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5)

    def routed() -> tuple[torch.Tensor, ...]:
        scores, routes = torch.randn(tokens, experts).topk(top)
        return torch.randn(tokens, hidden).bfloat16(), routes, scores.softmax(-1).bfloat16()

    return layer, [routed() for _ in range(_ROUTINGS)]


def layer(*sizes: int) -> Program:
    processes = (("untuned", "tuned"), ("eager", "torch.compile"), ("Liger",))
    name = ", ".join(map(str, sizes[:-1]))
    return Program(name, str(sizes[-1]), partial(_layer, *sizes), processes, "gemm")


def qwen3_moe(layers: int, batch: int, length: int):
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=layers, head_dim=128, norm_topk_prob=True, vocab_size=4096
    )
    model = FirstOutput(transformers.Qwen3MoeModel(config), use_cache=False)
    return model, (torch.randint(config.vocab_size, (batch, length)),)


EXPERTS = [
    *(layer(2048, 768, 128, 8, tokens) for tokens in (1, 16, 256, 4096)),
    *(layer(4096, 14336, 8, 2, tokens) for tokens in (16, 2048)),
]
EXPERT_MODELS = [
    forward("Two layers of Qwen3-30B-A3B", qwen3_moe, 2, *size) for size in ((8, 1), (1, 1024))
]
