"""Operators that ONNX defines by others, and axes that a tensor names at run time."""

import numpy as np
import pytest
import tvm

from relax_blas import from_onnx
from support.onnx_nodes import assert_as_onnxruntime, build, model_of
from support.platforms import cuda_target


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def test_operators_that_are_defined_by_others(target):
    text = """
        celu = Celu <alpha = 2.0> (x)
        by_default = Celu(celu)
        loss, logs = SoftmaxCrossEntropyLoss <ignore_index = 1> (x, labels)
    """

    def inputs(rows):
        return {"x": normal(rows, 5), "labels": np.arange(rows) % 5}

    model = model_of(text, inputs(3), shapes={"x": ["rows", 5], "labels": ["rows"]})
    assert_as_onnxruntime(model, target, inputs(3), inputs(8), atol=1e-6)


def test_axes_from_a_tensor(target):
    text = """
        top = ReduceMax(x, axes)
        centered = Sub(x, top)
        length = ReduceL2 <keepdims = 0> (x, axes)
        sums = CumSum <reverse = 1, exclusive = 1> (x, axis)
    """

    def inputs(axes, axis):
        return {"x": normal(2, 3, 4), "axes": np.int64(axes), "axis": np.array(axis)}

    calls = inputs([0, 2], 1), inputs([-1, 1], -1), inputs([1, 0], 0)
    main = assert_as_onnxruntime(model_of(text, calls[0]), target, *calls, atol=1e-6)
    if target.kind.name == "llvm":  # On a GPU this is a device-side assertion.
        with pytest.raises(IndexError):
            main(*inputs([0, 3], 0).values())


@pytest.mark.exhaustive
@pytest.mark.parametrize("length", [5, 8, 12])
def test_a_real_transform_and_its_inverse_at_another_length(target, length):
    text = """
        spectrum = DFT <onesided = 1> (x, length)
        back = DFT <onesided = 1, inverse = 1> (spectrum, length)
    """
    x = normal(2, 8, 1)
    model = model_of(text, {"x": x}, {"length": np.int64(length)}, shapes={"x": [2, "n", 1]})
    spectrum, back = build(model, target)(x)
    exact = np.fft.rfft(x[..., 0].astype(float), length)
    np.testing.assert_allclose(spectrum[..., 0] + 1j * spectrum[..., 1], exact, atol=2e-6)
    np.testing.assert_allclose(back[..., 0], np.fft.irfft(exact, length), atol=2e-6)


def test_a_node_that_no_gpu_runs_is_named():
    mod = from_onnx(model_of("[find] places = NonZero(x)", {"x": normal(4)}))
    with pytest.raises(ValueError, match="NonZero find runs only on the CPU"):
        tvm.compile(mod, cuda_target(), relax_pipeline="blas")
