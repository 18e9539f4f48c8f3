"""`torch.compile` rounds float32 to TF32 where torch's own switches allow it."""

import pytest
import torch
import torch.nn.functional as F
from torch.backends import cuda, cudnn

import relax_blas
from relax_blas.backends import BACKENDS
from relax_blas.frontends.torch import builds, dynamo
from relax_blas.transform.codegen import read_job
from support.models import Function
from support.platforms import cuda_target

pytestmark = [
    pytest.mark.filterwarnings("error:relax_blas leaves"),
    pytest.mark.usefixtures("fresh_dynamo"),
]


@pytest.fixture(autouse=True)
def _torchs_defaults():
    # Importing torch's own test helpers forbids setting cuDNN's switches.
    with torch.backends.__allow_nonbracketed_mutation():
        yield
        torch.set_float32_matmul_precision("highest")
        cudnn.enabled = cudnn.allow_tf32 = True


def switch(holder, name, value):
    return lambda: setattr(holder, name, value)


# Each step, and whether matmuls and convolutions may round after it.
STEPS = [
    (lambda: None, False, True),
    (lambda: torch.set_float32_matmul_precision("high"), True, True),
    (switch(cudnn, "allow_tf32", False), True, False),
    (switch(cuda.matmul, "allow_tf32", False), False, False),
    (switch(cudnn.conv, "fp32_precision", "tf32"), False, True),
    (switch(cudnn, "enabled", False), False, False),
    (switch(cuda.matmul, "fp32_precision", "tf32"), True, True),
]


@pytest.mark.parametrize("explicit", [None, False])
def test_each_call_runs_what_was_built_for_the_switches(tmp_path, monkeypatch, explicit):
    monkeypatch.setenv("RELAX_BLAS_CACHE", str(tmp_path))
    monkeypatch.setattr(dynamo, "_gpus_of", lambda _: [torch.device("cpu")])
    built, build = [], builds.build_library
    monkeypatch.setattr(builds, "build_library", lambda *a: built.append(a[2]) or build(*a))
    options = {} if explicit is None else {"tf32": explicit}
    fast, seen = torch.compile(lambda x: x @ x, backend="relax_blas", options=options), []
    for step, *allowed in STEPS:
        step()
        assert fast(torch.ones(2, 2)).eq(2).all()
        seen += [] if allowed in seen else [allowed]
        wanted = seen if explicit is None else [[explicit, None]]
        assert [[each["tf32"], each.get("_conv_tf32")] for each in built] == wanted


def layers(x, w, images, filters):
    """All but the last convolution run as matmuls, as does attention without its own kernel."""
    rows = x[None, None]
    return (
        x @ w,
        F.scaled_dot_product_attention(rows, rows, rows),
        F.conv1d(images[:, :, 0], filters[:, :, 0, :1]),
        F.conv2d(images, filters[:, :, :2, :2], stride=2),
        F.conv2d(images, filters),
    )


@pytest.mark.parametrize("matmuls", [False, True])
def test_a_convolution_that_runs_as_a_matmul_is_still_one(matmuls):
    args = tuple(map(torch.ones, [(8, 16), (16, 24), (2, 32, 8, 8), (40, 32, 3, 3)]))
    options = {"tf32": matmuls, "_conv_tf32": not matmuls}
    offload = relax_blas.Partition(cuda_target(), ["cublas", "cudnn"], **options)
    mod, rounds = offload(relax_blas.from_torch(Function(layers), args)), {}
    for name, function in mod.functions_items():
        if "Codegen" in function.attrs:
            job, _ = read_job(BACKENDS[name.name_hint.split("_")[0]], function)
            rounds.setdefault(job.description.tf32, []).append(getattr(job.description, "k", None))
    assert sorted(k.factor for k in rounds[matmuls]) == [8, 16, 16]
    assert sorted(k.factor if k else 0 for k in rounds[not matmuls]) == [0, 32, 128]


@pytest.mark.gpu
def test_on_a_gpu():
    def function(x, w, images, filters):
        heads = x.view(1, 4, 256, 64)
        attended = F.scaled_dot_product_attention(heads, heads, heads)
        return attended, x @ w, F.conv2d(images, filters[:, :, :1, :1]), F.conv2d(images, filters)

    # TF32 rounds this to 1, and float32 holds these sums of it exactly.
    value = 1 + 2**-12
    x, images = (torch.full(shape, value).cuda() for shape in [(256, 256), (8, 64, 32, 32)])
    args = x, torch.ones(256, 256).cuda(), images, torch.ones(64, 64, 3, 3).cuda()
    fast = torch.compile(function, backend="relax_blas")
    for step, matmuls, convolutions in STEPS[:4]:
        step()
        rounding = matmuls, matmuls, convolutions, convolutions
        cases = zip(fast(*args), (1, 256, 64, 576), rounding, strict=True)
        for result, terms, rounds in cases:
            expected = torch.full_like(result, terms * (1 if rounds else value))
            torch.testing.assert_close(result, expected, rtol=2**-14, atol=0)
