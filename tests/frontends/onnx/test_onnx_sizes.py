"""Dynamic axes in shapes, branches and resizing, against onnxruntime."""

import numpy as np
import onnx
import pytest
import torch

from relax_blas import from_onnx
from relax_blas.frontends.errors import ModelError
from support.functions import normal
from support.onnx_nodes import assert_as_onnxruntime, assert_same, build, model_of

IMAGES = [normal("float32", x=shape) for shape in ((2, 4, 6, 5), (1, 4, 9, 8))]
DYNAMIC = {"x": ["n", 4, "h", "w"]}


def test_squeeze_without_axes_keeps_a_dynamic_axis_only_if_it_is_not_one(target):
    inputs, one = normal("float32", x=(3, 1, 8)), np.ones((1, 1, 8), "float32")
    model = model_of("y = Squeeze(x)", inputs, shapes={"x": ["n", 1, 8]})
    main = assert_as_onnxruntime(model, target, inputs)
    with pytest.raises(ValueError, match=r"requires n != 1 .* for Squeeze"):
        main(one)
    assert [*map(int, from_onnx(model, {"n": 1})["main"].ret_ty.shape)] == [8]


@pytest.mark.parametrize(
    ("text", "weights", "message"),
    [
        ("y = Squeeze(x, first)", {"first": [0]}, "n == 1"),
        ("y = Reshape(x, shape)", {"shape": [2, 4]}, "as many elements"),
        ("a, b = Split(x, lengths)", {"lengths": [1, 1]}, "n == 2"),
        ("y = Expand(x, shape)", {"shape": [2, 4]}, "n == 2"),
        ("y, at = TopK<axis = 0>(x, k)", {"k": [5]}, "5 <= n"),
    ],
)
def test_a_size_that_an_operator_rules_out_is_an_error(text, weights, message):
    x = np.ones((3, 4), "float32")
    main = build(model_of(text, {"x": x}, weights, shapes={"x": ["n", 4]}), "llvm")
    with pytest.raises(ValueError, match=message):
        main(x)


def test_a_convolution_in_a_branch(target):
    text = """
        y = If(flag) <
            then_branch = a () => (float[] _a) {
                _c = Conv<pads = [1, 1, 1, 1]>(x, w)  _a = Mul(_c, x) },
            else_branch = b () => (float[] _b) {
                _d = Conv<strides = [2, 2]>(x, w)  _b = Mul(_d, _d) }>
        z = Relu(y)
    """
    calls = [x | {"flag": np.array(flag)} for x in IMAGES for flag in (True, False)]
    weights = {"w": normal("float32", w=(4, 4, 3, 3))["w"] / 6}
    assert_as_onnxruntime(
        model_of(text, calls[0], weights, shapes=DYNAMIC), target, *calls, atol=1e-5
    )


SQUEEZE_IF_ONE = """
    _n = Shape<end = 1>(x)  _is_one = Equal(_n, one)
    _y = If(_is_one) <
        then_branch = drop () => (float[] _a) { _a = Squeeze(x, zero) },
        else_branch = keep () => (float[] _b) { _b = Identity(x) }>
"""


@pytest.mark.parametrize("size", ["n", 1, 3])
def test_branches_that_differ_in_rank(target, size):
    """As torch exports `squeeze(0)`."""
    calls = [normal("float32", x=(n, 4)) for n in (1, 3) if size in ("n", n)]
    text, weights = SQUEEZE_IF_ONE + "y = Relu(_y)", {"zero": [0], "one": [1]}
    main = build(model_of(text, calls[0], weights, shapes={"x": [size, 4]}), target)
    for inputs in calls:
        assert_same(main(inputs["x"]), [torch.tensor(inputs["x"]).squeeze(0).relu().numpy()])


def test_a_branch_that_the_rest_does_not_fit_is_ruled_out(target):
    text, inputs = SQUEEZE_IF_ONE + "y = Transpose<perm = [1, 0]>(_y)", normal("float32", x=(3, 4))
    model = model_of(text, inputs, {"zero": [0], "one": [1]}, shapes={"x": ["n", 4]})
    main = assert_as_onnxruntime(model, target, inputs)
    with pytest.raises(ValueError, match="requires n != 1"):
        main(inputs["x"][:1])


def test_a_size_is_checked_only_in_the_branch_that_needs_it(target):
    text = """
        y = If(flag) <
            then_branch = a () => (float[] _a) { _a = Reshape(x, shape) },
            else_branch = b () => (float[] _b) { _b = Neg(x) }>
    """
    calls = [{"flag": np.array(n == 2)} | normal("float32", x=(n, 4)) for n in (2, 3)]
    model = model_of(text, calls[0], {"shape": [4, 2]}, shapes={"x": ["n", 4]})
    main = assert_as_onnxruntime(model, target, *calls)
    with pytest.raises(ValueError, match="as many elements"):
        main(np.array(True), calls[1]["x"])


def test_sizes_computed_from_shapes(target):
    text = """
        _shape = Shape(x)  _rest = Mod(_shape, multiples)  _pads = Concat<axis = 0>(zeros, _rest)
        padded = Pad(x, _pads)  wrapped = Pad<mode = "edge">(x, _pads)
        _counts = Add(_rest, ones)  tiled = Tile(x, _counts)
        _pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
        _resized = Resize<mode = "linear">(_pooled, , , _shape)  skipped = Add(_resized, x)
        nearest = Resize(_pooled, , , _shape)  scaled = Resize(x, , scales)
    """
    weights = {"multiples": [1, 1, 4, 3], "zeros": [0] * 4, "ones": [1] * 4}
    weights["scales"] = np.float32([1, 0.5, 1.5, 0.7])
    model = model_of(text, IMAGES[0], weights, shapes=DYNAMIC)
    assert_as_onnxruntime(model, target, *IMAGES, atol=1e-5)


@pytest.mark.exhaustive
def test_sizes_read_from_inputs(target):
    text = 'a = Resize(x, , scales)  b = Resize<mode = "cubic">(x, , , sizes)  c = Tile(x, counts)'
    inputs = IMAGES[0] | {"scales": np.float32([1, 1, 2.5, 0.5]), "sizes": np.array([2, 4, 4, 9])}
    inputs["counts"] = np.array([1, 2, 1, 3])
    assert_as_onnxruntime(model_of(text, inputs), target, inputs, atol=1e-5)


class SkipConnection(torch.nn.Module):
    def forward(self, x):
        pooled = torch.nn.functional.avg_pool2d(x, 2)
        return x + torch.nn.functional.interpolate(pooled, x.shape[2:], mode="bilinear")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_exported_interpolation_to_the_size_of_another_tensor(target, tmp_path):
    model, path, x = SkipConnection(), tmp_path / "model.onnx", torch.tensor(IMAGES[1]["x"])
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n", 2: "h", 3: "w"}}}
    torch.onnx.export(model, (torch.tensor(IMAGES[0]["x"]),), path, dynamo=False, **options)
    assert_same(build(onnx.load(path), target)(x.numpy()), [model(x).numpy()], atol=1e-5)


def test_a_refusal_names_the_node_and_is_in_onnx_terms():
    model = model_of("[join] y = Concat<axis = 0>(x, w)", IMAGES[0], {"w": np.ones(2, "float32")})
    with pytest.raises(
        ModelError, match=r"cannot import Concat join: it is not valid ONNX: .*rank"
    ):
        from_onnx(model)


def test_pads_and_sizes_that_depend_on_values(target, capfd):
    text = """
        padded = Pad(x, pads)
        mirrored = Pad <mode = "reflect"> (x, pads)
        reshaped = Reshape(x, shape)
        expanded = Expand(x, larger)
        left, right = Split <axis = 1> (x, lengths)
        top, places = TopK(x, k)
        hot = OneHot(places, k, off_on)
        sliced = Slice(x, k, end, one)
        scattered = ScatterElements <axis = 1> (x, places, top)
    """

    def inputs(rows=4, **changed):
        given = {"pads": [1, -2, 0, 3], "shape": [0, -1, 2], "larger": [3, 1, 6]}
        given |= {"lengths": [2, 4], "k": [3], "end": [-1]} | changed
        x = np.random.default_rng(rows).standard_normal((rows, 6), "float32")
        return {"x": x} | {name: np.int64(values) for name, values in given.items()}

    weights = {"off_on": np.float32([0, 1]), "one": [1]}
    model = model_of(text, inputs(), weights, shapes={"x": ["rows", 6]})
    other = {"pads": [-1, 2, 0, -1], "shape": [-1, 1, 3], "larger": [1, 5, 1], "lengths": [6, 0]}
    main = assert_as_onnxruntime(
        model, target, inputs(), inputs(5, **other, k=[1], end=[2**63 - 1])
    )
    assert capfd.readouterr().err == ""
    wrong = {
        "for Pad": {"pads": [-9, 0, 0, 0]},
        "as many elements .* for Reshape": {"shape": [5, 1, 5]},
        "for Expand": {"larger": [1, 2, 6]},
        "for Split": {"lengths": [2, 5]},
        "for TopK": {"k": [7]},
    }
    if target.kind.name == "llvm":  # On a GPU this is a device-side assertion.
        wrong["a size is negative"] = {"shape": [-1, -1, 2]}
    for message, changed in wrong.items():
        with pytest.raises(ValueError, match=message):
            main(*inputs(**changed).values())
