"""Quantized matmuls as ONNX files have them."""

import numpy as np
import onnxruntime
import pytest
import tvm
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import relax_blas
from support.cases.weight_only import packed
from support.onnx_nodes import build
from support.platforms import cuda_target

M, N = 3, 24


def model_of(nodes, x, weights):
    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("x", element, x.shape)],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()],
    )
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=11)


def by_onnxruntime(model, x):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]


def entry_of(model, target):
    (entry,) = relax_blas.explain(relax_blas.from_onnx(model), target).entries
    assert entry.backend, entry
    return entry


def draw(k, group, bits=4):
    """Every product of these is exact in f16."""
    random, blocks = np.random.default_rng(k), -(-k // group)
    x = random.integers(-1, 2, (M, k)).astype("float16")
    codes = random.integers(0, 16, (N, blocks * group), "uint8") + (bits == 8) * np.uint8(120)
    zeros = random.integers(0, 16, (N, blocks), "uint8") + (bits == 8) * np.uint8(120)
    return x, codes, zeros, (2.0 ** random.integers(-1, 1, (N, blocks))).astype("float16")


@pytest.mark.parametrize(
    ("k", "bits", "zero"), [(96, 4, "packed"), (160, 4, None), (64, 4, "float"), (80, 8, "packed")]
)
def test_matmul_n_bits(target, k, bits, zero):
    x, codes, zeros, scales = draw(k, 64 if k == 160 else 32, bits)
    group = codes.shape[1] // zeros.shape[1]
    padded = np.pad(zeros, [(0, 0), (0, zeros.shape[1] % 2)])
    weights = {"B": (packed(codes) if bits == 4 else codes).reshape(N, zeros.shape[1], -1)}
    weights |= {"scales": scales.ravel(), "bias": np.arange(N, dtype="float16")}
    if zero == "packed":
        weights["zero"] = (packed(padded) if bits == 4 else zeros).ravel()
    elif zero:
        weights["zero"] = zeros.astype("float16").ravel()
    inputs = ["x", "B", "scales", "zero" if zero else "", "", "bias"]
    settings = {"K": k, "N": N, "bits": bits, "block_size": group, "domain": "com.microsoft"}
    model = model_of([helper.make_node("MatMulNBits", inputs, ["y"], **settings)], x, weights)
    assert entry_of(model, target).fused[:2] == ("dequantize", "bias")
    assert entry_of(model, cuda_target()).backend == "cutlass"
    values = (codes - (zeros.repeat(group, 1) if zero else 8.0) * 1.0) * scales.repeat(group, 1)
    exact = x.astype(float) @ values[:, :k].T + weights["bias"]
    np.testing.assert_array_equal(build(model, target)(x)[0], exact)
    np.testing.assert_array_equal(by_onnxruntime(model, x), exact)


@pytest.mark.parametrize("code", ["uint4", "int4", "float4_e2m1fn"])
def test_blocks_of_four_bits(target, tmp_path, code):
    x, codes, zeros, scales = draw(96, 32)
    weights = {"codes": codes.T.copy().view(code), "scales": scales.T}
    weights |= {} if "float" in code else {"zeros": zeros.T.copy().view(code)}
    nodes = [
        helper.make_node("DequantizeLinear", list(weights), ["w"], axis=0, block_size=32),
        helper.make_node("MatMul", ["x", "w"], ["y"]),
    ]
    model = model_of(nodes, x, weights)
    assert "dequantize" in entry_of(model, target).fused
    centre = weights["zeros"].astype(float).repeat(32, 0) if "zeros" in weights else 0
    exact = x.astype(float) @ ((weights["codes"].astype(float) - centre) * scales.T.repeat(32, 0))
    np.testing.assert_array_equal(build(model, target)(x)[0], exact)

    mod = relax_blas.from_onnx(model, weights="parameters", weights_file=tmp_path / "weights")
    assert "dequantize" in relax_blas.explain(mod, cuda_target()).entries[0].fused
    assert model.graph.initializer[0].data_type != TensorProto.UINT8


def integer_operands(dtype):
    random, info = np.random.default_rng(0), np.iinfo(dtype)
    x = random.integers(0, 256, (2, M, 64), "uint8")
    weights = {
        "w": random.integers(info.min, info.max + 1, (64, N), dtype),
        "x_zero": np.uint8(131),
        "w_zero": random.integers(info.min, info.max + 1, N, dtype),
        "x_scale": np.float32(0.25),
        "w_scale": (2.0 ** random.integers(-3, 0, N)).astype("float32"),
    }
    return x, weights, (x - 131.0) @ (weights["w"].astype(float) - weights["w_zero"])


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_integer_products(target, dtype):
    x, weights, exact = integer_operands(dtype)
    node = helper.make_node("MatMulInteger", ["x", "w", "x_zero", "w_zero"], ["y"])
    model = model_of([node], x, weights)
    assert entry_of(model, target).dtypes.startswith(("i8", "u8"))
    np.testing.assert_array_equal(build(model, target)(x)[0], exact)

    weights |= {"y_scale": np.float32(64), "y_zero": np.uint8(100)}
    names = [f"{name}{part}" for name in "xwy" for part in ("", "_scale", "_zero")]
    model = model_of([helper.make_node("QLinearMatMul", names[:6] + names[7:], ["y"])], x, weights)
    assert entry_of(model, target).dtypes.startswith(("i8", "u8"))
    levels = np.round(exact * 0.25 * weights["w_scale"] / 64) + 100
    np.testing.assert_array_equal(build(model, target)(x)[0], np.clip(levels, 0, 255))


def test_dynamic_quantization_as_onnx_runtime_writes_it(target):
    codes, weights, _ = integer_operands("int8")
    x = (codes - 100.0).astype("float32") / 8
    nodes = [
        helper.make_node("DynamicQuantizeLinear", ["x"], ["a", "a_scale", "a_zero"]),
        helper.make_node("MatMulInteger", ["a", "w", "a_zero", "w_zero"], ["sums"]),
        helper.make_node("Cast", ["sums"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Mul", ["a_scale", "w_scale"], ["scales"]),
        helper.make_node("Mul", ["floats", "scales"], ["y"]),
    ]
    model = model_of(nodes, x, {name: weights[name] for name in ("w", "w_zero", "w_scale")})
    assert entry_of(model, target).dtypes.startswith(("i8", "u8"))
    (wanted,) = ReferenceEvaluator(model).run(None, {"x": x})
    np.testing.assert_allclose(build(model, target)(x)[0], wanted, 2**-22)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_both_operands_dequantized(target, is_transposed):
    x, weights, exact = integer_operands("int8")
    x, exact = x[0], exact[0]
    weights["w"] = weights["w"].T if is_transposed else weights["w"]
    nodes = [
        helper.make_node("DequantizeLinear", ["x", "x_scale", "x_zero"], ["a"]),
        helper.make_node(
            "DequantizeLinear", ["w", "w_scale", "w_zero"], ["b"], axis=1 - is_transposed
        ),
        helper.make_node("Gemm", ["a", "b"], ["y"], transB=int(is_transposed)),
    ]
    model = model_of(nodes, x, weights)
    assert entry_of(model, cuda_target()).dtypes.startswith("i8")
    assert entry_of(model, "llvm").dtypes == "u8, i8 -> f32"
    np.testing.assert_array_equal(build(model, target)(x)[0], exact * 0.25 * weights["w_scale"])


@pytest.mark.parametrize("zero", [0, 77])
def test_a_convolution_pads_its_quantized_input_itself(zero):
    random = np.random.default_rng(0)
    x, w = random.integers(-30, 30, (1, 4, 6, 6)), random.integers(-9, 9, (5, 4, 1, 2), "int8")
    weights = {"pads": np.array([0, 0, 1, 0, 0, 0, 0, 2]), "w": w}
    weights |= {"scale": np.float32(0.5), "zero": np.uint8(zero), "nothing": np.float32(0)}
    nodes = [
        # onnxruntime's quantizer treats the padding's value as an activation.
        helper.make_node("QuantizeLinear", ["nothing", "scale", "zero"], ["code"]),
        helper.make_node("DequantizeLinear", ["code", "scale", "zero"], ["value"]),
        helper.make_node("Pad", ["x", "pads", "value"], ["padded"]),
        helper.make_node("QuantizeLinear", ["padded", "scale", "zero"], ["codes"]),
        helper.make_node("DequantizeLinear", ["codes", "scale", "zero"], ["a"]),
        helper.make_node("DequantizeLinear", ["w", "scale"], ["b"]),
        helper.make_node("Conv", ["a", "b"], ["y"]),
    ]
    model = model_of(nodes, x.astype("float32"), weights)
    operations = relax_blas.explain(relax_blas.from_onnx(model), "llvm").operations
    assert any(each.kind == "conv" and each.backend for each in operations)
    assert not any("pad" in each.fused for each in operations)
    a = np.pad(np.maximum(x, -zero / 2), [(0, 0), (0, 0), (1, 0), (0, 2)])
    windows = np.lib.stride_tricks.sliding_window_view(a, 2, 3)
    exact = np.einsum("bcyxj,ocj->boyx", windows, w[:, :, 0] / 2)
    target = tvm.target.Target({"kind": "llvm", "libs": ["cblas"]})
    np.testing.assert_array_equal(build(model, target)(x.astype("float32"))[0], exact)
