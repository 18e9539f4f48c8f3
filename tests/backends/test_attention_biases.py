"""Biases that attention computes for each score, and those that are better stored."""

import numpy as np
import pytest

import relax_blas
from relax_blas.backends import BACKENDS
from relax_blas.matching.functions import recover
from relax_blas.tuning.attention_reference import AttentionReference
from relax_blas.tuning.trials import made_up_arguments
from support.cases.attention import F32, given
from support.cases.biases import BIAS_CASES, HEADS, Biased, gathered, image, three
from support.graphs import Graph, module_of
from support.platforms import cuda_target, with_tactic
from support.values import Value, op

needs_nvcc = pytest.mark.skipif(bool(BACKENDS["cutlass"].missing_tool()), reason="needs nvcc")


def attention_in(mod, target, backends):
    partitioned = relax_blas.Partition(target, backends)(mod)
    (function,) = (f for f in partitioned.functions.values() if "Codegen" in f.attrs)
    return recover(function)[0]


def stores_scores(attention):
    """Whether an argument has an element for each score."""
    count = np.prod([x.value([2]) for x in (*attention.batch, attention.m, attention.keys)])
    shapes = (argument.shape for argument in attention.signature.arguments)
    return count in (np.prod([size.value([2]) for size in shape]) for shape in shapes)


def check(platform, build, batches=(2, 1)):
    vm = platform.compile(build, b=2)
    for b in batches:
        graph = Graph(b=b)
        platform.verify(vm, graph, build(graph))


@pytest.mark.parametrize("case", BIAS_CASES)
def test_on_the_cpu(cpu, case):
    attention = attention_in(module_of(BIAS_CASES[case], b=2), cpu.target, ["cblas"])
    # Its interpreter may leave rounding and selecting to TVM.
    assert case in ("alibi", "selected") or not stores_scores(attention)
    check(cpu, BIAS_CASES[case])


@needs_nvcc
@pytest.mark.parametrize("case", BIAS_CASES)
def test_a_gpu_prefers_the_kernel_that_stores_no_bias(case):
    assert not stores_scores(attention_in(module_of(BIAS_CASES[case], b=2), cuda_target(), None))


@pytest.mark.gpu
@pytest.mark.parametrize("case", BIAS_CASES)
def test_on_a_gpu(cutlass, case):
    check(cutlass, BIAS_CASES[case])


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["wide_image", "disentangled"])
def test_the_sm80_kernel(cutlass, case):
    with with_tactic("sm80 64x64/1 s3 r2", "attention"):
        check(cutlass, BIAS_CASES[case])


@pytest.mark.skipif(bool(BACKENDS["cudnn"].missing_tool()), reason="needs cuDNN")
@pytest.mark.parametrize("case", ["even_image", "disentangled", "three"])
def test_cudnn_gets_stored_biases(case):
    attention = attention_in(module_of(BIAS_CASES[case], b=2), cuda_target(), ["cudnn"])
    assert attention.has_only_stored_biases and stores_scores(attention)


def shared(g):
    return Biased(lambda g: image(g, 3, 4, F32), F32).parts(g)


def same_for_each_sequence(g):
    return Biased(lambda g: g.tensor([1, HEADS, 1, 1]) * g.tensor([5, 7]), F32)(g)


def stored_anyway(g):
    def bias(g):
        total = three(g, 5, 7)
        return Value(g, op.sin(total.expr), np.sin(total.exact), total.error + 1e-6) * 2

    return Biased(bias, F32)(g)


def an_index_for_each_score(g):
    def bias(g):
        shape = ["b", HEADS, 5, 7]
        ids = given(g, shape, g.random.integers(0, 4, g.concrete(shape)))
        return gathered(g.tensor(["b", HEADS, 5, 4]), ids)

    return Biased(bias, F32)(g)


@pytest.mark.parametrize(
    "build", [shared, same_for_each_sequence, stored_anyway, an_index_for_each_score]
)
def test_a_bias_is_stored_where_computing_it_would_save_nothing(cpu, build):
    attention = attention_in(module_of(build, b=2), cpu.target, ["cblas"])
    assert len(attention.biases) == 1 and attention.has_only_stored_biases
    check(cpu, build, batches=[2])


def test_an_index_out_of_range_is_still_an_error(cpu):
    vm, graph = cpu.compile(BIAS_CASES["checked_indices"], b=2), Graph(b=2)
    BIAS_CASES["checked_indices"](graph)
    for index in 24, -25, 2**32:
        next(x for x in graph.inputs if x.dtype == np.int64)[-1, -1] = index
        with pytest.raises(IndexError, match="out of range"):
            vm["main"](*cpu.tensors(graph.inputs))


@pytest.mark.parametrize("case", ["odd_image", "disentangled", "windows"])
def test_the_tuners_reference_tells_a_wrong_bias(cpu, case):
    attention = attention_in(module_of(BIAS_CASES[case], b=2), cpu.target, ["cblas"])
    arrays, specs = made_up_arguments(attention, [2])
    reference, function = AttentionReference(attention, [2], arrays), cpu.function_of(attention)

    def is_accepted(arrays):
        tensors = cpu.tensors([*arrays, np.zeros(specs[-1][1], specs[-1][0])])
        function(*tensors)
        return reference.accepts([tensors[-1].numpy()])

    last = attention.biases[-1].operands[-1].argument
    assert is_accepted(arrays)
    assert not is_accepted([-x if i == last else x for i, x in enumerate(arrays)])
