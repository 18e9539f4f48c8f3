"""Incremental detokenization, for streaming and for stop strings."""

from collections.abc import Sequence

from tokenizers import Tokenizer

# How many earlier tokens a decoder needs to tell whether the next one starts with a space.
_CONTEXT = 8
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# `clean_up_tokenization_spaces` removes the spaces from each of these, in this order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Detokenizer:
    """Decodes the tokens after `earlier`. A character that spans tokens waits for its last one."""

    def __init__(
        self, tokenizer: Tokenizer, earlier: Sequence[int], clean_up_spaces: bool = False
    ) -> None:
        self._clean_up_spaces, self._held = clean_up_spaces, ""
        self._tokenizer, self._tokens = tokenizer, list(earlier[-_CONTEXT:])
        # A context that starts inside a UTF-8 character would corrupt the characters after it.
        while tokenizer.decode(self._tokens).startswith(_INCOMPLETE):
            del self._tokens[0]
        self._emitted = len(self._tokens)

    def add(self, token: int) -> str:
        self._tokens.append(token)
        piece = self._pending()
        if not piece or piece.endswith(_INCOMPLETE):
            return ""
        self._tokens = self._tokens[self._emitted :]
        self._emitted = len(self._tokens)
        if not self._clean_up_spaces:
            return piece
        self._held += piece
        # A later token may complete one of `_SPACED`, which would remove a space near the end.
        if " " in self._held[-3:]:
            return ""
        piece, self._held = self._held, ""
        return _cleaned(piece)

    def rest(self, tokens: Sequence[int] = ()) -> str:
        """The text that is still held back, and that of these last tokens."""
        self._tokens += tokens
        piece = self._held + self._pending()
        return _cleaned(piece) if self._clean_up_spaces else piece

    def _pending(self) -> str:
        before = self._tokenizer.decode(self._tokens[: self._emitted])
        return self._tokenizer.decode(self._tokens)[len(before) :]


class StopStrings:
    """Cuts a text that comes in pieces before the first of these strings, which is then `found`."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings, self._held = strings, ""
        self.found: str | None = None

    def add(self, piece: str, is_last: bool = False) -> str:
        """The text that is certain. An end that may begin a stop string is held back."""
        text = self._held + piece
        # The first to be complete wins, however the text was divided into pieces.
        if ends := [(at + len(x), at, x) for x in self._strings if (at := text.find(x)) >= 0]:
            _, start, self.found = min(ends)
            return text[:start]
        certain = len(text)
        for string in () if is_last else self._strings:
            starts = range(max(0, len(text) - len(string) + 1), certain)
            certain = next((at for at in starts if string.startswith(text[at:])), certain)
        self._held = text[certain:]
        return text[:certain]


def _cleaned(text: str) -> str:
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text
