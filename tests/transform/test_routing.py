"""Layers of experts from Relax and from ONNX lose their sorts and their gathered weights."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op

import relax_blas
from relax_blas import ops
from support.functions import candidates, function_of, operators, run
from support.index_errors import raises_index_error
from support.onnx_nodes import build, model_of

CPU = tvm.target.Target({"kind": "llvm", "libs": ["cblas"]})
_RANDOM = np.random.default_rng(0)
# 6 tokens with 2 of 4 experts each. Every sum is exact.
ARRAYS = {
    "x": _RANDOM.integers(-2, 3, (6, 16)).astype("float32"),
    "w": _RANDOM.integers(-2, 3, (4, 24, 16)).astype("float32"),
    "routes": _RANDOM.integers(0, 4, 12),
}
EXACT = np.maximum(
    np.einsum("tk,tnk->tn", ARRAYS["x"].repeat(2, 0), ARRAYS["w"][ARRAYS["routes"]]), 0
)


def grouped(rows, w, routes, order):
    ones = op.ones([12], "int64")
    counts = op.scatter_elements(op.zeros([4], "int64"), routes, ones, 0, "add")
    return ops.mm_grouped(rows, w, op.cumsum(counts, 0))


def routed(rows, w, routes, order):
    return ops.mm_routed(rows, w, op.take(routes, order, 0))


def by_inverse(y, order):
    return op.take(y, op.argsort(order, dtype="int64"), 0)


def by_scatter(y, order):
    return op.scatter_nd(op.zeros([12, 24], "float32"), op.expand_dims(order, 1), y)


def by_scattered_inverse(y, order):
    inverse = op.scatter_elements(op.zeros([12], "int64"), order, op.arange(12, dtype="int64"))
    return op.take(y, inverse, 0)


def layer(product=grouped, restore=by_inverse, between=lambda y, order: op.nn.relu(y)):
    def results(x, w, routes):
        order = relax.BlockBuilder.current().emit(op.argsort(routes, dtype="int64"))
        rows = op.take(x, op.floor_divide(order, relax.const(2, "int64")), 0)
        return {"y": restore(between(product(rows, w, routes, order), order), order)}

    return function_of(results, ARRAYS)


def fused_steps(mod):
    return [each.fused for each in candidates(relax_blas.explain(mod, CPU)) if each.backend]


@pytest.mark.parametrize(
    ("product", "restore"),
    [(grouped, by_inverse), (routed, by_scatter), (grouped, by_scattered_inverse)],
)
def test_a_sorted_layer_in_relax_is_one_gemm(product, restore):
    mod = layer(product, restore)
    assert fused_steps(mod) == [("routes", "relu")]
    assert operators(relax_blas.Partition(CPU)(mod)) == []
    np.testing.assert_array_equal(run(mod, CPU, ARRAYS)[0], EXACT)


@pytest.mark.parametrize(
    "options",
    [
        {"restore": lambda y, order: y},
        {"restore": lambda y, order: op.take(y, order, 0)},
        {"restore": lambda y, order: op.take(y, op.argsort(order, descending=True), 0)},
        {"between": lambda y, order: op.cumsum(y, 0)},
        {"between": lambda y, order: op.flip(y, 0)},
        {"between": lambda y, order: op.reshape(op.permute_dims(y), [12, 24])},
        {"between": lambda y, order: y + relax.const(np.arange(12, dtype="float32")[:, None])},
        {"between": lambda y, order: op.matmul(relax.const(np.tri(12, dtype="float32")), y)},
        {"product": lambda x, w, *_: ops.mm_grouped(x, w, relax.const([3, 6, 9, 12]))},
    ],
)
def test_a_sort_whose_order_matters_stays(options):
    assert "argsort" in operators(relax_blas.Partition(CPU)(layer(**options)))


SORTED = """
    _, _order = TopK<largest = 0>(routes, count)
    _experts = Gather(routes, _order)  _tokens = Div(_order, two)  _rows = Gather(x, _tokens)
    _chosen = Gather(w, _experts)  _columns = Unsqueeze(_rows, last)
    _products = MatMul(_chosen, _columns)  _flat = Squeeze(_products, last)  _y = Relu(_flat)
"""
RESTORES = {
    "inverse": "_unused, _inverse = TopK<largest = 0>(_order, count)  y = Gather(_y, _inverse)",
    "ScatterND": "_ids = Unsqueeze(_order, last)  y = ScatterND(zeros, _ids, _y)",
    "ScatterElements": """
        _column = Unsqueeze(_order, last)  _ids = Expand(_column, shape)
        y = ScatterElements(zeros, _ids, _y)
    """,
}
CONSTANTS = {
    "count": [12],
    "two": 2,
    "last": [-1],
    "shape": [12, 24],
    "zeros": np.zeros_like(EXACT),
}


@pytest.mark.parametrize("restore", RESTORES)
def test_a_sorted_layer_in_onnx_is_one_gemm(restore):
    model = model_of(SORTED + RESTORES[restore], ARRAYS, CONSTANTS)
    mod = relax_blas.from_onnx(model)
    assert fused_steps(mod) == [("routes", "relu")]
    # Only the check of the routes is left.
    assert set(operators(relax_blas.Partition(CPU)(mod))) == {"call_tir"}
    np.testing.assert_array_equal(build(model, "llvm")(*ARRAYS.values())[0], EXACT)


def test_a_route_out_of_range_stays_an_error_in_onnx():
    text = """
        _chosen = Gather(w, routes)  _transposed = Transpose<perm = [0, 2, 1]>(_chosen)
        y = MatMul(x, _transposed)
    """
    x, w, routes = ARRAYS["x"][:, None], ARRAYS["w"], np.array([3, -1, 0, -4, 2, 1])
    model = model_of(text, {"x": x, "w": w, "routes": routes})
    assert fused_steps(relax_blas.from_onnx(model)) == [("routes",)]
    main = build(model, "llvm")
    np.testing.assert_array_equal(main(x, w, routes)[0], x @ w[routes].swapaxes(1, 2))
    with raises_index_error(CPU):
        main(x, w, routes + 1)
