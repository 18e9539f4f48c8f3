"""Spelled-out softmax and norms become one operator, and what only looks like them does not."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op

from relax_blas.transform.canonical import canonicalize
from support.functions import assert_near, function_of, normal, operators, run

STOCK = tvm.target.Target("llvm")
CPU = tvm.target.Target({"kind": "llvm", "libs": ["cblas"]})


def c(value):
    return relax.const(value, "float32")


def mean(x, axis=-1):
    return op.mean(x, axis, keepdims=True)


def softmax(x, top_axis=1, sum_axis=1):
    powers = op.exp(x - op.max(x, top_axis, keepdims=True))
    return powers / op.sum(powers, sum_axis, keepdims=True)


def layer_norm(x, axis=-1):
    return (x - mean(x, axis)) / op.sqrt(mean(op.power(x - mean(x, axis), c(2)), axis) + c(0.5))


def rms_by_sum(x, count):
    return op.rsqrt(c(0.5) + op.sum(x * x, -1, keepdims=True) / c(count)) * x


# The formula, and the operators that it must become.
FORMS = {
    "rms": (lambda x, w: w * (x * op.rsqrt(mean(op.square(x)) + c(0.5))), "rms_norm"),
    "rms_by_sum": (lambda x, w: rms_by_sum(x, 8), "rms_norm"),
    "rms_by_power": (lambda x, w: x * op.power(mean(x * x) + c(0.5), c(-0.5)), "rms_norm"),
    "rms_by_reciprocal": (lambda x, w: x * (c(1) / op.sqrt(mean(x * x) + c(0.5))), "rms_norm"),
    "layer": (lambda x, w: layer_norm(x) * w + w, "layer_norm"),
    "two_axes": (lambda x, w: layer_norm(x, [1, 2]), "layer_norm"),
    "variance": (
        lambda x, w: (x - mean(x)) * op.rsqrt(op.variance(x, -1, keepdims=True) + c(0.5)),
        "layer_norm",
    ),
    "bias_then_weight": (lambda x, w: (layer_norm(x) + w) * w, "layer_norm multiply"),
    "softmax": (lambda x, w: softmax(x), "softmax"),
    "floor": (lambda x, w: op.where(op.logical_or(x > c(0.1), op.isnan(x)), x, c(0.1)), "clip"),
    "ceiling": (lambda x, w: op.where(op.logical_or(op.isnan(x), x < c(1)), x, c(1)), "clip"),
}
LOOKALIKES = {
    "another_count": lambda x, w: rms_by_sum(x, 7),
    "another_tensor": lambda x, w: (x + w) * op.rsqrt(mean(x * x) + c(0.5)),
    "a_product": lambda x, w: x * op.rsqrt(mean(op.abs(x) * op.abs(w)) + c(0.5)),
    "a_tensor_for_epsilon": lambda x, w: x * op.rsqrt(mean(x * x) + op.abs(w)),
    "a_leading_axis": lambda x, w: layer_norm(x, 1),
    "dropped_axis": lambda x, w: w * op.rsqrt(op.mean(x * x, [0, 1]) + c(0.5)),
    "uncentred": lambda x, w: x * op.rsqrt(op.variance(x, -1, keepdims=True) + c(0.5)),
    "two_softmax_axes": lambda x, w: softmax(x, 1, 2),
    "a_threshold": lambda x, w: op.where(op.logical_or(x > c(1), op.isnan(x)), x, c(0)),
    "a_bound_that_drops_nan": lambda x, w: op.where(x > c(1), x, c(1)),
    "nan_of_another": lambda x, w: op.where(op.logical_or(x > c(1), op.isnan(w)), x, c(1)),
}
ARRAYS = normal("float32", x=(3, 8, 8), w=(8,))


@pytest.mark.parametrize("name", FORMS)
def test_each_spelling_is_found(name):
    formula, wanted = FORMS[name]
    mod = function_of(lambda x, w: {"y": formula(x, w)}, ARRAYS, {3: "batch"})
    names = [each.removeprefix("nn.") for each in operators(canonicalize(mod, CPU))]
    assert [each for each in names if each not in ("ones", "zeros")] == wanted.split()


def test_the_operators_compute_what_the_spellings_do():
    mod = function_of(lambda x, w: {name: form[0](x, w) for name, form in FORMS.items()}, ARRAYS)
    spelled = (x.astype("float64") for x in run(mod, STOCK, ARRAYS))
    expected = dict(zip(FORMS, spelled, strict=True))
    assert_near(run(mod, CPU, ARRAYS), expected)
    assert_near(run(canonicalize(mod, CPU), STOCK, ARRAYS), expected)


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_is_left(name):
    mod = function_of(lambda x, w: {"y": LOOKALIKES[name](x, w)}, ARRAYS)
    assert canonicalize(mod, CPU).same_as(mod)


@pytest.mark.parametrize(
    "build",
    [
        lambda x, k, bias: op.nn.attention(x, op.tile(k, [1, 1, 2, 1]), op.tile(k, [1, 1, 2, 1])),
        lambda x, k, bias: op.nn.attention(x, op.repeat(x, 2, 1), op.repeat(x, 2, 1)),
        lambda x, k, bias: op.nn.attention(x, x, x, op.triu(bias, 1)),
        lambda x, k, bias: op.nn.attention(
            x, x, x, op.triu(op.broadcast_to(c(-np.inf), (1, 1, 5, 5)), 2)
        ),
        lambda x, k, bias: op.astype(op.nn.attention(x, x, x), "float16"),
    ],
    ids=["tiled heads", "repeated keys", "a finite bias", "another diagonal", "float32 operands"],
)
def test_what_attention_cannot_absorb_is_left(build):
    arrays = normal("float32", x=(1, 5, 4, 8), k=(1, 5, 2, 8), bias=(1, 1, 5, 5))
    mod = function_of(lambda **tensors: {"y": build(**tensors)}, arrays)
    before, after = (
        [x for x in operators(each) if "attention" not in x and x != "permute_dims"]
        for each in (mod, canonicalize(mod, CPU))
    )
    assert after == before
    expected = {"y": run(mod, STOCK, arrays)[0].astype("float64")}
    assert_near(run(mod, CPU, arrays), expected)
