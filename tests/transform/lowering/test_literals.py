"""A float64 constant keeps all its digits in a kernel."""

import numpy as np
import tvm

from relax_blas import from_onnx
from support.onnx_nodes import build, model_of
from support.platforms import cuda_target, modules_of_kind

X, FACTORS = np.linspace(1, 2, 64), {"tiny": 1e-20, "third": -1 / 3e5}
MODEL = model_of("y = Mul(x, tiny) z = Mul(x, third)", {"x": X}, FACTORS)


def test_products_with_small_constants(target):
    np.testing.assert_array_equal(build(MODEL, target)(X), [X * x for x in FACTORS.values()])


def test_cuda_source_has_their_bits():
    executable = tvm.compile(from_onnx(MODEL), cuda_target(), relax_pipeline="blas")
    source = modules_of_kind("cuda", executable.mod)[0].inspect_source("cuda")
    assert all(str(np.float64(x).view("int64")) in source for x in FACTORS.values())
