"""A compiled model under the engine: crowds, a small cache, threads, and each setting."""

import gc
import json
import math
import random
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import psutil
import pytest
import torch
import tvm

from relax_blas import TextGenerator
from relax_blas.generation import kv_cache
from relax_blas.generation.compiling import compile_model
from relax_blas.generation.detokenizer import StopStrings
from relax_blas.generation.scheduler import Scheduler
from relax_blas.host.devices import best_target
from support import language_models as lm
from support.emulated_sampler import runner_as_on_a_gpu

LENGTH, PAGE = 320, 64
# A sequence of LENGTH tokens: five pages of the full layer, and three of the one with a window.
LEAST_BYTES = (5 + 3) * PAGE * 2 * 2 * 16 * 4
_TEMPLATE = "{% if tools %}{{ tools[0].name }}{% endif %}" + lm.TEMPLATE + "{{ suffix }}"


@pytest.fixture(scope="module")
def model():
    return lm.build("gemma2", sliding_window=70, max_position_embeddings=LENGTH, eos_token_id=None)


@pytest.fixture(scope="module", params=["llvm", pytest.param("cuda", marks=pytest.mark.gpu)])
def folder(request, model, tmp_path_factory):
    path = tmp_path_factory.mktemp("engine")
    target = tvm.target.Target("llvm") if request.param == "llvm" else best_target()
    compile_model(model, lm.byte_tokenizer(_TEMPLATE), path, LENGTH, target)
    return path


@pytest.fixture(scope="module")
def generator(folder):
    return TextGenerator(folder)


@pytest.fixture(scope="module")
def greedy(model):
    """The compiled model ends at the tokenizer's end of sequence."""

    @cache
    def tokens(prompt, count):
        return lm.greedy(model, list(prompt), count, eos_token_id=lm.END)

    return lambda prompt, count: tokens(tuple(prompt), count)


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(4, lm.VOCABULARY), k=length)


def tokens_of(replies):
    return [reply.tokens for reply in replies]


def wait_until_idle(generator):
    deadline = time.monotonic() + 20
    while not (scheduler := generator._engine.scheduler).is_idle:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    assert all(pool.available == pool.limit for pool in scheduler.pools)


CROWD = [prompt_of(n, n) for n in (1, PAGE - 3, PAGE, PAGE + 1, 2 * PAGE - 2, 200, LENGTH - 7)]


def test_in_a_crowd_and_from_a_reused_prefix(folder, greedy):
    generator, expected = TextGenerator(folder), [greedy(prompt, 8) for prompt in CROWD]
    assert tokens_of(generator.generate(CROWD, 8)) == expected
    again = generator.generate(CROWD, 8)
    assert tokens_of(again) == expected
    assert [x.cached_tokens for x in again] == [(len(x) - 1) // PAGE * PAGE for x in CROWD]
    turn = CROWD[4] + expected[4] + [9]
    (reply,) = generator.generate([turn], 4)
    assert (reply.tokens, reply.cached_tokens) == (greedy(turn, 4), 2 * PAGE)


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_after_being_put_back(folder, greedy, monkeypatch, prefix_caching):
    generator = TextGenerator(folder, cache_bytes=LEAST_BYTES, prefix_caching=prefix_caching)
    scheduler, preempted = generator._engine.scheduler, []
    preempt = scheduler._preempt
    monkeypatch.setattr(scheduler, "_preempt", lambda x: (preempted.append(x), preempt(x)))
    prompts, counts = [CROWD[1], CROWD[1][::-1], *CROWD[2:]], [20, 20, 8, 8, 8, 8, 8]
    expected = [greedy(*each) for each in zip(prompts, counts, strict=True)]
    assert tokens_of(generator.generate(prompts, counts)) == expected and preempted
    sampled = {"temperature": 1.0, "seed": 1, "repetition_penalty": 1.5}
    assert generator.generate(prompts, 20, **sampled) == [
        generator.generate([prompt], 20, **sampled)[0] for prompt in prompts
    ]
    with pytest.raises(ValueError, match=f"cache_bytes must be at least {LEAST_BYTES}"):
        TextGenerator(folder, cache_bytes=LEAST_BYTES - 1)


def test_the_cache_grows_with_its_tokens_and_stops_where_memory_does(folder, greedy, monkeypatch):
    monkeypatch.setattr(kv_cache, "_FIRST_GPU_BYTES", 0)
    generator = TextGenerator(folder, prefix_caching=False)
    pages = generator._engine.runner.pages
    assert generator.generate([CROWD[1]], 20)[0].tokens == greedy(CROWD[1], 20)
    assert [each.capacity for each in pages] == [2, 2]
    generator.generate(CROWD[-1:], 1)

    def refuse(*_):
        raise MemoryError

    monkeypatch.setattr(kv_cache.GrowingTensors, "_allocate", refuse)
    assert tokens_of(generator.generate(CROWD, 8)) == [greedy(prompt, 8) for prompt in CROWD]
    assert [each.capacity for each in pages] == [5, 5]


def test_padding_and_running_ahead_change_no_token(folder, tmp_path, monkeypatch):
    generator, count = TextGenerator(folder), [6, 2, 7, 9, 4]
    settings = {"temperature": [0, 1, 2, 0, 1], "top_p": 0.9, "seed": 0, "logprobs": 1}
    settings |= {"repetition_penalty": [1, 1, 2, 3, 1], "logit_bias": [None] * 4 + [{lm.END: 99}]}
    prompts = [CROWD[0], *CROWD[-2:], *CROWD[1:3]]
    rows = zip(prompts, count, strict=True)
    own = ({k: x[i] if isinstance(x, list) else x for k, x in settings.items()} for i in range(5))
    expected = [generator.generate([p], n, **x)[0] for (p, n), x in zip(rows, own, strict=True)]
    if generator._manifest.device == "cpu":
        runner = runner_as_on_a_gpu(generator._engine.runner._model, tmp_path, monkeypatch)
        generator._engine.runner, generator._engine.scheduler = runner, Scheduler(runner.limits)
    for got, wanted in zip(generator.generate(prompts, count, **settings), expected, strict=True):
        assert got.tokens == wanted.tokens
        np.testing.assert_allclose(got.logprobs, wanted.logprobs, atol=1e-4)
    assert any(plan.graph for plan in generator._engine.runner._plans.values())


def test_threads_share_batches(generator, greedy, monkeypatch):
    runner, sizes, together = generator._engine.runner, [], threading.Barrier(len(CROWD))
    launch = runner.launch

    def counted(step, scheduler):
        sizes.append(len(step.sequences))
        time.sleep(0.002)
        return launch(step, scheduler)

    def ask(prompt):
        together.wait()
        return [token for _, token in generator.tokens([prompt], 8)]

    monkeypatch.setattr(runner, "launch", counted)
    with ThreadPoolExecutor(len(CROWD)) as pool:
        assert list(pool.map(ask, CROWD)) == [greedy(prompt, 8) for prompt in CROWD]
    assert max(sizes) > 1


@pytest.mark.exhaustive
def test_ten_thousand_requests_from_sixteen_threads_take_flat_memory(folder):
    generator = TextGenerator(folder, cache_bytes=8 * LEAST_BYTES)
    prompts = [prompt_of(1 + 3 * n, n % 5) for n in range(50)]
    expected = tokens_of(generator.generate(prompts, 4))

    def ask(thread, count):
        for index in random.Random(thread).choices(range(50), k=count):
            assert generator.generate([prompts[index]], 4)[0].tokens == expected[index]

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(ask, range(16), [125] * 16))
        before = psutil.Process().memory_info().rss
        list(pool.map(ask, range(16), [500] * 16))
        assert psutil.Process().memory_info().rss - before < 16 << 20
    assert tokens_of(generator.generate(prompts * 200, 4)) == expected * 200


_ENDLESS = {"max_new_tokens": LENGTH, "logit_bias": {lm.END: -math.inf}}


@pytest.mark.parametrize("how", ["dropped", "closed", "interrupted"])
def test_an_abandoned_call_frees_its_pages(generator, greedy, monkeypatch, how):
    runner, steps, is_abandoned = generator._engine.runner, [], threading.Event()
    launch = runner.launch

    def held(*arguments):
        steps.append(None)
        if len(steps) == 4 and how == "interrupted":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        if len(steps) == 4:
            is_abandoned.wait(20)
        return launch(*arguments)

    monkeypatch.setattr(runner, "launch", held)
    if how == "interrupted":
        # A shell's background job ignores the signal.
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            generator.generate([[5]] * 300, **_ENDLESS)
        signal.signal(signal.SIGINT, handler)
    else:
        stream = generator.tokens([[5]] * 300, **_ENDLESS)
        next(stream)
        if how == "closed":
            stream.close()
            assert not list(stream)
        del stream
    is_abandoned.set()
    wait_until_idle(generator)
    assert len(steps) <= 4
    assert generator.generate(CROWD[:1], 8)[0].tokens == greedy(CROWD[0], 8)


def test_a_failed_step_ends_its_calls_and_no_later_one(generator, greedy, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(generator._engine.runner, "_fill", lambda *_: 1 / 0)
        generator.generate([prompt_of(200, 99)], 4)
    assert generator.generate([prompt_of(200, 99)], 4)[0].tokens == greedy(prompt_of(200, 99), 4)


def test_a_dropped_generator_ends_its_thread(folder):
    stream = TextGenerator(folder).tokens([[5]], 3, logit_bias={lm.END: -99})
    engine = weakref.ref(stream._owner._engine)
    assert len(list(stream)) == 3 and (thread := engine()._thread).is_alive()
    gc.disable()
    try:
        del stream
        assert not thread.is_alive() and engine() is None
    finally:
        gc.enable()


def test_a_seed_gives_the_same_reply_in_any_batch(generator):
    def drawn(prompts, **settings):
        return tokens_of(generator.generate(prompts, 12, **{"temperature": 2.0} | settings))

    (alone,), (first, second) = drawn([[5]], seed=3), drawn([[5], [5]], seed=3)
    assert alone == first != second and drawn([*CROWD, [5]], seed=3)[-1] == alone
    assert drawn([[5], [5], [5]], seed=[3, 4, 3], top_p=[1, 1, None])[::2] == [alone, alone]
    assert drawn([[5]], seed=4) != [alone] != drawn([[5]])
    narrow = {"top_k": [1, 0, 0, 0], "top_p": [1, 1e-6, 1, 1], "min_p": [0, 0, 1, 0]}
    assert (
        drawn([[5]] * 4, **narrow, temperature=[2, 2, 2, 1e-40]) == drawn([[5]], temperature=0) * 4
    )


def test_penalty_and_bias_are_those_of_transformers(model, generator):
    prompt, bias = prompt_of(30), {7: 2.5, 100: -3.0, lm.END: -50.0}
    settings = {"repetition_penalty": [3.0, 0.7, None], "logit_bias": [bias, None, bias]}
    theirs = {"sequence_bias": {(token,): x for token, x in bias.items()}}
    expected = [
        lm.greedy(model, prompt, 24, eos_token_id=lm.END, **own)
        for own in ({"repetition_penalty": 3.0, **theirs}, {"repetition_penalty": 0.7}, theirs)
    ]
    assert tokens_of(generator.generate([prompt] * 3, 24, **settings)) == expected
    assert len(set(map(tuple, expected))) == 3


@torch.no_grad()
def test_log_probabilities_are_the_models_own(model, generator):
    prompt = prompt_of(PAGE - 2)
    reply, bare, plain = generator.generate(
        [prompt] * 3, 5, logprobs=[4, True, None], temperature=0.5, top_k=9, seed=[0] * 3
    )
    exact = model(torch.tensor([prompt + reply.tokens])).logits[0, len(prompt) - 1 : -1]
    exact = exact.double().log_softmax(1)
    np.testing.assert_allclose(reply.logprobs, exact[range(5), reply.tokens], atol=1e-4)
    assert [list(x) for x in reply.top_logprobs] == exact.topk(4).indices.tolist()
    values = [list(x.values()) for x in reply.top_logprobs]
    np.testing.assert_allclose(values, exact.topk(4).values, atol=1e-4)
    assert (len(bare.logprobs), bare.top_logprobs, plain.logprobs) == (5, [{}] * 5, None)


def test_stop_strings_and_the_reason_for_an_end(generator):
    letters = lm.byte_tokenizer().encode("abcdefghijklmnopqrstuvwxyz")
    settings = {"logit_bias": dict.fromkeys(letters, 99), "temperature": 9.0, "seed": 0}
    whole = generator.generate("x", 20, **settings)
    assert (len(whole), whole.finish_reason, whole.stop_string) == (20, "length", None)
    stops = [whole[2:5] + "!", whole[9:13]]
    stream = generator.stream("x", 20, stop=stops, **settings)
    assert "".join(stream) == stream.reply == whole[:9]
    assert (stream.reply.tokens, stream.reply.stop_string) == (whole.tokens[:13], stops[1])
    own = generator.generate(
        ["x"] * 2, 20, stop=[stops, [whole[-1] + "!"]], **settings | {"seed": [0, 0]}
    )
    assert [(x, x.finish_reason) for x in own] == [(whole[:9], "stop"), (whole, "length")]
    for token, stop in (lm.END, None), (1, "<s>"):
        ended = generator.generate("x", logit_bias={token: 99}, stop=stop)
        assert (ended, ended.tokens, ended.finish_reason) == ("", [token], "stop")


@pytest.mark.parametrize("seed", range(30))
def test_a_stop_string_is_found_however_the_text_is_divided(seed):
    rng = random.Random(seed)
    text, *strings = ("".join(rng.choices("ab", k=n)) for n in (24, 5, 4, rng.randint(3, 7)))
    found = [(text.index(x) + len(x), text.index(x)) for x in strings if x in text]
    stops, pieces, cuts = StopStrings(strings), [], sorted(rng.sample(range(24), 9))
    for start, end in zip([0, *cuts], [*cuts, 24], strict=True):
        pieces.append("" if stops.found else stops.add(text[start:end], end == 24))
    assert "".join(pieces) == text[: min(found)[1] if found else None]


def test_a_reply_follows_its_json_schema(generator, greedy):
    pytest.importorskip("llguidance")
    properties = {
        "kind": {"enum": ["cat", "dog"]},
        "age": {"type": "integer", "minimum": 0, "maximum": 30},
    }
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    schema["additionalProperties"] = False
    *replies, free = generator.generate(
        [*CROWD[:4], CROWD[0]], 60, json_schema=[schema] * 4 + [None], temperature=[0, 1, 2, 3, 0]
    )
    for reply in replies:
        value = json.loads(reply)
        assert value["kind"] in ("cat", "dog") and 0 <= value["age"] <= 30
        assert len(value) == 2 and reply.finish_reason == "stop"
    assert free.tokens[:8] == greedy(CROWD[0], 8)
    with pytest.raises(ValueError, match="json_schema is not supported"):
        generator.generate("a", json_schema={"type": "nothing"})


def test_template_options_reach_the_template(generator):
    options = {"tools": [{"name": "clock"}], "suffix": "<think>"}
    text = lm.byte_tokenizer().decode(tokens := generator.encode("hi", template_options=options))
    assert text == "clock<s>[user]hi[reply]<think>"
    assert generator.generate("hi", 1, template_options=options).prompt_tokens == len(tokens)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"top_k": -1}, "top-k"),
        ({"top_k": 1.5}, "top_k must be an integer"),
        ({"min_p": [0, 2]}, "min-p"),
        ({"temperature": [1]}, "1 values for 2 prompts"),
        ({"temperature": math.nan}, "temperature"),
        ({"repetition_penalty": 0}, "penalty"),
        ({"logit_bias": {lm.VOCABULARY: 1}}, "lacks"),
        ({"logit_bias": {1: math.nan}}, "bias"),
        ({"logprobs": 21}, "logprobs"),
        ({"stop": ""}, "stop"),
        ({"seed": -1}, "seed"),
        ({"topk": 3}, "no setting topk"),
        ({"prompts": [[5], []]}, "prompt 1: the prompt is empty"),
    ],
)
def test_a_bad_request_is_refused_and_disturbs_no_other(generator, greedy, settings, words):
    good = generator.tokens(CROWD[:1], 8)
    with pytest.raises((ValueError, TypeError), match=words):
        generator.generate(**{"prompts": [[5], [6]]} | settings)
    assert lm.by_prompt(good, 1) == [greedy(CROWD[0], 8)]
