"""What the results of `torch.compile` share, and whose memory a compiled graph runs in."""

import itertools
from functools import partial

import pytest
import torch
import tvm
from tvm import relax

from relax_blas.transform.external_allocator import compile_with_external_allocator
from support.models import assert_offloaded, device_of

pytestmark = [
    pytest.mark.filterwarnings("error:relax_blas leaves"),
    pytest.mark.usefixtures("fresh_dynamo"),
]

compiled = partial(torch.compile, backend="relax_blas")


def assert_alike(ours, theirs):
    """The same values, and a write to any one tensor shows in the same elements of the others."""
    torch.testing.assert_close(ours, theirs)
    for a, b in itertools.combinations(range(len(ours)), 2):
        assert (ours[a] is ours[b]) == (theirs[a] is theirs[b]), (a, b)
    for count, pair in enumerate(zip(ours, theirs, strict=True)):
        for tensor in pair:
            tensor.fill_(count)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def views(x, w):
    y, z = x @ w, (x @ w + 1).T.relu()
    of_y = y, y[0], y, y.contiguous(), y.T, y.reshape(-1)[1::2], y.detach(), y.view(torch.int32)
    of_z = *z.split(3), z.diagonal(), z[-1, -1], z[:, 1:].unfold(0, 2, 1), z[:1].expand(3, -1)
    of_x = x, x[1:], x.T[2], x[x.shape[0] // 2]
    return *of_y, *of_z, *of_x, y.clone(), y.T.contiguous(), x.clone()


@pytest.mark.parametrize("dynamic", [False, True])
def test_outputs_alias_as_in_eager(target, reports, dynamic):
    device = device_of(target)
    fast, w = compiled(views, dynamic=dynamic), torch.randint(-3, 4, (5, 6), device=device).float()
    for rows in [4, 7] if dynamic else [4]:
        x = torch.randint(-3, 4, (rows + 1, 5), device=device).float()
        ours, theirs = x.clone()[1:], x.clone()[1:]
        assert_alike([ours, *fast(ours, w)], [theirs, *views(theirs, w)])
    assert_offloaded(reports()[-1], 2)


def writes(x, cache):
    y = x @ x.T
    row = y[0]
    row.add_(1)
    cache[1] = (y @ x)[0]
    return y, row, cache[1:], cache.T[2]


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_of_what_was_written_to(target, reports, dynamic):
    device = device_of(target)
    fast = compiled(writes, dynamic=dynamic)
    for rows in [3, 6] if dynamic else [3]:
        x = torch.randint(-3, 4, (rows, 4), device=device).float()
        ours, theirs = (torch.zeros(rows + 2, 9, device=device) for _ in range(2))
        results = fast(x, ours[2:, 1::2]), writes(x, theirs[2:, 1::2])
        assert_alike([ours, *results[0]], [theirs, *results[1]])
    assert_offloaded(*reports(), 2)


def test_a_graph_of_views_alone(target):
    def function(x):
        return x.T, x[1]

    ours, theirs = (torch.eye(3, device=device_of(target)) for _ in range(2))
    assert_alike([ours, *compiled(function)(ours)], [theirs, *function(theirs)])


def test_gpu_kernels_take_their_workspaces_from_torch():
    x = relax.Var("x", relax.TensorType([tvm.tirx.Var("n", "int64"), 5000], "float32"))
    blocks = relax.BlockBuilder()
    with blocks.function("main", [x]):
        blocks.emit_func_output(relax.op.cumsum(relax.op.cumsum(x, 1), 0))
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_90"})
    executable = compile_with_external_allocator(
        blocks.get(), target, relax.get_default_pipeline(target)
    )
    host_code = executable.mod.imports[0].inspect_source("ll")
    assert "relax_blas.borrow_workspace" in host_code
    assert "TVMBackendAllocWorkspace" not in host_code


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and torch built for CUDA")
@pytest.mark.parametrize("axis", [-1, 0])
def test_a_captured_graph_owns_its_workspaces(reports, axis):
    def function(x, w):
        return (x @ w).cumsum(axis)

    def operands(rows, columns):
        return [torch.randint(-2, 3, s, device="cuda").float() for s in [(rows, 16), (16, columns)]]

    fast, (x, w) = compiled(function, dynamic=True), operands(64, 5000)
    fast(x, w)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fast(x, w)
    large = operands(4096, 50000)
    assert torch.equal(fast(*large), function(*large))
    del large
    torch.cuda.empty_cache()
    bystanders = [torch.ones(64, 5000, device="cuda") for _ in range(8)]
    x.neg_()
    graph.replay()
    assert torch.equal(result, function(x, w))
    assert all(each.eq(1).all() for each in bystanders)
    assert_offloaded(*reports(), 1)
