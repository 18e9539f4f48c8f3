"""Operators on FP8 that no backend takes, at every finite code."""

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op

from relax_blas import Offload


def operators(dtype):
    """Each in Relax and in numpy. Their float32 results are exact, or round alike to FP8."""
    eye, scales = relax.const(np.eye(16).astype(dtype)), 2.0 ** np.arange(-8, 8)
    scale, zero = relax.const(scales, "float32"), relax.const(np.zeros(16), "int8")
    three, one = relax.const(3, "float32"), relax.const(1, "int8")

    def convolved(x):
        return op.nn.conv1d(op.reshape(x, [1, 16, 16]), op.reshape(eye, [16, 16, 1]))

    return {
        "matmul": (lambda x: op.matmul(x, eye), lambda x: x),
        "wide matmul": (lambda x: op.matmul(x, eye, "float32"), lambda x: x),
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


def run(target, mod, x):
    device = tvm.cpu() if target.kind.name == "llvm" else tvm.cuda()
    vm = relax.VirtualMachine(tvm.compile(Offload(target, [])(mod), target), device)
    return vm["main"](tvm.runtime.tensor(x, device))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_values(target, dtype):
    x = np.arange(256, dtype=np.uint8).reshape(16, 16).view(dtype)
    x[~np.isfinite(x)] = 0
    var, table = relax.Var("x", relax.TensorType(x.shape, dtype)), operators(dtype)
    builder = relax.BlockBuilder()
    with builder.function("main", [var]):
        with builder.dataflow():
            outputs = builder.emit_output([build(var) for build, _ in table.values()])
        builder.emit_func_output(outputs)
    largest = float(ml_dtypes.finfo(dtype).max)
    for name, result in zip(table, run(target, builder.get(), x), strict=True):
        got, exact = result.numpy(), table[name][1](x.astype(np.float64))
        if got.dtype == x.dtype:
            exact = np.clip(exact, -largest, largest).astype(dtype)
        np.testing.assert_array_equal(got.astype(np.float64), exact.astype(np.float64), name)


def test_a_sum_is_rounded_once(target):
    x = np.ones((1, 64), "float8_e4m3fn")
    var, builder = relax.Var("x", relax.TensorType(x.shape, "float8_e4m3fn")), relax.BlockBuilder()
    with builder.function("main", [var]):
        with builder.dataflow():
            product = builder.emit_output(op.matmul(var, op.permute_dims(var)))
        builder.emit_func_output(product)
    assert run(target, builder.get(), x).numpy().item() == 64
