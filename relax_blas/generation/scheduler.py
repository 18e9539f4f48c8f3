"""Continuous batching: chooses the tokens of each step, and their pages. It touches no device.

A step may be scheduled while the one before it still runs. A token that the earlier step has yet
to sample then has a placeholder, and the device substitutes it.
"""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ..descriptions.sizes import ceil_div
from .pages import PagePool, page_hash

# In place of a page that has left its layers' window.
_RELEASED = -1
# The share of the running sequences that may wait for a page.
_MOST_STALLED = 0.25


class Group(NamedTuple):
    """The layers with one window, which share a page table."""

    pages: int
    window: int | None = None


@dataclass(frozen=True)
class Limits:
    """What a model and its device allow. A step may have at least as many tokens as sequences."""

    max_length: int
    step_tokens: int
    sequences: int
    page_size: int = 1
    groups: tuple[Group, ...] = ()
    prefix_caching: bool = False
    # A sequence that grows beyond this length gets other rotary frequencies, at every position.
    rope_switch: int | None = None


def fewest_pages(length: int, page_size: int, window: int | None) -> int:
    """The pages with which a sequence of this length can always advance."""
    pages = ceil_div(length, page_size)
    return pages if window is None else min(pages, ceil_div(window, page_size) + 1)


class Sequence:
    """Whoever runs a step appends its sampled token to `tokens`. Anyone may set `is_done`."""

    def __init__(self, prompt: Iterable[int], max_new_tokens: int) -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(self.tokens)
        self.final_length = self.prompt_length + max_new_tokens
        self.is_done = False
        # How many of the prompt's tokens were found in the cache.
        self.cached_tokens = 0

        # `length` also counts a token that is being sampled, in row `row` of the last step.
        self.length, self.row = self.prompt_length, 0
        # The rest is valid while it runs. The first `computed` tokens are in the cache.
        self.computed = 0
        # Its row in the page tables, and in whatever else the device keeps for each sequence.
        self.seat = -1
        self.pages: list[list[int]] = []
        self.hashes: list[bytes] = []
        self.published = 0
        self.is_beyond_switch = False
        self.priority = (0, 0)


Scheduled = TypeVar("Scheduled", bound=Sequence)


@dataclass
class Step(Generic[Scheduled]):
    """Each sequence has a run of `counts[i]` tokens, which ends at the position `lengths[i]`."""

    sequences: list[Scheduled] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    # The runs, packed. -1 - i stands for the token that row i of the step before samples.
    ids: list[int] = field(default_factory=list)
    # The rows that get no token, since their prompt goes on in a later step.
    partial: list[int] = field(default_factory=list)
    # The sequences that have got their seat in this step.
    admitted: list[Scheduled] = field(default_factory=list)


class Scheduler(Generic[Scheduled]):
    """Running sequences come first, oldest first. One that gets no page stalls until another ends.

    If too many stall, the youngest is preempted. It waits again, and later recomputes whatever of
    its tokens is no longer cached.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pools = [PagePool(group.pages) for group in limits.groups]
        # For each group, the pages of each seat. Entries that a step does not read are stale.
        shape = limits.sequences, ceil_div(limits.max_length, limits.page_size)
        self.tables = [np.zeros(shape, "int32") for _ in limits.groups]
        self.running: list[Scheduled] = []
        self._waiting: list[tuple[tuple[int, int], Scheduled]] = []
        self._free_seats = list(range(limits.sequences))
        self._windows = [(i, x.window) for i, x in enumerate(limits.groups) if x.window]
        self._added = self._turn = 0

    def add(self, sequences: Iterable[Scheduled]) -> None:
        """Sequences that are added together take turns with those that wait already.

        Those that may run longest go first, so that none is left to finish in a batch of its own.
        """
        longest_first = sorted(sequences, key=lambda x: x.length - x.final_length)
        for turn, sequence in enumerate(longest_first, self._turn):
            self._added += 1
            sequence.priority = turn, self._added
            self._wait(sequence)

    @property
    def unfinished(self) -> list[Scheduled]:
        waiting = (sequence for _, sequence in sorted(self._waiting))
        return [x for x in (*self.running, *waiting) if not x.is_done]

    @property
    def is_idle(self) -> bool:
        return not (self.running or self._waiting)

    def schedule(self) -> Step[Scheduled] | None:
        """All steps but the last one must have got their tokens."""
        self._retire()
        step, running = Step[Scheduled](), self.running
        size, room, count = self.limits.page_size, self.limits.step_tokens, len(running)
        row = 0
        while row < len(running):
            sequence = running[row]
            wanted = sequence.length - sequence.computed
            # Most steps of a sequence add one token to a page that it has.
            if wanted > 1 or not sequence.computed % size:
                # Each later sequence keeps room for one token.
                wanted = min(wanted, room - len(step.ids) - (len(running) - row - 1))
                wanted = self._reserve(sequence, wanted)
            if wanted:
                self._append(step, sequence, wanted)
            elif row + 1 - len(step.sequences) > _MOST_STALLED * len(running):
                self._preempt(running.pop())
                continue
            row += 1
        while len(running) >= count and len(step.ids) < room and (new := self._admit()):
            step.admitted.append(new)
            wanted = min(new.length - new.computed, room - len(step.ids))
            self._append(step, new, self._reserve(new, wanted))
            if new.computed < new.length - 1:
                break
        return step if step.sequences else None

    def _retire(self) -> None:
        switch, kept = self.limits.rope_switch, []
        for sequence in self.running:
            if sequence.is_done or sequence.length == sequence.final_length:
                self._release(sequence)
            elif switch and sequence.length > switch and not sequence.is_beyond_switch:
                self._preempt(sequence)
            else:
                kept.append(sequence)
        self.running = kept

    def _append(self, step: Step[Scheduled], sequence: Scheduled, count: int) -> None:
        start, row = sequence.computed, len(step.sequences)
        sequence.computed = end = start + count
        step.ids += sequence.tokens[start:end]
        if end > len(sequence.tokens):
            step.ids.append(-1 - sequence.row)
        step.sequences.append(sequence)
        step.counts.append(count)
        step.lengths.append(end)
        if end == sequence.length:
            sequence.length, sequence.row = end + 1, row
        else:
            step.partial.append(row)
        if count > 1:
            # Each layer writes all of a step's keys before it attends, so later rows may share.
            self._publish(sequence)

    def _reserve(self, sequence: Scheduled, count: int) -> int:
        """Allocates pages for up to `count` more tokens, and returns for how many it could."""
        size = self.limits.page_size
        self._publish(sequence)
        for group, window in self._windows:
            pages, index = sequence.pages[group], self._first_page(sequence.computed, window)
            while (index := index - 1) >= 0 and pages[index] != _RELEASED:
                self.pools[group].release(pages[index])
                pages[index] = _RELEASED
        for pool, pages in zip(self.pools, sequence.pages, strict=True):
            count = min(count, (len(pages) + pool.available) * size - sequence.computed)
        for pool, pages, table in zip(self.pools, sequence.pages, self.tables, strict=True):
            for index in range(len(pages), ceil_div(sequence.computed + count, size)):
                pages.append(pool.allocate())
                table[sequence.seat, index] = pages[-1]
        return count

    def _first_page(self, position: int, window: int | None) -> int:
        """The first page that the token at this position attends to."""
        return max(0, position + 1 - window) // self.limits.page_size if window else 0

    def _admit(self) -> Scheduled | None:
        while self._waiting and self._waiting[0][1].is_done:
            heapq.heappop(self._waiting)
        if not (self._waiting and self._free_seats):
            return None
        sequence, limits = self._waiting[0][1], self.limits
        if len(sequence.tokens) < sequence.length:
            return None
        is_beyond = bool(limits.rope_switch and sequence.length > limits.rope_switch)
        if is_beyond != sequence.is_beyond_switch:
            sequence.is_beyond_switch, sequence.hashes = is_beyond, []
        self._share_prefix(sequence)
        # A spare page for each running sequence keeps the new one from being preempted at once.
        for pool, pages, group in zip(self.pools, sequence.pages, limits.groups, strict=True):
            needed = fewest_pages(sequence.length, limits.page_size, group.window)
            held = len(pages) - pages.count(_RELEASED)
            if max(needed - held, 1) + len(self.running) > pool.available:
                self._release_pages(sequence)
                return None
        heapq.heappop(self._waiting)
        self._turn = max(self._turn, sequence.priority[0])
        sequence.seat = heapq.heappop(self._free_seats)
        for pages, table in zip(sequence.pages, self.tables, strict=True):
            table[sequence.seat, : len(pages)] = pages
        if sequence.length == sequence.prompt_length:
            sequence.cached_tokens = sequence.computed
        self.running.append(sequence)
        return sequence

    def _share_prefix(self, sequence: Scheduled) -> None:
        """Takes the longest known prefix. The last token is always computed, for its logits."""
        size, groups = self.limits.page_size, self.limits.groups
        most = (sequence.length - 1) // size if self.limits.prefix_caching else 0
        hashes, longest = self._hashes(sequence, most), 0
        # For each group, the page after the last one that it lacks.
        known_from = [0] * len(groups)
        for index in range(most):
            for group, pool in enumerate(self.pools):
                if not pool.has(hashes[index]):
                    known_from[group] = index + 1
            firsts = (self._first_page((index + 1) * size, group.window) for group in groups)
            if all(known <= first for known, first in zip(known_from, firsts, strict=True)):
                longest = index + 1
        sequence.pages = []
        for pool, (_, window) in zip(self.pools, groups, strict=True):
            first = self._first_page(longest * size, window)
            sequence.pages.append([_RELEASED] * first + [*map(pool.share, hashes[first:longest])])
        sequence.computed, sequence.published = longest * size, longest

    def _hashes(self, sequence: Scheduled, count: int) -> list[bytes]:
        size, hashes = self.limits.page_size, sequence.hashes
        for index in range(len(hashes), count):
            previous = hashes[-1] if hashes else bytes([sequence.is_beyond_switch]) * 16
            hashes.append(page_hash(previous, sequence.tokens[index * size : (index + 1) * size]))
        return hashes

    def _publish(self, sequence: Scheduled) -> None:
        if not self.limits.prefix_caching:
            return
        full = min(sequence.computed, len(sequence.tokens)) // self.limits.page_size
        hashes = self._hashes(sequence, full)
        for pool, pages in zip(self.pools, sequence.pages, strict=True):
            for index in range(sequence.published, full):
                if pages[index] != _RELEASED:
                    pool.publish(pages[index], hashes[index])
        sequence.published = full

    def _release_pages(self, sequence: Scheduled) -> None:
        """The last first, so that it is evicted first: a prefix is of use without its end."""
        for pool, pages in zip(self.pools, sequence.pages, strict=True):
            for page in reversed(pages):
                if page != _RELEASED:
                    pool.release(page)
        sequence.pages = []

    def _release(self, sequence: Scheduled) -> None:
        self._publish(sequence)
        self._release_pages(sequence)
        heapq.heappush(self._free_seats, sequence.seat)

    def _preempt(self, sequence: Scheduled) -> None:
        self._release(sequence)
        self._wait(sequence)

    def _wait(self, sequence: Scheduled) -> None:
        heapq.heappush(self._waiting, (sequence.priority, sequence))
