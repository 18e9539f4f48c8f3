"""Modules that went through `LegalizeOps` or the "zero" pipeline before they are offloaded."""

import numpy as np
import pytest
import tvm
from scipy import signal, special
from tvm import relax
from tvm.relax import op
from tvm.relax.frontend import nn
from tvm.s_tir import dlight

import relax_blas
from support.functions import candidates, function_of, normal
from support.platforms import cuda_target, modules_of_kind

pytestmark = pytest.mark.filterwarnings("error:relax_blas cannot offload")
PIPELINES = {"LegalizeOps": relax.transform.LegalizeOps, "zero": relax.get_pipeline}


def run(mod, target, arrays):
    device = tvm.device_from_target(target)
    main = relax.VirtualMachine(tvm.compile(mod, target), device)["main"]
    return [x.numpy() for x in main(*(tvm.runtime.tensor(x, device) for x in arrays.values()))]


def launches(mod, target):
    return [(x.kind, bool(x.backend), x.fused) for x in candidates(relax_blas.explain(mod, target))]


def test_the_quick_start(target):
    class Perceptron(nn.Module):
        def __init__(self):
            self.first, self.second = nn.Linear(784, 256), nn.Linear(256, 10)

        def forward(self, x):
            return self.second(nn.relu(self.first(x)))

    spec = {"forward": {"x": nn.spec.Tensor((1, 784), "float32")}}
    mod, parameters = Perceptron().export_tvm(spec=spec)
    executable = tvm.compile(relax.get_pipeline("zero")(mod), target)
    assert len(modules_of_kind("relax_blas", executable.mod)) == 2
    device, shapes = tvm.device_from_target(target), {name: x.shape for name, x in parameters}
    x, w, b, v, c = arrays = normal("float32", x=(1, 784), **shapes).values()
    forward = relax.VirtualMachine(executable, device)["forward"]
    actual = forward(*(tvm.runtime.tensor(each, device) for each in arrays)).numpy()
    np.testing.assert_allclose(actual, np.maximum(x.astype(float) @ w.T + b, 0) @ v.T + c, 1e-4)


def block(x, w, b):
    hidden = op.nn.layer_norm(op.nn.gelu(op.linear(x, w, b)) + x, b, b, -1)
    heads = op.reshape(op.nn.rms_norm(hidden, b), relax.ShapeExpr([2, x.ty.shape[1], 2, 8]))
    return {"y": op.nn.attention(heads, heads, heads), "z": op.abs(op.matmul(x, w))}


def exact_block(x, w, b):
    linear = x @ w.T + b
    hidden = linear * special.ndtr(linear) + x
    centred = hidden - hidden.mean(-1, keepdims=True)
    hidden = centred / np.sqrt(hidden.var(-1, keepdims=True) + 1e-5) * b + b
    normed = hidden / np.sqrt((hidden**2).mean(-1, keepdims=True) + 1e-5) * b
    heads = normed.reshape(2, -1, 2, 8)
    weights = special.softmax(np.einsum("bqhd,bkhd->bhqk", heads, heads) / 8**0.5, -1)
    return np.einsum("bhqk,bkhd->bqhd", weights, heads), abs(x @ w)


@pytest.mark.parametrize("symbols", [None, {5: "length"}])
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_block_is_offloaded_as_if_it_had_not_been_legalized(target, pipeline, symbols):
    arrays = normal("float32", x=(2, 5, 16), w=(16, 16), b=(16,))
    mod = function_of(block, arrays, symbols)
    legalized = PIPELINES[pipeline]()(mod)
    kinds = [sorted(x[:2] for x in launches(each, target)) for each in (mod, legalized)]
    assert kinds[0] == kinds[1] and ("attention", True) in kinds[0]
    exact = exact_block(*(x.astype(float) for x in arrays.values()))
    for actual, expected in zip(run(legalized, target, arrays), exact, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding": (1, 0, 2, 1), "strides": (2, 1), "dilation": (1, 2)},
        {"groups": 2, "padding": 1},
        {"groups": 4, "padding": 1, "strides": 2},
        {"data_layout": "NHWC", "kernel_layout": "HWIO", "padding": 1},
    ],
)
def test_convolutions(target, options):
    groups, is_last = options.get("groups", 1), "data_layout" in options
    given = normal("float32", x=(2, 4, 9, 7), w=(8, 4 // groups, 3, 2))
    x, w = given.values()
    arrays = {"x": x.transpose(0, 2, 3, 1), "w": w.transpose(2, 3, 1, 0)} if is_last else given
    # On CUDA, TVM cannot compile its own transpose of an image whose height is `height - 2`.
    symbols = {9: "height"} if target.kind.name == "llvm" or options else None
    mod = function_of(
        lambda x, w: {"y": op.nn.relu(op.nn.conv2d(x, w, **options))}, arrays, symbols
    )
    legalized = relax.get_pipeline("zero")(mod)
    assert launches(legalized, target) == launches(mod, target)
    assert launches(mod, target)[0][:2] == ("conv", True)

    top, left, bottom, right = np.broadcast_to(options.get("padding", 0), 4)
    (down, across), (_, apart) = (
        np.broadcast_to(options.get(x, 1), 2) for x in ("strides", "dilation")
    )
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (top, bottom), (left, right)])
    spread = np.zeros((8, 4 // groups, 3, apart + 1))
    spread[..., ::apart] = w
    images = padded.reshape(2, groups, -1, *padded.shape[2:])
    sums = [
        signal.correlate(images[:, i * groups // 8], f[None], "valid") for i, f in enumerate(spread)
    ]
    exact = np.maximum(np.concatenate(sums, 1)[..., ::down, ::across], 0)
    (actual,) = run(legalized, target, arrays)
    np.testing.assert_allclose(actual, exact.transpose(0, 2, 3, 1) if is_last else exact, atol=1e-4)


def test_halves_are_summed_in_float32(target):
    arrays = {"x": np.ones((3, 4096), "float16"), "w": np.ones((4096, 8), "float16")}
    mod = relax.get_pipeline("zero")(function_of(lambda x, w: {"y": op.matmul(x, w)}, arrays))
    assert (run(mod, target, arrays)[0] == 4096).all()


def test_what_cannot_be_read_is_named_once_with_the_remedy():
    arrays = normal("float32", x=(64, 64), w=(64, 32))
    mod = function_of(lambda x, w: {"y": op.matmul(op.matmul(x, x), w)}, arrays)
    with cuda_target() as target:
        scheduled = dlight.ApplyDefaultSchedule(dlight.gpu.Matmul())(relax.get_pipeline()(mod))
    with pytest.warns(UserWarning) as caught:
        relax_blas.Offload(target)(relax_blas.Offload(target)(scheduled))
    (message,) = [str(each.message) for each in caught]
    assert "in 2 TIR kernels" in message and "before the module is legalized" in message
