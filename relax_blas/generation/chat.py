"""Renders a checkpoint's chat template, which is untrusted code, in Jinja's sandbox."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
import numpy as np
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..frontends.errors import ModelError

# Mappings, dataclasses or pydantic models, such as the messages of OpenAI's client.
Messages = Sequence[Mapping[str, Any]]

# The names that APIs give to a reply's reasoning, in order of precedence.
_REASONING = ("reasoning_content", "thinking", "reasoning")


class _Generation(Extension):
    """`{% generation %}` marks the replies for training, and changes no text."""

    tags = {"generation"}

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@lru_cache(maxsize=16)
def _compiled(template: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return sandbox.from_string(template)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, (dict, Mapping)):  # isinstance is much quicker for dict.
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return value.model_dump() if hasattr(value, "model_dump") else None


def is_chat(prompt: Sequence[Any]) -> bool:
    return len(prompt) > 0 and _fields(next(iter(prompt))) is not None


def _plain(value: Any, escape: Callable[[str], str]) -> Any:
    """A copy made of JSON's types, as a template could call the methods of any other object."""
    if isinstance(value, str):
        return escape(str.__str__(value))  # str() of an enum member would give its name.
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, list | tuple):
        items = [_plain(each, escape) for each in value]
        return items if isinstance(value, list) else tuple(items)
    if (fields := _fields(value)) is not None:
        return {_plain(key, str): _plain(each, escape) for key, each in fields.items()}
    return f"<{type(value).__name__}>"


def _normalized(message: Any, escape: Callable[[str], str]) -> dict[str, Any]:
    """APIs send `content=None` and `tool_calls=None`, where templates expect no such key."""
    if (given := _fields(message)) is None:
        raise ValueError(f"a message must be a dict, not {type(message).__name__}")
    fields = {key: _plain(value, escape) for key, value in given.items() if value is not None}
    for name in _REASONING:
        if name in fields:
            return {"thinking": fields[name]} | fields | {"reasoning_content": fields[name]}
    return fields


def render_in_pieces(
    template: str,
    messages: Messages,
    special_tokens: Mapping[str, str],
    escape: Callable[[str], str] = str,
    options: Mapping[str, Any] | None = None,
) -> Iterator[str]:
    """Renders lazily, with the Jinja settings, functions and variables of `transformers`.

    Each string in the messages first goes through `escape`.
    `options` are further variables, such as `tools`.
    """
    variables = {
        **special_tokens,
        "tools": None,
        "documents": None,
        "add_generation_prompt": True,
        **_plain(options or {}, escape),
        "messages": [_normalized(message, escape) for message in messages],
    }
    try:
        yield from _compiled(template).generate(variables)
    except Exception as error:
        raise ModelError(f"the model's chat template failed: {error}") from error
