"""The scheduler and its pages, on a simulated model whose next token depends on all it can see."""

import random
from dataclasses import replace

import pytest

from relax_blas.generation.folder import Manifest
from relax_blas.generation.kv_cache import plan_limits
from relax_blas.generation.scheduler import Group, Limits, Scheduler, Sequence, fewest_pages

END, VOCABULARY = 0, 29


def next_token(context, is_beyond_switch):
    return hash((*context, is_beyond_switch)) % VOCABULARY


def alone(prompt, count, switch=None):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + count and END not in tokens[len(prompt) :]:
        tokens.append(next_token(tokens, bool(switch and len(tokens) > switch)))
    return tokens


class Device:
    """A slot holds the whole context of the token that was written there."""

    def __init__(self, limits, runs_ahead=False):
        self.scheduler, self._limits, self._ahead = Scheduler(limits), limits, int(runs_ahead)
        self._slots = [{} for _ in limits.groups]
        self._sampled, self._in_flight, self._contexts = [], [], {}
        self.steps, self.computed = [], 0

    def _slot(self, group, sequence, position):
        page, within = divmod(position, self._limits.page_size)
        return self.scheduler.tables[group][sequence.seat, page], within

    def _run(self, step):
        limits, ids = self._limits, iter(step.ids)
        assert sum(step.counts) == len(step.ids) <= limits.step_tokens and min(step.counts) > 0
        assert len({x.seat for x in step.sequences}) == len(step.sequences) <= limits.sequences
        assert all(x.size <= x.limit for x in self.scheduler.pools)
        runs, written = list(zip(step.sequences, step.counts, step.lengths, strict=True)), set()
        for sequence, count, length in runs:
            new = (self._sampled[-1 - x] if (x := next(ids)) < 0 else x for _ in range(count))
            context = self._contexts[sequence] = (*sequence.tokens[: length - count], *new)
            for group, slots in enumerate(self._slots):
                for position in range(length - count, length):
                    slot = self._slot(group, sequence, position)
                    assert (group, slot) not in written
                    written.add((group, slot))
                    slots[slot] = context[: position + 1], sequence.is_beyond_switch
        for sequence, count, length in runs:
            for group, (_, window) in enumerate(limits.groups):
                for position in range(max(0, length - count + 1 - (window or length)), length):
                    wanted = self._contexts[sequence][: position + 1], sequence.is_beyond_switch
                    assert self._slots[group][self._slot(group, sequence, position)] == wanted
        self._sampled = [next_token(self._contexts[x], x.is_beyond_switch) for x in step.sequences]
        self.steps.append(step)
        self.computed += len(step.ids)

    def step(self):
        if step := self.scheduler.schedule():
            self._run(step)
            self._in_flight.append((step, self._sampled))
        while len(self._in_flight) > (self._ahead if step else 0):
            done, tokens = self._in_flight.pop(0)
            for row, (sequence, token) in enumerate(zip(done.sequences, tokens, strict=True)):
                if not sequence.is_done and row not in done.partial:
                    sequence.tokens.append(token)
                    sequence.is_done = token == END or len(sequence.tokens) == sequence.final_length

    def finish(self, *sequences):
        self.scheduler.add(sequences)
        for _ in range(20_000):
            if self.scheduler.is_idle and not self._in_flight:
                assert all(pool.available == pool.limit for pool in self.scheduler.pools)
                return sequences
            self.step()
        raise AssertionError("it makes no progress")


@pytest.mark.parametrize("seed", range(120))
def test_no_crowd_changes_a_token_or_leaks_a_page(seed):
    rng, length = random.Random(seed), 40
    size, seats = rng.choice([1, 2, 4, 16]), rng.randint(1, 8)
    windows = rng.choice([[None], [None], [None, 5], [1], [4, None, 9], [8]])
    spare = rng.choice([0, 1, 5, 30, 500])
    groups = tuple(Group(fewest_pages(length, size, x) + spare, x) for x in windows)
    switch = rng.choice([None, None, 16, 21])
    limits = Limits(
        length, seats + rng.choice([0, 3, 50]), seats, size, groups, seed % 4 > 0, switch
    )
    device, requests, dropped = Device(limits, runs_ahead=seed % 3 > 0), [], set()
    for _ in range(25):
        earlier = rng.choice(requests)[0].tokens if requests and rng.random() < 0.7 else []
        prompt = earlier[: rng.randint(0, length - 1)]
        prompt += rng.choices([1, 2], k=rng.randint(not prompt, min(length - len(prompt), 12)))
        count = min(rng.randint(1, 30), length + 1 - len(prompt))
        requests.append((Sequence(prompt, count), alone(prompt, count, switch)))
        device.scheduler.add([requests[-1][0]])
        for _ in range(rng.choice([0, 0, 1, 6])):
            device.step()
        if rng.random() < 0.15:
            dropped.add(victim := rng.choice(requests)[0])
            victim.is_done = True
    device.finish()
    for sequence, expected in requests:
        assert sequence.tokens == expected[: len(sequence.tokens) if sequence in dropped else None]


_ROOMY = Limits(64, 16, 4, 4, (Group(64),), prefix_caching=True)


def test_a_prefix_is_computed_once_within_a_step_and_after_its_owner_has_finished():
    device, shared = Device(_ROOMY), list(range(1, 9))
    first, second = device.finish(Sequence([*shared, 1], 1), Sequence([*shared, 2], 1))
    assert (len(device.steps), device.computed, second.cached_tokens) == (1, 10, 8)
    # The last token is computed for its logits. Equal pages after another prefix are not shared.
    whole, moved = device.finish(Sequence(shared, 1), Sequence([*shared[4:], *shared[4:], 1], 1))
    assert [x.cached_tokens for x in (first, whole, moved)] == [0, 4, 0]


@pytest.mark.parametrize("windows", [[None], [None, 6]])
def test_a_reply_is_the_prefix_of_the_next_turn(windows):
    device = Device(replace(_ROOMY, groups=tuple(Group(64, x) for x in windows)), runs_ahead=True)
    prompt = next(x for n in range(1, 99) if END not in alone(x := [n] * 10, 15))
    (first,) = device.finish(Sequence(prompt, 15))
    assert device.finish(Sequence([*first.tokens, 3], 1))[0].cached_tokens == 24


def test_a_long_prompt_goes_in_chunks_beside_a_decoding_sequence():
    device = Device(_ROOMY)
    prompt = next(x for n in range(1, 99) if END not in alone(x := [n], 9))
    device.finish(Sequence(prompt, 9), Sequence([2] * 40, 1))
    assert [step.counts for step in device.steps[:4]] == [[1, 15], [1, 15], [1, 10], [1]]


def _endless(length, count, how_many):
    """Sequences that no end token cuts short."""
    prompts = ([n] * length for n in range(1, 999))
    fitting = (x for x in prompts if END not in alone(x, count))
    return [Sequence(next(fitting), count) for _ in range(how_many)]


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_sequence_without_a_page_waits_for_one_and_is_not_computed_again(runs_ahead):
    device = Device(Limits(64, 64, 4, 4, (Group(11),)), runs_ahead)
    sequences = [*_endless(4, 7, 1), *_endless(2, 9, 3)]
    device.finish(*sequences)
    assert any(len(step.sequences) == 3 for step in device.steps[:8])
    assert device.computed == sum(len(x.tokens) - 1 for x in sequences)


def test_the_longest_reply_of_a_call_starts_first():
    device = Device(Limits(64, 16, 2, 4, (Group(64),)))
    device.finish(*_endless(1, 2, 4), *_endless(1, 8, 1))
    assert len(device.steps) == 8


def test_a_window_gives_its_old_pages_back():
    device = Device(Limits(64, 4, 1, 4, (Group(64), Group(64, 6))))
    device.finish(Sequence([1] * 60, 1))
    assert [pool.size for pool in device.scheduler.pools] == [15, 3]


def test_a_later_call_does_not_wait_for_all_of_an_earlier_one():
    device, late = Device(_ROOMY), Sequence([5], 1)
    device.scheduler.add(Sequence([n], 1) for n in range(1, 200))
    device.step()
    device.scheduler.add([late])
    device.step()
    assert late.is_done


@pytest.mark.parametrize("budget", [None, 20_000, 1 << 20, 1 << 30])
def test_a_budget_holds_the_longest_sequence_and_is_never_exceeded(budget):
    layers = {"page_size": 4, "windows": [None, None, 8, 8], "states": [("float32", [100])]}
    manifest = Manifest("cpu", 100, 9, [("float16", 2, 16)] * 4, [], None, {}, {}, **layers)
    limits = plan_limits(manifest, budget or 0, budget is None)
    assert all(x.pages >= fewest_pages(100, 4, x.window) for x in limits.groups)
    used = sum(512 * x.pages for x in limits.groups) + 400 * (limits.sequences + 1)
    assert used == 28 * 512 + 800 if budget is None else budget - 1024 < used <= budget
    with pytest.raises(ValueError, match="at least 15136"):
        plan_limits(manifest, 15_135, False)
