"""Two layers of models that nothing was tuned for, at their real widths."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from forward import Builder, FirstOutput, forward, padded_tokens, unmasked
from programs import Program

_LAST_LOGITS = {"use_cache": False, "logits_to_keep": 1}


def qwen3(layers: int, batch: int, length: int):
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16}
    config = transformers.Qwen3Config(num_hidden_layers=layers, num_key_value_heads=8, **sizes)
    model = FirstOutput(transformers.Qwen3ForCausalLM(config), **_LAST_LOGITS)
    return model, padded_tokens(batch, length)[:1]


def gemma3(layers: int, batch: int, length: int):
    kinds = ["sliding_attention", "full_attention"] * layers
    config = transformers.Gemma3TextConfig(
        num_hidden_layers=layers, layer_types=kinds[:layers], sliding_window=1024
    )
    model = FirstOutput(transformers.Gemma3ForCausalLM(config), **_LAST_LOGITS)
    return model, padded_tokens(batch, length)[:1]


def modern_bert(layers: int, batch: int, length: int):
    model = transformers.ModernBertModel(transformers.ModernBertConfig(num_hidden_layers=layers))
    return FirstOutput(model), padded_tokens(batch, length)


def t5_encoder(layers: int, batch: int, length: int):
    config = transformers.T5Config(d_model=768, d_ff=3072, num_heads=12, num_layers=layers)
    return FirstOutput(transformers.T5EncoderModel(config)), padded_tokens(batch, length)


def clip_vision(layers: int, batch: int, length: int):
    side = 14 * round((length - 1) ** 0.5)
    config = transformers.CLIPVisionConfig(
        hidden_size=1024,
        intermediate_size=4096,
        num_attention_heads=16,
        num_hidden_layers=layers,
        patch_size=14,
        image_size=side,
        attn_implementation=unmasked(),
    )
    return FirstOutput(transformers.CLIPVisionModel(config)), (torch.randn(batch, 3, side, side),)


class DiffusionBlocks(nn.Module):
    """Those of DiT-XL, in which a vector scales and shifts each norm, and gates each branch."""

    def __init__(self, layers: int, width: int = 1152) -> None:
        super().__init__()
        shapes = [(1, 6), (1, 3), (1, 1), (1, 4), (4, 1)]
        self.blocks = nn.ModuleList(
            nn.ModuleList(nn.Linear(a * width, b * width) for a, b in shapes) for _ in range(layers)
        )

    def forward(self, x: torch.Tensor, condition: torch.Tensor) -> torch.Tensor:
        def modulated(x: torch.Tensor, shift: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
            return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift

        for modulate, qkv, mix, up, down in self.blocks:
            c = modulate(F.silu(condition))[:, None].chunk(6, -1)
            q, k, v = qkv(modulated(x, *c[:2])).unflatten(-1, (3, 16, -1)).permute(2, 0, 3, 1, 4)
            x = x + c[2] * mix(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
            x = x + c[5] * down(F.gelu(up(modulated(x, *c[3:5])), approximate="tanh"))
        return x


def diffusion(layers: int, batch: int, length: int):
    return DiffusionBlocks(layers), (torch.randn(batch, length, 1152), torch.randn(batch, 1152))


def _with_dynamic_axis(build: Builder, axis: int, *sizes: int):
    model, inputs = build(*sizes)
    for x in inputs:
        if x.shape[axis] == inputs[0].shape[axis]:
            torch._dynamo.mark_dynamic(x, axis)
    return model, inputs


def _rows(name: str, build: Builder, batch: int, length: int, axis: int = 1) -> list[Program]:
    dynamic = f"{name}, dynamic {'length' if axis else 'batch'}"
    builds = {name: build, dynamic: partial(_with_dynamic_axis, build, axis)}
    processes = (("untuned",), ("eager", "torch.compile"))
    return [
        replace(forward(*each, 2, batch, length), processes=processes) for each in builds.items()
    ]


OTHER_MODELS = [
    *_rows("Qwen3-1.7B", qwen3, 1, 2048),
    *_rows("Gemma 3", gemma3, 1, 2048),
    *_rows("ModernBERT-base", modern_bert, 8, 1024),
    *_rows("T5-base's encoder", t5_encoder, 16, 512),
    *_rows("CLIP ViT-L/14", clip_vision, 32, 257, axis=0),
    *_rows("DiT-XL", diffusion, 8, 1024),
]
