"""How long a sequence a model's position embeddings serve."""

from typing import Any


def longest_sequence(model: Any) -> int | None:
    """Beyond it the model has no positions, or changes its rotary frequencies as it goes."""
    config = model.config.get_text_config()
    limits = [getattr(config, "max_position_embeddings", None)]
    rope = getattr(config, "rope_parameters", None) or {}
    for each in [rope, *(x for x in rope.values() if isinstance(x, dict))]:
        if each.get("rope_type") == "longrope":
            limits.append(each["original_max_position_embeddings"])
    return min(filter(None, limits), default=None)


def fix_frequencies(model: Any) -> None:
    """Within `longest_sequence` they never change, but the test for that cannot be traced."""

    def fixed(kind: str) -> str:
        return "default" if kind == "longrope" or "dynamic" in kind else kind

    for module in model.modules():
        kind = getattr(module, "rope_type", None)
        if isinstance(kind, dict):
            module.rope_type = {layer: fixed(each) for layer, each in kind.items()}
        elif isinstance(kind, str):
            module.rope_type = fixed(kind)
