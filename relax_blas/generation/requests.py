"""A call of a `TextGenerator`, its request for each prompt, and what the caller gets back.

The engine's thread gives a request its tokens. The caller reads them from the call's queue.
"""

from __future__ import annotations

import queue
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .detokenizer import Detokenizer, StopStrings
from .sampling import NO_TOKEN, NOT_FINITE, Logprobs
from .scheduler import Sequence
from .schemas import Constraint
from .settings import Settings


@dataclass
class Statistics:
    """The counts and times of one call. Each sequence's first new token comes from its prefill."""

    prompt_tokens: int = 0
    # Those of them that were found in the cache.
    cached_tokens: int = 0
    # Until each prompt has its first new token.
    prefill_seconds: float = 0.0
    new_tokens: int = 0
    decoded_tokens: int = 0
    # From the call's first new token to its last.
    decode_seconds: float = 0.0
    # Whether a reply stopped at the model's `max_length`.
    reached_max_length: bool = False

    @property
    def tokens_per_second(self) -> float:
        if self.decode_seconds:
            return self.decoded_tokens / self.decode_seconds
        return self.new_tokens / self.prefill_seconds if self.prefill_seconds else 0.0


class Reply(str):
    """The new text for one prompt, and how it came about."""

    # With the token that ended it, which the text lacks.
    tokens: list[int]
    # "stop" for an end of sequence, a stop string or a complete JSON value; else "length".
    finish_reason: str
    stop_string: str | None
    prompt_tokens: int
    cached_tokens: int
    # With the setting `logprobs`, an entry for each token.
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None


class Event(NamedTuple):
    request: Request
    token: int
    text: str
    is_last: bool


class Call:
    """Without `streams`, only each request's last event is delivered."""

    def __init__(self, streams: bool) -> None:
        self.streams, self.statistics = streams, Statistics()
        self._requests: list[Request] = []
        self.pending: list[Event] = []
        self._queue: queue.SimpleQueue[list[Event] | BaseException | None] = queue.SimpleQueue()
        self._start = self._first_token = 0.0
        self._prefilled, self._unfinished, self._is_cancelled = 0, 0, False

    def start(self, requests: list[Request]) -> list[Request]:
        """Returns those that ask for a token."""
        self._requests = [each for each in requests if not each.is_done]
        self._start, self._unfinished = time.perf_counter(), len(self._requests)
        return self._requests

    def flush(self, now: float) -> None:
        """Delivers the events of a step."""
        statistics = self.statistics
        self._first_token = self._first_token or now
        statistics.decode_seconds = now - self._first_token
        if (prefilled := statistics.new_tokens - statistics.decoded_tokens) > self._prefilled:
            self._prefilled, statistics.prefill_seconds = prefilled, now - self._start
        if self.pending:
            events, self.pending = self.pending, []
            self._queue.put(events)

    def fail(self, error: BaseException) -> None:
        self.flush(time.perf_counter())
        self._queue.put(error)
        self._drop_requests()

    def cancel(self) -> None:
        """It takes no lock, so a finalizer may call it. The engine then frees the pages."""
        self._is_cancelled = True
        self._queue.put(None)
        self._drop_requests()

    def _drop_requests(self) -> None:
        # Each request refers to its call, and that cycle would outlast both.
        requests, self._requests = self._requests, []
        for request in requests:
            request.is_done = True

    def events(self) -> Iterator[Event]:
        while self._unfinished and (events := self._queue.get()) is not None:
            if isinstance(events, BaseException):
                raise events
            for event in events:
                if self._is_cancelled:
                    return
                self._unfinished -= event.is_last
                yield event


class Request(Sequence):
    """`key` seeds its draws. With `gives_text`, its events carry text."""

    def __init__(
        self,
        call: Call,
        index: int,
        prompt: list[int],
        settings: Settings,
        *,
        max_length: int,
        end_tokens: Collection[int],
        key: int,
        detokenizer: Callable[[], Detokenizer],
        gives_text: bool = False,
        constraint: Constraint | None = None,
    ) -> None:
        # The last token is never fed to the model, and so needs no place in the cache.
        super().__init__(prompt, min(settings.max_new_tokens, max_length + 1 - len(prompt)))
        self.call, self.index, self.settings, self.key = call, index, settings, key
        self.constraint, self._end_tokens = constraint, end_tokens
        self.adjusts_logits = bool(
            settings.logit_bias or settings.repetition_penalty != 1 or constraint
        )
        self.is_done = not settings.max_new_tokens
        self.finish_reason: str | None = "length" if self.is_done else None
        self._logprobs: list[Logprobs] = []
        self._stops, self._pieces = StopStrings(settings.stop), list[str]()
        # Text that nobody waits for is decoded at once, by the caller.
        self._new_detokenizer = detokenizer
        self._detokenizer = detokenizer() if gives_text or settings.stop else None

    def accept(self, token: int, logprobs: Logprobs | None) -> None:
        """Takes the next token. If that raises, the call has failed."""
        if token == NO_TOKEN:
            reason = "logit_bias bans every token that the JSON schema allows, or "
            may_conflict = self.constraint and self.settings.logit_bias
            raise ValueError(reason + NOT_FINITE if may_conflict else NOT_FINITE)
        call, tokens = self.call, self.tokens
        statistics = call.statistics
        statistics.new_tokens += 1
        if len(tokens) > self.prompt_length:
            statistics.decoded_tokens += 1
        else:
            statistics.prompt_tokens += self.prompt_length
            statistics.cached_tokens += self.cached_tokens
        tokens.append(token)
        if logprobs:
            self._logprobs.append(logprobs)
        is_end = token in self._end_tokens
        stops = is_end or (self.constraint is not None and self.constraint.consume(token))
        is_last, text = stops or len(tokens) == self.final_length, ""
        if self._detokenizer:
            text = "" if is_end else self._detokenizer.add(token)
            text = self._stops.add(text + self._detokenizer.rest() if is_last else text, is_last)
            self._pieces.append(text)
            if self._stops.found:
                stops = is_last = True
        if is_last:
            self.is_done, self.finish_reason = True, "stop" if stops else "length"
            is_cut = self.final_length - self.prompt_length < self.settings.max_new_tokens
            statistics.reached_max_length |= is_cut and not stops
        if is_last or call.streams:
            call.pending.append(Event(self, token, text, is_last))

    def reply(self) -> Reply:
        """Only once it has a `finish_reason`."""
        assert self.finish_reason
        tokens, has_logprobs = self.tokens[self.prompt_length :], self.settings.logprobs is not None
        if self._detokenizer:
            reply = Reply("".join(self._pieces))
        else:
            shown = [token for token in tokens if token not in self._end_tokens]
            reply = Reply(self._new_detokenizer().rest(shown))
        reply.tokens, reply.finish_reason = tokens, self.finish_reason
        reply.stop_string = self._stops.found
        reply.prompt_tokens, reply.cached_tokens = self.prompt_length, self.cached_tokens
        reply.logprobs = [x.chosen for x in self._logprobs] if has_logprobs else None
        reply.top_logprobs = [x.alternatives for x in self._logprobs] if has_logprobs else None
        return reply
