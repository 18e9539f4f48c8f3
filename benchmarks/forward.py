"""The rows of the forward suite: whole models from `transformers`, with random weights."""

from collections.abc import Callable
from functools import partial

import torch
import transformers
from torch import nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from programs import Inputs, Program, default_dtype

# A model and its inputs, from the count of its layers, the batch and the length.
Builder = Callable[[int, int, int], tuple[nn.Module, Inputs]]
LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module, **options) -> None:
        super().__init__()
        self.model, self.options = model, options

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs, **self.options)[0]


def padded_tokens(batch: int, length: int) -> Inputs:
    """Ids, and a mask that keeps between a half and seven eighths of each sequence."""
    kept = torch.randint(length // 2, length * 7 // 8, (batch, 1))
    return torch.randint(30000, (batch, length)), (torch.arange(length) < kept).long()


def bert(layers: int, batch: int, length: int):
    config = transformers.BertConfig(num_hidden_layers=layers)
    model = transformers.BertModel(config, add_pooling_layer=False)
    return FirstOutput(model), padded_tokens(batch, length)


def unmasked() -> str:
    """In a graph, transformers gives "sdpa" a mask that hides nothing.

    torch's fused kernels refuse its strides, which makes the peers two to three times slower.
    """
    transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)
    return "unmasked"


def vit(layers: int, batch: int, length: int):
    side = 16 * round((length - 1) ** 0.5)
    config = transformers.ViTConfig(
        num_hidden_layers=layers, image_size=side, attn_implementation=unmasked()
    )
    model = transformers.ViTModel(config, add_pooling_layer=False)
    return FirstOutput(model), (torch.randn(batch, 3, side, side),)


def whisper_encoder(layers: int, batch: int, length: int):
    config = transformers.WhisperConfig(
        d_model=768,
        encoder_layers=layers,
        encoder_attention_heads=12,
        decoder_layers=0,
        decoder_attention_heads=12,
        encoder_ffn_dim=3072,
        max_source_positions=length,
    )
    model = transformers.WhisperModel(config).encoder
    return FirstOutput(model), (torch.randn(batch, 80, 2 * length),)


def llama(layers: int, batch: int, length: int):
    config = transformers.LlamaConfig(**LLAMA_1B | {"num_hidden_layers": layers})
    model = FirstOutput(transformers.LlamaForCausalLM(config), use_cache=False, logits_to_keep=1)
    return model, (torch.randint(config.vocab_size, (batch, length)),)


def _make(build: Builder, dtype: torch.dtype, *sizes: int) -> tuple[nn.Module, list[Inputs]]:
    # As loading a checkpoint does, this leaves the rotary frequencies in float32.
    with default_dtype(dtype):
        model, inputs = build(*sizes)
    return model.eval(), [inputs]


def forward(name: str, build: Builder, layers: int, batch: int, length: int, f32=False) -> Program:
    dtype, exact_dtype = (torch.float32, torch.float64) if f32 else (torch.bfloat16, torch.float32)
    make = partial(_make, build, dtype, layers, batch, length)
    processes = (("untuned",), ("eager",), ("torch.compile",), ("max-autotune",))
    return Program(name, f"{batch} x {length}", make, processes, "gemm", exact_dtype)


FORWARD = [
    forward("BERT-base, padded", bert, 12, 1, 128),
    forward("BERT-base, padded", bert, 12, 32, 512),
    forward("BERT-base in f32, padded", bert, 12, 8, 128, f32=True),
    forward("ViT-B/16", vit, 12, 64, 197),
    forward("Whisper-small's encoder", whisper_encoder, 12, 8, 1500),
    forward("Llama-3.2-1B, last logits", llama, 16, 1, 2048),
    forward("Llama-3.2-1B, last logits", llama, 16, 1, 8192),
]
