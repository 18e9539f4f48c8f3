"""`TextGenerator`: batches prompts, and runs the loop of prefill, sampling and decode."""

import contextlib
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from .chat import is_chat
from .detokenizer import Detokenizer
from .folder import MAX_BATCH_SIZE, TOKENIZER, DamagedFolderError, is_compiled, read_manifest
from .prompts import Prompt, PromptEncoder
from .sampling import NO_TOKEN, NOT_FINITE, check_settings, draw


@dataclass
class Statistics:
    """The counts and times of one call. Each sequence's first new token comes from its prefill."""

    prompt_tokens: int = 0
    prefill_seconds: float = 0.0
    new_tokens: int = 0
    decoded_tokens: int = 0
    decode_seconds: float = 0.0
    # Whether a sequence stopped because the cache was full.
    reached_max_length: bool = False

    @property
    def tokens_per_second(self) -> float:
        if self.decoded_tokens:
            return self.decoded_tokens / self.decode_seconds
        return self.new_tokens / self.prefill_seconds if self.new_tokens else 0.0


class TextGenerator:
    """Generates text with a causal language model, for one thread and one call at a time.

    `model` is a folder that `relax-blas compile` wrote. Anything else that command takes is first
    compiled into the cache, with the `options` `max_length`, `dtype`, `quantize`, `target` and
    `tune`.
    """

    def __init__(self, model: str | os.PathLike[str], device: int = 0, **options: Any) -> None:
        folder = Path(model)
        if not is_compiled(folder):
            from .compiling import load_from_cache

            load_from_cache(os.fspath(model), lambda cached: self._load(cached, device), **options)
        elif options:
            raise ValueError(f"{folder} is already compiled, so it takes no {', '.join(options)}")
        else:
            self._load(folder, device)
        self._batch: Any = None
        self._call: object = None
        self.max_length, self.statistics = self._manifest.max_length, Statistics()

    def _load(self, folder: Path, device: int) -> None:
        self._manifest = read_manifest(folder)
        try:
            self._tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))
        except Exception as error:
            raise DamagedFolderError(f"cannot read {folder / TOKENIZER}: {error}") from error
        self._encoder = PromptEncoder(self._tokenizer, self._manifest)
        with _without_torch():
            from .steps import CompiledModel
        self._model = CompiledModel(folder, self._manifest, device)

    def encode(self, prompt: Prompt, chat: bool = True) -> list[int]:
        """With `chat`, text is a user's message in the model's template, if it has one."""
        return self._encoder.encode(prompt, chat)

    def tokens(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int = 256,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        chat: bool = True,
    ) -> Iterator[tuple[int, int]]:
        """Yields (index of the prompt, next token), up to and including each end of sequence."""
        check_settings(temperature, top_p)
        if max_new_tokens < 0 or (seed or 0) < 0:
            raise ValueError("the seed and the number of new tokens cannot be negative")
        if isinstance(prompts, str):
            raise TypeError("expected a list of prompts, but got one")
        encoded = [self.encode(prompt, chat) for prompt in prompts]
        rngs = np.random.default_rng(seed).spawn(len(encoded))
        call, statistics = object(), Statistics()
        self._call, self.statistics = call, statistics

        def choose(batch: Any, indices: list[int]) -> Callable[[], list[int]]:
            if not temperature:
                return batch.ask_tokens()
            rows = zip(batch.logits, indices, strict=True)
            drawn = [draw(x, temperature, top_p, rngs[i]) for x, i in rows]
            batch.set_tokens(drawn)
            return lambda: drawn

        def run() -> Iterator[tuple[int, int]]:
            for indices in _batches(encoded, self.max_length + 1 - max_new_tokens):
                steps = self._steps(indices, encoded, max_new_tokens, choose)
                while self._is_current(call) and (step := next(steps, None)):
                    yield step

        return run() if max_new_tokens else iter(())

    def _is_current(self, call: object) -> bool:
        if call is not self._call:
            raise RuntimeError("a later call of this TextGenerator has taken over its cache")
        return True

    def _steps(
        self, indices: list[int], encoded: list[list[int]], max_new: int, choose: Any
    ) -> Iterator[tuple[int, int]]:
        from .steps import Batch

        prompts, statistics = [encoded[index] for index in indices], self.statistics
        if self._batch is None or self._batch.size != len(prompts):
            self._batch = None  # Frees the old KV cache before the new one is allocated.
            self._batch = Batch(self._model, len(prompts))
        batch, start = self._batch, time.perf_counter()
        batch.prefill(prompts)
        statistics.prompt_tokens += sum(map(len, prompts))
        statistics.prefill_seconds += time.perf_counter() - start
        # The last token is never fed to the model, and so needs no slot in the cache.
        count, active = min(max_new, self.max_length + 1 - max(map(len, prompts))), set(indices)
        start = time.perf_counter() - statistics.decode_seconds
        # A GPU starts each step before the host knows whether it is needed, and so never idles.
        runs_ahead = self._manifest.device == "cuda"
        for step in range(count):
            read, is_last = choose(batch, indices), step + 1 == count
            if runs_ahead and not is_last:
                batch.decode()
            chosen = zip(indices, read(), strict=True)
            new = {index: token for index, token in chosen if index in active}
            if NO_TOKEN in new.values():
                raise ValueError(NOT_FINITE)
            active = {i for i, token in new.items() if token not in self._manifest.end_tokens}
            statistics.new_tokens += len(new)
            if step:
                statistics.decoded_tokens += len(new)
                statistics.decode_seconds = time.perf_counter() - start
            if active and not runs_ahead and not is_last:
                batch.decode()
            statistics.reached_max_length |= bool(active) and is_last and count < max_new
            yield from new.items()
            if not active:
                return

    def stream(self, prompt: Prompt, max_new_tokens: int = 256, **settings: Any) -> Iterator[str]:
        """The new text, in pieces. `settings` are those of `tokens`."""
        return (piece for _, piece in self._pieces([prompt], max_new_tokens, settings))

    def generate(
        self, prompts: str | Sequence[Prompt], max_new_tokens: int = 256, **settings: Any
    ) -> str | list[str]:
        """The new text for one text, or for each of a list of prompts."""
        if isinstance(prompts, str) or is_chat(prompts):
            return "".join(self.stream(prompts, max_new_tokens, **settings))  # type: ignore[arg-type]
        texts = [""] * len(prompts)
        for index, piece in self._pieces(prompts, max_new_tokens, settings):
            texts[index] += piece
        return texts

    def _pieces(
        self, prompts: Sequence[Prompt], max_new: int, settings: dict[str, Any]
    ) -> Iterator[tuple[int, str]]:
        chat = settings.get("chat", True) and bool(self._manifest.chat_template)
        encoded = [self.encode(prompt, chat) for prompt in prompts]
        # A continuation keeps the space that its first token starts with. A reply does not.
        clean_up = self._manifest.clean_up_spaces
        texts = [Detokenizer(self._tokenizer, [] if chat else ids, clean_up) for ids in encoded]
        steps = self.tokens(encoded, max_new, **settings)
        eos = self._manifest.end_tokens
        pieces = ((i, texts[i].add(token)) for i, token in steps if token not in eos)
        rests = ((index, text.rest()) for index, text in enumerate(texts))
        return (each for each in itertools.chain(pieces, rests) if each[1])


def _batches(prompts: list[list[int]], longest_unclipped: int) -> list[list[int]]:
    """A batch ends when its longest prompt fills the cache, so such prompts are batched apart."""
    groups: dict[int, list[int]] = {}
    for index, prompt in enumerate(prompts):
        groups.setdefault(max(len(prompt), longest_unclipped), []).append(index)
    size = MAX_BATCH_SIZE
    return [each[i : i + size] for each in groups.values() for i in range(0, len(each), size)]


@contextlib.contextmanager
def _without_torch() -> Iterator[None]:
    """Hides torch from tvm-ffi, which would spend seconds importing it if it is installed."""
    if "torch" in sys.modules:
        yield
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]
