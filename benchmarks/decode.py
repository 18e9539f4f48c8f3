"""The rows of the decode suite: one step of a language model, with a static cache."""

import torch
import transformers
from torch import nn

from forward import LLAMA_1B, forward

_SLOTS = 2048


class Decoder(nn.Module):
    """Its cache starts with random keys and values, which are buffers so that `to` finds them."""

    def __init__(self, config, batch: int, filled: int, slots: int = _SLOTS) -> None:
        super().__init__()
        self.model, self.filled = transformers.LlamaForCausalLM(config), filled
        self.cache = transformers.StaticCache(config, slots)
        for index, layer in enumerate(self.cache.layers):
            token = torch.empty(batch, config.num_key_value_heads, 1, config.head_dim)
            layer.lazy_initialization(token, token)
            self.register_buffer(f"keys{index}", layer.keys.normal_())
            self.register_buffer(f"values{index}", layer.values.normal_())
        self.rewind()

    def rewind(self) -> None:
        for index, layer in enumerate(self.cache.layers):
            layer.keys, layer.values = (self.get_buffer(f"{x}{index}") for x in ("keys", "values"))
            layer.cumulative_length.fill_(self.filled)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, past_key_values=self.cache).logits


def llama(layers: int, batch: int, filled: int):
    config = transformers.LlamaConfig(**LLAMA_1B | {"num_hidden_layers": layers})
    return Decoder(config, batch, filled), (torch.randint(config.vocab_size, (batch, 1)),)


DECODE = [forward(f"Llama-3.2-1B, cache of {_SLOTS}", llama, 16, n, 1024) for n in (1, 32)]
