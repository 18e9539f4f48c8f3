"""Mixtures of experts, and the operators that route their rows."""

import copy
import re

import numpy as np
import pytest
import torch
import tvm
from torch.export import Dim

import relax_blas
from support import language_models as lm
from support.index_errors import raises_index_error
from support.models import FirstOutput, Function, compile_module, device_of
from support.platforms import skip_on_a_gpu_without_fp8

pytestmark = [
    pytest.mark.usefixtures("fresh_dynamo"),
    pytest.mark.filterwarnings("error:relax_blas leaves"),
]
CPU = tvm.target.Target({"kind": "llvm", "libs": ["cblas"]})
NAN, INF = float("nan"), float("inf")
_SAMPLE = {("qwen3_moe", "compile"), ("gpt_oss", "import"), ("deepseek_v3", "import")}


def routed_launches(report):
    assert not [
        each.reason for each in report.operations if each.kind == "gemm" and not each.backend
    ]
    return [each for each in report.operations if "routes" in each.fused]


@pytest.mark.parametrize(
    ("family", "route"),
    [
        pytest.param(*each, marks=[] if each in _SAMPLE else pytest.mark.exhaustive)
        for each in [(x, y) for x in lm.MIXTURES for y in ("compile", "import")]
    ],
)
def test_a_layer_of_transformers(target, reports, family, route):
    layer = lm.build(family, torch.bfloat16).model.layers[0].mlp.to(device_of(target))
    model = Function(lambda x: torch.utils._pytree.tree_leaves(layer(x))[0])
    model.layer, precise = layer, copy.deepcopy(layer).float()
    x, longer = (torch.randn(2, n, 32, device=device_of(target)).bfloat16() for n in (5, 70))
    if route == "compile":
        run = torch.compile(model, backend="relax_blas", dynamic=True, fullgraph=True)
        results = [run(each).float().cpu().numpy() for each in (x, longer)]
        (report,) = reports()
    else:
        mod = relax_blas.from_torch(model, (x,), (({1: Dim("n")},),))
        run, report = compile_module(mod, target), relax_blas.explain(mod, target)
        results = [run(each)[0].float().numpy() for each in (x, longer)]
        assert "sort" not in mod.script()
    first, second = routed_launches(report)
    assert "gate" in first.fused or family == "gpt_oss"
    assert ("bias" in second.fused) == (family == "gpt_oss")
    for each, result in zip((x, longer), results, strict=True):
        own, exact = (
            torch.utils._pytree.tree_leaves(f(y))[0].float().cpu().numpy()
            for f, y in ((layer, each), (precise, each.float()))
        )
        # A rounded score may change a token's experts, in torch as well.
        errors = [np.abs(y.astype(float) - exact).max(-1) for y in (result, own)]
        assert np.quantile(errors[0], 0.8) <= 2 * np.quantile(errors[1], 0.8)


@pytest.mark.parametrize(
    "family", [pytest.param(x, marks=pytest.mark.exhaustive) for x in lm.MIXTURES]
)
def test_a_whole_model_in_float32(target, reports, family):
    model = FirstOutput(lm.build(family), use_cache=False).to(device_of(target))
    ids = torch.randint(lm.VOCABULARY, (2, 9), device=device_of(target))
    actual = torch.compile(model, backend="relax_blas", fullgraph=True)(ids)
    torch.testing.assert_close(actual, model(ids), rtol=1e-4, atol=1e-4)
    assert len(reports()) == 1


def sorted_layer(x, weights, routes):
    ordered, order = routes.flatten().sort(stable=True)
    ends = torch.histc(ordered.float(), len(weights), 0, len(weights) - 1).cumsum(0).int()
    y = torch._grouped_mm(x[order // routes.shape[1]], weights.mT, ends)
    return y, torch.empty_like(y).index_copy(0, order, y)


def small_integers(*shape, device="cpu"):
    return torch.randint(-2, 3, shape, device=device).bfloat16()


@pytest.mark.parametrize("shows_order", [False, True])
def test_a_sort_is_dropped_only_if_nothing_can_tell(target, shows_order):
    device = device_of(target)
    x, weights = small_integers(9, 16, device=device), small_integers(4, 24, 16, device=device)
    model = Function(lambda *given: sorted_layer(*given)[not shows_order :])
    routes = torch.randint(4, (9, 2), device=device)
    mod = relax_blas.from_torch(model, (x, weights, routes))
    assert ("argsort" in mod.script()) == shows_order
    assert len(routed_launches(relax_blas.explain(mod, target))) == 1
    run = compile_module(mod, target)
    for each in routes, torch.full_like(routes, 2), routes[:, :1].repeat(1, 2):
        exact = torch.einsum("tk,trnk->trn", x.double(), weights.double()[each]).flatten(0, 1)
        expected = [exact[each.flatten().argsort(stable=True)], exact][not shows_order :]
        for actual, wanted in zip(run(x, weights, each), expected, strict=True):
            np.testing.assert_array_equal(actual.double(), wanted.cpu())


@pytest.mark.parametrize(
    "between",
    [
        lambda y, order: y.cumsum(0),
        lambda y, order: y + torch.arange(len(y))[:, None],
        lambda y, order: y[:, :12] + y[:, 0],
        lambda y, order: y.T[:12],
        lambda y, order: y[order],
    ],
)
def test_a_step_that_mixes_the_rows_keeps_the_sort(between):
    def layer(x, weights, routes):
        order = routes.flatten().sort(stable=True)
        ends = torch.histc(order.values.float(), 4, 0, 3).cumsum(0).int()
        y = between(torch._grouped_mm(x[order.indices // 2], weights.mT, ends), order.indices)
        return torch.empty_like(y).index_copy(0, order.indices, y)

    given = small_integers(6, 16), small_integers(4, 24, 16), torch.randint(4, (6, 2))
    assert "argsort" in relax_blas.from_torch(Function(layer), given).script()


def masked_layer(x, up, down, routes, between=lambda y: y, last_limit=4):
    """A route beyond the experts gives zeros, as where a model is spread over several GPUs."""
    ordered, order = routes.flatten().sort(stable=True)
    ends = torch.histc(ordered.float(), 4, 0, 3).cumsum(0).int()
    absent = (ordered >= 4)[:, None]
    y = torch._grouped_mm(x[order // 2].masked_fill(absent, 0), up.mT, ends)
    gate, y = y.masked_fill(absent, 0).chunk(2, -1)
    y = torch._grouped_mm(between(gate.relu() * y), down.mT, ends)
    y = y.masked_fill(absent if last_limit == 4 else (ordered >= last_limit)[:, None], 0)
    return torch.empty_like(y).index_copy(0, order, y)


def test_masks_that_a_later_one_covers_do_not_split_a_layer(target):
    device = device_of(target)
    x, up, down = (small_integers(*s, device=device) for s in ((9, 8), (4, 32, 8), (4, 8, 16)))
    routes = torch.arange(18, device=device).view(9, 2) % 5
    routes[0], x[0] = 4, NAN
    mod = relax_blas.from_torch(Function(masked_layer), (x, up, down, routes))
    assert mod.script().count("R.where") == 1
    assert "gate" in routed_launches(relax_blas.explain(mod, target))[0].fused
    gate, y = torch.einsum("tk,trnk->trn", x.double(), up.double()[routes % 4]).chunk(2, -1)
    exact = torch.einsum("trk,trnk->trn", gate.relu() * y, down.double()[routes % 4])
    (actual,) = compile_module(mod, target)(x, up, down, routes)
    expected = exact.masked_fill(routes[..., None] == 4, 0).flatten(0, 1).bfloat16()
    np.testing.assert_array_equal(actual.double(), expected.double().cpu())


@pytest.mark.parametrize(
    "options", [{"last_limit": 5}, {"between": lambda y: (8 // (y.int() + 1)).to(y.dtype)}]
)
def test_a_mask_whose_rows_may_matter_stays(options):
    given = [small_integers(*shape) for shape in ((9, 8), (4, 32, 8), (4, 8, 16))]
    model = Function(lambda *given: masked_layer(*given, **options))
    script = relax_blas.from_torch(model, (*given, torch.randint(5, (9, 2)))).script()
    assert "argsort" not in script
    assert len(re.findall(r'R.Tensor\(\(18, (?:32|8)\), dtype="\w+"\) = R.where', script)) == 2


@pytest.mark.index_error
def test_a_weight_gathered_for_each_row_is_not_copied(target):
    device = device_of(target)
    x, weights = small_integers(5, 16, device=device), small_integers(3, 8, 16, device=device)
    model = Function(lambda x, weights, routes: torch.bmm(weights[routes], x[..., None]))
    routes = torch.tensor([2, -1, 0, -3, 1], device=device)
    mod = relax_blas.from_torch(model, (x, weights, routes))
    assert len(routed_launches(relax_blas.explain(mod, target))) == 1
    run = compile_module(mod, target)
    assert torch.equal(run(x, weights, routes)[0], model(x, weights, routes).cpu())
    with raises_index_error(target):
        run(x, weights, routes + 1)


def test_scaled_groups(target):
    skip_on_a_gpu_without_fp8(target)
    device = device_of(target)
    x, weights = (small_integers(*shape, device=device) for shape in ((20, 32), (3, 16, 32)))
    scales = [2.0 ** torch.randint(-1, 2, shape, device=device) for shape in ((20,), (3, 16))]
    ends = torch.tensor([7, 7, 20], dtype=torch.int32, device=device)
    model = Function(
        lambda a, b, *rest: torch._scaled_grouped_mm(a, b.mT, *rest, out_dtype=torch.bfloat16)
    )
    given = (x.to(torch.float8_e4m3fn), weights.to(torch.float8_e4m3fn), *scales, ends)
    mod = relax_blas.from_torch(model, given)
    (launch,) = routed_launches(relax_blas.explain(mod, target))
    assert "scale" in launch.fused
    routes = [0] * 7 + [2] * 13
    exact = torch.einsum("tk,tnk->tn", x.double(), weights.double()[routes])
    exact *= scales[0][:, None] * scales[1][routes]
    np.testing.assert_array_equal(compile_module(mod, target)(*given)[0].double(), exact.cpu())


def test_sorting_and_counting(target):
    """Ties keep their order, and NaN is the greatest."""
    x = torch.tensor([[1, NAN, -0.0, 0, INF, 1, -INF, -NAN], [3, 3, 3, 2, 2, 7.5, 0, -1]])
    ids = torch.tensor([[2, 0, 2, 2], [7, 1, 1, 0]])

    def ordered(x, ids):
        return [
            *x.sort(dim=1, stable=True),
            *x.half().sort(dim=0, descending=True, stable=True),
            *ids.sort(dim=1, stable=True),
            x.topk(3, largest=False).values,
            torch.histc(x[1], 4, 0, 3),
            x[:, :4].new_ones(2, 8).scatter_add(1, ids, x[1:].expand(2, 8)),
            x[1].index_add(0, ids[0], x[1, :4], alpha=2),
        ]

    model = Function(lambda x, ids: [*ordered(x, ids), x.topk(5).indices])
    given = x.to(device_of(target)), ids.to(device_of(target))
    actual = compile_module(relax_blas.from_torch(model, given), target)(*given)
    expected = [*ordered(x, ids), x.sort(dim=1, descending=True, stable=True).indices[:, :5]]
    for result, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(result, wanted.numpy(), strict=True)


def test_a_long_sort_stays_with_torch(reports):
    x, weight = torch.randn(2, 8), torch.randn(8, 5000)
    with pytest.warns(UserWarning, match="aten.topk"):
        actual = torch.compile(lambda x: (x @ weight).topk(3).indices, backend="relax_blas")(x)
    assert torch.equal(actual, (x @ weight).topk(3).indices)
    assert [each.backend for report in reports() for each in report.entries] == ["cblas"]


def test_a_long_sort_of_routes_is_dropped_or_else_stays_with_torch(reports):
    x, weights, routes = (
        small_integers(1100, 8),
        small_integers(4, 8, 8),
        torch.randint(4, (1100, 2)),
    )
    exact = torch.einsum("tk,trnk->trn", x.double(), weights.double()[routes]).flatten(0, 1)
    restored = torch.compile(lambda *given: sorted_layer(*given)[1], backend="relax_blas")
    assert torch.equal(restored(x, weights, routes).double(), exact)
    with pytest.warns(UserWarning, match="aten.sort"):
        y, _ = torch.compile(sorted_layer, backend="relax_blas")(x, weights, routes)
    assert torch.equal(y.double(), exact[routes.flatten().argsort(stable=True)])
    assert [len(routed_launches(report)) for report in reports()] == [1, 1]


def test_an_order_that_is_restored_by_its_inverse():
    def layer(x, weights, routes):
        ordered, order = routes.flatten().sort(stable=True)
        inverse = torch.empty_like(order).index_put((order,), torch.arange(order.shape[0]))
        ends = torch.histc(ordered.float(), 4, 0, 3).cumsum(0).int()
        return torch._grouped_mm(x[order // 2], weights.mT, ends)[inverse]

    given = small_integers(6, 16), small_integers(4, 24, 16), torch.randint(4, (6, 2))
    tokens = {0: Dim("tokens", min=2)}
    mod = relax_blas.from_torch(Function(layer), given, ((tokens, None, tokens),))
    assert "argsort" not in mod.script() and "call_tir" not in mod.script()
    assert torch.equal(compile_module(mod, CPU)(*given)[0], layer(*given))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 5, 300])
def test_a_captured_graph_follows_new_routes(tokens):
    x, weights = small_integers(tokens, 64, device="cuda"), small_integers(8, 72, 64, device="cuda")
    routes = torch.zeros(tokens, 2, dtype=torch.int64, device="cuda")
    run = torch.compile(
        lambda *given: sorted_layer(*given)[1], backend="relax_blas", fullgraph=True
    )
    run(x, weights, routes)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = run(x, weights, routes)
    for _ in range(3):
        routes.random_(8)
        graph.replay()
        exact = torch.einsum("tk,trnk->trn", x.double(), weights.double()[routes])
        assert torch.equal(y.double(), exact.flatten(0, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 1000])
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_a_layer_is_at_most_six_launches(cutlass, family, tokens):
    layer = lm.build(family, torch.bfloat16).model.layers[0].mlp.cuda()
    model = Function(lambda x: torch.utils._pytree.tree_leaves(layer(x))[0])
    run = torch.compile(model, backend="relax_blas", fullgraph=True)
    x = torch.randn(1, tokens, 32, device="cuda").bfloat16()
    first = run(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        again = run(x)
        torch.cuda.synchronize()
    kernels = [x.name for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA]
    # Off Hopper, each of the two GEMMs groups many routes in a launch before its own.
    grouping = 2 * (tokens == 1000 and relax_blas.device_info().arch != "sm_90")
    assert 4 <= len(kernels) <= 6 + grouping, kernels
    assert torch.equal(first, again)
