"""Descriptions as JSON, for payloads and for the keys of tuning records."""

from __future__ import annotations

from dataclasses import fields, is_dataclass
from typing import Any

from .expressions import Expr
from .signature import Description
from .sizes import Size


def to_json(value: Any) -> Any:
    """Plain lists and dicts. A field at its default is left out, so adding one changes no key."""
    if isinstance(value, Size):
        return [value.factor, *value.symbols] if value.symbols else value.factor
    if isinstance(value, Expr):
        return [_node_json(*node) for node in value.flat]
    if is_dataclass(value):
        items = ((field, getattr(value, field.name)) for field in fields(value))
        return {f.name: to_json(item) for f, item in items if item not in (None, f.default)}
    if isinstance(value, tuple | list):
        return [to_json(item) for item in value]
    return value


def _node_json(*values: Any) -> dict[str, Any]:
    pairs = zip(fields(Expr), values, strict=True)
    return {f.name: to_json(item) for f, item in pairs if item != f.default}


def record_key(description: Description) -> dict[str, Any]:
    """The description's part of a tuning record's key."""
    content = to_json(description)
    return {description.kind: content.pop("signature") | content}
