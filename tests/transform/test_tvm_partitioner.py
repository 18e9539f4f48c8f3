"""TVM's own `partition_for_cublas` and `RunCodegen`, unchanged."""

import pytest
from tvm import relax
from tvm.relax.backend.cuda.cublas import partition_for_cublas

from support.graphs import Graph
from support.processes import run_python
from support.values import E4M3, Value, op


def _biased(g, dtype="float16"):
    return g.linear("m", 24, 32, dtype, constant=True) + g.tensor([24], dtype, constant=True)


def _dequantized(g, dtype, out_dtype):
    y, scale = g.linear(16, 32, 32, dtype, out_dtype), g.constant(0.001, "float16")
    zero = relax.const(0, "int8" if dtype == "int8" else "float16")
    expr = op.dequantize(y.expr, scale.expr, zero, out_dtype="float16")
    return Value(g, expr, y.exact * scale.exact, y.error * scale.exact)


def _gram(g):
    x = g.tensor([8, 16])
    return x @ x.T


ACCEPTED = {
    "bias": _biased,
    "relu": lambda g: _biased(g).activate("relu"),
    "exact GELU": lambda g: _biased(g, "float32").activate("gelu"),
    "(b*s, K)": lambda g: g.tensor(["m", 2, "m", 8]).reshape(("m", 2, "m"), 8) @ g.tensor([8, 4]),
    "x @ x.T": _gram,
    "permute of the batch": lambda g: g.tensor([4, 4, 4]) @ g.tensor([4, 4, 4]).permute([1, 0, 2]),
    "identity permute": lambda g: g.tensor([4, 4]) @ g.tensor([4, 4]).permute([0, 1]),
    "broadcast": lambda g: g.tensor([2, 1, 4, 8]) @ g.tensor([1, 2, 8, 4]),
    "one weight for a symbolic batch": lambda g: g.tensor([4, 8]) @ g.tensor(["m", 8, 4]),
    "vector": lambda g: g.tensor([8]) @ g.tensor([8, 4]),
    "addend [1]": lambda g: g.linear(8, 4, 16) + g.tensor([1]),
    "int8": lambda g: g.linear(8, 8, 16, "int8", "int32"),
    "int8 with N of 10": lambda g: g.tensor([6, 32, 8], "int8").matmul(
        g.operand([6, 8, 10], "int8", transposed=True), "int32"
    ),
    "int8 dequantized": lambda g: _dequantized(g, "int8", "int32"),
    "FP8 dequantized": lambda g: _dequantized(g, E4M3, "float32"),
    "FP8 scaled": lambda g: (
        g.linear(16, 32, 32, E4M3, "float32") * (g.scale([1]) * g.scale([1]))
    ).astype("float16"),
}
WRONGLY_ACCEPTED = {
    "N of one plus [4]": (lambda g: g.linear(8, 1, 16) + g.tensor([4]), "relax.add cannot be part"),
    "int8 into int8": (lambda g: g.linear(8, 8, 16, "int8"), "no backend writes int8"),
    "f32 into f64": (lambda g: g.linear(8, 8, 16, "float32", "float64"), "float64"),
    "all axes reversed": (
        lambda g: g.tensor([4, 4, 4]) @ g.tensor([4, 4, 4]).permute(),
        "permute_dims",
    ),
}


def _offload(graph, y, bind_constants=False):
    partitioned = partition_for_cublas(graph.module([y]), bind_constants=bind_constants)
    return relax.transform.RunCodegen()(partitioned)


@pytest.mark.parametrize("bind_constants", [False, True])
@pytest.mark.parametrize("name", ACCEPTED)
@pytest.mark.parametrize("run", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_computes_what_the_body_says(request, run, name, bind_constants):
    graph = Graph(m=5)
    y = ACCEPTED[name](graph)
    mod = _offload(graph, y, bind_constants)
    assert [module.kind for module in mod.attrs["external_mods"]] == ["relax_blas"]
    assert "R.matmul" not in mod["main"].script()
    if run:
        cublas = request.getfixturevalue("cublas")
        cublas.verify(cublas.load(mod), graph, y)


@pytest.mark.parametrize("name", WRONGLY_ACCEPTED)
def test_refuses_with_the_cause(name):
    build, cause = WRONGLY_ACCEPTED[name]
    graph = Graph()
    with pytest.raises(ValueError, match=f"cublas backend cannot compute.*{cause}"):
        _offload(graph, build(graph))


def test_tvms_own_codegen_stays():
    run_python(
        """
        import tvm_ffi
        tvm_ffi.register_global_func("relax.ext.cublas", lambda *_: "TVM's own")
        import tvm, relax_blas
        from support.graphs import Graph
        from support.platforms import cuda_target
        assert tvm.get_global_func("relax.ext.cublas")() == "TVM's own"
        g = Graph()
        mod = relax_blas.Offload(cuda_target(), ["cublas"])(g.module([g.linear(4, 4, 4)]))
        assert mod.attrs["external_mods"][0].kind == "relax_blas"
        """
    )
