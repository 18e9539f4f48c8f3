"""`nn.RNN`, `nn.GRU` and `nn.LSTM`, each as a loop."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import relax_blas
from support.models import compile_module, device_of

pytestmark = pytest.mark.filterwarnings("error:relax_blas leaves")
exhaustive = pytest.mark.exhaustive


def assert_close(actual, model, *args):
    """Holds each element to the float64 result, within three times torch's own worst error."""
    wide = torch.utils._pytree.tree_map(torch.Tensor.double, args)
    with torch.no_grad():
        own, exact = tree_leaves(model(*args)), tree_leaves(copy.deepcopy(model).double()(*wide))
    for ours, theirs, value in zip(tree_leaves(actual), own, exact, strict=True):
        assert ours.dtype == theirs.dtype
        allowed = max(3 * (theirs - value).abs().max().item(), 2e-6)
        torch.testing.assert_close(ours.cpu().double(), value.cpu(), rtol=0, atol=allowed)


def matmuls_in(report):
    """How many are computed once, and how many in each step. All must be offloaded."""
    assert all(entry.backend for entry in report.entries)
    in_steps = sum(entry.function.startswith("loop_step") for entry in report.entries)
    return len(report.entries) - in_steps, in_steps


@pytest.mark.parametrize(
    ("model", "matmuls"),
    [
        (nn.LSTM(8, 16, bidirectional=True, batch_first=True), (2, 2)),
        pytest.param(nn.LSTM(8, 16, 2, proj_size=8, bias=False), (2, 4), marks=exhaustive),
        pytest.param(nn.LSTM(8, 16, 3, bidirectional=True).half(), (6, 6), marks=exhaustive),
        pytest.param(nn.GRU(8, 16, 2, bidirectional=True, dropout=0.5), (4, 4), marks=exhaustive),
        pytest.param(nn.GRU(8, 16, bias=False).bfloat16(), (1, 1), marks=exhaustive),
        pytest.param(nn.RNN(8, 16, 2, batch_first=True), (2, 2), marks=exhaustive),
        pytest.param(nn.RNN(8, 16, nonlinearity="relu").double(), (1, 1), marks=exhaustive),
    ],
    ids=str,
)
def test_any_batch_and_length(target, model, matmuls):
    dtype, axes = model.weight_hh_l0.dtype, map(torch.export.Dim, ("first", "second"))
    example = torch.randn(3, 5, 8, dtype=dtype)
    mod = relax_blas.from_torch(model.eval(), (example,), (dict(enumerate(axes)),))
    assert matmuls_in(relax_blas.explain(mod, target)) == matmuls
    main = compile_module(mod, target)
    for shape in (1, 1), (3, 37), (37, 2):
        x = torch.randn(*shape, 8, dtype=dtype)
        assert_close(main(x), model, x)


def test_an_exported_program_with_a_state_and_no_batch(target):
    model, args = nn.GRU(8, 16).eval(), (torch.randn(4, 8), torch.randn(1, 16))
    mod = relax_blas.from_torch(torch.export.export(model, args))
    assert matmuls_in(relax_blas.explain(mod, target)) == (1, 1)
    assert_close(compile_module(mod, target)(*args), model, *args)


@pytest.mark.parametrize("freeze", [False, pytest.param(True, marks=exhaustive)])
def test_torch_compile(target, fresh_dynamo, reports, freeze):
    model = nn.LSTM(8, 16, batch_first=True).to(device_of(target))
    x, h, c = (torch.randn(n, device=device_of(target)) for n in [(2, 9, 8), *[(1, 2, 16)] * 2])
    compiled = torch.compile(
        model, backend="relax_blas", options={"freeze": freeze}, fullgraph=True
    )
    with torch._dynamo.config.patch(allow_rnn=True):
        results = compiled(x, (h, c))
    assert_close(results, model, x, (h, c))
    assert results[0].stride() == model(x, (h, c))[0].stride()
    assert list(map(matmuls_in, reports())) == [(1, 1)]


def test_dropout_between_layers_is_refused():
    with pytest.raises(relax_blas.ModelError, match=r"unsupported operator: aten\.gru\.input"):
        relax_blas.from_torch(nn.GRU(4, 4, 2, dropout=0.5), (torch.ones(2, 1, 4),))
