"""ONNX operators that TVM's own importer gets wrong: each is right here, or is refused."""

import ml_dtypes
import numpy as np
import pytest
import torch
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

from relax_blas import from_onnx
from relax_blas.frontends.errors import ModelError
from support.models import compile_module, onnx_model

IMAGE = np.random.default_rng(0).standard_normal((1, 4, 7, 8), "float32")


def single(name, *constants, shape=IMAGE.shape, outputs=("y",), **attrs):
    """A model of one node, which takes x and then constants, or None for an absent input."""
    names = ["" if value is None else f"c{i}" for i, value in enumerate(constants)]
    weights = {key: np.asarray(value) for key, value in zip(names, constants, strict=True) if key}
    return onnx_model([make_node(name, ["x", *names], outputs, **attrs)], {"x": shape}, weights)


def run(model, x):
    (result,) = compile_module(from_onnx(model), "llvm")(torch.tensor(x))
    return result


@pytest.mark.parametrize(
    ("auto_pad", "pads"), [("SAME_UPPER", (1, 2, 2, 2)), ("SAME_LOWER", (2, 1, 2, 2))]
)
def test_same_padding_counts_dilations(auto_pad, pads):
    model = single(
        "MaxPool", kernel_shape=[3, 3], strides=[2, 2], dilations=[2, 2], auto_pad=auto_pad
    )
    padded = torch.nn.functional.pad(torch.tensor(IMAGE), pads, value=-np.inf)
    assert torch.equal(run(model, IMAGE), torch.max_pool2d(padded, 3, 2, dilation=2))


@pytest.mark.parametrize("x", [IMAGE, np.abs(IMAGE), IMAGE * 0], ids=["mixed", "positive", "zero"])
def test_dynamic_quantization(x):
    model = single("DynamicQuantizeLinear", outputs=["y", "scale", "origin"])
    np.testing.assert_array_equal(run(model, x), *ReferenceEvaluator(model).run(None, {"x": x}))


def test_cast_like_fp8():
    nodes = [
        make_node("CastLike", ["x", "like"], ["small"]),
        make_node("CastLike", ["small", "x"], ["y"]),
    ]
    model = onnx_model(nodes, {"x": [4]}, {"like": np.zeros(1, ml_dtypes.float8_e4m3fn)})
    result = run(model, np.float32([0, 0.47, 1e6, np.nan]))
    np.testing.assert_array_equal(result, [0, 0.46875, 448, np.nan])


def test_a_box_that_overlaps_by_exactly_the_threshold_is_kept():
    boxes = np.float32([[[0, 0, 1, 1], [0, 0, 1, 2]]])
    scores, limit, overlap = np.float32([[[0.9, 0.8]]]), [2], np.float32([0.5])
    model = single("NonMaxSuppression", scores, limit, overlap, shape=boxes.shape)
    assert run(model, boxes).tolist() == [[0, 0, 0], [0, 0, 1]]


def test_an_axis_declared_empty_is_static():
    model = single("Gemm", np.ones((0, 3), "float32"), np.float32([1, 2, 3]), shape=[2, 0])
    assert [int(size) for size in from_onnx(model)["main"].params[0].ty.shape] == [2, 0]
    assert run(model, np.ones((2, 0), "float32")).tolist() == [[1, 2, 3]] * 2


def test_an_ignored_attribute_may_have_its_default_value():
    model = single("Resize", None, np.float32([1, 1, 2, 0.5]), mode="linear", antialias=0)
    (expected,) = ReferenceEvaluator(model).run(None, {"x": IMAGE})
    np.testing.assert_allclose(run(model, IMAGE), expected, atol=1e-6)


def fed(name, *inputs):
    return onnx_model([make_node(name, ["x", *inputs], ["y"])], dict.fromkeys("xz", (1, 1, 4)))


POOLING = {"kernel_shape": [2, 2], "dilations": [2, 2], "ceil_mode": 1, "count_include_pad": 1}
REFUSED = {
    "antialias=1 is not": single("Resize", None, None, [1, 4, 3, 3], mode="linear", antialias=1),
    "even size": single("LRN", size=2),
    "scales must be positive": single("Resize", None, np.float32([1, 1, 0, 2])),
    "training mode": single("Dropout", np.float32(0.5), True),
    "fmod=1": single("Mod", np.float32(2)),
    "mode=max": single("RoiAlign", np.float32([[0, 0, 2, 2]]), [0], mode="max"),
    "dilations with ceil_mode": single("AveragePool", **POOLING),
    "axes depend on a tensor's values": fed("Pad", "z", "", "z"),
    "IoU threshold must be a constant": fed("NonMaxSuppression", "x", "", "z"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_be_wrong_is_refused(message):
    with pytest.raises(ModelError, match=message):
        from_onnx(REFUSED[message])
