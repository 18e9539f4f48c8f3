"""Turns a prompt into the tokens that `transformers` gives for it."""

import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from tokenizers import Tokenizer

from .chat import Messages, is_chat, render_in_pieces
from .folder import Manifest

# Text, the messages of a chat, or tokens.
Prompt = str | Messages | Sequence[int]
_Options = Mapping[str, Any] | None

# Truncating a text changes only the tokens near the cut: far fewer than this many.
_SLACK_TOKENS = 1024
# Private-use characters, which enclose a message's control tokens on their way through a template.
_OPEN, _CLOSE = "\U000f0000", "\U000f0001"


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, manifest: Manifest) -> None:
        self._tokenizer, self._manifest = tokenizer, manifest
        tokenizer.encode_special_tokens = manifest.split_special_tokens
        longest_first = sorted(manifest.control_tokens or (), key=len, reverse=True)
        self._control = "|".join(map(re.escape, longest_first))

    def encode(self, prompt: Prompt, chat: bool, options: _Options = None) -> list[int]:
        """`options` are variables for the chat template."""
        if isinstance(prompt, str) and chat and self._manifest.chat_template:
            tokens = self._from_messages([{"role": "user", "content": prompt}], options)
        elif isinstance(prompt, str):
            tokens = self._if_it_fits([prompt], partial(self._from_text, add_special_tokens=True))
        elif is_chat(prompt):
            tokens = self._from_messages(prompt, options)  # type: ignore[arg-type]
        else:
            self._check_length(len(prompt))
            tokens = list(map(operator.index, prompt))  # type: ignore[arg-type]
        if not tokens:
            raise ValueError("the prompt is empty")
        for token in min(tokens), max(tokens):
            if not 0 <= token < self._manifest.vocabulary:
                raise ValueError(f"the prompt has the token {token}, which the model lacks")
        return tokens

    def _check_length(self, count: int, is_exact: bool = True) -> None:
        if count > (limit := self._manifest.max_length):
            raise ValueError(
                f"the prompt has {count if is_exact else f'more than {limit}'} tokens, but the "
                f"model was compiled with --max-length {limit}"
            )

    def _if_it_fits(self, pieces: Iterable[str], tokenize: Callable[[str], list[int]]) -> list[int]:
        """Tokenizes prefixes of doubling length, to refuse a huge prompt without tokenizing it all.

        Counting characters would not do: a tokenizer may drop them, or merge any number into one.
        """
        parts, length, prefix = [], 0, 4 * (self._manifest.max_length + _SLACK_TOKENS)
        for piece in pieces:
            parts.append(piece)
            length += len(piece)
            while length > 2 * prefix:
                parts = ["".join(parts)]
                self._check_length(len(tokenize(parts[0][:prefix])) - _SLACK_TOKENS, is_exact=False)
                prefix *= 2
        tokens = tokenize("".join(parts))
        self._check_length(len(tokens))
        return tokens

    def _from_messages(self, messages: Messages, options: _Options) -> list[int]:
        template, variables = self._manifest.chat_template, self._manifest.special_tokens
        if not template:
            raise ValueError("the model has no chat template, so it takes only text")
        if not self._control:
            return self._if_it_fits(
                render_in_pieces(template, messages, variables, options=options), self._from_text
            )
        pieces = render_in_pieces(template, messages, variables, self._marked, options)
        return self._if_it_fits(pieces, self._from_marked_text)

    def _from_text(self, text: str, add_special_tokens: bool = False) -> list[int]:
        infilling = self._manifest.infilling
        if infilling and infilling["fill_token"] in text:
            return self._from_infilling(text, infilling, add_special_tokens)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError("the prompt is not valid UTF-8") from error
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def _from_infilling(
        self, text: str, infilling: dict[str, Any], add_special_tokens: bool
    ) -> list[int]:
        """Code Llama's fill-in-the-middle: the model gets a prefix and a suffix."""
        before, _, after = text.partition(infilling["fill_token"])
        if infilling["fill_token"] in after:
            raise ValueError(f"the prompt has more than one {infilling['fill_token']}")
        if not after:
            return self._from_text(before, add_special_tokens)
        tokens = infilling["prefix"] + self._from_text(f" {before}")
        tokens += infilling["suffix"] + self._from_text(after) + infilling["middle"]
        return infilling["bos"] + tokens + infilling["eos"] if add_special_tokens else tokens

    def _marked(self, text: str) -> str:
        clean = text.replace(_OPEN, "").replace(_CLOSE, "")
        return re.sub(self._control, rf"{_OPEN}\g<0>{_CLOSE}", clean)

    def _from_marked_text(self, text: str) -> list[int]:
        """Tokenizes marked control tokens as plain text. A template may also leave a lone mark."""
        first, *rest = re.split(f"{_OPEN}({self._control}){_CLOSE}|[{_OPEN}{_CLOSE}]", text)
        tokens = self._from_text(first)
        for control, plain in zip(rest[::2], rest[1::2], strict=True):
            if control:
                spelled = self._in_mid_text(control, self._without_added_tokens)
                if self._tokenizer.token_to_id(control) in spelled:
                    raise ValueError(f"a message has {control}, which cannot be made plain text")
                tokens += spelled
            if plain:
                tokens += self._in_mid_text(plain, self._from_text)
        return tokens

    def _in_mid_text(self, text: str, tokenize: Callable[[str], list[int]]) -> list[int]:
        """Tokenizes after a dummy line break, as SentencePiece prepends a space to a text."""
        lead, tokens = self._from_text("\n"), tokenize(f"\n{text}")
        return tokens[len(lead) :] if tokens[: len(lead)] == lead else tokenize(text)

    def _without_added_tokens(self, text: str) -> list[int]:
        bare = Tokenizer(self._tokenizer.model)
        bare.normalizer = self._tokenizer.normalizer
        bare.pre_tokenizer = self._tokenizer.pre_tokenizer
        return bare.encode(text).ids
