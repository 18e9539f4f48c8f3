"""The longest sequence that a model's position embeddings support, with RoPE scaling."""

from typing import Any


def longest_sequence(model: Any) -> int | None:
    """The length beyond which the model has no positions, or recomputes its RoPE frequencies."""
    config = model.config.get_text_config()
    stated = getattr(config, "max_position_embeddings", None)
    if not stated:
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    supported, recomputed_at = [stated], []
    # There is one set of parameters, or one for each type of layer.
    for each in [rope, *(x for x in rope.values() if isinstance(x, dict))]:
        kind = each.get("rope_type", "default")
        original = each.get("original_max_position_embeddings") or stated
        if kind == "longrope":
            recomputed_at.append(min(original, stated))
        elif "dynamic" in kind:
            recomputed_at.append(stated)
        elif kind != "default":
            # YaRN and the like stretch the original length. A config may state either length.
            supported.append(int(original * (each.get("factor") or 1)))
    return min([max(supported), *recomputed_at])


def fix_frequencies(model: Any) -> None:
    """Turns off dynamic RoPE updates: none occurs within `longest_sequence`, nor can be traced."""

    def fixed(kind: str) -> str:
        return "default" if kind == "longrope" or "dynamic" in kind else kind

    for module in model.modules():
        kind = getattr(module, "rope_type", None)
        if isinstance(kind, dict):
            module.rope_type = {layer: fixed(each) for layer, each in kind.items()}
        elif isinstance(kind, str):
            module.rope_type = fixed(kind)
