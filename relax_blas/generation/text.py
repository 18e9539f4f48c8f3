"""Turns tokens into text as they come."""

from collections.abc import Sequence

from tokenizers import Tokenizer

# Enough for a decoder to tell how a token joins those before it.
_CONTEXT = 8
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
# `clean_up_tokenization_spaces` removes the spaces from each of these, in this order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Text:
    """What follows `earlier`. A character that is split over tokens waits for its last one."""

    def __init__(
        self, tokenizer: Tokenizer, earlier: Sequence[int], clean_up_spaces: bool = False
    ) -> None:
        self._clean_up_spaces, self._held = clean_up_spaces, ""
        self._tokenizer, self._tokens = tokenizer, list(earlier[-_CONTEXT:])
        # They must not start inside a character, which would spoil those that follow.
        while tokenizer.decode(self._tokens).startswith(_UNFINISHED):
            del self._tokens[0]
        self._shown = len(self._tokens)

    def add(self, token: int) -> str:
        self._tokens.append(token)
        piece = self._unshown()
        if not piece or piece.endswith(_UNFINISHED):
            return ""
        self._tokens = self._tokens[self._shown :]
        self._shown = len(self._tokens)
        if not self._clean_up_spaces:
            return piece
        self._held += piece
        # What follows may yet remove a space that is this near the end.
        if " " in self._held[-3:]:
            return ""
        piece, self._held = self._held, ""
        return _cleaned(piece)

    def rest(self) -> str:
        piece = self._held + self._unshown()
        return _cleaned(piece) if self._clean_up_spaces else piece

    def _unshown(self) -> str:
        before = self._tokenizer.decode(self._tokens[: self._shown])
        return self._tokenizer.decode(self._tokens)[len(before) :]


def _cleaned(text: str) -> str:
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text
