"""Each operator of the expression language, printed as TIR, against plain numpy."""

import numpy as np
import tvm
from scipy import special
from tvm import relax

from relax_blas import tir
from relax_blas.descriptions.expressions import (
    INTEGER_ARITHMETIC,
    OPERATORS,
    Pairing,
    constant,
    load,
    node,
)
from support.functions import normal, run, without_libs
from support.platforms import cuda_target, modules_of_kind

HALVES, NEIGHBOURS = Pairing(8, False, (-1, 1)), Pairing(8, True, (1, -1))
ARRAYS = normal("bfloat16", half=(5, 12)) | normal("float32", x=(5, 12), row=(12,), table=(5, 8))
ARRAYS["ids"] = np.arange(60, dtype="int32").reshape(5, 12) * 3 % 8


def graphs(half, x, row, table, ids):
    half, x, row = map(load, (half, x, row))
    hidden = node("select", row.then("less", constant(9)), constant(-np.inf), x)

    def rotated(pairing):
        product = x.then("partner", pairing=pairing).then("multiply", load(table, pairing))
        return node("select", node("is_paired", pairing=pairing), product, x)

    shared, low, high = x.then("add", row), x.then("less", row), half.then("less", x)
    return {
        "arithmetic": shared.then("divide", shared.then("max", half)).then("subtract", row),
        "ties": node("select", x.then("min", row).then("equal", x), x, constant(2)),
        **{name: half.then(name) for name in ("relu", "gelu", "gelu_tanh", "silu", "exp")},
        **{name: x.then(name) for name in ("tanh", "erf", "sigmoid")},
        **{name: x.then("abs").then(name) for name in ("log", "log1p", "sqrt", "rsqrt")},
        "logic": node("select", low.then("and", high).then("or", high.then("not")), x, row),
        **{name: x.then(name) for name in ("row_sum", "row_max", "softmax", "log_softmax")},
        **{name: x.then(name, value=0.5) for name in ("layer_norm", "rms_norm")},
        "safe_softmax": hidden.then("safe_softmax"),
        "cast": x.then("cast", dtype="bfloat16"),
        "round": x.then("round").then("add", constant(0.5)).then("round"),
        "gather": node("load_index", operand=ids).then("gather", operand=table),
        "halves": rotated(HALVES),
        "neighbours": rotated(NEIGHBOURS),
    }


def references(half, x, row, table, ids):
    def norm(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5)

    def rotated(order, signs):
        return np.hstack([x[:, order] * signs * table, x[:, 8:]])

    inner = np.sqrt(2 / np.pi) * (half + 0.044715 * half**3)
    return {
        "arithmetic": (x + row) / np.maximum(x + row, half) - row,
        "ties": np.where(x <= row, x, 2),
        "relu": np.maximum(half, 0),
        "gelu": half * special.ndtr(half),
        "gelu_tanh": half * (1 + np.tanh(inner)) / 2,
        "silu": half * special.expit(half),
        "exp": np.exp(half),
        "tanh": np.tanh(x),
        "erf": special.erf(x),
        "sigmoid": special.expit(x),
        "log": np.log(abs(x)),
        "log1p": np.log1p(abs(x)),
        "sqrt": abs(x) ** 0.5,
        "rsqrt": abs(x) ** -0.5,
        "logic": np.where((x < row) | (half >= x), x, row),
        "row_sum": x.sum(-1, keepdims=True),
        "row_max": x.max(-1, keepdims=True),
        "softmax": special.softmax(x, -1),
        "log_softmax": special.log_softmax(x, -1),
        "layer_norm": norm(x - x.mean(-1, keepdims=True)),
        "rms_norm": norm(x),
        "safe_softmax": 0,
        "cast": x.astype("bfloat16").astype(float),
        "round": np.round(np.round(x) + 0.5),
        "gather": np.take_along_axis(table, ids.astype(int), -1),
        "halves": rotated([4, 5, 6, 7, 0, 1, 2, 3], np.repeat([-1, 1], 4)),
        "neighbours": rotated([1, 0, 3, 2, 5, 4, 7, 6], np.tile([1, -1], 4)),
    }


def module(kind, together):
    """A kernel for each graph, or one with a store for each."""
    given = [relax.Var(k, relax.TensorType(x.shape, str(x.dtype))) for k, x in ARRAYS.items()]
    stores = [each.then("store", operand="float32") for each in graphs(*given).values()]
    whole = stores[0]
    for store in stores[1:]:
        whole = whole.then("first", store)
    # Those are for the accumulators of a GEMM.
    assert {x.op for x in whole.nodes} == set(OPERATORS) - {"input", *INTEGER_ARITHMETIC}
    blocks = relax.BlockBuilder()
    with blocks.function("main", given):
        calls = [
            blocks.emit(tir.call_expression(blocks, "printed", x, [5, 12], tir.Scalars(kind)))
            for x in ([whole] if together else stores)
        ]
        blocks.emit_func_output(calls[0] if together else relax.Tuple(calls))
    return blocks.get()


def test_every_operator(target):
    mod = module(target.kind.name, together=target.kind.name == "llvm")
    expected = references(*(x.astype(float) for x in ARRAYS.values()))
    # TVM's own scheduler for a GPU knows no maximum that keeps NaN.
    results = run(mod, without_libs(target) if target.kind.name == "llvm" else target, ARRAYS)
    for actual, (name, wanted) in zip(results, expected.items(), strict=True):
        np.testing.assert_allclose(
            actual, np.broadcast_to(wanted, (5, 12)), 1e-5, 1e-6, err_msg=name
        )


def test_every_operator_compiles_for_cuda():
    executable = tvm.compile(module("cuda", together=False), cuda_target(libs=["cublas"]))
    assert modules_of_kind("cuda", executable.mod)
