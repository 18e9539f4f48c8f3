"""Quantized weights as torch models hold them."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

import relax_blas
from support.models import compile_module, device_of

pytestmark = [
    pytest.mark.usefixtures("fresh_dynamo"),
    pytest.mark.filterwarnings("error:relax_blas leaves"),
]
aten = torch.ops.aten
N, K, GROUP = 80, 128, 32


def words(codes):
    """Eight along the last axis in each int32."""
    shifts = torch.arange(0, 32, 4)
    return (codes.long().unflatten(-1, (-1, 8)) << shifts).sum(-1).int()


def nibbles(packed, axis):
    shifts = torch.arange(0, 32, 4, device=packed.device, dtype=torch.int32)
    shifts = shifts[:, None] if axis == 0 else shifts
    return (packed.unsqueeze(axis + 1) >> shifts & 15).flatten(axis, axis + 1)


def as_bytes(low, high):
    return (low | high << 4).to(torch.uint8)


# Each packs codes [N, K], and unpacks them. Kernels read the first three as they stand.
LAYOUTS = {
    "pairs": (
        lambda q: as_bytes(q[:, ::2], q[:, 1::2]),
        lambda w: torch.stack([w & 15, w >> 4], -1).flatten(1),
    ),
    "words": (words, lambda w: nibbles(w, 1)),
    "bytes": (lambda q: q.to(torch.int8), lambda w: w),
    "high first": (
        lambda q: as_bytes(q[:, 1::2], q[:, ::2]),
        lambda w: torch.stack([w >> 4, w & 15], -1).flatten(1),
    ),
    "halves": (lambda q: as_bytes(*q.chunk(2, 1)), lambda w: torch.cat([w & 15, w >> 4], 1)),
    "along N": (lambda q: words(q).T.contiguous(), lambda w: nibbles(w, 0).T),
    "bytes along N": (lambda q: q.to(torch.int8).T.contiguous(), lambda w: w.T),
}


class Packed(nn.Module):
    """Its sums are exact in f16. Its zero points are packed too, as GPTQ's are."""

    def __init__(self, layout):
        super().__init__()
        pack, self.unpack = LAYOUTS[layout]
        codes, zeros = torch.randint(16, (N, K)), torch.randint(15, (K // GROUP, N))
        self.register_buffer("codes", pack(codes))
        self.register_buffer("zeros", words(zeros))
        self.register_buffer("scales", (2.0 ** torch.randint(-1, 1, (N, K // GROUP))).half())

    def forward(self, x):
        zeros = (nibbles(self.zeros, 1) + 1).T[..., None]
        groups = self.unpack(self.codes).reshape(N, -1, GROUP).half() - zeros.half()
        return nn.functional.linear(x, (groups * self.scales[..., None]).flatten(1)).relu()


def inputs(device, dtype=torch.float16, k=K):
    return torch.randint(-1, 2, (5, k), device=device).to(dtype)


def assert_dequantizes(report):
    (launch,) = [each for each in report.operations if each.kind == "gemm"]
    assert launch.backend and "dequantize" in launch.fused, report


@pytest.mark.parametrize("layout", LAYOUTS)
def test_constants_stay_packed(target, layout):
    model, x = Packed(layout).to(device_of(target)), inputs(device_of(target))
    mod = relax_blas.from_torch(model, (x,))
    assert_dequantizes(relax_blas.explain(mod, target))
    np.testing.assert_array_equal(compile_module(mod, target)(x)[0], model(x).cpu())


@pytest.mark.parametrize("layout", ["pairs", "along N"])
def test_a_compiled_graph_sees_an_update(target, reports, layout):
    model, x = Packed(layout).to(device_of(target)), inputs(device_of(target))
    compiled = torch.compile(model, backend="relax_blas", fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        assert torch.equal(compiled(x), model(x))
        for old, new in zip(model.buffers(), Packed(layout).buffers(), strict=True):
            old.data.copy_(new)  # torch does not count this write.
    model.codes = Packed(layout).codes.to(x.device)
    assert torch.equal(compiled(x), model(x))
    assert_dequantizes(reports()[0])


def test_a_file_of_weights_holds_them_as_kernels_read_them(target, tmp_path):
    model, x, path = Packed("along N"), inputs("cpu"), tmp_path / "weights"
    mod = relax_blas.from_torch(model, (x,), weights="parameters", weights_file=path)
    assert_dequantizes(relax_blas.explain(mod, target))
    saved = load_file(path)
    assert {name: each.nbytes for name, each in saved.items()} == {
        "scales": model.scales.nbytes,
        "codes.repacked": model.codes.nbytes,
        "zeros.repacked": N * K // GROUP,
    }
    weights = [torch.from_numpy(saved[each.name]) for each in mod["main"].params[1:]]
    np.testing.assert_array_equal(compile_module(mod, target)(x, *weights)[0], model(x))


def test_what_is_declined_is_not_widened_as_it_compiles(tmp_path):
    import tvm

    model = nn.Linear(1024, 1024, bias=False).requires_grad_(False)
    model.register_buffer("codes", torch.randint(-9, 9, (1024, 1024), dtype=torch.int8))
    model.forward = lambda x: x @ (model.codes.float() * 0.5).T
    x, target = inputs("cpu", torch.float32, 1024), tvm.target.Target("llvm")
    mod = relax_blas.Offload(target, [])(relax_blas.from_torch(model, (x,)))
    tvm.compile(
        mod, target, relax_pipeline=relax_blas.target_libs.stock_pipeline(target)
    ).export_library(str(tmp_path / "model.so"))
    assert (tmp_path / "model.so").stat().st_size < 1.5 * model.codes.nbytes


class Int4Pack(nn.Module):
    def __init__(self, device):
        super().__init__()
        codes = torch.randint(16, (N, 1024), dtype=torch.int32, device=device)
        groups = (2.0 ** torch.randint(-1, 1, (1024 // GROUP, N, 2), device=device)).bfloat16()
        scales, shifts = groups.double().repeat_interleave(GROUP, 0).unbind(-1)
        self.exact = ((codes.T - 8) * scales + shifts).cpu().numpy()
        if device == "cpu":
            packed = aten._convert_weight_to_int4pack_for_cpu(codes, 1)
        else:
            packed = aten._convert_weight_to_int4pack(as_bytes(codes[:, 1::2], codes[:, ::2]), 8)
        self.register_buffer("packed", packed)
        self.register_buffer("groups", groups)

    def forward(self, x):
        multiply = aten._weight_int4pack_mm if x.is_cuda else aten._weight_int4pack_mm_for_cpu
        return multiply(x, self.packed, GROUP, self.groups)


def test_int4pack(target, reports):
    device = device_of(target)
    model, x = Int4Pack(str(device)), inputs(device, torch.bfloat16, 1024)
    actual = torch.compile(model, backend="relax_blas", fullgraph=True)(x)
    assert_dequantizes(*reports())
    exact = x.double().cpu().numpy() @ model.exact
    np.testing.assert_array_equal(actual.double().cpu(), exact.astype("bfloat16").astype(float))


@pytest.mark.parametrize(
    "name",
    [
        "Int8WeightOnlyConfig()",
        "IntxWeightOnlyConfig(torch.int4, PerGroup(32), MappingType.ASYMMETRIC)",
        "Float8WeightOnlyConfig()",
        "Int8DynamicActivationInt8WeightConfig()",
        "Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32))",
    ],
)
def test_torchao(target, reports, name):
    torchao = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(K, N)).to(device_of(target), torch.bfloat16)
    torchao.quantize_(model, eval(name, {"torch": torch, **vars(torchao)}))
    x = inputs(device_of(target), torch.bfloat16)
    mod = relax_blas.from_torch(model, (x,))
    compiled = torch.compile(model, backend="relax_blas", fullgraph=True)(x).float().cpu()
    for report in relax_blas.explain(mod, target), *reports():
        (entry,) = report.entries
        assert entry.backend and ("dequantize" in entry.fused or entry.dtypes.startswith("i8"))
    weight = model[0].weight.dequantize().double()
    exact = (x.double() @ weight.T + model[0].bias.double()).cpu().numpy()
    allowed = 2 * np.abs(model(x).double().cpu().numpy() - exact).max()
    for actual in compiled, compile_module(mod, target)(x)[0]:
        assert np.abs(actual.double().numpy() - exact).max() <= allowed
