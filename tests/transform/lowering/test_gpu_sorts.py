"""A GPU's sorts, sums at positions and copies. Without a GPU, ROCm's kernels run on the CPU."""

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op

import relax_blas
from relax_blas.host.devices import best_target
from relax_blas.ir.builder import Builder
from relax_blas.ir.writing import copy_of
from support.functions import function_of
from support.gpu_schedules import emulated
from support.platforms import cuda_target

ROCM = tvm.target.Target({"kind": "rocm", "mcpu": "gfx942"})


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def compiled(request):
    is_gpu = request.param == "cuda"
    target, device = (best_target(), tvm.cuda()) if is_gpu else ("llvm", tvm.cpu())

    def compile_(mod):
        mod = relax_blas.Offload(target if is_gpu else ROCM, [])(mod)
        vm = relax.VirtualMachine(tvm.compile(mod if is_gpu else emulated(mod), target), device)
        return lambda *xs: [
            y.numpy() for y in vm["main"](*(tvm.runtime.tensor(x, device) for x in xs))
        ]

    return compile_


def drawn(shape, dtype):
    """Many ties, and the dtype's extremes."""
    random = np.random.default_rng(0)
    x = random.integers(-40, 40, shape).astype(dtype)
    if "float" in dtype:
        info = ml_dtypes.finfo(dtype)
        special = [np.nan, -np.nan, np.inf, -np.inf, -0.0, info.max, info.smallest_subnormal]
    else:
        special = [np.iinfo(dtype).min, np.iinfo(dtype).max]
    chosen = random.choice(np.array(special, dtype), shape)
    return np.where(random.random(shape) < 0.2, chosen, x)


def stable_order(x, descends):
    """Along axis 1, with NaN as the greatest."""
    ranks = np.unique(x if x.dtype.kind in "iu" else x.astype(float), return_inverse=True)[1]
    return np.argsort(ranks.reshape(x.shape) * (1 - 2 * descends), 1, kind="stable")


@pytest.mark.parametrize(
    ("shape", "dtype", "descends"),
    [
        ((300, 5, 1), "float32", False),
        ((3, 100, 700), "float16", True),
        ((70, 768, 1), "int8", True),
        ((2, 2049, 3), "float64", True),
        ((1, 9000, 1), "uint64", False),
    ],
)
def test_sorts_are_stable(compiled, shape, dtype, descends):
    x = drawn(shape, dtype)

    def build(x):
        top = op.topk(x, 3, 1, "both", descends, "int32")
        return {"order": op.argsort(x, 1, descends, "int64"), "values": top[0], "places": top[1]}

    order, values, places = compiled(function_of(build, {"x": x}))(x)
    np.testing.assert_array_equal(order, stable_order(x, descends))
    np.testing.assert_array_equal(places, order[:, :3])
    np.testing.assert_array_equal(values, np.take_along_axis(x, places, 1))


def test_a_permuted_tensor_is_sorted_where_it_lies(compiled):
    x = drawn((2, 3, 50), "float16")

    def build(x):
        wide = op.astype(op.permute_dims(x, [0, 2, 1]), "float32")
        return {"values": op.topk(wide, 50, 1, "values", False)}

    (values,) = compiled(function_of(build, {"x": x}))(x)
    np.testing.assert_array_equal(values, np.sort(x.transpose(0, 2, 1).astype("float32"), 1))


def test_a_symbolic_length(compiled):
    arrays = {"x": drawn((2, 7), "int32")}
    main = compiled(function_of(lambda x: {"y": op.argsort(x, 1)}, arrays, {2: "b", 7: "n"}))
    for shape in (3, 1), (2, 513), (1, 140_000):
        x = drawn(shape, "int32")
        np.testing.assert_array_equal(main(x)[0], stable_order(x, False))


@pytest.mark.parametrize(
    ("places", "updates"),
    [((2, 900, 5), (2, 4, 3)), ((1, 3, 1), (1, 40_000, 1)), ((3, 300, 2), (2, 2500, 2))],
    ids=["few updates", "few places", "sorted"],
)
def test_sums_at_positions(compiled, places, updates):
    random = np.random.default_rng(0)
    x, values = (random.integers(-9, 9, shape).astype("float32") for shape in (places, updates))
    arrays = {"x": x, "ids": random.integers(-places[1], places[1], updates), "values": values}
    mod = function_of(lambda **x: {"y": op.scatter_elements(*x.values(), 1, "add")}, arrays)
    expected, (outer, _, inner) = x.astype(float), np.indices(updates)
    np.add.at(expected, (outer, arrays["ids"], inner), values)
    np.testing.assert_array_equal(compiled(mod)(*arrays.values())[0], expected)


def test_a_copy_is_a_fusion_in_memory_of_its_own():
    blocks, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType([64, 32], "float16"))
    with blocks.function("main", [x]):
        with blocks.dataflow():
            result = blocks.emit_output(copy_of(Builder(blocks), x))
        blocks.emit_func_output(result)
    (fusion,) = relax_blas.explain(blocks.get(), cuda_target()).operations
    assert (fusion.kind, fusion.fused) == ("fusion", ("copy",))


@pytest.mark.parametrize("dtype", ["float16", "int64", "bool"])
def test_a_large_fill_is_not_stored(target, dtype, tmp_path):
    mod = function_of(lambda: {"y": op.broadcast_to(relax.const(1, dtype), [2048, 1024])}, {})
    executable = tvm.compile(mod, target)
    executable.export_library(str(path := tmp_path / "library.so"))
    assert path.stat().st_size < 1 << 20
    (y,) = relax.VirtualMachine(executable, tvm.device_from_target(target))["main"]()
    np.testing.assert_array_equal(y.numpy(), np.ones((2048, 1024), dtype))
