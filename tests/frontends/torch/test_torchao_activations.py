"""torchao's configurations that quantize activations, against its own codes and scales."""

from unittest import mock

import pytest
import torch
from torch import nn

import relax_blas
from relax_blas.backends import BACKENDS
from relax_blas.frontends.torch.aten.linear import asked_precision
from support.models import compile_module, device_of
from support.platforms import cuda_target, skip_on_a_gpu_without_fp8

torchao = pytest.importorskip("torchao.quantization")
pytestmark = [
    pytest.mark.usefixtures("fresh_dynamo"),
    pytest.mark.filterwarnings("error:relax_blas leaves"),
]
WIDTH = 256
CONFIGS = {
    "rows": "Float8DynamicActivationFloat8WeightConfig(granularity=PerRow())",
    "tensor": "Float8DynamicActivationFloat8WeightConfig(granularity=PerTensor())",
    "blocks": "Float8DynamicActivationFloat8WeightConfig("
    "granularity=[PerBlock([1, 128]), PerBlock([128, 128])])",
    "int8": "Int8DynamicActivationInt8WeightConfig()",
    "asymmetric": "Int8DynamicActivationInt8WeightConfig(act_mapping_type=MappingType.ASYMMETRIC)",
}
RARE = ("tensor", "asymmetric")


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.q, self.k, self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(5))

    def forward(self, x):
        y = self.norm(x)
        z = self.down(nn.functional.silu(self.gate(x)) * self.up(x))
        return y, self.q(y), self.k(y), z


def quantized(model, name, device):
    if name == "blocks" and (device == "cpu" or torch.cuda.get_device_capability() < (9, 0)):
        pytest.skip("torchao defines its operator for blocks only with Triton on a GPU")
    # Nothing here runs torchao's own GEMM, so any device will do.
    with mock.patch("torchao.quantization.quant_api._check_hardware_support"):
        torchao.quantize_(model.to(device, torch.bfloat16), eval(CONFIGS[name], vars(torchao)))
    return model


def exact_product(layer, x):
    """In float64, from torchao's codes and scales for `x`, and a bound on the error."""
    from torchao.quantization.quantize_.common import _choose_quant_func_and_quantize_tensor

    def values(tensor):
        codes, scale = tensor.qdata.double(), tensor.scale.double()
        if (zero := getattr(tensor, "zero_point", None)) is not None:
            codes = codes - zero
        for axis, size in enumerate(codes.shape):
            scale = scale.repeat_interleave(size // scale.shape[axis], axis)
        return codes * scale

    codes = _choose_quant_func_and_quantize_tensor(x, layer.weight.act_quant_kwargs)
    a, b, bias = values(codes), values(layer.weight), layer.bias.double()
    exact, zero = a @ b.T + bias, getattr(codes, "zero_point", None)
    # torchao rounds the zero point's term by itself, and asks for fast accumulation.
    term = 0 if zero is None else (zero * codes.scale * b.sum(1)).abs()
    return exact, (exact.abs() + bias.abs() + term) * 2**-7 + a.abs() @ b.abs().T * 2**-10


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.exhaustive] * (x in RARE)) for x in CONFIGS]
)
def test_a_linear_layer_is_compiled_whole(target, reports, name):
    if "Float8" in CONFIGS[name]:
        skip_on_a_gpu_without_fp8(target)
    device = str(device_of(target))
    model = quantized(nn.Sequential(nn.Linear(WIDTH, WIDTH)), name, device)
    x = torch.randn(24, WIDTH, device=device).bfloat16()
    x[1, 5] = 1e4 if name != "tensor" else 9
    exact, allowed = exact_product(model[0], x)
    with torch.no_grad():
        compiled = torch.compile(model, backend="relax_blas", fullgraph=True)(x)
    mod = relax_blas.from_torch(model, (x,))
    for report in relax_blas.explain(mod, target), *reports():
        (entry,) = report.entries
        assert entry.backend and entry.dtypes.startswith(("i8 ->", "e4m3fn ->")), report
    for ours in compiled, compile_module(mod, target)(x)[0]:
        assert ((ours.to(exact) - exact).abs() <= allowed).all()


@pytest.mark.skipif(bool(BACKENDS["cutlass"].missing_tool()), reason="needs nvcc")
@pytest.mark.parametrize("name", ["rows", pytest.param("blocks", marks=pytest.mark.gpu)])
def test_gemms_merge_as_they_do_in_bf16(name):
    device = "cuda" if name == "blocks" else "cpu"
    x = torch.randn(2, 24, WIDTH, device=device).bfloat16()
    mod = relax_blas.from_torch(quantized(Projections(), name, device), (x,))
    report = relax_blas.explain(mod, cuda_target())
    kinds = [
        (each.kind, len(each.variables)) for each in report.operations if each.backend != "tir"
    ]
    assert sorted(kinds) == [("gemm", 1), ("gemm", 2), ("gemm", 2), *[("rows", 1)] * 3], report
    fusions = [each.fused for each in report.operations if each.kind == "fusion"]
    assert not fusions


def wide_product(a, b):
    return torch.ops.higher_order.out_dtype(torch.ops.aten.mm.default, torch.int32, a, b)


@pytest.mark.skipif(bool(BACKENDS["cutlass"].missing_tool()), reason="needs nvcc")
def test_int8_as_torchao_spells_it_for_a_gpu():
    x = torch.randn(24, WIDTH).bfloat16()
    model = quantized(Projections(), "int8", "cpu")
    exact, allowed = exact_product(model.q, x)

    def scaled(a, b, scales):
        return wide_product(a, b) * scales.expand(len(a), b.shape[1])

    with mock.patch("torchao.kernel.intmm._int_scaled_matmul_cpu", scaled), torch.no_grad():
        report = relax_blas.explain(relax_blas.from_torch(model, (x,)), cuda_target())
        ours = torch.compile(nn.Sequential(model.q), backend="relax_blas", fullgraph=True)(x)
    assert sorted(each.kind for each in report.operations) == ["gemm"] * 3 + ["rows"] * 3, report
    assert ((ours - exact).abs() <= allowed).all()


def test_fast_accumulation_needs_the_leave_of_every_matmul():
    def graph(*flags):
        graph = torch.fx.Graph()
        for flag in flags:
            options = {"use_fast_accum": flag}
            graph.call_function(torch.ops.aten._scaled_mm.default, (None,) * 4, options)
        return graph

    assert asked_precision(graph(True, True)) == {"fast_accumulation": True}
    assert asked_precision(graph(True, False)) == asked_precision(graph()) == {}
