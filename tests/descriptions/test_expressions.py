"""The expression language, and that its evaluator, its printer and the CPU agree on it."""

import ctypes
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from scipy import special

from relax_blas.backends.generated import printing
from relax_blas.descriptions.expressions import HELD, INPUT, Pairing, composed, constant, load, node
from relax_blas.tuning.evaluation import Bounded, evaluate
from support.graphs import Graph

ROWS = np.random.default_rng(0).normal(size=(3, 5, 8))
X, Y, Z = ROWS
BINARY = {
    **{"add": np.add, "subtract": np.subtract, "multiply": np.multiply},
    **{"max": np.maximum, "min": np.minimum},
}


def value_of(x, arrays=ROWS):
    """The operands are positions in `arrays`, and input 0 is `X`."""
    inputs = [Bounded(X, np.zeros_like(X))]
    return evaluate(x, lambda each: arrays[each.operand], inputs, columns=8)[id(x)].value


def drawn(seed, operands, arrays, start):
    """A graph whose nodes have several readers, and its value from plain numpy."""
    random = np.random.default_rng(seed)
    pool = [(INPUT, start), *zip(map(load, operands), arrays, strict=True), (constant(0.5), 0.5)]
    last = pool[0]
    for op in random.choice([*BINARY], 9):
        pair = [last, pool[random.integers(len(pool))]][:: random.choice([1, -1])]
        last = pair[0][0].then(op, pair[1][0]), BINARY[op](pair[0][1], pair[1][1])
        pool.append(last)
    return last


@pytest.mark.parametrize(
    "build",
    [
        lambda: INPUT.then("add"),
        lambda: INPUT.then("add", INPUT.then("less", HELD)),
        lambda: node("select", INPUT, INPUT, INPUT),
        lambda: node("gather", load(0), operand=1),
        lambda: INPUT.then("sine"),
    ],
)
def test_an_ill_typed_node_is_refused(build):
    with pytest.raises(TypeError, match="the expression language has no"):
        build()


def test_a_long_graph_with_shared_nodes_compares_and_evaluates_in_linear_time():
    def halved_sums(count):
        x = INPUT
        for _ in range(count):
            x = x.then("add", x).then("multiply", constant(0.5))
        return x

    first = halved_sums(2000)
    assert first == halved_sums(2000) != halved_sums(1999)
    assert hash(first) == hash(halved_sums(2000))
    np.testing.assert_array_equal(value_of(first.of(load(1))), Y)


def test_a_chain_has_one_leaf_beside_each_operator():
    chain = composed([INPUT.then("add", load(1)), INPUT.then("relu")])
    assert chain.is_chain and [x.op for x in chain.spine] == ["add", "relu"]
    assert not chain.then("multiply", load(2).then("add", constant(1))).is_chain
    assert not chain.then("multiply", HELD).is_chain


def test_steps_skip_what_is_not_a_chain():
    x = INPUT.then("add", load(1))
    leaky = node("select", constant(0).then("less", x), x, x.then("multiply", load(2)))
    whole = leaky.then("multiply", leaky).then("tanh").then("multiply", HELD)
    assert [step and step.op for step in whole.steps] == ["add", None, "tanh", "multiply"]


def test_reductions_gathers_and_selects():
    shifted = INPUT.then("subtract", INPUT.then("row_max")).then("exp")
    spelled = shifted.then("divide", shifted.then("row_sum"))
    for softmax in (spelled, INPUT.then("softmax")):
        np.testing.assert_allclose(value_of(softmax), special.softmax(X, -1))
    order = Y.argsort(-1)
    gathered = node("gather", node("load_index", operand=0), operand=1)
    np.testing.assert_array_equal(value_of(gathered, [order, Y]), np.sort(Y, -1))
    chosen = node("select", INPUT.then("less", load(1)), load(2), constant(7))
    np.testing.assert_array_equal(value_of(chosen), np.where(X < Y, Z, 7))


@pytest.mark.parametrize(
    ("interleaved", "order", "signs"),
    [(True, [1, 0, 3, 2], [-1, 1, -1, 1]), (False, [2, 3, 0, 1], [-1, -1, 1, 1])],
)
def test_partner_columns(interleaved, order, signs):
    pairing = Pairing(4, interleaved, (-1, 1))
    x = node(
        "select", node("is_paired", pairing=pairing), INPUT.then("partner", pairing=pairing), INPUT
    )
    np.testing.assert_array_equal(value_of(x), np.hstack([X[:, order] * signs, X[:, 4:]]))


def test_the_printer_and_the_evaluator_agree_with_numpy(tmp_path):
    cases = [drawn(seed, [1, 2], [Y, Z], X) for seed in range(20)]
    guarded = node(
        "select", INPUT.then("less", load(1)), INPUT.then("exp"), load(2).then("add", constant(1))
    )
    cases.append((guarded, np.where(X < Y, np.exp(X), Z + 1)))
    source = "#include <cmath>\n#define Max fmaxf\n#define Min fminf\n" + "".join(
        f'extern "C" float f{i}(float x, const float* in) {{\n{printing.body(x, "float32")}}}\n'
        for i, (x, _) in enumerate(cases)
    )
    command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "printed.so"]
    subprocess.run(command, input=source, text=True, check=True)
    library = ctypes.CDLL(str(tmp_path / "printed.so"))
    for i, (x, expected) in enumerate(cases):
        np.testing.assert_allclose(value_of(x), expected)
        function = library[f"f{i}"]
        function.restype = ctypes.c_float
        for at in np.ndindex(X.shape):
            loaded = (ctypes.c_float * 2)(*(ROWS[operand][at] for operand in x.operands))
            actual = function(ctypes.c_float(X[at]), loaded)
            assert actual == pytest.approx(expected[at], rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_the_cpu_interprets_any_graph_of_arithmetic(cpu, seed):
    g = Graph(seed)
    y = g.linear(5, 8, 4) * g.tensor([5, 1]) + g.tensor([5, 8])
    gemm = cpu.described(g.module([y]))
    (product,) = gemm.products
    a, b, *operands = (x.astype(float) for x in g.inputs)
    epilogue, expected = drawn(seed, product.epilogue.operands, operands, a @ b.T)
    arguments = cpu.tensors([*g.inputs, np.zeros((5, 8), "float32")])
    cpu.function_of(replace(gemm, products=(replace(product, epilogue=epilogue),)))(*arguments)
    np.testing.assert_allclose(arguments[-1].numpy(), expected, rtol=1e-4, atol=1e-4)
