"""Every call sees the present weights, unless the user freezes them."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import relax_blas
from relax_blas.frontends.torch.runner import Runner
from relax_blas.transform.freezing import PREPARE, with_frozen
from support.functions import operators
from support.models import assert_as_accurate_as_torch, device_of
from support.platforms import cuda_target

pytestmark = [
    pytest.mark.usefixtures("fresh_dynamo"),
    pytest.mark.filterwarnings("error:relax_blas leaves"),
]
FREEZE = {"backend": "relax_blas", "fullgraph": True, "options": {"freeze": True}}


class Scaled(nn.Module):
    """Its scales are computed from a parameter, and its codes lie along N."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randint(-9, 9, (64, 32), dtype=torch.int8))
        self.absmax = nn.Parameter(128 * 2.0 ** torch.randint(-1, 1, (32, 1)))

    def forward(self, x):
        return F.linear(x, self.codes.T.to(x.dtype) * (self.absmax / 128))


def scaled(target):
    x = torch.randint(-1, 2, (5, 64)).to(device_of(target), torch.float16)
    return Scaled().to(x.device, x.dtype), x


@pytest.fixture
def calls(monkeypatch):
    """One item for each call of a compiled function."""
    made, real = [], Runner._run
    monkeypatch.setattr(Runner, "_run", lambda *given: made.append(1) or real(*given))
    return made


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_writes_that_torch_does_not_count_are_seen(target, reports, mode):
    model, x = scaled(target)
    fast = torch.compile(model, backend="relax_blas", fullgraph=True, mode=mode)
    model.absmax.grad = torch.ones_like(model.absmax)
    optimizer = torch.optim.AdamW([model.absmax], lr=32, weight_decay=0, eps=1e-4, fused=True)
    writes = [optimizer.step, lambda: model.absmax.data.mul_(2), model.codes.data.neg_]
    if x.is_cpu:
        writes.append(lambda: model.codes.numpy().fill(1))
    for write in writes:
        before = fast(x)
        write()
        assert not torch.equal(model(x), before)
        torch.testing.assert_close(fast(x), model(x))
    assert "dequantize" in reports()[0].entries[0].fused


@pytest.mark.parametrize("way", ["option", "Inductor's"])
def test_frozen_weights_are_prepared_once(target, reports, calls, way):
    model, x = scaled(target)
    options = FREEZE if way == "option" else {"backend": "relax_blas"}
    with torch._inductor.config.patch(freezing=way != "option"):
        fast = torch.compile(model, **options)
        assert all(torch.equal(fast(x), model(x)) for _ in range(3))
    assert len(calls) == 1 + 3
    assert "dequantize" in reports()[0].entries[0].fused


def test_each_layer_that_shares_a_graph_has_its_own(target, reports, calls):
    (first, x), (second, _) = scaled(target), scaled(target)
    fast = torch.compile(lambda layer, x: layer(x), **FREEZE)
    for layer in first, second, first, second:
        assert torch.equal(fast(layer, x), layer(x))
    assert (len(reports()), len(calls)) == (1, 2 + 4)
    second.load_state_dict(first.state_dict())
    assert torch.equal(fast(second, x), first(x))


def test_what_is_prepared_goes_with_its_weights(monkeypatch):
    made, real = [], Runner._run
    monkeypatch.setattr(Runner, "_run", lambda *given: made.append(real(*given)) or made[-1])
    fast, x = torch.compile(lambda layer, x: layer(x), **FREEZE), torch.ones(5, 64)
    kept, layer = Scaled(), Scaled()
    fast(kept, x), made.clear(), fast(layer, x)
    prepared = weakref.ref(made[0][0])
    del layer, made[:]
    gc.collect()
    assert prepared() is None


def test_a_static_cache_is_no_weight():
    model, cache = nn.Linear(8, 8), torch.ones(8, 8)
    torch._dynamo.mark_static_address(cache)
    fast = torch.compile(lambda x: model(x) @ cache.exp(), **FREEZE)
    for _ in range(2):
        torch.testing.assert_close(fast(torch.ones(2, 8)), model(torch.ones(2, 8)) @ cache.exp())
        cache.data.neg_()


def test_a_prepared_value_is_never_written_or_handed_out():
    model = nn.Linear(8, 8)

    def function(x, row):
        table = model.weight * 2
        table[row] = x
        return table @ table, model.bias + 1

    fast = torch.compile(function, **FREEZE)
    for row in torch.tensor([[1], [2]]):
        results = fast(torch.ones(8), row)
        torch.testing.assert_close(results, function(torch.ones(8), row))
        results[1].zero_()


def convolutions():
    model = nn.Sequential(
        *(nn.Conv2d(8, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 3))
    )
    for each in (*model[1].parameters(), model[1].running_mean, model[1].running_var):
        each.uniform_(0.5, 1.5)
    return model.eval().bfloat16(), torch.randn(2, 8, 9, 9).bfloat16()


def test_frozen_convolutions(target, calls):
    model, x = (each.to(device_of(target)) for each in convolutions())
    fast = torch.compile(model, mode=None, **FREEZE)
    for _ in range(2):
        assert_as_accurate_as_torch(fast(x), model, (x,))
    assert len(calls) == 1 + 2


def test_batch_norms_are_folded_and_filters_converted_once():
    model, x = convolutions()
    mod = relax_blas.from_torch(model, (x,), weights="parameters")
    mod = with_frozen(mod, range(1, len(mod["main"].params)))
    hoisted = relax_blas.Offload(cuda_target())(mod)
    # The image is converted on its way in and out.
    launches = [name for name in operators(hoisted) if name != "memory.view"]
    assert launches == ["call_tir", "call_dps_packed", "call_dps_packed", "call_tir"]
    assert len(hoisted[PREPARE].ret_ty.fields) == 3


def test_a_dequantized_weight_is_not_kept():
    model = nn.Module()
    model.register_buffer("codes", torch.ones(512, 512, dtype=torch.int8))
    model.forward = lambda x: x @ (model.codes.float() * 0.5).T
    mod = relax_blas.from_torch(model, (torch.ones(2, 512),), weights="parameters")
    hoisted = relax_blas.Offload("llvm", [])(with_frozen(mod, [1]))
    assert PREPARE not in hoisted


@torch.no_grad()
def test_the_cpu_packs_frozen_weights_once(calls):
    model = nn.Sequential(nn.Conv2d(6, 20, 3, groups=2), nn.Flatten(), nn.Linear(180, 37)).eval()
    x = torch.randn(14, 6, 5, 5)
    fast = torch.compile(model, **FREEZE)
    for _ in range(2):
        torch.testing.assert_close(fast(x), model(x))
    assert len(calls) == 1 + 2, "one call prepares the weights"
    model[0].weight.mul_(2)
    torch.testing.assert_close(fast(x), model(x))
