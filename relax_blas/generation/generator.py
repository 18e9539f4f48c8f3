"""`TextGenerator`: turns prompts and settings into the engine's requests, and those into text."""

import contextlib
import hashlib
import os
import secrets
import weakref
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from tokenizers import Tokenizer
from tqdm import tqdm

from ..host.libraries import import_tvm_without_torch
from .chat import is_chat
from .detokenizer import Detokenizer
from .engine import Engine, Runner
from .folder import TOKENIZER, DamagedFolderError, is_compiled, read_manifest
from .prompts import Prompt, PromptEncoder
from .requests import Call, Reply, Request, Statistics
from .schemas import Constraint, Schemas
from .settings import Settings, is_listed, settings_of

_Item = TypeVar("_Item")
_Counts = int | Sequence[int]
# A batch that takes longer shows a progress bar on a terminal.
_PROGRESS_SECONDS = 2


class Stream(Generic[_Item]):
    """An iterator over a call's results. Closing or dropping it ends the call."""

    def __init__(
        self, items: Iterator[_Item], requests: list[Request], call: Call, owner: Any
    ) -> None:
        self._items, self._requests, self._owner = items, requests, owner
        self.close = weakref.finalize(self, call.cancel)

    def __iter__(self) -> "Stream[_Item]":
        return self

    def __next__(self) -> _Item:
        try:
            return next(self._items)
        except BaseException:
            self.close()
            raise

    @property
    def replies(self) -> list[Reply | None]:
        """For each prompt, its whole reply once that has ended."""
        return [each.reply() if each.finish_reason else None for each in self._requests]

    @property
    def reply(self) -> Reply | None:
        return self.replies[0]


class TextGenerator:
    """Generates text with a causal language model. The calls of all threads share its batches.

    `model` is a folder that `relax-blas compile` wrote. Anything else that command takes is first
    compiled into the cache, with the `options` `max_length`, `dtype`, `quantize`, `kv_dtype`,
    `adapter`, `target` and `tune`. The KV cache grows up to `cache_bytes`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        device: int = 0,
        *,
        cache_bytes: int | None = None,
        prefix_caching: bool = True,
        **options: Any,
    ) -> None:
        folder = Path(model)
        options = {name: value for name, value in options.items() if value is not None}
        cache_bytes = None if cache_bytes is None else int(cache_bytes)
        load = partial(self._load, device=device, cache_bytes=cache_bytes, reuses=prefix_caching)
        if not is_compiled(folder):
            import_tvm_without_torch()
            from .model_cache import load_from_cache

            load_from_cache(os.fspath(model), load, **options)
        elif options:
            raise ValueError(f"{folder} is already compiled, so it takes no {', '.join(options)}")
        else:
            load(folder)
        self.max_length, self.statistics = self._manifest.max_length, Statistics()
        self.has_chat_template = bool(self._manifest.chat_template)
        weakref.finalize(self, self._engine.close)

    def _load(self, folder: Path, device: int, cache_bytes: int | None, reuses: bool) -> None:
        self._manifest = manifest = read_manifest(folder)
        try:
            self._tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))
        except Exception as error:
            raise DamagedFolderError(f"cannot read {folder / TOKENIZER}: {error}") from error
        self._encoder = PromptEncoder(self._tokenizer, manifest)
        self._schemas = Schemas(self._tokenizer, manifest)
        import_tvm_without_torch()
        from .dynamic_runner import DynamicRunner
        from .paged_runner import PagedRunner
        from .runtime import CompiledModel
        from .static_runner import StaticRunner

        model = CompiledModel(folder, manifest, device)
        unpaged = DynamicRunner if "extend" in manifest.functions else StaticRunner
        runner: Runner = (
            PagedRunner(model, cache_bytes, reuses) if manifest.page_size else unpaged(model)
        )
        self._engine = Engine(runner)

    def encode(
        self, prompt: Prompt, chat: bool = True, template_options: Mapping[str, Any] | None = None
    ) -> list[int]:
        """With `chat`, text is a user's message in the model's template, if it has one."""
        return self._encoder.encode(prompt, chat, template_options)

    def tokens(
        self, prompts: Sequence[Prompt], max_new_tokens: _Counts = 256, **settings: Any
    ) -> Stream[tuple[int, int]]:
        """Yields (index of the prompt, next token), up to and including each end of sequence."""
        if isinstance(prompts, str):
            raise TypeError("expected a list of prompts, but got one")
        call = Call(streams=True)
        requests = self._requests(call, prompts, max_new_tokens, settings)
        return self._start(call, requests, ((x.request.index, x.token) for x in call.events()))

    def stream(self, prompt: Prompt, max_new_tokens: int = 256, **settings: Any) -> Stream[str]:
        """The new text, in pieces."""
        call = Call(streams=True)
        requests = self._requests(call, [prompt], max_new_tokens, settings, gives_text=True)
        return self._start(call, requests, (x.text for x in call.events() if x.text))

    def generate(
        self, prompts: str | Sequence[Prompt], max_new_tokens: _Counts = 256, **settings: Any
    ) -> Reply | list[Reply]:
        """The new text for one text or chat, or for each of a list of prompts."""
        is_one, call = isinstance(prompts, str) or is_chat(prompts), Call(streams=False)
        listed: Any = [prompts] if is_one else prompts
        requests = self._requests(call, listed, max_new_tokens, settings)
        replies = {x.index: x.reply() for x in requests if x.is_done}
        with (
            contextlib.closing(self._start(call, requests, call.events())) as events,
            contextlib.nullcontext() if len(requests) < 2 else _progress(len(requests)) as bar,
        ):
            for event in events:
                replies[event.request.index] = event.request.reply()
                if bar is not None:
                    bar.update()
        return replies[0] if is_one else [replies[index] for index in range(len(requests))]

    def _start(self, call: Call, requests: list[Request], items: Iterator[_Item]) -> Stream[_Item]:
        stream, self.statistics = Stream(items, requests, call, self), call.statistics
        if unfinished := call.start(requests):
            self._engine.submit(unfinished)
        return stream

    def _requests(
        self,
        call: Call,
        prompts: Sequence[Prompt],
        max_new_tokens: _Counts,
        given: dict[str, Any],
        gives_text: bool = False,
    ) -> list[Request]:
        """Checks every prompt and setting before any starts."""
        manifest, requests = self._manifest, []
        given = given | {"max_new_tokens": max_new_tokens}
        all_settings = settings_of(given, len(prompts), manifest.vocabulary)
        keys, schemas = _Keys(not is_listed("seed", given.get("seed"))), {}
        for index, (prompt, settings) in enumerate(zip(prompts, all_settings, strict=True)):
            try:
                ids = self.encode(prompt, settings.chat, settings.template_options)
            except ValueError as error:
                if len(prompts) > 1:
                    error.args = (f"prompt {index}: {error}",)
                raise
            constraint = None
            if (schema := settings.json_schema) is not None:
                if id(schema) not in schemas:
                    schemas[id(schema)] = self._schemas.compile(schema)
                constraint = Constraint(schemas[id(schema)], manifest.vocabulary)
            # A continuation keeps the space that its first token starts with. A reply does not.
            earlier = [] if settings.chat and manifest.chat_template else ids
            request = Request(
                call,
                index,
                ids,
                settings,
                max_length=self.max_length,
                end_tokens=self._end_tokens(settings),
                key=keys.next(settings, ids),
                detokenizer=partial(
                    Detokenizer, self._tokenizer, earlier, manifest.clean_up_spaces
                ),
                gives_text=gives_text,
                constraint=constraint,
            )
            requests.append(request)
        return requests

    def _end_tokens(self, settings: Settings) -> list[int]:
        """A special token is not in the text, so as a stop string it is matched by its id."""
        ids = (self._tokenizer.token_to_id(string) for string in settings.stop)
        special = [x for x in ids if x is not None and not self._tokenizer.decode([x])]
        return self._manifest.end_tokens + special if special else self._manifest.end_tokens


class _Keys:
    """The keys of a call's random draws. A seed and a prompt give the same key in any batch.

    If one seed serves all prompts, each repeat of a prompt still gets another key.
    """

    def __init__(self, is_seed_shared: bool) -> None:
        self._is_seed_shared, self._repeats = is_seed_shared, Counter[bytes]()

    def next(self, settings: Settings, prompt: list[int]) -> int:
        if settings.is_greedy:
            return 0
        if settings.seed is None:
            return secrets.randbits(64)
        content = b"%x:" % settings.seed + array("i", prompt).tobytes()
        digest = hashlib.blake2b(content, digest_size=8).digest()
        repeats = self._repeats[digest]
        self._repeats[digest] += self._is_seed_shared
        key = hashlib.blake2b(digest + b"%d" % repeats, digest_size=8).digest()
        return int.from_bytes(key, "little")


def _progress(count: int) -> tqdm:
    options = {"unit": " replies", "leave": False, "disable": None, "delay": _PROGRESS_SECONDS}
    return tqdm(desc="Generating", total=count, **options)
