"""`Loop`, `Scan` and the recurrent layers, against onnxruntime."""

import numpy as np
import pytest
import tvm
from onnx.reference import ReferenceEvaluator
from tvm import relax

from relax_blas import ModelError, explain, from_onnx
from support.onnx_nodes import assert_as_onnxruntime, assert_same, build, model_of
from support.platforms import cuda_target
from support.processes import resident_bytes

generator = np.random.default_rng(0)
exhaustive = pytest.mark.exhaustive
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def normal(*shape):
    return generator.standard_normal(shape, "float32")


def matmuls_in(model, target):
    """How many are computed once, and how many in each step. All must be offloaded."""
    entries = explain(from_onnx(model), target).entries
    assert all(entry.backend for entry in entries)
    in_steps = sum(entry.function.startswith("loop_step") for entry in entries)
    return len(entries) - in_steps, in_steps


def layer(kind, attributes, sides):
    """A layer with every optional input, and a function that makes inputs for it."""
    rows, is_lstm = 8 * GATES[kind], kind == "LSTM"
    weights = {"w": normal(sides, rows, 4) / 2, "r": normal(sides, rows, 8) / 4}
    weights |= {"b": normal(sides, 2 * rows) / 2} | ({"p": normal(sides, 24)} if is_lstm else {})

    def inputs(steps, lengths):
        states = {name: normal(sides, len(lengths), 8) for name in "hc"[: 1 + is_lstm]}
        return {"x": normal(steps, len(lengths), 4), "n": np.int32(lengths), **states}

    text = f"y, last_h{', last_c' * is_lstm} = {kind} <hidden_size = 8, {attributes}> "
    text += f"(x, w, r, b, n, h{', c, p' * is_lstm})"
    shapes = {"x": ["steps", "batch", 4], "n": ["batch"]} | dict.fromkeys("hc", (sides, "batch", 8))
    return model_of(text, inputs(1, [1]), weights, shapes=shapes), inputs


@pytest.mark.parametrize(
    ("kind", "attributes", "matmuls"),
    [
        ("LSTM", 'direction = "bidirectional"', (2, 2)),
        ("GRU", 'direction = "reverse", clip = 0.8', (1, 2)),
        *(
            pytest.param(*case, marks=exhaustive)
            for case in [
                ("GRU", 'direction = "bidirectional", linear_before_reset = 1', (2, 2)),
                ("GRU", 'activations = ["Sigmoid", "Softsign"]', (1, 2)),
                ("LSTM", "input_forget = 1, clip = 0.7", (1, 1)),
                (
                    "LSTM",
                    'activations = ["HardSigmoid", "LeakyRelu", "ScaledTanh"], '
                    "activation_alpha = [0.3, 0.1, 0.9], activation_beta = [0.4, 1.5]",
                    (1, 1),
                ),
                ("RNN", 'direction = "bidirectional", activations = ["Relu", "Tanh"]', (2, 2)),
                ("RNN", 'activations = ["Elu"], activation_alpha = [0.5], clip = 1.0', (1, 1)),
            ]
        ),
    ],
)
def test_a_layer_with_lengths_that_differ(target, kind, attributes, matmuls):
    model, inputs = layer(kind, attributes, 1 + ("bidirectional" in attributes))
    assert matmuls_in(model, target) == matmuls
    calls = inputs(1, [1]), inputs(7, [7, 0, 3, 1]), inputs(20, [5, 19])
    main = assert_as_onnxruntime(model, target, *calls, atol=3e-6)
    if target.kind.name == "llvm":
        with pytest.raises(ValueError, match="a sequence's length is negative, or exceeds"):
            main(*inputs(2, [3]).values())


def test_no_steps_and_many_thousands(target):
    weights = {"w": normal(1, 8, 4), "r": normal(1, 8, 8) / 8}
    given = {"x": normal(1, 1, 4), "h": normal(1, 1, 8)}
    text = 'y, last = RNN <hidden_size = 8> (x, w, r, "", "", h)'
    model = model_of(text, given, weights, shapes={"x": ["steps", 1, 4]})
    main = assert_as_onnxruntime(model, target, given, atol=3e-6)
    assert_same(main(normal(0, 1, 4), given["h"]), [normal(0, 1, 1, 8), given["h"]])

    main(normal(2_000, 1, 4), given["h"])  # A GPU loads the kernels for many rows.
    x, before = normal(30_000, 1, 4), resident_bytes()
    y, last = main(x, given["h"])
    assert resident_bytes() - before < 32 << 20
    h, expected = given["h"][0].astype(float), []
    for projected in x.astype(float) @ weights["w"][0].T:
        expected.append(h := np.tanh(projected + h @ weights["r"][0].T))
    np.testing.assert_allclose(y[:, 0], expected, atol=3e-6)
    np.testing.assert_array_equal(last, y[-1])


# It stops once a counter reaches `end`. One state grows, and two trade places.
UNTIL = """
    h, all, first, second, rows, numbers = Loop (limit, enters, x, x, x, end_as_float) <body =
        step (int64 i, bool _, float[B, 8] h, float[N, 8] all, float[A, C] a, float[D, E] b)
        => (bool proceeds, float[B, 8] new, float[M, 8] more, float[D, E] b2, float[A, C] a2,
            float[B, 8] row, int64 number) {
            product = MatMul(h, w)
            new = Tanh(product)
            more = Concat <axis = 0> (all, new)
            row = Identity(new)
            a2 = Identity(a)
            b2 = Identity(b)
            number = Add(i, one)
            proceeds = Less(number, end)
        }>
"""


def until():
    def inputs(limit, end, enters=True, batch=2):
        scalars = {"limit": np.array(limit), "enters": np.array(enters), "end": np.array(end)}
        return {**scalars, "x": normal(batch, 8), "end_as_float": np.float32([[end]])}

    weights = {"w": normal(8, 8) / 4, "one": np.int64(1)}
    return model_of(UNTIL, inputs(1, 1), weights, shapes={"x": ["batch", 8]}), inputs


def test_a_loop_that_ends_on_a_condition(target):
    model, inputs = until()
    assert matmuls_in(model, target) == (0, 1)
    calls = (
        inputs(9, 1),
        inputs(3, 9, batch=1),
        inputs(2**63 - 1, 70),
        inputs(16, 99),
        inputs(99, 17),
    )
    main = assert_as_onnxruntime(model, target, *calls, atol=3e-6)
    for given in inputs(0, 5), inputs(-1, 5), inputs(5, 5, enters=False):
        x, other = given["x"], given["end_as_float"]
        assert_same(main(*given.values()), [x, x, x, other, normal(0, 2, 8), np.int64([])])


def test_scan_along_any_axis_and_in_both_directions(target):
    text = """
        total, sums, products = Scan (start, x, y) <num_scan_inputs = 2, scan_input_axes = [1, -1],
            scan_input_directions = [0, 1], scan_output_directions = [1, 0],
            scan_output_axes = [-1, 0], body = step (float[3] total, float[3] a, float[3] b)
            => (float[3] new, float[3] out, float[3] product) {
                product = Mul(a, b)
                new = Add(total, product)
                out = Identity(new)
            }>
    """
    calls = [{"start": normal(3), "x": normal(3, n), "y": normal(3, n)} for n in (1, 6)]
    model = model_of(text, calls[0], shapes={"x": [3, "n"], "y": [3, "m"]})
    main = assert_as_onnxruntime(model, target, *calls, atol=1e-6)
    start = normal(3)
    assert_same(main(start, normal(3, 0), normal(3, 0)), [start, normal(3, 0), normal(0, 3)])
    with pytest.raises(ValueError, match="requires n == m, for Scan"):
        main(start, normal(3, 2), normal(3, 4))


def test_loops_and_branches_within_a_loop(target):
    text = """
        _shape = Shape <end = 1> (x)
        _count = Squeeze(_shape)
        total, rows = Loop (_count, "", zero) <body = outer (int64 i, bool c, float[4] total)
            => (bool c2, float[4] new, float[1, 4] row) {
            c2 = Identity(c)
            start = Unsqueeze(i, axis)
            stop = Add(start, one)
            row = Slice(x, start, stop)
            new = Loop (i, c, total) <body = inner (int64 j, bool d, float[4] sum)
                => (bool d2, float[4] next) {
                d2 = Identity(d)
                term = Gather(x, j)
                least = ReduceMin <keepdims = 0> (term)
                is_low = Less(least, bound)
                next = If (is_low) <
                    then_branch = a () => (float[4] r) { r = Sub(sum, term) },
                    else_branch = b () => (float[4] r) { r = Add(sum, term) }>
            }>
        }>
    """
    weights = {"zero": np.zeros(4, "float32"), "axis": [0], "one": [1], "bound": np.float32(-1)}
    model = model_of(text, {"x": normal(1, 4)}, weights, shapes={"x": ["n", 4]})
    assert_as_onnxruntime(model, target, {"x": normal(1, 4)}, {"x": normal(9, 4)}, atol=1e-5)


@exhaustive
@pytest.mark.parametrize("kind", GATES)
def test_batch_first_and_weights_that_are_inputs(target, kind):
    """onnxruntime has no `layout`."""
    rows = 8 * GATES[kind]
    given = {"x": normal(3, 5, 4), "w": normal(2, rows, 4), "r": normal(2, rows, 8) / 4}
    given |= {"b": normal(2, 2 * rows), "h": normal(3, 2, 8)}
    text = f'y, last = {kind} <hidden_size = 8, layout = 1, direction = "bidirectional"> '
    model = model_of(text + '(x, w, r, b, "", h)', given)
    wide = {name: x.astype(float) for name, x in given.items()}
    results = build(model, target)(*given.values()), ReferenceEvaluator(model).run(None, wide)
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=3e-6, strict=False)


def test_stock_tvm_runs_a_loop():
    model, inputs = until()
    given = inputs(40, 20)
    main = relax.VirtualMachine(tvm.compile(from_onnx(model), "llvm"), tvm.cpu())["main"]
    numbers = main(*map(tvm.runtime.tensor, given.values()))[-1]
    assert numbers.numpy().tolist() == list(range(1, 21))


@pytest.mark.parametrize(
    "model",
    [until()[0], pytest.param(layer("LSTM", 'direction = "reverse"', 1)[0], marks=exhaustive)],
    ids=["Loop", "LSTM"],
)
def test_it_compiles_for_cuda(model):
    target = cuda_target()
    executable = tvm.compile(
        from_onnx(model), target, relax_pipeline=relax.get_pipeline("blas", backends=["cublas"])
    )
    step = executable.as_text().partition("@loop_step:")[2].partition("ret ")[0]
    assert "call  cublas_matmul" in step


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("new = Unsqueeze(h, axis) out = Identity(h)", "changes the dtype or the rank of state 0"),
        ("new = Identity(h) out = NonZero(h)", "stacked output depends on a tensor's values"),
        ("new = Identity(h) out = SequenceConstruct(h)", "it carries a sequence"),
        ("new = Identity(h) out = Add(h, axis)", r"cannot import Add \(output out\)"),
    ],
)
def test_refusals(capfd, body, message):
    text = f"""y, z = Loop (n, "", x) <body = step (int64 i, bool c, float[2] h) => (c, new, out)
        {{ {body} }}>"""
    model = model_of(text, {"n": np.array(2), "x": normal(2)}, {"axis": [0]})
    with pytest.raises(ModelError, match=rf"^cannot import Loop \(output y\): .*{message}"):
        from_onnx(model)
    assert capfd.readouterr().err == ""
