"""The builders of `relax_blas.ops`. cases_fp8.py has more of their offloaded forms."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import relax

import relax_blas
from relax_blas import ops
from support.cases.fp8 import built, mx, scaled, swizzled
from support.graphs import Graph
from support.platforms import cuda_target
from support.values import E4M3, E5M2, Value, assert_close, product

FP8 = (E4M3, E5M2, "float8_e4m3fnuz", "float8_e5m2fnuz")
E8M0 = "float8_e8m0fnu"
CODES = np.arange(256, dtype=np.uint8)


@pytest.fixture(params=["llvm", pytest.param("cuda", marks=pytest.mark.gpu)])
def stock(request):
    """Runs a module on TVM alone."""
    device = tvm.cpu() if request.param == "llvm" else tvm.cuda()
    target = tvm.target.Target.from_device(device)

    def run(mod, arrays):
        main = relax.VirtualMachine(tvm.compile(mod, target), device)["main"]
        return [y.numpy() for y in main(*(tvm.runtime.tensor(x, device) for x in arrays))]

    return run


def var(shape, dtype):
    return relax.Var("x", relax.TensorType(shape, dtype))


def evaluate(run, build, array, shape=None):
    """`build`'s expressions for one input, which is declared with `shape`."""
    x, builder = var(shape or array.shape, str(array.dtype)), relax.BlockBuilder()
    with builder.function("main", [x]):
        with builder.dataflow():
            results = builder.emit_output(relax.Tuple(list(build(x))))
        builder.emit_func_output(results)
    return run(builder.get(), [array])


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(actual.astype(float), expected.astype(float))


BUILDERS = {
    **{
        f"{mode} scales, batch {batch}": partial(scaled, mode=mode, batch=batch, n=144, k=160)
        for mode in ("tensor", "vector", "block")
        for batch in ((), (2,))
    },
    "batch scales": partial(scaled, mode="batch", batch=(2,), n=16, k=32, out="float32"),
    "saturating": partial(scaled, mode="tensor", n=16, k=32, out=E4M3, out_scale=True),
    "MXFP8": mx,
    "MXFP8, batched": partial(mx, batch=(2,), n=160, k=96, scale_dtype=E8M0),
    "MXFP8, constant scales": partial(mx, m=3, dtype=E5M2, out="float32"),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_builder_without_offloading(stock, name):
    g = Graph(m=5)
    y = BUILDERS[name](g)
    assert_close(stock(g.module([y]), g.inputs)[0], y)


@pytest.mark.parametrize(
    ("a_batch", "b_batch", "a_scale", "b_scale", "a_spread", "b_spread"),
    [
        ((), (), [8], [16], [8, 1], [16, 1]),
        ((), (), [1, 1], [1, 16], [], [16, 1]),
        ((3,), (3,), [3], [3, 16], [3, 1, 1], [3, 16, 1]),
        ((3,), (1,), [1, 8, 1], [3, 1, 16], [1, 8, 1], [3, 16, 1]),
        ((1,), (3,), [3, 8], [], [3, 8, 1], []),
    ],
)
def test_spellings_of_scales(platform, a_batch, b_batch, a_scale, b_scale, a_spread, b_spread):
    g = Graph()
    a, b = g.tensor([*a_batch, 8, 32], E4M3), g.tensor([*b_batch, 16, 32], E4M3)
    sa, sb = g.scale(a_scale), g.scale(b_scale, "bfloat16", constant=True)
    expr = (ops.bmm_fp8 if a_batch else ops.mm_fp8)(a.expr, b.expr, sa.expr, sb.expr, "float32")
    left, right = a.exact * sa.exact.reshape(a_spread), b.exact * sb.exact.reshape(b_spread)
    report = platform.check(g, built(g, expr, left, right, "float32"))
    assert report.entries[0].dtypes == "e4m3fn -> f32"


@pytest.mark.parametrize("a_scale", [[], [8, 1]])
def test_block_scales_for_one_operand(cpu, a_scale):
    g = Graph()
    a, b = g.tensor([8, 256], E4M3), g.tensor([256, 256], E4M3)
    sa, sb = g.scale(a_scale), g.scale([2, 2])
    expr = ops.mm_fp8(a.expr, b.expr, sa.expr, sb.expr)
    right = b.exact * np.kron(sb.exact, np.ones((128, 128)))
    report = cpu.check(g, built(g, expr, a.exact * sa.exact, right, "bfloat16"))
    assert report.entries[0].fused == ("block_scale", "cast")


@pytest.mark.parametrize("dtype", [*FP8, E8M0])
def test_decode_all_codes(stock, dtype):
    (values,) = evaluate(stock, lambda x: [ops.decode_fp8(x)], CODES.view(dtype))
    assert_same(values, CODES.view(dtype).astype(np.float32))


def hard_to_round(dtype):
    """Each value of `dtype`, each tie, the float32 values beside them, and the extremes."""
    values = CODES.view(dtype).astype(np.float32)
    values = np.unique(values[np.isfinite(values)])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2])
    around = [np.nextafter(points, np.float32(toward)) for toward in (-np.inf, np.inf)]
    extremes = np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30, 1e-30, 1.1 * values[-1]])
    return np.concatenate([points, *around, extremes])


def saturated(x, dtype):
    limit = float(ml_dtypes.finfo(dtype).max)
    return np.clip(x, -limit, limit).astype(dtype)


@pytest.mark.parametrize("dtype", FP8)
def test_encode_rounds_to_even_and_saturates(stock, dtype):
    x = hard_to_round(dtype)
    (codes,) = evaluate(stock, lambda x: [ops.encode_fp8(x, dtype)], x)
    assert_same(codes, saturated(x, dtype))


@pytest.mark.parametrize("dtype", FP8)
def test_fused_encode_does_the_same(cpu, dtype):
    g, x = Graph(), hard_to_round(dtype)[:, None]
    y = g.given(x) @ g.given(np.ones((1, 1), "float32"))
    codes = Value(g, ops.encode_fp8(y.expr, dtype), saturated(x, dtype), rounds=False)
    assert cpu.check(g, codes).entries[0].fused == ("cast",)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_cpu_reads_and_writes_all_16_bit_codes(cpu, dtype):
    g, x = Graph(), np.arange(2**16, dtype=np.uint16).view(dtype)[:, None]
    with np.errstate(all="ignore"):
        y = g.given(x).matmul(g.given(np.full((1, 1), 1.5, dtype)))
        y.exact, y.error = y.exact.astype(dtype).astype(float), np.zeros(x.shape)
    cpu.check(g, y)


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (129, 5), (2, 96, 3), (2, 3, 260, 9)])
def test_swizzle_and_unswizzle(stock, shape):
    linear = np.random.default_rng(0).integers(1, 255, shape, np.uint8)
    expected = swizzled(linear)
    assert_same(ops.swizzle_scales(linear), expected)
    assert_same(ops.swizzle_scales(linear.view(E8M0)), expected)
    assert_same(ops.unswizzle_scales(expected, *shape[-2:]), linear)

    def both(x):
        flat = ops.swizzle_scales(x)
        return flat, ops.unswizzle_scales(flat, *shape[-2:])

    flat, restored = evaluate(stock, both, linear)
    assert_same(flat, expected)
    assert_same(restored, linear)


def of_many_magnitudes(shape):
    random = np.random.default_rng(0)
    blocks = random.normal(size=(*shape[:-1], shape[-1] // 32, 32))
    blocks *= 2.0 ** random.integers(-30, 30, (*blocks.shape[:-1], 1))
    blocks[..., 0, 0, :] = 0
    blocks[..., 0, 1, :] = 448
    blocks[..., 0, 2, :] = np.nextafter(np.float32(448), np.float32(512))
    return blocks.reshape(shape).astype(np.float32)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_quantize_takes_the_smallest_scale_that_does_not_saturate(dtype):
    x = of_many_magnitudes((2, 130, 96))
    values, scales = ops.quantize_mxfp8(x, dtype, swizzled=False)
    largest = np.abs(x.astype(float)).reshape(2, 130, 3, 32).max(-1)
    needed = np.maximum(largest / float(ml_dtypes.finfo(dtype).max), 2.0**-127)
    exponents = np.ceil(np.log2(needed))
    assert_same(scales, (exponents + 127).astype(np.uint8))
    assert_same(values, (x / 2 ** exponents.repeat(32, -1)).astype(dtype))
    assert_same(ops.quantize_mxfp8(x, dtype)[1], swizzled(scales))


@pytest.mark.parametrize(
    ("shape", "declared", "source"),
    [
        ((2, 130, 96), None, "float32"),
        ((5, 160), [tvm.tirx.Var("m", "int64"), 160], "bfloat16"),
        ((128, 128), [tvm.tirx.Var("m", "int64"), 128], "float32"),
    ],
)
def test_quantize_in_a_graph_equals_numpys(stock, shape, declared, source):
    x = of_many_magnitudes(shape).astype(source)
    x[..., -1, -1] = np.nan
    results = evaluate(stock, ops.quantize_mxfp8, x, declared)
    for actual, expected in zip(results, ops.quantize_mxfp8(x), strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("m", ["m", 128, 130])
@pytest.mark.parametrize("k", [96, 256])
def test_scales_swizzled_in_the_graph_reach_cublas(m, k):
    g = Graph(m=1)
    (a, a_scale), (b, b_scale) = (ops.quantize_mxfp8(g.tensor([n, k]).expr) for n in (m, 256))
    y = Value(g, ops.mm_mxfp8(a, b, a_scale, b_scale, "float32"), 0)
    (entry,) = relax_blas.explain(g.module([y]), cuda_target(), ["cublas"]).entries
    assert (entry.dtypes, entry.fused) == ("e4m3fn -> f32", ("block_scale",))
    assert "R.matmul(" not in relax_blas.Offload(cuda_target())(g.module([y]))["main"].script()


@pytest.mark.parametrize("m", [1, 130])
def test_quantize_then_multiply(platform, m):
    if platform.backend == "cutlass":
        pytest.skip("Hopper's kernels have no MXFP8")

    def dequantized(array):
        values, scales = ops.quantize_mxfp8(array, swizzled=False)
        return values.astype(float) * scales.view(E8M0).astype(float).repeat(32, -1)

    g = Graph(m=m)
    x, w = g.tensor(["m", 96]), g.random.normal(size=(160, 96))
    a, a_scale = ops.quantize_mxfp8(x.expr)
    b, b_scale = (relax.const(array, str(array.dtype)) for array in ops.quantize_mxfp8(w))
    expr = ops.mm_mxfp8(a, b, a_scale, b_scale, "float32")
    y = Value(g, expr, *product(dequantized(x.exact), dequantized(w).T, fp8=True))
    (entry,) = platform.check(g, y).entries
    assert (entry.dtypes, entry.fused) == ("e4m3fn -> f32", ("block_scale",))


A, B, ONE = var([128, 128], E4M3), var([256, 128], E4M3), var([], "float32")
A3, B3 = var([2, 128, 128], E4M3), var([2, 256, 128], E4M3)
A_MX, B_MX = var([512], "uint8"), var([1024], "uint8")


@pytest.mark.parametrize(
    ("builder", "arguments", "name"),
    [
        # These have as many elements as swizzled scales.
        (ops.mm_mxfp8, (A, B, var([128, 4], "uint8"), B_MX), "a_scale"),
        (ops.mm_mxfp8, (A, B, A_MX, var([256, 4], E8M0)), "b_scale"),
        (ops.bmm_mxfp8, (A3, B3, var([2, 128, 4], "uint8"), var([2048], "uint8")), "a_scale"),
        (ops.mm_mxfp8, (var([5, 128], E4M3), B, var([20], "uint8"), B_MX), "a_scale"),
    ],
)
def test_linear_scales_are_refused(builder, arguments, name):
    with pytest.raises(ValueError, match=rf"{name} must be in the 128x4.*ops\.swizzle_scales"):
        builder(*arguments)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (ops.mm_fp8, (var([8, 128], "float16"), B, ONE, ONE), TypeError, "a must be FP8"),
        (ops.mm_fp8, (A, B3, ONE, ONE), ValueError, r"b must have shape \[N, K\]"),
        (ops.bmm_fp8, (A, B3, ONE, ONE), ValueError, r"a must have shape \[B, M, K\]"),
        (ops.mm_fp8, (A, var([128, 256], E4M3), ONE, ONE), ValueError, "K as their last axis"),
        (ops.bmm_fp8, (A3, var([3, 8, 128], E4M3), ONE, ONE), ValueError, "different batch"),
        (ops.mm_fp8, (A, B, var([7], "float32"), ONE), ValueError, r"a_scale .*\[128, 1\]"),
        (ops.mm_fp8, (A, B, ONE, var([1, 2], "float32")), ValueError, r"b_scale .*\[2, 1\]"),
        (ops.mm_fp8, (A, B, 1.0, ONE), TypeError, "a_scale must be a Relax expression"),
        (ops.mm_fp8, (var(None, E4M3), B, ONE, ONE), ValueError, "a must be .* of known shape"),
        (ops.mm_fp8, (A, B, ONE, ONE, "int8"), TypeError, "out_dtype must be one of"),
        (ops.mm_fp8, (A, B, ONE, ONE, E4M3, A_MX), ValueError, "out_scale must be one value"),
        (ops.mm_mxfp8, (A, var([48, 128], E4M3), A_MX, A_MX), ValueError, "multiples of 32"),
        (ops.mm_mxfp8, (A, B, var([512], "float32"), B_MX), TypeError, "must be uint8"),
        (ops.quantize_mxfp8, (np.ones((2, 48)),), ValueError, "K a multiple of 32"),
        (ops.quantize_mxfp8, (np.ones((2, 32)), "int8"), TypeError, "dtype must be"),
        (ops.swizzle_scales, (CODES,), ValueError, "linear scales have shape"),
        (ops.unswizzle_scales, (CODES, np.int64(64), 4), ValueError, "512 elements .* not 256"),
        (ops.decode_fp8, (ONE,), TypeError, "expected an FP8 tensor"),
        (ops.encode_fp8, (ONE, E8M0), TypeError, "dtype must be one of"),
    ],
)
def test_bad_arguments(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)
