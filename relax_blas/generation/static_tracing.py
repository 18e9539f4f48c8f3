"""Traces a model as `prefill` and `decode`, for one sequence with a contiguous KV cache.

It serves the models whose tokens cannot be packed, as it keeps their own attention and masks.
"""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers.cache_utils import Cache, StaticLayer

from ..frontends.errors import ModelError
from ..frontends.torch.aten.translator import dtype_name
from ..frontends.torch.importer import exported
from .packed_layers import cache_argument
from .sampling import NO_TOKEN

_CACHED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


class _CacheLayer(StaticLayer):
    """One layer's KV cache, at full length even for a sliding window, which is only a mask."""

    def __init__(self, length: int, slot: Any, slots: Any, tensors: list[torch.Tensor]) -> None:
        super().__init__(length)
        self.cumulative_length, self._slots, self.is_initialized = slot, slots, True
        self.keys: Any = tensors[0] if tensors else None
        self.values: Any = tensors[1] if tensors else None

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_args: Any, **_options: Any) -> Any:
        if self.keys is None:
            shapes = ([*x.shape[:2], self.max_cache_len, x.shape[3]] for x in (keys, values))
            self.keys, self.values = map(keys.new_empty, shapes)
        self.keys.index_copy_(2, self._slots, keys)
        self.values.index_copy_(2, self._slots, values)
        return self.keys, self.values


class _GreedyStep(torch.nn.Module):
    """Writes the greedy next tokens to `tokens`, and advances `slot`, the cache position.

    It returns the last logits, and a copy of the tokens with `NO_TOKEN` where those overflowed.
    `tokens` itself holds valid ids, as a GPU starts the next step before the host has checked.
    `starts` holds each sequence's first cache position, after its left padding.
    """

    def __init__(self, model: Any, length: int) -> None:
        super().__init__()
        self.model, self._length = model, length

    def forward(self, prompts: Any, tokens: Any, starts: Any, slot: Any, caches: Any) -> Any:
        logits, _ = self.run(prompts, starts, slot, caches)
        likeliest = logits.argmax(1, keepdim=True)  # NaN counts as the largest.
        is_finite = logits.gather(1, likeliest).abs() < torch.inf
        tokens.copy_(likeliest)
        slot.add_(prompts.shape[1])
        return logits, torch.where(is_finite, likeliest, NO_TOKEN)

    def run(self, ids: Any, starts: Any, slot: Any, caches: list[Any]) -> tuple[Any, Cache]:
        """If `caches` is empty, each layer allocates its own."""
        slots = torch.arange(ids.shape[1], device=ids.device) + slot
        count = len(caches) // 2 or self.model.config.get_text_config().num_hidden_layers
        layers = [
            _CacheLayer(self._length, slot, slots, caches[2 * i : 2 * i + 2]) for i in range(count)
        ]
        cache = Cache(layers=layers)
        results = self.model(
            input_ids=ids,
            attention_mask=torch.arange(self._length, device=ids.device) >= starts[:, None],
            position_ids=(slots - starts[:, None]).clamp(min=0),
            use_cache=True,
            logits_to_keep=1,
            **{cache_argument(self.model): cache},
        )
        return results.logits[:, -1].float(), cache


def export_static(model: Any, length: int) -> tuple[Any, list[tuple[str, int, int]], int]:
    """The program, whose `Dim` is "prompt"; its `Manifest.caches`; and its vocabulary's size."""
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    if others := sorted(set(kinds) - _CACHED_LAYERS):
        raise ModelError(f"it has layers of the kind {others[0]}")
    if not model._can_compile_fullgraph:
        raise ModelError("it has no static cache")
    steps = _GreedyStep(model, length)

    def integers(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int64, device=model.device)

    # A run on fake tensors tells the caches' shapes and dtypes.
    with torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True):
        logits, cache = steps.run(integers(1, 1), integers(1), integers(), [])
    made = [x for layer in cache.layers for x in (layer.keys, layer.values)]
    if any(x is None for x in made):
        raise ModelError("not all its layers keep their keys and values")

    caches = [torch.empty(x.shape, dtype=x.dtype, device=model.device) for x in made]
    examples = (integers(1, 2), integers(1, 1), integers(1), integers(), caches)
    shapes = ({1: torch.export.Dim("prompt", max=length)}, None, None, None, [None] * len(caches))
    layouts = [(dtype_name(x.dtype), x.shape[1], x.shape[3]) for x in made]
    return exported(steps, examples, shapes), layouts, logits.shape[1]
