"""Convolutional models, whose images stay channels-last on a GPU."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.export import Dim
from tvm import relax
from tvm.target import Target

import relax_blas
from relax_blas.target_libs import stock_pipeline
from relax_blas.transform.canonical import canonicalize
from relax_blas.transform.expansion import EXPANSIONS
from relax_blas.transform.external_allocator import compile_with_external_allocator
from support.functions import operators
from support.models import (
    FirstOutput,
    Function,
    assert_as_accurate_as_torch,
    compile_module,
    device_of,
)
from support.platforms import cuda_target

pytestmark = [
    pytest.mark.usefixtures("fresh_dynamo"),
    pytest.mark.filterwarnings("error:relax_blas leaves"),
]


def resnet():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[2, 1])
    return FirstOutput(transformers.ResNetModel(config))


def convnext():
    config = transformers.ConvNextConfig(
        num_stages=2, hidden_sizes=[16, 32], depths=[2, 1], layer_scale_init_value=0.5
    )
    return FirstOutput(transformers.ConvNextModel(config))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.down = nn.Conv2d(3, 64, 3, padding=1), nn.Conv2d(64, 16, 3, padding=1)
        self.norm, self.last = nn.GroupNorm(8, 64), nn.ConvTranspose2d(80, 8, 2, 2)
        self.batch_norm = nn.BatchNorm2d(8)

    def forward(self, x):
        x = self.first(x)
        low = F.hardswish(self.down(F.avg_pool2d(F.silu(self.norm(x)), 2)))
        return self.batch_norm(self.last(torch.cat([x, F.interpolate(low, scale_factor=2)], 1)))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(n, 16, 3) for n in (3, 16, 16))
        self.groups = nn.GroupNorm(4, 16, affine=False)

    def forward(self, x):
        x = F.interpolate(self.groups(self.convs[0](x)), scale_factor=2, mode="bilinear")
        return self.convs[2](F.pad(self.convs[1](x), (0, 1, 2, 0)))


class Branches(nn.Module):
    """Slices of the channels, ragged groups, a squeeze, and tokens that become images again."""

    def __init__(self):
        super().__init__()
        self.stem, self.ragged = nn.Conv2d(3, 28, 3), nn.Conv2d(12, 16, 3, padding=1, groups=2)
        self.squeeze, self.linear = nn.Conv2d(32, 32, 1), nn.Linear(32, 32)
        self.depthwise, self.doubling = (nn.Conv2d(32, n, 3, 1, 1, groups=32) for n in (32, 64))

    def forward(self, x):
        x = self.stem(x)
        x = torch.cat([x[:, :16], F.relu(self.ragged(x[:, 16:]))], 1)
        x = x * self.squeeze(x.mean((2, 3), keepdim=True)).sigmoid()
        tokens = self.linear(x.flatten(2).transpose(1, 2))
        x = F.relu(tokens.transpose(1, 2).reshape(x.shape[0], 32, *x.shape[2:]))
        return self.doubling(x + self.depthwise(x))


class Residuals(nn.Module):
    """Its first sum converts the input, and so does its first convolution."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(3, 3, size, padding="same") for size in (3, 1, 3, 3))

    def forward(self, x):
        for conv in self.convs:
            x = x + conv(x)
        return x


def built(make, dtype, device="cpu"):
    model = make().eval()
    for norm in (x for x in model.modules() if isinstance(x, nn.BatchNorm2d)):
        for each in norm.weight, norm.bias, norm.running_mean, norm.running_var:
            each.uniform_(0.5, 1.5)
    return model.to(device, dtype), torch.randn(2, 3, 32, 24).to(device, dtype)


def assert_offloaded(report):
    assert any(each.kind == "conv" for each in report.operations)
    assert [each.reason for each in report.operations if not each.backend] == []


@pytest.mark.parametrize("make", [resnet, convnext, UNet, Decoder, Branches, Residuals])
def test_compiled(target, reports, make):
    model, x = built(make, torch.bfloat16, device_of(target))
    fast = torch.compile(model, backend="relax_blas", fullgraph=True)
    assert_as_accurate_as_torch(fast(x), model, (x,))
    for each in (*model.parameters(), *model.buffers()):  # torch does not count these writes.
        each.data.copy_(each.flip(0) if each.ndim else each)
    assert_as_accurate_as_torch(fast(x), model, (x,))
    (report,) = reports()
    assert_offloaded(report)


@pytest.mark.parametrize("make", [resnet, UNet])
def test_imported_with_a_symbolic_batch(target, make):
    model, x = built(make, torch.float32)
    mod = relax_blas.from_torch(model, (x,), (({0: Dim("batch")},)))
    assert_offloaded(relax_blas.explain(mod, target))
    x = torch.cat([x, x[:1] + 1])
    assert_as_accurate_as_torch(compile_module(mod, target)(x)[0], model, (x,))


@pytest.mark.parametrize("make", [resnet, convnext, UNet, Decoder, Branches, Residuals])
def test_images_are_permuted_only_at_the_edges(make):
    model, x = built(make, torch.bfloat16)
    partitioned = relax_blas.Partition(cuda_target())(relax_blas.from_torch(model, (x,)))
    main = relax.transform.FoldConstant()(partitioned)["main"].script()
    assert main.count("R.permute_dims") <= 2 + (make is Residuals), main


@pytest.mark.parametrize("make", [Branches, Residuals])
def test_the_expansions_for_a_gpu_compute_the_same_on_the_cpu(make):
    model, x = built(make, torch.bfloat16)
    mod = canonicalize(relax_blas.from_torch(model, (x,)), cuda_target())
    expanded = EXPANSIONS.apply(mod, cuda_target())
    assert make is Residuals or {"nn.pad", "repeat"} <= set(operators(expanded))
    assert_as_accurate_as_torch(compile_module(expanded, Target("llvm"))(x)[0], model, (x,))


def test_float32_weights_that_are_parameters_take_their_batch_norms():
    model, x = built(resnet, torch.float32)
    mod = relax_blas.from_torch(model, (x,), weights="parameters")
    report = relax_blas.explain(mod, cuda_target())
    fused = [each.fused for each in report.operations if each.kind in ("conv", "gemm")]
    assert len(fused) == 12 and all(each[0] == "bias" for each in fused)
    assert sum("relu" in each for each in fused) == 10


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pools_and_repeats_of_images_whose_channels_are_last(target, dtype):
    def steps(x):
        x = x.permute(0, 3, 1, 2)
        pooled = F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, ceil_mode=True, dilation=(1, 2))
        averaged = F.avg_pool2d(x, 2, 1, 1), F.avg_pool2d(x, 2, 1, 1, count_include_pad=False)
        return *pooled, *averaged, F.interpolate(x, scale_factor=(2, 3)), x.contiguous()

    x = torch.randint(-9, 9, (2, 9, 11, 72)).to(dtype)
    x[0, :3], x[1, 4, 5, 6] = -torch.inf, torch.nan
    mod = relax_blas.from_torch(Function(steps), (x,), (({1: Dim.DYNAMIC},),))
    for actual, expected in zip(compile_module(mod, target)(x), steps(x), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    if target.kind.name == "llvm":
        offloaded = relax_blas.Offload(cuda_target())(mod)
        assert operators(offloaded).count("repeat") == 0
        compile_with_external_allocator(offloaded, cuda_target(), stock_pipeline(cuda_target()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_mean_of_images_whose_channels_are_last(target, dtype):
    model = Function(lambda x: F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1))
    x = torch.randn(3, 7, 5, 96).to(dtype)
    mod = relax_blas.from_torch(model, (x,), (({0: Dim("batch")},),))
    assert operators(relax_blas.Offload(cuda_target())(mod)).count("call_tir") == 1
    assert_as_accurate_as_torch(compile_module(mod, target)(x)[0], model, (x,))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_interpolation_of_images_whose_channels_are_last(target, dtype):
    def steps(x):
        enlarge = partial(F.interpolate, x.permute(0, 3, 1, 2), mode="bilinear")
        return torch.cat([enlarge(None, (2, 3), align_corners=each) for each in (False, True)])

    model, x = Function(steps), torch.randn(2, 5, 7, 24).to(dtype)
    mod = relax_blas.from_torch(model, (x,), (({0: Dim("batch")},),))
    assert "image.resize2d" not in operators(relax_blas.Offload(cuda_target())(mod))
    assert_as_accurate_as_torch(compile_module(mod, target)(x)[0], model, (x,))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_channels_are_moved(target, dtype):
    def steps(*images):
        return *(x.permute(0, 2, 3, 1) for x in images), *(x.permute(0, 3, 1, 2) for x in images)

    shapes = [(2, 24, 5, 8), (5, 16, 3, 3), (2, 3, 8, 8), (2, 70, 9, 9)]
    images = tuple(torch.randn(shape).to(dtype) for shape in shapes)
    mod = relax_blas.from_torch(Function(steps), images)
    assert set(operators(relax_blas.Offload(cuda_target())(mod))) == {"call_tir"}
    for actual, expected in zip(compile_module(mod, target)(*images), steps(*images), strict=True):
        assert torch.equal(actual, expected)
