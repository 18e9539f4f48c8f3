"""The random operators: their distributions, and what a seed fixes."""

import numpy as np
import pytest
import scipy.special
import scipy.stats
import tvm

from relax_blas import from_onnx
from support.onnx_nodes import build, model_of
from support.platforms import cuda_target

COUNT = 20_000
# The chance that a right sample fails a test. Those without a seed differ from run to run.
LEVEL = 1e-9
LOGITS = np.float32([[0, 1, -np.inf, 2], [3, 0, 0, -1]])
SEEDED = f"""
    normal = RandomNormal <shape = [{COUNT}], mean = 1.0, scale = 3.0, seed = 1.0> ()
    other = RandomNormal <shape = [{COUNT}], dtype = 11, seed = 2.0> ()
    uniform = RandomUniform <shape = [2, {COUNT // 2}], dtype = 10, seed = 0.0> ()
    coins = Bernoulli <dtype = 9, seed = 3.0> (p)
    classes = Multinomial <sample_size = {COUNT}, seed = 4.0> (logits)
    rows = Loop (steps, "") <body = step (int64 i, bool c) => (c, row) {{
        row = RandomUniform <shape = [100], seed = 5.0> ()
    }}>
"""
FRESH = """
    first = RandomNormalLike(p)
    second = RandomNormalLike(p)
    exact = RandomUniformLike <dtype = 11, seed = 0.0> (p)
    between = RandomUniformLike <low = -2.0, high = 5.0> (p)
"""


def assert_follows(sample, distribution):
    assert scipy.stats.kstest(sample.ravel().astype(float), distribution.cdf).pvalue > LEVEL


def assert_independent(a, b):
    assert scipy.stats.pearsonr(a.ravel().astype(float), b.ravel().astype(float)).pvalue > LEVEL


@pytest.mark.exhaustive
def test_a_seed_gives_the_same_sample_at_each_call(target):
    inputs = {"p": np.linspace(0, 1, COUNT, dtype="float32"), "logits": LOGITS}
    main = build(model_of(SEEDED, inputs, {"steps": np.int64(50)}), target)
    normal, other, uniform, coins, classes, rows = results = main(*inputs.values())
    for first, second in zip(results, main(*inputs.values()), strict=True):
        np.testing.assert_array_equal(first, second)
    dtypes = ["float32", "float64", "float16", "bool", "int32", "float32"]
    assert [x.dtype.name for x in results] == dtypes

    assert_follows(normal, scipy.stats.norm(1, 3))
    assert_follows(other, scipy.stats.norm())
    for sample in uniform, rows:
        assert_follows(sample, scipy.stats.uniform())
        assert sample.min() >= 0 and sample.max() < 1
    for pair in (normal, other), (normal[1:], normal[:-1]), (rows[1:], rows[:-1]), uniform:
        assert_independent(*pair)
    # Given a one, the probability has the density 2p.
    assert_follows(inputs["p"][coins], scipy.stats.beta(2, 1))
    for drawn, chances in zip(classes, scipy.special.softmax(LOGITS, 1), strict=True):
        for label, chance in enumerate(chances):
            assert scipy.stats.binomtest(np.sum(drawn == label), COUNT, chance).pvalue > LEVEL


def splitmix(key, position):
    x = (key + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def test_without_a_seed_each_call_and_node_draws_anew(target):
    p = np.zeros(COUNT, "float32")
    main = build(model_of(FRESH, {"p": p}, shapes={"p": ["n"]}), target)
    (first, second, exact, between), (later, *_) = main(p), main(p)
    assert_follows(first, scipy.stats.norm())
    assert_follows(between, scipy.stats.uniform(-2, 7))
    assert_independent(first, second)
    assert_independent(first, later)
    expected = [(splitmix(splitmix(0, 0), 2 * i) >> 11) / 2**53 for i in range(COUNT)]
    np.testing.assert_array_equal(exact, expected)


@pytest.mark.exhaustive
def test_they_compile_for_cuda():
    inputs = {"p": np.zeros(8, "float32"), "logits": LOGITS}
    mod = from_onnx(model_of(SEEDED + FRESH, inputs, {"steps": np.int64(3)}, shapes={"p": ["n"]}))
    text = tvm.compile(mod, cuda_target(), relax_pipeline="blas").as_text()
    assert text.count("call  relax_blas_entropy") == 6
