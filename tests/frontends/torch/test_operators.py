"""Operators on awkward values, sizes and layouts, through `from_torch` and `torch.compile`."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
import tvm
from torch.export import Dim

import relax_blas
from relax_blas.frontends.errors import ModelError
from support.index_errors import raises_index_error
from support.models import Function, compile_module, device_of

NAN, INF = math.nan, math.inf


def imported(function, *args, dynamic_shapes=None):
    return relax_blas.from_torch(Function(function), args, dynamic_shapes and (dynamic_shapes,))


def assert_same(actual, expected, **tolerances):
    assert len(actual) == len(expected)
    for i, (ours, torchs) in enumerate(zip(actual, expected, strict=True)):
        torch.testing.assert_close(
            ours.cpu(), torchs, equal_nan=True, msg=lambda text, i=i: f"{i}: {text}", **tolerances
        )


def exact(x, i, u):
    rows = x.reshape(2, -1)
    floats = [x.isfinite(), x != x, x == x, ~(x < 1), x * 0, x - x, x / x, x.relu(), x.clamp(0, 1)]
    casts = [x.bfloat16().float(), x.half().double(), (x.bfloat16() * 3).float(), x.bool()]
    positions = [rows.argmax(1), rows.argmin(1), *rows.max(1), x[1:2].argmax(), x[0].argmax(0)]
    wrapped = [(i + i).long(), (i * i).long(), (-i).long(), (u + u).long(), (u - 7) > 3, i + 1 > i]
    shifts = [i >> 1, i << 2, i >> u.int(), i << u.int(), u >> 9, u << u, i >> -1]
    scalars = [u < 256, u == 257, u > -1, u + 300, u * -1]
    nothing = [
        x[:0].sum(),
        x[:0].mean(),
        x[:0].any(),
        x[:0].prod(),
        rows[:, :0].sum(1),
        x[3].sum(0),
    ]
    return [*floats, *casts, *positions, *wrapped, *shifts, *scalars, *nothing]


def test_exact_results(target):
    x = torch.tensor([-INF, -INF, -INF, -INF, 257, NAN, INF, 2049])
    i = torch.tensor([2**30, -(2**31), 2**31 - 1, -5], dtype=torch.int32)
    u = torch.tensor([1, 200, 32, 7], dtype=torch.uint8)
    expected, device = exact(x, i, u), device_of(target)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "relax_blas leaves")
        compiled = torch.compile(exact, backend="relax_blas", fullgraph=True)
        actual = compiled(x.to(device), i.to(device), u.to(device))
    assert_same(actual, expected, rtol=0, atol=0)


def test_long_reductions(target):
    def function(x):
        return [x.mean(), x.sum(), x.var(), x.norm(), x.cumsum(0)[-1], x.view(-1, 2).sum(0)]

    x = torch.rand(20_000_000, generator=torch.Generator().manual_seed(0)) + 1
    actual = compile_module(imported(function, x), target)(x)
    assert_same(actual, [each.float() for each in function(x.double())])


def test_a_cast_after_a_matmul_rounds(target):
    def function(x, w):
        return [(x @ w).to(dtype).float() + 1 for dtype in (torch.bfloat16, torch.float8_e5m2)]

    x, w = torch.full((16, 16), 257.0), torch.eye(16)
    mod = imported(function, x, w)
    assert all(entry.backend for entry in relax_blas.explain(mod, target).entries)
    assert_same(compile_module(mod, target)(x, w), function(x, w), rtol=0, atol=0)


def test_fold(target):
    def function(x):
        height, width = x.shape[2:]
        windows = [(3, 1, 1, 2), ((2, 3), (2, 1), (0, 2), (1, 3)), (2, 1, 0, 3), (3, 2, 2, 2)]
        folded = [
            F.fold(F.unfold(x, *window).cumsum(-1), (height, width), *window) for window in windows
        ]
        return [*folded, F.fold(x[0, 0, :4, :4].bfloat16(), (3, 3), 2)]

    x = torch.randint(-9, 9, (2, 3, 9, 11), generator=torch.Generator().manual_seed(0)).float()
    x[1, 0, 4, 4] = NAN
    assert_same(compile_module(imported(function, x), target)(x), function(x), rtol=0, atol=0)


def test_fold_of_changing_sizes(target):
    def function(x):
        return [F.fold(x.flatten(2), (2 * x.shape[2], 2 * x.shape[3]), 3, padding=1, stride=2)]

    compiled = torch.compile(function, backend="relax_blas", fullgraph=True, dynamic=True)
    for shape in (2, 18, 5, 4), (3, 18, 2, 7):
        x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "relax_blas leaves")
            assert_same(compiled(x.to(device_of(target))), function(x))


def test_sizes_as_numbers(target):
    def function(a, b):
        n, m = a.shape[0], b.shape[0]
        ranges = [torch.arange(n) + m, torch.arange(m, m + n) * 2, (torch.arange(n) * m).sum()]
        scaled = [
            a / torch.sym_sqrt(m),
            a * m**-0.5,
            a * (n / m + 0.1),
            a[: torch.sym_int(n * 0.5)],
        ]
        return [
            *ranges,
            *scaled,
            torch.full([n], m),
            torch.arange(n)[:, None] < m,
            a.mean() * m,
            a.var(),
        ]

    axes = ({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC})
    mod = imported(function, torch.ones(6), torch.ones(5), dynamic_shapes=axes)
    a, b = torch.arange(7.0), torch.ones(3)
    assert_same(compile_module(mod, target)(a, b), function(a, b))


def strided(x):
    last = x.permute(0, 3, 1, 2)
    return [
        F.adaptive_avg_pool2d(last, 1),
        F.adaptive_avg_pool2d(last * 2, 1).flatten(1),
        last.as_strided((3, 4), (5, 2), 7),
        x.diagonal(1, 1, 2),
        x.diagonal(-2, -1, 0),
    ]


@pytest.mark.parametrize("axes", [None, ({0: Dim.DYNAMIC},)], ids=["static", "dynamic"])
def test_strided_views(target, axes):
    mod = imported(strided, torch.ones(3, 4, 4, 6), dynamic_shapes=axes)
    x = torch.arange(3 * 96.0).reshape(3, 4, 4, 6)
    assert_same(compile_module(mod, target)(x), strided(x))


def test_a_strided_view_of_gaps_is_refused():
    with pytest.raises(ModelError, match="has gaps"):
        imported(lambda x: x[:, :2].as_strided((4,), (1,)) + 1, torch.ones(4, 4))


@pytest.mark.index_error
@pytest.mark.parametrize(
    ("position", "index"), [(0, 4), (0, -1), (1, -5), (1, 2**40), (2, 4), (3, -1), (4, 4), (5, -1)]
)
def test_an_index_out_of_range(target, position, index):
    def function(x, a, b, c, d, e, f):
        reads = F.embedding(a, x), x[b], x.index_select(0, c), x.gather(0, d[:, None])
        return [*reads, x.index_add(0, e, x[:2]), x.scatter(0, f[:, None], 5.0)]

    x, valid = torch.ones(4, 2), torch.tensor([3, 0])
    main = compile_module(imported(function, x, *(valid.clone() for _ in range(6))), target)
    with raises_index_error(target):
        main(x, *(torch.tensor([3, index]) if k == position else valid for k in range(6)))


def test_an_index_out_of_range_is_an_error_through_torch_compile():
    compiled = torch.compile(lambda x, ids: x[ids] * 2, backend="relax_blas")
    assert compiled(torch.ones(3), torch.tensor([-3])).tolist() == [2]
    with pytest.raises(IndexError, match="out of"):
        compiled(torch.ones(3), torch.tensor([3]))


def test_static_rearrangements_are_ordinary_operators():
    def function(x):
        return torch.cat([x[:, -2:], x[:, 1::3]], 1) + torch.arange(4).sum() + x[-1, 0]

    assert "call_tir" not in imported(function, torch.ones(2, 6)).script()


def test_the_import_is_right_without_our_passes(target):
    def function(x, ids):
        centred = (x - x[:, :1]).square().sum(1)
        return [x.tanh(), (x * 1e3).sin(), (-x) ** 9, x.amax(1), x.clamp(0, 1), x[ids], centred]

    x, ids = torch.tensor([[0.1, NAN, 2], [-INF] * 3, [1e-3, 1, 3]]), torch.tensor([2, -3])
    plain, device = (
        tvm.target.Target({**target.export(), "libs": []}),
        tvm.device_from_target(target),
    )
    main = tvm.relax.VirtualMachine(tvm.compile(imported(function, x, ids), plain), device)["main"]
    results = main(*(tvm.runtime.tensor(each.numpy(), device) for each in (x, ids)))
    assert_same([torch.from_numpy(each.numpy()) for each in results], function(x, ids))


def test_split_in_a_program_from_a_file(tmp_path, cpu):
    def function(x):
        return [part * 2 for part in (*x.split(4, 1), *x.split([1, 2]), *x.max(0))]

    x = torch.randn(3, 10)
    torch.export.save(torch.export.export(Function(function), (x,)), tmp_path / "model.pt2")
    mod = relax_blas.from_torch(torch.export.load(tmp_path / "model.pt2"))
    assert_same(compile_module(mod, cpu.target)(x), function(x))


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.filterwarnings("error:relax_blas leaves")
def test_layers_of_vision_and_multimodal_models_stay_in_the_graph(target):
    def function(x, vector, rows):
        return [
            F.instance_norm(x, weight=vector, bias=vector + 1),
            F.batch_norm(x, None, None, vector, training=True),
            F.adaptive_max_pool2d(x, 1),
            F.adaptive_max_pool2d(x, (2, 3)),
            F.adaptive_avg_pool3d(x, (2, 1, 3)),
            F.adaptive_max_pool2d(x, (3, 4)),
            F.adaptive_avg_pool2d(x, (3, 4)),
            F.adaptive_avg_pool3d(x, (3, 3, 7)),
            x.masked_scatter(rows.expand_as(x), x.flip(0)),
            x.unfold(-2, 3, 2) + 1,
        ]

    args = torch.randn(2, 4, 8, 6), torch.randn(4), torch.rand(2, 4, 8, 1) > 0.5
    fast = torch.compile(function, backend="relax_blas", fullgraph=True)
    assert_same(fast(*(x.to(device_of(target)) for x in args)), function(*args))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
@pytest.mark.parametrize("axis", [0, -1])
def test_few_sums_into_a_large_tensor(target, axis, dtype):
    """Places collide, and an infinite update stays in its own."""
    draw = torch.Generator().manual_seed(0)
    x = torch.randint(9, (300, 300), generator=draw).to(dtype)
    ids = torch.randint(5, (7, 290), generator=draw).movedim(0, axis) * 70
    values = torch.randint(4, (7, 300), generator=draw).movedim(0, axis).to(dtype)
    if dtype == torch.float32:
        values[0, 0] = INF

    def added(x, ids, values):
        return [x.scatter_add(axis, ids, values), x.index_add(axis, ids.diagonal(), values), x]

    given = [each.contiguous().to(device_of(target)) for each in (x, ids, values)]
    mod = imported(added, *given)
    assert "scatter_elements" not in mod.script()
    assert_same(compile_module(mod, target)(*given), added(x, ids, values), rtol=0, atol=0)


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.filterwarnings("error:relax_blas leaves")
def test_searches_sums_and_writes_of_mixed_dtypes_and_layouts(target):
    def function(x, edges, images, ids, a):
        written = images.clone()
        written[:, ids[:2]] = 3
        written[..., ids[:2]] = images[..., 7:9] + 10
        return [
            *(torch.bucketize(x, edges[:n], right=n % 2 == 1) for n in (0, 1, 4, 5, 7)),
            torch.bucketize(ids, edges.bfloat16(), out_int32=True),
            torch.bucketize(0.1, edges.half()),
            written,
            images.index_add(1, ids, images[:, :3], alpha=2),
            images.bfloat16().index_add_(1, ids, images[:, :3].bfloat16()),
            torch.addbmm(a[0, :, 0], a, a.mT, beta=3, alpha=2),
        ]

    x, edges = (
        torch.tensor([NAN, -INF, INF, 0, 0.1, 1, 2.5]),
        torch.tensor([-1, 0, 0.1, 1, 1, 2, 9]),
    )
    images = torch.randint(9, (2, 40, 30, 30)).float().to(memory_format=torch.channels_last)
    args = x, edges, images, torch.tensor([5, 1, 5]), torch.randint(3, (3, 4, 40)).float()
    fast = torch.compile(function, backend="relax_blas", fullgraph=True)
    assert_same(fast(*(x.to(device_of(target)) for x in args)), function(*args), rtol=0, atol=0)
