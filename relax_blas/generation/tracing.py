"""Traces a `transformers` causal model, with a static cache, as `prefill` and `decode`."""

import inspect
from pathlib import Path
from typing import Any

import torch
import tvm
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers.cache_utils import Cache, StaticLayer

from ..frontends.errors import ModelError, as_model_error
from ..frontends.torch.importer import exported, import_programs
from ..matching.graph import UPPER_BOUNDS
from .folder import MAX_BATCH_SIZE
from .positions import fix_frequencies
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
        # transformers is renaming `past_key_values` to `cache`.
        is_renamed = "cache" in inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if is_renamed else "past_key_values"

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
            **{self._cache_argument: cache},
        )
        return results.logits[:, -1].float(), cache


def _prepare_experts(model: Any) -> None:
    """Makes experts' weights K-major, and picks the implementation that traces in every dtype."""
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if weight.ndim == 3 and getattr(module, "is_transposed", False):
                weight.data = weight.data.mT.contiguous().mT
    model.config.get_text_config()._experts_implementation = "batched_mm"


def trace(
    model: Any, length: int, weights_file: Path | None
) -> tuple[tvm.IRModule, list[tuple[str, int, int]], int]:
    """The module, its `Manifest.caches`, and the size of its vocabulary."""
    refusal = f"the model type {model.config.model_type} is not supported"
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    if others := sorted(set(kinds) - _CACHED_LAYERS):
        raise ModelError(f"{refusal}: it has layers of the kind {others[0]}")
    fix_frequencies(model)
    _prepare_experts(model)
    steps = _GreedyStep(model, length)

    def integers(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int64, device=model.device)

    # A run on fake tensors tells the caches' shapes and dtypes.
    with as_model_error(refusal), torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True):
        logits, cache = steps.run(integers(2, 1), integers(2), integers(), [])
    made = [x for layer in cache.layers for x in (layer.keys, layer.values)]
    if any(x is None for x in made):
        raise ModelError(f"{refusal}: not all its layers keep their keys and values")

    caches = [torch.empty(x.shape, dtype=x.dtype, device=model.device) for x in made]
    examples = (integers(2, 2), integers(2, 1), integers(2), integers(), caches)
    batch, prompt = {0: torch.export.Dim("batch")}, torch.export.Dim("prompt", max=length)
    shapes = (batch | {1: prompt}, batch, batch, None, [batch] * len(caches))
    try:
        # Exporting is slow, so `decode` is the same program with a prompt of one token.
        programs = dict.fromkeys(["prefill", "decode"], exported(steps, examples, shapes))
        mod = import_programs(programs, True, weights_file, {"decode": {"prompt": 1}})
    except ModelError as error:
        raise ModelError(f"{refusal}: {error}") from error
    mod["decode"] = mod["decode"].with_attr(UPPER_BOUNDS, {"batch": MAX_BATCH_SIZE})
    layouts = [(str(x.dtype).removeprefix("torch."), x.shape[1], x.shape[3]) for x in made]
    return mod, layouts, logits.shape[1]
