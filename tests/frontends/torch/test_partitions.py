"""An operator that we lack stays with torch, and the rest is still offloaded."""

import logging
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from support.models import allocated_by, device_of
from support.processes import run_python

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


@torch.library.custom_op("relax_blas_test::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halved.register_fake(torch.empty_like)


def two_operators(x, w):
    values, places = (x @ w).relu().cummax(-1)
    return (values @ w).kthvalue(2).values, places, values[1:]


def custom(x, w):
    return halved((x @ w).T[:, 1:]).T @ w


def refused_for_its_arguments(x, w):
    rows = torch.arange(x.shape[0], device=x.device) // 2
    return torch.zeros_like(x).index_put((rows,), x @ w, accumulate=True) @ w


def complex_numbers(x, w):
    turned = torch.view_as_complex((x @ w).unflatten(1, (4, 2))).square()
    return torch.view_as_real(turned).flatten(1) @ w * torch.tensor([1.0, 2.0] * 4, device=x.device)


def branching(x, w):
    y = x @ w
    return torch.cond(y.sum() > 0, lambda y: y + 1, lambda y: y - 1, (y,)) @ w


def random_numbers(x, w):
    return ((x @ w) + (torch.rand_like(x) * 4).floor()) @ w + (torch.rand_like(x) * 4).floor()


def bicubic_sampling(x, w):
    grid = torch.zeros(1, 1, 8, 2, device=x.device)
    images = (x @ w)[None, :, None, :1]
    return F.grid_sample(images, grid, "bicubic", align_corners=True)[0, :, 0] @ w


def with_a_number(x, w):
    y = x @ w
    return (y + y.long().max().item()) @ w


NAMES = {
    bicubic_sampling: "aten.grid_sampler_2d.default",
    with_a_number: "aten._local_scalar_dense",
    two_operators: "aten.cummax.default, aten.kthvalue.default",
    custom: "relax_blas_test.halved.default",
    refused_for_its_arguments: "aten.index_put.default",
    complex_numbers: "aten.view_as_complex.default",
    branching: "cond",
    random_numbers: "aten.rand",
}


def offloaded(reports):
    return sum(entry.backend is not None for report in reports for entry in report.entries)


def ours(caught):
    return [str(each.message) for each in caught if "relax_blas" in str(each.message)]


@pytest.mark.parametrize(
    ("function", "dynamic"), [*((f, False) for f in NAMES), (two_operators, True), (custom, True)]
)
def test_the_matmuls_around_it_are_offloaded(target, reports, function, dynamic):
    fast = torch.compile(function, backend="relax_blas", fullgraph=True, dynamic=dynamic)
    with pytest.warns(UserWarning) as caught:
        for rows in (6, 10 if dynamic else 6):
            x, w = (
                torch.randint(-3, 4, (n, 8), device=device_of(target)).float() for n in (rows, 8)
            )
            results = []
            for run in (fast, function):
                torch.manual_seed(rows)
                results.append(run(x, w))
            torch.testing.assert_close(*results, rtol=0, atol=0)
    (message,) = ours(caught)
    assert message.startswith("relax_blas leaves these operators to torch: ")
    assert NAMES[function] in message
    assert offloaded(reports()) == 2


@pytest.mark.filterwarnings("ignore:relax_blas leaves these")
@pytest.mark.parametrize("torch_reads_it", [False, True])
def test_a_cache_beside_it(target, reports, torch_reads_it):
    def function(cache, position, x):
        before = (cache if torch_reads_it else x).cummax(0).values[-1]
        cache[position] = x @ x.T @ x
        return (cache[:4] @ x.T).cummax(-1).values, before

    device, fast = device_of(target), torch.compile(function, backend="relax_blas")
    caches = [torch.zeros(4096, 8, device=device) for _ in range(2)]
    for slot in (1, 2, 1):
        given = torch.tensor([slot], device=device), torch.randint(4, (1, 8), device=device).float()
        torch.testing.assert_close(fast(caches[0], *given), function(caches[1], *given))
        assert torch.equal(*caches)
    assert offloaded(reports()) == 3
    assert torch_reads_it or max(allocated_by(lambda: fast(caches[0], *given))) < caches[0].nbytes


def test_a_graph_with_nothing_to_offload_runs_as_it_was_written():
    x, fast = (
        torch.randn(4, 4),
        torch.compile(lambda x: x.kthvalue(2).values + 1, backend="relax_blas"),
    )
    with pytest.warns(UserWarning, match="leaves a graph to torch: .* aten.kthvalue") as caught:
        torch.testing.assert_close([fast(x), fast(x)], [x.kthvalue(2).values + 1] * 2)
    assert len(ours(caught)) == 1


def one_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    layers = [nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)]
    model, x = nn.Sequential(*layers, nn.Linear(16, 4)), torch.randn(8, 16)
    reports = []
    handler = logging.Handler()
    handler.emit = lambda record: reports.append(record.args[0])
    logging.getLogger("relax_blas").addHandler(handler)
    logging.getLogger("relax_blas").setLevel(logging.INFO)
    up, down = layers[0].weight.detach().chunk(2)[rank], layers[2].weight.detach().chunk(2, 1)[rank]

    def by_hand(x):
        y = (x @ up.T).relu() @ down.T
        dist.all_reduce(y)
        return model[3](y)

    with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        expected = model(x), model[3]((x @ layers[0].weight.T).relu() @ layers[2].weight.T)
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
        for function, wanted in zip((model, by_hand), expected, strict=True):
            fast = torch.compile(function, backend="relax_blas", fullgraph=True)
            torch.testing.assert_close([fast(x), fast(x)], [wanted, wanted])
    assert offloaded(reports) == 6
    assert ["these operators" in x and "all_reduce" in x for x in ours(caught)] == [True] * 2
    dist.destroy_process_group()


def test_tensor_parallel_on_two_processes(tmp_path):
    run_python(
        """
        import os; os.environ["CUDA_VISIBLE_DEVICES"] = ""
        import torch._dynamo, torch._inductor.output_code, tvm
        from frontends.torch import test_partitions
        start = torch.multiprocessing.start_processes
        start(test_partitions.one_rank, (sys.argv[1],), 2, start_method="fork")
        """,
        tmp_path / "store",
    )
