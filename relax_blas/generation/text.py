"""Turns tokens into text as they come."""

from collections.abc import Sequence

from tokenizers import Tokenizer

# Enough for a decoder to tell how a token joins those before it.
_CONTEXT = 8
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Text:
    """What follows `earlier`. A character that is split over tokens waits for its last one."""

    def __init__(self, tokenizer: Tokenizer, earlier: Sequence[int]) -> None:
        self._tokenizer, self._tokens = tokenizer, list(earlier[-_CONTEXT:])
        # They must not start inside a character, which would spoil those that follow.
        while tokenizer.decode(self._tokens).startswith(_UNFINISHED):
            del self._tokens[0]
        self._shown = len(self._tokens)

    def add(self, token: int) -> str:
        self._tokens.append(token)
        piece = self.rest()
        if not piece or piece.endswith(_UNFINISHED):
            return ""
        self._tokens = self._tokens[self._shown :]
        self._shown = len(self._tokens)
        return piece

    def rest(self) -> str:
        before = self._tokenizer.decode(self._tokens[: self._shown])
        return self._tokenizer.decode(self._tokens)[len(before) :]
