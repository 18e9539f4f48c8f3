"""Epilogues that are any elementwise expression."""

import ctypes
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import tvm
from scipy import special
from torch.nn import functional
from tvm import relax

import relax_blas
from relax_blas.backends import BACKENDS
from relax_blas.descriptions.expressions import INPUT
from relax_blas.ir.queries import bindings_of, op_name
from relax_blas.tuning.gemm_reference import GemmReference
from support.cases.formulas import after_a_matmul, function, random_formula, where
from support.graphs import Graph, module_of
from support.platforms import Platform, cuda_target, with_tactic
from support.values import Value, assert_close, op

BF16, F32 = "bfloat16", "float32"
needs_nvcc = pytest.mark.skipif(bool(BACKENDS["cutlass"].missing_tool()), reason="needs nvcc")
tanh, sigmoid = function("tanh", np.tanh), function("sigmoid", lambda x: 1 / (1 + np.exp(-x)))


def left_to_tvm(mod, target, backend):
    main = relax_blas.Partition(target, [backend])(mod)["main"]
    return [name for binding in bindings_of(main) if (name := op_name(binding.value))]


def check_whole(platform, g, y):
    assert left_to_tvm(g.module([y]), platform.target, platform.backend) == []
    return platform.check(g, y).entries[0].fused


@pytest.mark.parametrize("seed", range(30))
def test_random_formulas_on_the_cpu(cpu, seed):
    g = Graph(seed)
    y = after_a_matmul(g, (F32, F32, BF16, "float16", "float64")[seed % 5], steps=8)
    mod = g.module([y])
    assert left_to_tvm(mod, cpu.target, "cblas") == []
    (result,) = cpu.load(cpu.offload(mod))["main"](*cpu.tensors(g.inputs))
    assert_close(result.numpy(), y)
    reference = GemmReference(cpu.described(mod), [], _arguments(cpu, g, mod))
    assert reference.accepts([result.numpy()])
    assert not reference.accepts([result.numpy() * 2 + 1])


def _arguments(cpu, g, mod):
    main = relax_blas.Partition(cpu.target, ["cblas"])(mod)["main"]
    (call,) = (x.value for x in bindings_of(main) if isinstance(x.value, relax.Call))
    given = dict(zip(main.params, g.inputs, strict=True))
    return [given[x] for x in call.args]


@needs_nvcc
@pytest.mark.parametrize("seed", [1, 2])
def test_random_formulas_in_the_sm80_kernel(emulator, seed):
    g = Graph(seed)
    y = after_a_matmul(g, BF16, steps=6)
    assert left_to_tvm(g.module([y]), cuda_target(), "cutlass") == []
    assert_close(*emulator.function(g.module([y]), "sm80 16x16/8")(*g.inputs), y)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("seed", "m", "tactic"),
    [(1, 13, "sm80 16x16/8"), (2, 150, "pingpong 128x128"), (3, 150, "cooperative 128x128")],
)
def test_random_formulas_on_the_gpu(cutlass, seed, m, tactic):
    g = Graph(seed)
    with with_tactic(tactic):
        check_whole(cutlass, g, after_a_matmul(g, BF16, steps=6, m=m, n=136))


def convolved(g, groups, dtype):
    x, w = g.tensor([2, 6, 7, 16], dtype), g.tensor([16, 3, 3, 16 // groups], dtype, 0.2)
    given = (torch.tensor(each.exact).permute(0, 3, 1, 2) for each in (x, w))
    sums, sizes = (
        functional.conv2d(*pair, groups=groups).permute(0, 2, 3, 1).numpy()
        for pair in zip(*((each, each.abs()) for each in given), strict=True)
    )
    expr = op.nn.conv2d(x.expr, w.expr, 1, 0, 1, groups, "NHWC", "OHWI", out_dtype=F32)
    return Value(g, expr, sums, sizes * 2**-19)


@pytest.mark.parametrize("seed", range(4))
def test_random_formulas_after_a_convolution(cpu, seed):
    g = Graph(seed)
    y = random_formula(convolved(g, (1, 16)[seed % 2], F32), 8, F32)
    assert left_to_tvm(g.module([y]), cpu.target, "cblas") == []
    cpu.verify(cpu.load(cpu.offload(g.module([y]))), g, y)


@needs_nvcc
def test_a_random_formula_in_the_depthwise_kernel(emulator):
    g = Graph(5)
    y = random_formula(convolved(g, 16, BF16), 8, BF16)
    assert left_to_tvm(g.module([y]), cuda_target(), "cutlass") == []
    assert_close(*emulator.function(g.module([y]))(*g.inputs), y)


@needs_nvcc
def test_the_forms_for_half_precision(emulator):
    source = """
    #include "kernels/math/fast.cuh"
    extern "C" void apply(int count, const float* x, float* tanh, float* log1p) {
      for (int i = 0; i < count; ++i) {
        tanh[i] = relax_blas::TanhForHalf(x[i]), log1p[i] = relax_blas::Log1pForHalf(x[i]);
      }
    }
    """
    sizes = np.logspace(-40, 38, 20000)
    x = np.concatenate([sizes, -sizes, [0, -1, np.inf, -np.inf, np.nan]]).astype(F32)
    results = np.zeros((2, x.size), F32)
    pointers = (ctypes.c_void_p(each.ctypes.data) for each in (x, *results))
    emulator.device_library(source).apply(x.size, *pointers)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(results, [f(x.astype(float)) for f in (np.tanh, np.log1p)], 2e-5)


def test_the_cpus_functions_over_all_floats(cpu):
    references = {
        **{"exp": np.exp, "log": np.log, "tanh": np.tanh, "erf": special.erf, "sqrt": np.sqrt},
        **{"rsqrt": lambda x: 1 / np.sqrt(x), "log1p": np.log1p, "sigmoid": special.expit},
    }
    x = np.arange(0, 2**32, 2**16, np.uint32).view(F32)[None]
    g = Graph()
    gemm = cpu.described(g.module([g.given(np.ones((1, 1), F32)) @ g.tensor(x.shape)]))
    for name, reference in references.items():
        product = replace(gemm.products[0], epilogue=INPUT.then(name))
        arguments = cpu.tensors([g.inputs[0], x, np.zeros_like(x)])
        cpu.function_of(replace(gemm, products=(product,)))(*arguments)
        with np.errstate(all="ignore"):  # The sum makes 0 of -0, as the matmul does.
            expected = reference(x.astype(float) + 0).astype(F32)
        floor = 2e-38 if name == "sigmoid" else 3e-45
        np.testing.assert_allclose(arguments[-1].numpy(), expected, 2**-21, floor, err_msg=name)


FROM_TORCH = {
    "mish": functional.mish,
    "hardswish": functional.hardswish,
    "elu": functional.elu,
    "leaky ReLU": functional.leaky_relu,
    "log sigmoid": functional.logsigmoid,
    "squared ReLU": lambda y: y.relu() ** 2,
    "softcap": lambda y: 30 * torch.tanh(y / 30),
    "power": lambda y: y.abs() ** 1.5,
    "masked": lambda y: y.masked_fill(y > 1, -math.inf),
}


class Layers(torch.nn.Module):
    def forward(self, w, *xs):
        pairs = zip(FROM_TORCH.values(), xs, strict=True)
        return [activation(functional.linear(x, w)) for activation, x in pairs]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torchs_activations(target, dtype):
    """The weight is the identity, so each activation gets exactly these values."""
    is_cpu = target.kind.name == "llvm"
    values = torch.logspace(-8, 6.3, 128 * 8 - 1, 2)
    x = torch.cat([values, -values, torch.tensor([0, math.nan])]).to(dtype).reshape(128, 16)
    inputs = (torch.eye(16, dtype=dtype), *(x.clone() for _ in FROM_TORCH))
    mod = relax_blas.from_torch(Layers(), inputs)
    if dtype == torch.bfloat16:
        assert left_to_tvm(mod, cuda_target(), "cutlass") == []
    elif not is_cpu:
        pytest.skip("generated GEMMs take no float32")
    platform = Platform(
        "cblas" if is_cpu else "cutlass", target, tvm.cpu() if is_cpu else tvm.cuda()
    )
    assert left_to_tvm(mod, target, platform.backend) == []
    name = str(dtype).removeprefix("torch.")
    arrays = [each.float().numpy().astype(name) for each in inputs]
    results = platform.load(platform.offload(mod))["main"](*platform.tensors(arrays))
    expected = Layers()(*(each.double() for each in inputs))
    for form, result, wanted in zip(FROM_TORCH, results, expected, strict=True):
        tolerance = 2**-8 + 2**-14 if dtype == torch.bfloat16 else 2**-19
        np.testing.assert_allclose(result.numpy().astype(float), wanted, tolerance, err_msg=form)


def distances(g, dtype=BF16):
    y = g.linear(150, 72, 32, dtype)
    return g.tensor([150, 1], dtype) + g.tensor([72], dtype) - y * 2


def test_a_sum_of_a_column_and_a_row_is_never_stored(cpu):
    g = Graph()
    assert check_whole(cpu, g, distances(g, F32)) == ("scale", "formula")
    assert left_to_tvm(module_of(distances), cuda_target(), "cutlass") == []


def test_a_library_takes_the_chain_before_a_formula():
    def build(g):
        y = (g.linear(150, 72, 32, BF16) + g.tensor([72], BF16)).activate("relu")
        return y * y

    assert left_to_tvm(module_of(build), cuda_target(), "cublas") == ["multiply"]
    (entry,) = relax_blas.explain(module_of(build), cuda_target(), ["cutlass"]).entries
    assert entry.fused == ("bias", "relu", "formula")


def test_a_comparison_sees_the_rounded_value(cpu):
    g = Graph()
    y = g.given(np.full((8, 1), 1.001, F32)) @ g.given(np.ones((1, 8), F32))
    y = y.astype(BF16)
    y.exact, y.error = np.ones((8, 8)), np.zeros((8, 8))
    chosen = where("greater", y, g.constant(1, BF16), g.constant(7, BF16), y)
    chosen.error = np.zeros((8, 8))
    check_whole(cpu, g, chosen)


def test_arithmetic_in_float64_stays_so(cpu):
    g = Graph()
    y = g.linear(8, 8, 16).astype("float64")
    cpu.check(g, ((y + 2**30) - 2**30).astype(F32))


def test_a_value_with_a_user_elsewhere_ends_the_epilogue(cpu):
    g = Graph()
    y = g.linear(8, 8, 16) + g.tensor([8])
    inner = tanh(y)
    assert cpu.check(g, [inner * y, inner]).entries[0].fused == ("bias",)


@pytest.mark.parametrize("is_gate", [True, False])
def test_a_product_of_two_results_is_a_gate_only_if_they_meet_there(cpu, is_gate):
    g = Graph()
    x = g.tensor([8, 16])
    gate, up = (x @ g.weight(16, 24, F32) for _ in range(2))
    y = gate * tanh(gate) * up if is_gate else gate * (sigmoid(gate) * up)
    assert ("gate" in cpu.check(g, y).entries[0].fused) == is_gate


def test_what_would_slow_a_generated_gemm_is_left_out():
    def long(g):
        y = g.linear(150, 72, 32, BF16)
        for _ in range(8):
            y = tanh(y)
        return y

    def wide(g):
        y = g.linear(150, 72, 32, BF16)
        return (
            y * g.tensor([150, 72], BF16)
            + y * g.tensor([150, 72], BF16)
            + g.tensor([150, 72], BF16)
        )

    assert left_to_tvm(module_of(long), cuda_target(), "cutlass") == ["tanh"] * 3
    assert left_to_tvm(module_of(wide), cuda_target(), "cutlass") == ["add"]
