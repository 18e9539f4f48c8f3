"""Activations in 8 bits: their quantization, and the int8 GEMMs."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

import relax_blas
from relax_blas import ops
from relax_blas.backends import BACKENDS
from relax_blas.host.devices import best_target
from support.cases.int8 import INT8_CASES
from support.functions import function_of, run
from support.graphs import Graph, as_list
from support.platforms import cuda_target, gemms_in, with_tactic
from support.values import E4M3, E5M2

BF16 = "bfloat16"
needs_nvcc = pytest.mark.skipif(bool(BACKENDS["cutlass"].missing_tool()), reason="needs nvcc")


def hard_rows(rows, k):
    """With a row of zeros, an outlier, tiny values, and many ties."""
    x = np.random.default_rng(0).standard_normal((rows, k))
    x[0], x[1, k // 3], x[2] = 0, 1e4, x[2] * 1e-36
    x[3] = np.arange(k) % 255 / 2 - 63.5
    x[3, -1] = 127
    return x.astype(BF16)


def quantized(x, dtype, per, scale=None):
    """The definition of `ops.quantize`. Each division is rounded to float32."""
    x, limit = x.astype("float64"), 127 if dtype == "int8" else float(ml_dtypes.finfo(dtype).max)
    rows, k = x.shape
    block = k if per in ("row", "tensor") else per
    if scale is None:
        peaks = np.pad(np.abs(x), [(0, 0), (0, -k % block)]).reshape(rows, -1, block).max(-1)
        scale = np.maximum((peaks.max() if per == "tensor" else peaks) / limit, 2.0**-126)
        scale = scale.astype("float32")
    each = scale.repeat(block, -1)[:, :k] if scale.ndim else scale
    levels = (x / each).astype("float32")
    levels = np.rint(levels).clip(-128, 127) if dtype == "int8" else levels.clip(-limit, limit)
    return levels.astype(dtype), scale


def assert_quantizes(x, codes, scales, per):
    wanted = quantized(x, str(codes.dtype), per)
    np.testing.assert_array_equal(scales, wanted[1])
    np.testing.assert_array_equal(codes.view("uint8"), wanted[0].view("uint8"))


def normed(x, weight):
    wide = op.nn.rms_norm(op.astype(x, "float32"), op.astype(weight, "float32"), epsilon=1e-6)
    return op.astype(wide, BF16)


def launches(mod, target=None, **options):
    report = relax_blas.explain(mod, target or cuda_target(), **options)
    assert all(each.backend for each in report.operations), report
    return [" ".join([x.kind, *(x.fused if x.kind == "rows" else ())]) for x in report.operations]


@pytest.fixture(
    params=[
        "llvm",
        pytest.param("emulated", marks=needs_nvcc),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def compute(request):
    """Runs a module, which on a GPU must be these launches."""

    def on_device(mod, arrays, expected):
        if request.param == "llvm":
            return run(relax_blas.Offload("llvm")(mod), "llvm", arrays)
        target = cuda_target() if request.param == "emulated" else best_target()
        if request.param == "cuda":
            has_fp8 = int(target.attrs["arch"][3:].rstrip("af")) >= 89
            assert not has_fp8 or launches(mod, target) == expected
            return run(relax_blas.Offload(target)(mod), target, arrays)
        assert launches(mod, target) == expected
        return request.getfixturevalue("emulator").function(mod)(*arrays.values())

    return on_device


@pytest.mark.parametrize(
    ("dtype", "per", "k"),
    [
        (E4M3, "row", 520),
        ("int8", "row", 40000),
        pytest.param("int8", "row", 40001, marks=pytest.mark.exhaustive),
        (E5M2, 128, 384),
        (E4M3, "tensor", 264),
    ],
)
def test_codes_and_scales(compute, dtype, per, k):
    arrays = {"x": hard_rows(5, k)}
    symbols = {} if per == "tensor" else {5: "m"}
    mod = function_of(
        lambda x: dict(zip("cs", ops.quantize(x, dtype, per), strict=True)), arrays, symbols
    )
    assert_quantizes(arrays["x"], *compute(mod, arrays, ["rows quantize"]), per)


@pytest.mark.parametrize("dtype", ["int8", pytest.param(E4M3, marks=pytest.mark.exhaustive)])
def test_many_packed_elements_in_a_thread(compute, dtype):
    arrays = {"x": hard_rows(6, 4104)}
    arrays["x"][5, 77] = np.nan
    mod = function_of(lambda x: dict(zip("cs", ops.quantize(x, dtype), strict=True)), arrays)
    with with_tactic("64 packed per thread", "rows"):
        codes, scales = compute(mod, arrays, ["rows quantize"])
    assert_quantizes(arrays["x"][:5], codes[:5], scales[:5], "row")
    assert np.isnan(scales[5])


@pytest.mark.parametrize(("dtype", "per", "k"), [("int8", "row", 1032), (E4M3, 128, 1152)])
def test_a_norm_quantizes_what_it_also_returns(compute, dtype, per, k):
    def build(x, residual, weight):
        emit = relax.BlockBuilder.current().emit
        y = emit(normed(total := emit(op.add(x, residual)), weight))
        return {"total": total, "y": y, **dict(zip("cs", ops.quantize(y, dtype, per), strict=True))}

    x = hard_rows(5, k)
    arrays = {"x": x, "residual": x[[0, 4, 2, 3, 1]], "weight": x[4]}
    mod = function_of(build, arrays, {5: "m"})
    total, y, *results = compute(mod, arrays, ["rows residual rms_norm scale quantize"])
    np.testing.assert_array_equal(total, x + arrays["residual"])
    exact = total.astype(float)
    exact = exact / np.sqrt((exact**2).mean(-1, keepdims=True) + 1e-6) * x[4].astype(float)
    np.testing.assert_allclose(y.astype(float), exact, 2**-8, 1e-38)
    assert_quantizes(y, *results, per)


def test_a_given_scale_saturates(compute):
    arrays = {"x": hard_rows(5, 72), "scale": np.array(0.01, "float32")}
    mod = function_of(lambda x, scale: {"c": ops.quantize(x, "int8", scale=scale)[0]}, arrays)
    (codes,) = compute(mod, arrays, ["rows scale clip quantize"])
    np.testing.assert_array_equal(codes, quantized(arrays["x"], "int8", "row", arrays["scale"])[0])


def test_blocks_that_do_not_divide_the_row(target):
    arrays = {"x": hard_rows(5, 208)}
    mod = function_of(lambda x: dict(zip("cs", ops.quantize(x, E4M3, 128), strict=True)), arrays)
    assert_quantizes(arrays["x"], *run(relax_blas.Offload(target)(mod), target, arrays), 128)


def layer(dtype, per, x, weight, scale, **matrices):
    """Each of the matrices quantizes the norm's result for itself, as a torch model would."""
    y, multiply = normed(x, weight), ops.mm_int8 if dtype == "int8" else ops.mm_fp8

    def linear(b):
        codes, scales = ops.quantize(y, dtype, per)
        return multiply(codes, b, scales, scale)

    return {name: linear(b) for name, b in matrices.items()}


@pytest.mark.parametrize(("dtype", "per"), [(E4M3, "row"), (E4M3, 128), ("int8", "row")])
def test_three_gemms_share_one_quantization(target, dtype, per):
    random, x = np.random.default_rng(1), hard_rows(6, 256)
    x[5, 7] = np.inf
    scale = random.uniform(0.5, 2, (2, 2) if per == 128 else (160, 1)).astype("float32")
    arrays = {"x": x, "weight": x[4], "scale": scale}
    arrays |= {name: (random.uniform(-100, 100, (160, 256))).astype(dtype) for name in "qkv"}
    mod = function_of(partial(layer, dtype, per), arrays, {6: "m"})
    if not BACKENDS["cutlass"].missing_tool():
        assert launches(mod) == ["rows rms_norm scale quantize", "gemm"]
    assert launches(mod, "llvm").count("gemm") == 1

    norm = function_of(lambda x, weight: {"y": normed(x, weight)}, {"x": x, "weight": x[4]})
    (y,) = run(relax_blas.Offload(target)(norm), target, {"x": x, "weight": x[4]})
    codes, scales = quantized(y[:5], dtype, per)
    a = codes.astype(float) * scales.repeat(256 // scales.shape[1], 1)
    spread = scale.repeat(128, 0)[:160].repeat(128, 1) if per == 128 else scale
    for name, ours in zip("qkv", run(relax_blas.Offload(target)(mod), target, arrays), strict=True):
        b = arrays[name].astype(float) * spread
        allowed = np.abs(a @ b.T) * 2**-8 + np.abs(a) @ np.abs(b).T * 2**-11
        assert (np.abs(ours[:5].astype(float) - a @ b.T) <= allowed).all()
        assert np.isnan(ours[5].astype(float)).all()


def test_tensors_that_are_both_returned_are_not_merged():
    def build(x):
        return {name: ops.quantize(x, "int8")[0] for name in "ab"}

    mod = relax_blas.Partition("llvm")(function_of(build, {"x": hard_rows(5, 16)}))
    assert mod["main"].script().count("R.round(") == 2


@needs_nvcc
def test_a_fusion_quantizes_what_it_computes():
    def build(x, y):
        return dict(zip("cs", ops.quantize(op.multiply(op.nn.silu(x), y)), strict=True))

    assert launches(function_of(build, dict.fromkeys("xy", hard_rows(5, 256)))) == ["fusion"]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (("uint8",), TypeError, "dtype must be int8 or one of"),
        ((E4M3, "column"), ValueError, "per must be"),
        ((E4M3, 0), ValueError, "per must be"),
        ((E4M3, "row", relax.const(np.ones(4, "float32"))), ValueError, "scale must be one value"),
    ],
)
def test_bad_arguments_are_named(arguments, error, words):
    with pytest.raises(error, match=words):
        ops.quantize(relax.Var("x", relax.TensorType([4, 8], BF16)), *arguments)


@pytest.mark.parametrize("name", INT8_CASES)
def test_int8_gemms(platform, name):
    INT8_CASES[name].run(platform)


@needs_nvcc
@pytest.mark.parametrize("name", INT8_CASES)
def test_hopper_takes_an_int8_gemms_whole_epilogue(name):
    graph = Graph(m=70)
    report = relax_blas.explain(graph.module(as_list(INT8_CASES[name].build(graph))), cuda_target())
    assert {(each.backend, each.note) for each in report.entries} == {("cutlass", None)}
    assert [each.kind for each in report.operations].count("gemm") == 1


@needs_nvcc
@pytest.mark.parametrize(("length", "elements"), [(128, 16), (512, 32), (4096, 64)])
def test_short_rows_are_quantized_by_enough_threads_to_read_whole_lines(length, elements):
    x = np.empty((2**24 // length, length), BF16)
    mod = function_of(lambda x: dict(zip("cs", ops.quantize(x), strict=True)), {"x": x})
    (rows,) = gemms_in(relax_blas.Partition(cuda_target(), ["cutlass"])(mod))
    tactics = BACKENDS["cutlass"].implementations["rows"].tactics(rows, "sm_90", len(x), 1, 132)
    assert tactics[0] == f"{elements} packed per thread"
