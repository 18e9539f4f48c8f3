"""Makes a `transformers` model run on the packed tokens of many sequences, as a batch of one.

Its attention goes through `AttentionInterface` to the paged operator. Its masks are never built:
a `_Mask` says what each would have been.
"""

import contextlib
import inspect
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import transformers
from transformers.cache_utils import Cache, DynamicLayer

from ..frontends.errors import ModelError
from ..frontends.torch.aten.paged_attention import paged_attention
from ..frontends.torch.aten.translator import dtype_name
from ..frontends.torch.hybrid_calls import tracing_recurrences
from ..frontends.torch.recurrent_states import PackedStates

_IMPLEMENTATION = "relax_blas"
# The parts of which `masking_utils` composes the masks that the paged operator has.
_CAUSAL = {"and_masks", "causal_mask_function"}
_PACKED = {"packed_sequence_mask_function", "remap_positions_for_packed_sequence"}
_WINDOW, _CHUNK = "sliding_window_overlay", "chunked_overlay"
# Tensors that models pass on to any attention, and that eager attention does not read.
_UNREAD = {"position_ids", "cache_position", "token_type_ids", "logits_to_keep"}
# A layer's pages of keys and of values, and the number of its page table.
_Pages = tuple[torch.Tensor, torch.Tensor, int]


class _Mask(NamedTuple):
    parts: frozenset[str]
    local_size: int | None


class Layer(NamedTuple):
    """What an attention layer keeps in the cache."""

    window: int | None
    dtype: str
    heads: int
    key_dim: int
    value_dim: int


@dataclass
class Packing:
    """The tensors of one run of the model.

    Without `pages` and `pools`, the run only lists its `layers` and `states`.
    """

    max_length: int
    # Heads are padded with zeros to a multiple of this size.
    head_multiple: int
    # As `step_inputs` names them.
    inputs: dict[str, torch.Tensor]
    pages: list[_Pages] | None = None
    # The recurrent states, with a row for each seat.
    pools: list[torch.Tensor] | None = None
    layers: list[Any] = field(default_factory=list)
    states: list[tuple[str, list[int]]] = field(default_factory=list)
    # By the ids of a key and a value: their pages, and themselves, which keeps the ids unique.
    written: dict[Any, tuple[_Pages, torch.Tensor, torch.Tensor]] = field(default_factory=dict)

    def next_pages(self, layer: Layer, query: torch.Tensor) -> _Pages:
        self.layers.append(layer)
        if self.pages is not None:
            return self.pages[len(self.layers) - 1]
        keys, values = (query.new_empty(1, layer.heads, 1, n) for n in layer[-2:])
        return keys, values, 0

    def pool(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        self.states.append((dtype_name(dtype), [*map(int, shape)]))
        if self.pools is None:
            return self.inputs["ids"].new_empty(1, *shape, dtype=dtype)
        return self.pools[len(self.states) - 1]


PACKING: ContextVar[Packing] = ContextVar("packing")


class _PassThroughLayer(DynamicLayer):
    def __init__(self, offsets: torch.Tensor) -> None:
        super().__init__()
        self._offsets = offsets

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_args: Any, **_options: Any) -> Any:
        return keys, values

    def get_seq_length(self) -> torch.Tensor:
        """A model that ignores `position_ids` adds this to an `arange`, and so gets them anyway."""
        return self._offsets

    def get_mask_sizes(self, *_: Any) -> tuple[Any, int]:
        return self._offsets.shape[0], 0


def cache_argument(model: Any) -> str:
    """transformers is renaming `past_key_values` to `cache`."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _is_hybrid(model: Any) -> bool:
    """Each kind of recurrent layer that `tracing_recurrences` knows starts with a convolution."""
    files = {inspect.getmodule(type(module)) for module in model.modules()}
    return any(hasattr(each, "causal_conv1d_fn") for each in files)


def call_packed(
    model: Any, packing: Packing, ids: torch.Tensor, rows: torch.Tensor
) -> torch.Tensor:
    """The logits of the tokens `rows`, within `packed_layers`."""
    inputs = packing.inputs
    arguments = {"input_ids": ids[None], "position_ids": inputs["positions"].long()[None]}
    if _is_hybrid(model):
        arguments["use_cache"] = False  # Given a cache, these layers would keep their state in it.
    else:
        arguments[cache_argument(model)] = _pass_through_cache(inputs["offsets"].long())
        arguments |= {"attention_mask": torch.ones_like(ids)[None], "use_cache": True}
    seats = inputs.get("seats", inputs["lengths"])  # The run that lists the states has none yet.
    states = PackedStates(inputs["query_starts"], seats, inputs["positions"], packing.pool)
    token = PACKING.set(packing)
    try:
        with tracing_recurrences(states):
            logits = model(**arguments, logits_to_keep=rows).logits.squeeze(0)
    finally:
        PACKING.reset(token)
    # Not every model takes `logits_to_keep`. To compare the sizes would constrain them.
    return logits[rows] if str(logits.shape[0]) == str(ids.shape[0]) else logits


def _pass_through_cache(offsets: torch.Tensor) -> Cache:
    """It stores nothing, as attention writes to the pages itself."""
    cache = Cache(layer_class_to_replicate=lambda: _PassThroughLayer(offsets))
    cache.layers.append(_PassThroughLayer(offsets))
    cache.get_seq_length = lambda *_, **__: offsets
    return cache


def _parts_of(function: Any) -> Iterator[str]:
    yield function.__qualname__.partition(".")[0]
    for cell in function.__closure__ or ():
        held = cell.cell_contents
        for each in filter(inspect.isfunction, held if isinstance(held, tuple | list) else [held]):
            yield from _parts_of(each)


def _mask(*_: Any, mask_function: Any, local_size: int | None = None, **_others: Any) -> _Mask:
    return _Mask(frozenset(_parts_of(mask_function)), local_size)


def _reach(mask: Any, max_length: int) -> tuple[int | None, int | None]:
    """The window and the chunk. One that every sequence fits into is none."""
    if not isinstance(mask, _Mask):
        raise ModelError("its attention has a mask of its own")
    others = mask.parts - _CAUSAL - _PACKED
    if "causal_mask_function" not in mask.parts or others not in ({_WINDOW}, {_CHUNK}, set()):
        raise ModelError("its attention's mask is not causal, a window or chunks")
    size = mask.local_size if (mask.local_size or max_length) < max_length else None
    return (size if _WINDOW in others else None), (size if _CHUNK in others else None)


def _attention(
    _module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """From [1, heads, tokens, head_dim] to [1, tokens, heads, head_dim]."""
    packing = PACKING.get()
    if unknown := {name for name, x in others.items() if torch.is_tensor(x)} - _UNREAD:
        raise ModelError(f"its attention takes {min(unknown)}")
    window, chunk = _reach(attention_mask, packing.max_length)
    head_dim, value_head_dim = key.shape[3], value.shape[3]
    widths = [size + -size % packing.head_multiple for size in (head_dim, value_head_dim)]
    layer = Layer(window, dtype_name(query.dtype), key.shape[1], *widths)
    # A layer that is given an earlier one's keys and values shares its pages.
    if is_new := (identity := (id(key), id(value), layer)) not in packing.written:
        packing.written[identity] = packing.next_pages(layer, query), key, value
    (*pages, group), inputs = packing.written[identity][0], packing.inputs

    def by_tokens(x: torch.Tensor) -> torch.Tensor:
        x = x.squeeze(0).transpose(0, 1).to(query.dtype)
        count = -x.shape[2] % packing.head_multiple
        return torch.nn.functional.pad(x, (0, count)) if count else x

    result = paged_attention(
        by_tokens(query),
        *(map(by_tokens, (key, value)) if is_new else (None, None)),
        *pages,
        inputs[f"slots_{group}"],
        inputs[f"page_table_{group}"],
        inputs["query_starts"],
        inputs["lengths"],
        scale=head_dim**-0.5 if scaling is None else float(scaling),
        window=window,
        chunk=chunk,
        softcap=softcap or None,
        sinks=s_aux,
    )
    return result[None, ..., :value_head_dim], None


transformers.AttentionInterface.register(_IMPLEMENTATION, _attention)
transformers.AttentionMaskInterface.register(_IMPLEMENTATION, _mask)


@contextlib.contextmanager
def packed_layers(model: Any) -> Iterator[None]:
    """Within it, the model must be called through `call_packed`."""
    configs = (getattr(module, "config", None) for module in model.modules())
    distinct = {id(x): x for x in configs if isinstance(x, transformers.PreTrainedConfig)}
    earlier = [(config, config._attn_implementation) for config in distinct.values()]
    try:
        for config, _ in earlier:
            config._attn_implementation = _IMPLEMENTATION
        yield
    finally:
        for config, implementation in earlier:
            config._attn_implementation = implementation
