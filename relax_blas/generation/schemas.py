"""Constrains a reply to a JSON schema, with the token masks of `llguidance`."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from ..descriptions.sizes import ceil_div
from ..frontends.errors import first_line
from .folder import Manifest

# With free whitespace a weak model may never close its object. A schema's `x-guidance` overrides.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Constraint:
    """The state of one reply. It copies its schema's matcher only once it runs."""

    def __init__(self, prototype: Any, vocabulary: int) -> None:
        self._prototype, self._words = prototype, ceil_div(vocabulary, 32)

    @cached_property
    def _matcher(self) -> Any:
        return self._prototype.deep_copy()

    def allowed(self) -> np.ndarray:
        """A bit for each token that may come next, in words of 32."""
        return np.frombuffer(self._matcher.compute_bitmask(), "uint32")[: self._words]

    def consume(self, token: int) -> bool:
        """Returns whether the value is complete."""
        if not self._matcher.consume_token(token):
            raise ValueError(f"cannot follow the JSON schema: {_error_of(self._matcher)}")
        return bool(self._matcher.is_stopped())


class Schemas:
    def __init__(self, tokenizer: Tokenizer, manifest: Manifest) -> None:
        self._tokenizer, self._manifest = tokenizer, manifest

    @cached_property
    def _vocabulary(self) -> Any:
        import llguidance

        size = max(self._manifest.vocabulary, self._tokenizer.get_vocab_size())
        ends = self._manifest.end_tokens or None
        try:
            return llguidance.LLTokenizer(self._tokenizer.to_str(), size, ends)
        except ValueError as error:
            raise ValueError(f"json_schema cannot use this tokenizer: {error}") from error

    def compile(self, schema: Mapping[str, Any] | str) -> Any:
        """The prototype of a `Constraint`."""
        from llguidance import LLMatcher

        try:
            text = schema if isinstance(schema, str) else json.dumps(dict(schema))
            grammar = LLMatcher.grammar_from_json_schema(text, defaults=_LAYOUT)  # type: ignore[arg-type]
        except (ValueError, TypeError) as error:
            raise ValueError(f"json_schema is not JSON: {first_line(error)}") from error
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        if matcher.is_error():
            raise ValueError(f"json_schema is not supported: {_error_of(matcher)}")
        return matcher


def _error_of(matcher: Any) -> str:
    return str(matcher.get_error()).partition("\n")[0]
