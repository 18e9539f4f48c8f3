"""A hybrid language model with the shapes of Qwen3.5-2B, through `torch.compile`."""

import json
from collections.abc import Callable, Iterator
from functools import partial

import torch
import transformers

from timing import gpu_microseconds

QWEN3_5_2B = {
    **{"vocab_size": 248320, "hidden_size": 2048, "intermediate_size": 6144},
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    **{"num_hidden_layers": 24, "tie_word_embeddings": True},
}
TOKENS = 2048
_BACKENDS = {"untuned": "relax_blas", "inductor": "inductor"}


def build(**changed: object) -> torch.nn.Module:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_5_text", **QWEN3_5_2B | changed)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)


def by_layers(model: torch.nn.Module, backend: str | None) -> Callable[..., torch.Tensor]:
    """Each layer is compiled by itself, so that Inductor unrolls one recurrence and not 18."""
    inner = model.model
    layers = [
        torch.compile(x, backend=backend, dynamic=False) if backend else x for x in inner.layers
    ]

    def prefill(ids: torch.Tensor) -> torch.Tensor:
        x = inner.embed_tokens(ids)
        positions = torch.arange(ids.shape[1], device=ids.device).expand(3, *ids.shape)
        rotation = inner.rotary_emb(x, positions)
        for layer in layers:
            x = layer(x, position_embeddings=rotation)
        return model.lm_head(inner.norm(x[:, -8:]))

    return prefill


def prefill_contenders() -> dict[str, Callable[[], torch.Tensor]]:
    """Each may be twice as far from the float32 model as eager bfloat16 is."""
    model, ids = build(), torch.randint(QWEN3_5_2B["vocab_size"], (1, TOKENS), device="cuda")
    exact = by_layers(build().float(), None)(ids)
    contenders = {"eager": partial(by_layers(model, None), ids)}
    allowed = 2 * (contenders["eager"]() - exact).norm()
    for name, backend in _BACKENDS.items():
        contenders[name] = partial(by_layers(model, backend), ids)
        error = (contenders[name]() - exact).norm()
        assert error <= allowed, f"{name} errs by {error}, and may by {allowed}"
    return contenders


def prefill_row(contenders: dict[str, Callable[[], torch.Tensor]]) -> dict:
    times = gpu_microseconds(contenders, turns=9)
    return {"workload": "Qwen3.5-2B, prefill", "size": f"1 x {TOKENS}", "microseconds": times}


@torch.no_grad()
def rows() -> Iterator[dict]:
    yield prefill_row(prefill_contenders())


if __name__ == "__main__":
    for row in rows():
        print(json.dumps(row))
