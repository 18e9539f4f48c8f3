"""`F.interpolate`, through both ways in."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import relax_blas
from relax_blas.frontends.torch.aten import Translator
from relax_blas.target_libs import stock_pipeline
from relax_blas.transform.external_allocator import compile_with_external_allocator
from support.functions import operators
from support.models import Function, assert_as_accurate_as_torch, device_of, load
from support.platforms import cuda_target

pytestmark = [
    pytest.mark.usefixtures("fresh_dynamo"),
    pytest.mark.filterwarnings("error:relax_blas leaves"),
]


def resized(volumes):
    images, last = volumes[:, :, 0], volumes[:, 0].permute(0, 3, 1, 2)
    larger = [2 * size + 1 for size in images.shape[2:]]
    results = [
        F.interpolate(images[:, :, 0], 1, mode="linear", align_corners=True),
        F.interpolate(images, scale_factor=2, mode="bilinear"),
        F.interpolate(images, scale_factor=(1.7, 0.6), mode="bilinear"),
        F.interpolate(images, larger, mode="bicubic", align_corners=True),
        F.interpolate(last, (3, 11), mode="bicubic"),
        F.interpolate(last, None, (2, 3)),
        F.interpolate(volumes, scale_factor=(1, 2, 1.5), mode="trilinear"),
    ]
    return torch.cat([each.flatten(1) for each in results], 1)


@pytest.fixture
def modules(monkeypatch, tmp_path):
    """What has been translated so far."""
    monkeypatch.setenv("RELAX_BLAS_CACHE", str(tmp_path))  # A kept graph is not translated.
    made, translate = [], Translator.translate
    monkeypatch.setattr(
        Translator, "translate", lambda *x, **y: made.append(translate(*x, **y)) or made[-1]
    )
    return made


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (torch.bfloat16, False)])
def test_compiled(target, modules, dtype, dynamic):
    fast = torch.compile(resized, backend="relax_blas", dynamic=dynamic, fullgraph=True)
    for width in (7, 10) if dynamic else (7,):
        x = torch.randn(2, 3, 4, 5, width).to(device_of(target), dtype)
        assert_as_accurate_as_torch(fast(x), Function(resized), (x,))
    (mod,) = modules
    assert "gather" not in mod.script()


def test_imported_with_symbolic_sizes(target):
    model, x = Function(resized), torch.randn(2, 3, 4, 5, 7)
    mod = relax_blas.from_torch(model, (x,), (({3: Dim.DYNAMIC, 4: Dim.DYNAMIC},),))
    x = torch.randn(2, 3, 4, 9, 6)
    for pipeline in ("blas", stock_pipeline(target)):
        result = load(mod, target, pipeline)["main"](x.to(device_of(target)))
        assert_as_accurate_as_torch(torch.from_dlpack(result), model, (x,))
    if target.kind.name == "llvm":
        offloaded = relax_blas.Offload(cuda_target())(mod)
        compile_with_external_allocator(offloaded, cuda_target(), stock_pipeline(cuda_target()))


def test_antialiasing(target):
    def function(x):
        options = [
            {"size": (4, 5), "mode": "bilinear"},
            {"size": (20, 17), "mode": "bicubic"},
            {"size": (1, 6), "mode": "bicubic", "align_corners": True},
            {"scale_factor": (0.37, 1.7), "mode": "bilinear"},
        ]
        return torch.cat([F.interpolate(x, antialias=True, **y).flatten(1) for y in options], 1)

    x = torch.randn(2, 3, 13, 17, device=device_of(target))
    result = torch.compile(function, backend="relax_blas", fullgraph=True)(x)
    assert_as_accurate_as_torch(result, Function(function), (x,))


def test_calls_that_torch_spells_out(target):
    def function(x):
        nearest = F.interpolate(x, scale_factor=1.7)
        return F.interpolate(nearest, None, 1.3, "bilinear", recompute_scale_factor=True)

    x = torch.randn(2, 3, 5, 7, device=device_of(target))
    result = torch.compile(function, backend="relax_blas", dynamic=True, fullgraph=True)(x)
    assert_as_accurate_as_torch(result, Function(function), (x,))


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_compiled_images_keep_their_channels_last(modules, mode):
    enlarge = nn.Upsample(scale_factor=2, mode=mode)
    model = nn.Sequential(nn.Conv2d(8, 16, 3), enlarge, nn.Conv2d(16, 8, 3)).bfloat16()
    model, x = model.to(memory_format=torch.channels_last), torch.randn(2, 8, 9, 7).bfloat16()
    x = x.contiguous(memory_format=torch.channels_last)
    assert_as_accurate_as_torch(torch.compile(model, backend="relax_blas")(x), model, (x,))
    offloaded = relax_blas.Offload(cuda_target())(modules[0])
    assert not {"permute_dims", "repeat", "image.resize2d"} & set(operators(offloaded))
    assert "move_channels" not in offloaded.script()
