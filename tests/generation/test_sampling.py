"""The host's sampler against exact probabilities, and the GPU's kernel against the host's."""

import math
from types import SimpleNamespace

import ml_dtypes  # noqa: F401  (teaches numpy the name of bfloat16)
import numpy as np
import pytest
import scipy.stats
import tvm

from relax_blas.generation import device_sampler, sampling
from relax_blas.generation.settings import Settings
from relax_blas.host.devices import best_target
from relax_blas.tir.pipelines import GPU_PIPELINE
from relax_blas.tir.sampling import sampling_kernel
from support.emulated_sampler import emulated_kernel


def request(key=0, tokens=(), allowed=None, **settings):
    own = Settings(**settings)
    mask = allowed is not None and np.packbits(
        np.resize(allowed, len(allowed) + 32), bitorder="little"
    )
    words = allowed is not None and mask[: (len(allowed) + 31) // 32 * 4].view("uint32")
    constraint = allowed is not None and SimpleNamespace(allowed=lambda: words)
    adjusts = bool(own.logit_bias or own.repetition_penalty != 1 or constraint)
    return SimpleNamespace(
        settings=own, key=key, tokens=list(tokens), constraint=constraint, adjusts_logits=adjusts
    )


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """By sorting, in float64, and in the order of transformers' processors."""
    order = np.argsort(-logits, kind="stable")
    p = np.exp((logits[order].astype(float) - logits.max()) / temperature)
    p[top_k or len(p) :] = 0
    p[p.cumsum() - p >= top_p * p.sum()] = 0
    p[p < min_p * p[0]] = 0
    return (p / p.sum())[np.argsort(order)]


_SPREAD = np.full(2100, -np.inf, "float32")
_SPREAD[[3, 700, 1023, 1024, 1500, 2047, 2048, 2099]] = 300 + np.log([3, 10, 1, 6, 3, 3, 2, 8])


@pytest.mark.parametrize(
    ("logits", "settings"),
    [
        (_SPREAD, {}),
        (_SPREAD, {"temperature": 0.5, "top_p": 0.9}),
        (_SPREAD, {"temperature": 3.0, "top_k": 5}),
        (_SPREAD, {"min_p": 0.25}),
        (_SPREAD, {"top_k": 6, "top_p": 0.75, "min_p": 0.05}),
        (np.zeros(40, "float32"), {"top_p": 0.26}),
        (np.zeros(40, "float32"), {"top_k": 7}),
    ],
)
def test_draws_follow_the_probabilities(logits, settings):
    expected = probabilities(logits, **settings)
    own = [request(key, **{"temperature": 1.0} | settings) for key in range(30)]
    drawn = [sampling.sample(logits, each, position) for each in own for position in range(50)]
    counts, kept = np.bincount(drawn, minlength=len(logits)), expected > 0
    assert not counts[~kept].any()
    assert scipy.stats.chisquare(counts[kept], expected[kept] * len(drawn)).pvalue > 1e-3


@pytest.mark.parametrize("settings", [{"top_k": 1}, {"top_p": 1e-60}, {"temperature": 0.0}])
def test_the_narrowest_settings_are_greedy_and_take_the_first_of_a_tie(settings):
    logits = np.resize(np.float32([1, 2, 2, 0]), 3000)
    own = (request(key, **{"temperature": 5.0} | settings) for key in range(5))
    assert {sampling.sample(logits, each, 0) for each in own} == {1}


def test_penalty_bias_and_mask():
    logits = np.float32([4, 3, -1, -1.5])
    assert sampling.sample(logits, request(tokens=[0, 0], repetition_penalty=1.3), 0) == 0
    assert sampling.sample(logits, request(tokens=[0], repetition_penalty=1.4), 0) == 1
    banned = {"logit_bias": {0: -math.inf, 1: -5.0}}
    assert sampling.sample(logits, request(**banned), 0) == 2
    assert sampling.sample(logits, request(tokens=[2], repetition_penalty=2, **banned), 0) == 3
    assert sampling.sample(logits, request(allowed=np.arange(4) == 3), 0) == 3


def cases(size, dtype, repeats):
    """Rows of logits, each with a request."""
    rng = np.random.default_rng(size)
    adjusted = {
        "tokens": rng.integers(size, size=size // 2),
        "repetition_penalty": 2.0,
        "logit_bias": {size - 1: 3.0, 0: -math.inf},
    }
    choices = [
        {"temperature": 0.0, "logprobs": 20},
        {"temperature": 0.0, "logprobs": 0, **adjusted},
        {},
        {"temperature": 1e-40, "top_k": size},
        {"temperature": 0.7, "top_p": 0.9, "logprobs": 3},
        {"top_p": 1e-9},
        {"top_k": 2},
        {"top_k": 50, "top_p": 0.6},
        {"top_k": size - 3, "min_p": 0.3},
        {"min_p": 0.02, "top_p": 0.95, "top_k": 20, "allowed": rng.random(size) < 0.1, **adjusted},
    ]
    for own in choices * repeats:
        normal = rng.standard_normal(size)
        for logits in 3 * normal - 5, normal.round() + 0.5, np.where(normal > 1, 2.0, -np.inf):
            key = int(rng.integers(2**64, dtype="uint64"))
            yield logits.astype(dtype), request(key, **{"temperature": 1.0} | own)
    for bad in np.nan, np.inf:
        yield np.append(np.zeros(size - 1), bad).astype(dtype), request(temperature=1.0, top_p=0.5)
    yield np.full(size, -np.inf).astype(dtype), request()


def assert_as_on_host(size, dtype, repeats, place, run):
    """`place` gives an array's address on the device and a reader of it; `run` launches."""
    listed = list(cases(size, dtype, repeats))
    rows, seen = np.zeros(len(listed) + 1, device_sampler.ROW), {}
    address, read_results = place(np.full(len(rows) * device_sampler.RESULT.itemsize, 7, "uint8"))
    for index, (_, own) in enumerate(listed):

        def placed(name, array, index=index):
            found, seen[index, name] = place(array.view("uint8"))
            return found

        rows[index] = device_sampler.row_of(own, size, placed)[0]
        rows["allowed"][index] = own.constraint and placed("allowed", own.constraint.allowed())
        rows["position"][index] = 1000 * index
        rows["result"][index] = address + index * device_sampler.RESULT.itemsize
    logits = np.stack([x for x, _ in (*listed, listed[0])])
    sampled = run(logits, rows.view("int32").reshape(len(rows), -1))
    results = read_results().view(device_sampler.RESULT)
    assert results["token"][-1] == 0x07070707, "a row without a result is skipped"
    for index, (row, own) in enumerate(listed):
        token = sampling.sample(row.astype("float32"), own, 1000 * index)
        assert (results["token"][index], sampled[index]) == (token, max(token, 0)), own.settings
        if (index, "seen") in seen:
            bits = np.unpackbits(seen[index, "seen"](), bitorder="little")
            assert set(np.flatnonzero(bits)) == {*own.tokens, token} - {sampling.NO_TOKEN}
        if (count := own.settings.logprobs) is not None:
            exact = scipy.special.log_softmax(row.astype(float))
            host = sampling.logprobs_of(row.astype("float32"), token, count)
            for got in host, device_sampler.logprobs_in(results[index], count):
                assert [*got.alternatives] == np.argsort(-exact, kind="stable")[:count].tolist()
                values = [got.chosen, *got.alternatives.values()]
                np.testing.assert_allclose(values, exact[[token, *got.alternatives]], atol=2e-5)


def test_the_emulated_kernel_draws_what_the_host_draws(tmp_path):
    launch, kept = emulated_kernel(tmp_path, "BFloat16"), []

    def place(array):
        kept.append(own := array.copy())
        return own.ctypes.data, lambda: own

    def run(logits, rows):
        sampled = np.full(len(rows), -9, "int32")
        launch(*(x.ctypes.data for x in (logits, rows, sampled)), logits.shape[1], len(rows))
        return sampled

    assert_as_on_host(2051, "bfloat16", 1, place, run)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "dtype"), [(70, "float32"), (50257, "float16"), (151936, "bfloat16")]
)
def test_the_kernel_draws_what_the_host_draws(size, dtype):
    kernel, kept = sampling_kernel("sample", size, dtype, device_sampler.ROW_WORDS), []
    built = tvm.tirx.build(tvm.IRModule({"sample": kernel}), best_target(), GPU_PIPELINE)

    def place(array):
        kept.append(own := tvm.runtime.tensor(array, tvm.cuda()))
        return own.data_ptr(), own.numpy

    def run(*arrays):
        tensors = [tvm.runtime.tensor(x, tvm.cuda()) for x in (*arrays, np.zeros(256, "int32"))]
        built["sample"](*tensors)
        return tensors[-1].numpy()

    assert_as_on_host(size, dtype, 4, place, run)
