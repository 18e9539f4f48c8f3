"""The longest sequence that a model's position embeddings support, with RoPE scaling."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

_DEFAULT_LENGTH = 4096


def _rope_parameters(model: Any) -> Iterator[dict[str, Any]]:
    """There is one set of them, or one for each type of layer."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return iter([rope, *(x for x in rope.values() if isinstance(x, dict))])


def longest_sequence(model: Any) -> int | None:
    """The length beyond which the model has no positions, or recomputes its RoPE frequencies."""
    stated = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not stated or stated < 0:
        return None
    supported = [stated]
    for each in _rope_parameters(model):
        kind = each.get("rope_type", "default")
        if "dynamic" in kind:
            return stated
        if kind not in ("default", "longrope"):
            # YaRN and the like stretch the original length. A config may state either length.
            original = each.get("original_max_position_embeddings") or stated
            supported.append(int(original * (each.get("factor") or 1)))
    return max(supported)


def checked_length(model: Any, max_length: int | None) -> int:
    longest = longest_sequence(model)
    length = min(longest or _DEFAULT_LENGTH, _DEFAULT_LENGTH) if max_length is None else max_length
    if not 4 <= length <= (longest or length):
        limit = f"from 4 to {longest} for this model" if longest else "at least 4"
        raise ValueError(f"--max-length must be {limit}, not {length}")
    return length


def rope_switch(model: Any, max_length: int) -> int | None:
    """The length beyond which `longrope` takes its other frequencies, if a sequence can pass it."""
    longrope = (x for x in _rope_parameters(model) if x.get("rope_type") == "longrope")
    switches = {x.get("original_max_position_embeddings") or max_length for x in longrope}
    if len(switches := {x for x in switches if x < max_length}) > 1:
        raise ValueError(f"--max-length must be at most {sorted(switches)[1]} for this model")
    return next(iter(switches), None)


@contextlib.contextmanager
def fixed_frequencies(model: Any, max_length: int) -> Iterator[None]:
    """Makes traceable each rotary embedding that looks at its largest position.

    Its own code computes it for every position beforehand, and it becomes a lookup.
    """
    switch, changed = rope_switch(model, max_length), []
    lengths = [switch, max_length] if switch else [max_length]
    try:
        for module in model.modules():
            given = getattr(module, "rope_type", None)
            kinds = given if isinstance(given, dict) else {None: given}
            if any(x == "longrope" or "dynamic" in str(x) for x in kinds.values()):
                tables = {layer: _tables(module, layer, lengths, model) for layer in kinds}
                module.forward = partial(_look_up, tables, switch)
                changed.append(module)
        yield
    finally:
        for module in changed:
            del module.forward


def _tables(module: Any, layer_type: str | None, lengths: list[int], model: Any) -> list[Any]:
    """The cosines and the sines of a sequence of each length, one after the other."""
    import torch

    like, options = torch.empty(0, dtype=model.dtype, device=model.device), [layer_type]
    with torch.no_grad():
        ranges = (torch.arange(n, device=model.device)[None] for n in lengths)
        parts = [module(like, positions, *filter(None, options)) for positions in ranges]
    return [torch.cat(each, 1)[0] for each in zip(*parts, strict=True)]


def _look_up(
    tables: Any, switch: int | None, x: Any, position_ids: Any, layer_type: Any = None
) -> Any:
    from .packed_layers import PACKING

    if switch:
        position_ids = position_ids + switch * PACKING.get().inputs["beyond_switch"]
    return tuple(table[position_ids].to(x.dtype) for table in tables[layer_type])
