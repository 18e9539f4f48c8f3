"""Layers that stay with TVM, where its own kernels are wrong or inaccurate."""

import numpy as np
import pytest
from tvm.relax import op

import relax_blas
from support.functions import (
    assert_near,
    exactly,
    function_of,
    normal,
    operators,
    run,
    without_libs,
)
from support.platforms import cuda_target


def normalized(x, axes, centre=True):
    x = x - centre * x.mean(axes, keepdims=True)
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + 1e-5)


def run_lowered(mod, target, arrays):
    """As where no backend takes rows."""
    return run(relax_blas.Offload(target, backends=[])(mod), without_libs(target), arrays)


@pytest.mark.parametrize(
    ("dtype", "mean", "spread"),
    [("float32", 1000, 0.01), ("float16", 59000, 900)],
)
def test_norms(target, dtype, mean, spread):
    arrays = normal(dtype, g=(4,), w=(6,))
    arrays["x"] = (mean + spread * normal("float64", x=(3, 4, 5, 6))["x"]).astype(dtype)

    def build(x, g, w):
        return {
            "layer": op.nn.layer_norm(x, w, w, -1),
            "bare": op.nn.layer_norm(x, w, w, -1, center=False, scale=False),
            "channels": op.nn.layer_norm(x, g, g, 1),
            "rms": op.nn.rms_norm(x, w),
            "group": op.nn.group_norm(x, g, g, 2, 1, [2, 3]),
            "group_last": op.nn.group_norm(x, w, w, 3, -1, [1, 2]),
            "instance": op.nn.instance_norm(x, g, g, 1, [2, 3]),
        }

    g, w, x = exactly(arrays).values()
    g = g[:, None, None]
    expected = {
        "layer": normalized(x, -1) * w + w,
        "bare": normalized(x, -1),
        "channels": normalized(x, 1) * g + g,
        "rms": normalized(x, -1, centre=False) * w,
        "group": normalized(x.reshape(3, 2, -1), -1).reshape(x.shape) * g + g,
        "group_last": normalized(x.reshape(3, 20, 3, 2), (1, 3)).reshape(x.shape) * w + w,
        "instance": normalized(x, (2, 3)) * g + g,
    }
    for runner in (run_lowered, run):
        assert_near(runner(function_of(build, arrays, {3: "n"}), target, arrays), expected, 2)


def test_long_rows(target):
    length = 2**22
    x = np.tile(np.float32([0.1, 0.7]), (1, 1, length // 2))
    arrays = {"x": x, "ones": np.ones(length, "float32")}

    def build(x, ones):
        return {
            "softmax": op.nn.softmax(x),
            "log_softmax": op.nn.log_softmax(x),
            "layer": op.nn.layer_norm(x, ones, ones, -1),
            "rms": op.nn.rms_norm(x, ones),
            "pool": op.nn.avg_pool1d(x, length // 2, length // 2),
            "global_pool": op.nn.adaptive_avg_pool1d(x, [1]),
        }

    x = x.astype("float64")
    softmax = np.exp(x) / np.exp(x).sum()
    expected = {
        "softmax": softmax,
        "log_softmax": np.log(softmax),
        "layer": normalized(x, -1) + 1,
        "rms": normalized(x, -1, centre=False),
        "pool": x.reshape(1, 1, 2, -1).mean(-1),
        "global_pool": x.mean(-1, keepdims=True),
    }
    for runner in (run_lowered, run):
        assert_near(runner(function_of(build, arrays), target, arrays), expected)


def test_log_softmax_keeps_small_results(target):
    arrays = {"x": np.float32([[0, -18, -18], [0, 0, -18], [-40, 0, -np.inf]])}
    (actual,) = run(function_of(lambda x: {"y": op.nn.log_softmax(x)}, arrays), target, arrays)
    x = arrays["x"].astype("float64")
    np.testing.assert_allclose(actual, x - np.logaddexp.reduce(x, -1, keepdims=True), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_sums_that_stay_with_tvm(target, dtype):
    arrays = {"x": np.ones((1, 4096, 3), dtype), "row": np.ones((1, 1, 4096), dtype)}

    def build(x, row):
        return {
            "matmul": op.matmul(row, x),
            "convolution": op.nn.conv1d(x, x),
            "transposed": op.nn.conv1d_transpose(x, op.permute_dims(x, [1, 0, 2])),
            "pool": op.nn.avg_pool1d(row, 4096),
        }

    mod = relax_blas.Offload(target, backends=[])(function_of(build, arrays))
    actual = [x.ravel().tolist() for x in run(mod, without_libs(target), arrays)]
    assert actual == [[4096] * 3, [12288], [4096, 8192, 12288, 8192, 4096], [1]]


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1),
        *(
            pytest.param(shape, marks=pytest.mark.exhaustive)
            for shape in [(1,), (7,), (3, 1), (1, 1, 64), (3, 2, 7), (2, 65537)]
        ),
    ],
    ids=str,
)
def test_rows_of_any_shape_with_what_tvm_fuses_after_them(target, shape):
    arrays = normal("float16", x=shape, w=shape[-1:], gate=(*shape[:-1], 1))

    def build(x, w, gate):
        return {
            "rms": op.nn.rms_norm(x, w) * gate + x,
            "layer": op.nn.layer_norm(x, w, w, -1) * gate + w,
            "softmax": op.nn.softmax(x) * w,
            "log_softmax": op.nn.log_softmax(x) + gate,
        }

    x, w, gate = exactly(arrays).values()
    softmax = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    expected = {
        "rms": normalized(x, -1, centre=False) * w * gate + x,
        "layer": (normalized(x, -1) * w + w) * gate + w,
        "softmax": softmax * w,
        "log_softmax": np.log(softmax) + gate,
    }
    for runner in (run_lowered, run):
        assert_near(runner(function_of(build, arrays, {3: "n", 7: "m"}), target, arrays), expected)


def test_a_declined_matmul_of_no_rows_needs_no_kernel_on_a_gpu():
    arrays = normal("float8_e4m3fn", x=(0, 32), w=(32, 16))
    mod = function_of(lambda x, w: {"y": op.exp(op.matmul(x, w, "float32"))}, arrays)
    left = operators(relax_blas.Offload(cuda_target("sm_80"))(mod))
    assert set(left) == {"memory.view", "null_value"}
