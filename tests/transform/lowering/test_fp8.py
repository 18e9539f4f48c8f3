"""Operators on FP8 that no backend takes, at every finite code."""

import ml_dtypes
import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

from relax_blas import Offload
from support.functions import function_of, run


def operators(dtype):
    """Each in Relax and in numpy. Their float32 results are exact, or round alike to FP8."""
    eye, scales = relax.const(np.eye(16).astype(dtype)), 2.0 ** np.arange(-8, 8)
    scale, zero = relax.const(scales, "float32"), relax.const(np.zeros(16), "int8")
    three, one = relax.const(3, "float32"), relax.const(1, "int8")

    def convolved(x):
        return op.nn.conv1d(op.reshape(x, [1, 16, 16]), op.reshape(eye, [16, 16, 1]))

    return {
        "matmul": (lambda x: op.matmul(x, eye), lambda x: x),
        "wide_matmul": (lambda x: op.matmul(x, eye, "float32"), lambda x: x),
        "convolution": (convolved, lambda x: x[None]),
        "dequantize": (lambda x: op.dequantize(x, scale, zero, 0), lambda x: x * scales[:, None]),
        "quantize": (
            lambda x: op.quantize(op.astype(x, "float32"), three, one, out_dtype=dtype),
            lambda x: x / 3 + 1,
        ),
        "add": (lambda x: op.add(x, x), lambda x: 2 * x),
        "abs": (op.abs, abs),
        "max": (lambda x: op.max(x, 1), lambda x: x.max(1)),
        "less": (lambda x: op.less(x, op.permute_dims(x)), lambda x: x < x.T),
    }


def without_backends(target, build, x):
    return run(Offload(target, [])(function_of(build, {"x": x})), target, {"x": x})


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_values(target, dtype):
    x, table = np.arange(256, dtype=np.uint8).reshape(16, 16).view(dtype), operators(dtype)
    x[~np.isfinite(x)] = 0
    results = without_backends(target, lambda x: {name: table[name][0](x) for name in table}, x)
    largest = float(ml_dtypes.finfo(dtype).max)
    for name, got in zip(table, results, strict=True):
        exact = table[name][1](x.astype(np.float64))
        if got.dtype == x.dtype:
            exact = np.clip(exact, -largest, largest).astype(dtype)
        np.testing.assert_array_equal(got.astype(np.float64), exact.astype(np.float64), name)


def test_a_sum_is_rounded_once(target):
    x = np.ones((1, 64), "float8_e4m3fn")
    (product,) = without_backends(target, lambda x: {"y": op.matmul(x, op.permute_dims(x))}, x)
    assert product.item() == 64
