"""What a caller may choose for each prompt."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

import numpy as np

# The most alternatives whose log-probabilities a token may come with.
MAX_ALTERNATIVES = 20


@dataclass(frozen=True)
class Settings:
    """docs/generation.md describes each."""

    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    json_schema: Mapping[str, Any] | str | None = None
    # The number of alternatives, or None for no log-probabilities at all.
    logprobs: int | None = None
    chat: bool = True
    template_options: Mapping[str, Any] | None = None

    @property
    def is_greedy(self) -> bool:
        return not self.temperature or self.top_k == 1


_Rule = tuple[str, Callable[[Any], bool]]
_INTEGERS: dict[str, _Rule] = {
    "max_new_tokens": ("the number of new tokens cannot be negative", lambda x: x >= 0),
    "top_k": ("top-k cannot be negative", lambda x: x >= 0),
    "seed": ("the seed cannot be negative", lambda x: x >= 0),
    "logprobs": (
        f"logprobs must be from 0 to {MAX_ALTERNATIVES}",
        lambda x: 0 <= x <= MAX_ALTERNATIVES,
    ),
}
_FLOATS: dict[str, _Rule] = {
    "temperature": ("the temperature must be 0 or more", lambda x: 0 <= x < math.inf),
    "top_p": ("top-p must be above 0 and at most 1", lambda x: 0 < x <= 1),
    "min_p": ("min-p must be from 0 to 1", lambda x: 0 <= x <= 1),
    "repetition_penalty": ("the repetition penalty must be above 0", lambda x: 0 < x < math.inf),
}


def is_listed(name: str, value: Any) -> bool:
    """Whether a setting has a value for each prompt. A list of strings is one value of `stop`."""
    if not isinstance(value, list | tuple | range | np.ndarray):
        return False
    return name != "stop" or not all(isinstance(each, str) for each in value)


def settings_of(given: Mapping[str, Any], count: int, vocabulary: int) -> list[Settings]:
    """The checked settings of `count` prompts. None stands for a default."""
    if unknown := given.keys() - {each.name for each in fields(Settings)}:
        raise TypeError(f"there is no setting {min(unknown)}")
    listed = {name: value for name, value in given.items() if is_listed(name, value)}
    for name, values in listed.items():
        if len(values) != count:
            raise ValueError(f"{name} has {len(values)} values for {count} prompts")

    def checked(values: Mapping[str, Any]) -> dict[str, Any]:
        return {k: _checked(k, x, vocabulary) for k, x in values.items() if x is not None}

    common = checked({name: value for name, value in given.items() if name not in listed})
    if not listed:
        return [Settings(**common)] * count
    own = ({name: values[index] for name, values in listed.items()} for index in range(count))
    return [Settings(**common, **checked(each)) for each in own]


def _checked(name: str, value: Any, vocabulary: int) -> Any:
    if name == "logprobs" and isinstance(value, bool):
        return 0 if value else None
    if name in _INTEGERS or name in _FLOATS:
        is_integer = name in _INTEGERS
        if not (hasattr(value, "__index__") if is_integer else isinstance(value, Real)):
            kind = "an integer" if is_integer else "a number"
            raise TypeError(f"{name} must be {kind}, not {value!r}")
        rule, holds = (_INTEGERS | _FLOATS)[name]
        if not holds(value):
            raise ValueError(f"{rule}, not {value}" if " must " in rule else rule)
        return operator.index(value) if is_integer else float(value)
    if name == "stop":
        return _stop_strings(value)
    if name == "chat":
        return bool(value)
    if name == "json_schema" and hasattr(value, "model_json_schema"):  # A pydantic model.
        return value.model_json_schema()
    if name == "json_schema" and isinstance(value, str):
        return value
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict, not {type(value).__name__}")
    return _biases(value, vocabulary) if name == "logit_bias" else value


def _stop_strings(value: Any) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, Sequence) or not all(isinstance(x, str) and x for x in strings):
        raise ValueError(f"stop must be one string or more, and none empty, not {value!r}")
    return tuple(strings)


def _biases(given: Mapping[Any, Any], vocabulary: int) -> dict[int, float] | None:
    biases = {}
    for key, bias in given.items():
        # In JSON, as from a web request, the keys are strings.
        token = int(key) if isinstance(key, str) and key.isdecimal() else key
        if not hasattr(token, "__index__") or not 0 <= token < vocabulary:
            raise ValueError(f"logit_bias has the token {key!r}, which the model lacks")
        if not isinstance(bias, Real) or not float(bias) <= 1e30:
            raise ValueError(f"a logit bias must be a number up to 1e30, or -inf, not {bias!r}")
        biases[operator.index(token)] = -math.inf if float(bias) < -1e30 else float(bias)
    if sum(bias == -math.inf for bias in biases.values()) == vocabulary:
        raise ValueError("logit_bias bans every token")
    return biases or None
