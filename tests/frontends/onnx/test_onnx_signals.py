"""Convolutions, padding, resizing and the STFT in their rarer forms, against onnxruntime."""

import numpy as np
import pytest

from support.functions import normal
from support.onnx_nodes import assert_as_onnxruntime, model_of

DYNAMIC = {"x": ["n", 4, "h", "w"]}
SHAPES = ((2, 4, 6, 5), (1, 4, 7, 8))
IMAGES = [normal("float32", x=shape) for shape in SHAPES]


def test_integer_convolutions(target):
    text = """
        plain = ConvInteger<pads = [1, 0, 2, 1], strides = [2, 1]>(x, w, x_zero, w_zero)
        grouped = ConvInteger<group = 2, dilations = [2, 1]>(x, halves, x_zero)
        quantized = QLinearConv<auto_pad = "SAME_UPPER">(
            x, x_scale, x_zero, w, w_scales, w_zero, y_scale, x_zero, bias)
    """
    generator = np.random.default_rng(0)
    w = generator.integers(0, 256, (6, 4, 3, 2), "uint8")
    weights = {"w": w, "halves": w[:, :2], "x_zero": np.uint8(120), "w_zero": np.uint8(131)}
    weights |= {"x_scale": np.float32(0.02), "y_scale": np.float32(3)}
    weights |= {
        "w_scales": generator.random(6, "float32"),
        "bias": np.arange(6, dtype="int32") * 99,
    }
    calls = [{"x": generator.integers(0, 256, shape, "uint8")} for shape in SHAPES]
    assert_as_onnxruntime(model_of(text, calls[0], weights, shapes=DYNAMIC), target, *calls)


def test_padding_that_is_not_given(target):
    text = """
        same = Conv<auto_pad = "SAME_LOWER", strides = [2, 2]>(x, w, bias)
        up = ConvTranspose<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w, bias)
        longer = ConvTranspose<strides = [2, 2], output_padding = [1, 0], pads = [1, 0, 0, 1]>(x, w)
    """
    weights = normal("float32", w=(4, 4, 3, 3), bias=(4,))
    model = model_of(text, IMAGES[0], weights, shapes=DYNAMIC)
    assert_as_onnxruntime(model, target, *IMAGES, atol=1e-5)


def test_a_transposed_convolution_to_a_given_shape(target):
    text = """
        cropped = ConvTranspose<strides = [2, 2], output_shape = [12, 8]>(x, w)
        upper = ConvTranspose<
            strides = [2, 2], output_shape = [12, 8], auto_pad = "SAME_UPPER">(x, w)
        extended = ConvTranspose<strides = [2, 2], output_shape = [14, 12]>(x, w)
    """
    model = model_of(text, IMAGES[0], normal("float32", w=(4, 2, 3, 3)))
    assert_as_onnxruntime(model, target, IMAGES[0], atol=1e-5)


def test_pads_that_also_crop(target):
    modes = ("constant", "edge", "reflect", "wrap")
    text = "\n".join(f'{mode} = Pad<mode = "{mode}">(x, pads)' for mode in modes)
    model = model_of(text, IMAGES[0], {"pads": [0, 0, 2, -1, 0, 0, -1, 2]}, shapes=DYNAMIC)
    assert_as_onnxruntime(model, target, *IMAGES)


@pytest.mark.parametrize(
    "transform",
    [
        "half_pixel",
        *(
            pytest.param(name, marks=pytest.mark.exhaustive)
            for name in (
                "pytorch_half_pixel",
                "half_pixel_symmetric",
                "align_corners",
                "asymmetric",
            )
        ),
    ],
)
def test_resizing_by_any_factor(target, transform):
    roundings = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    options = [f'nearest_mode = "{rounding}"' for rounding in roundings]
    options += ['mode = "linear"', 'mode = "cubic", exclude_outside = 1']
    text = "\n".join(
        f'y{i}_{j} = Resize<{each}, coordinate_transformation_mode = "{transform}">(x, , {to})'
        for i, each in enumerate(options)
        for j, to in enumerate(("scales", ", sizes"))
    )
    weights = {"scales": np.float32([1, 1, 2, 0.7]), "sizes": [2, 4, 1, 12]}
    assert_as_onnxruntime(model_of(text, IMAGES[0], weights), target, IMAGES[0], atol=1e-5)


def test_stft(target):
    text = "windowed = STFT(x, step, window)  both = STFT<onesided = 0>(x, step, , length)"
    calls = [normal("float32", x=(2, samples, 1)) for samples in (50, 12)]
    weights = {"step": 5, "length": 8, "window": np.hanning(12).astype("float32")}
    model = model_of(text, calls[0], weights, shapes={"x": [2, "samples", 1]})
    assert_as_onnxruntime(model, target, *calls, atol=1e-5)


def test_regions_and_boxes():
    text = """
        aligned = RoiAlign<
            spatial_scale = 0.5, output_height = 2, output_width = 2>(x, boxes, images)
        _boxes = Unsqueeze(boxes, first)  kept = NonMaxSuppression(_boxes, scores, limit)
        above = NonMaxSuppression(_boxes, scores, limit, half, least)
    """
    inputs = IMAGES[0] | {"boxes": np.float32([[1, 1, 4, 6], [5, 3, 9, 11], [5, 3, 9, 10]])}
    weights = {"images": [1, 0, 1], "first": [0], "scores": np.float32([[[-2, -0.5, -0.5]]])}
    weights |= {"limit": [3], "half": np.float32([0.5]), "least": np.float32([-1.5])}
    assert_as_onnxruntime(model_of(text, inputs, weights), "llvm", inputs, atol=1e-5)
