"""Attention, softmax, norms and pooling from torch: ordinary Relax, right with or without us."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tvm
from torch.export import Dim
from torch.nn.attention.bias import causal_lower_right

import relax_blas
from relax_blas.frontends.torch.aten import to_numpy
from relax_blas.ir.composites import Composite
from relax_blas.transform.canonical import canonicalize
from support.functions import assert_near, candidates, offloaded, operators, run, without_libs
from support.models import Function, device_of
from support.platforms import skip_on_a_gpu_without_fp8

aten = torch.ops.aten
attend = F.scaled_dot_product_attention
NAN, INF = float("nan"), float("inf")
CPU = tvm.target.Target("llvm")


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def check(targets, mod, function, args, roundings=4):
    exact = function(*(x.double() if x.is_floating_point() else x for x in args))
    expected = {f"result {i}": x.numpy() for i, x in enumerate(exact)}
    for target in targets:
        actual = run(mod, target, dict(enumerate(map(to_numpy, args))))
        assert_near(actual, expected, roundings)


def attentions(q, k, v, allowed, low):
    return [
        attend(q, k, v, enable_gqa=True),
        attend(q, k, v, allowed, scale=0.25, enable_gqa=True),
        # Every score is near -200.
        attend(low, -low[:, :, :3], q[:, :, :3], is_causal=True),
        attend(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), is_causal=True),
    ]


def attention_inputs(dtype, batch, queries, keys):
    shapes = [(batch, 4, queries, 8), (batch, 2, keys, 8), (batch, 2, keys, 16)]
    allowed = torch.rand(batch, 1, queries, keys) < 0.7
    allowed[0, 0, 1] = False
    low = torch.full((batch, 4, queries, 8), 8.5, dtype=dtype)
    return (*(torch.randn(shape).to(dtype) for shape in shapes), allowed, low)


@pytest.mark.parametrize(
    ("dtype", "dynamic"),
    [exhaustive(torch.float32, False), (torch.float16, True), exhaustive(torch.bfloat16, False)],
)
def test_attention(target, dtype, dynamic):
    args = attention_inputs(dtype, 3, 5, 7)
    batch, queries, keys = Dim("batch"), Dim("queries", min=4), Dim("keys")
    own, other = {0: batch, 2: queries}, {0: batch, 2: keys}
    axes = ((own, other, other, {**own, 3: keys}, own),) if dynamic else None
    mod = relax_blas.from_torch(Function(attentions), args, axes)
    assert operators(canonicalize(mod, CPU)).count("attention") == 4
    assert len(offloaded(mod, target)) == 8
    args = attention_inputs(dtype, 2, 9, 6) if dynamic else args
    check([target, without_libs(target)], mod, attentions, args)


def test_repeated_kv_heads_are_passed_once():
    def function(q, k):
        repeated = k[:, :, None].expand(2, 2, 2, 7, 8).flatten(1, 2)
        return attend(q, repeated, repeated, is_causal=True)

    args = torch.randn(2, 4, 5, 8).half(), torch.randn(2, 2, 7, 8).half()
    mod = canonicalize(relax_blas.from_torch(Function(function), args), CPU)
    assert operators(mod) == ["attention"]
    assert Composite.of(mod["main"].body.blocks[0].bindings[0].value).causal == "TopLeft"


def test_attention_of_any_rank_and_mask(target):
    def function(x, mask):
        return [
            attend(x, x[:1], x[:, :1], mask[:, None, None, None]),
            attend(x[0, 0], x[0, 1], x[1, 0], mask[:1]),
            attend(x[0, 0, 0], x[0, 1], x[1, 0], mask[0, :, None] > 0),
            attend(x[0], x[0, :, :, :0], x[0, :, :, :0]),
        ]

    args = torch.randn(2, 3, 2, 5, 8), torch.randn(2, 5)
    mod = relax_blas.from_torch(Function(function), args)
    assert len(offloaded(mod, target)) == 6
    check([target, without_libs(target)], mod, function, args)


def kernels(q, k):
    """The operators that torch runs on CUDA alone."""
    a, b = q.transpose(1, 2), k.transpose(1, 2)

    def efficient(mask_type, **options):
        arguments = a, b, b, *[None] * 5, 0.0, mask_type
        return aten._efficient_attention_forward(*arguments, **options)[0].transpose(1, 2)

    def flash(causal, **options):
        arguments = a, b, b, None, None, a.shape[1], b.shape[1], 0.0, causal, False
        return aten._flash_attention_forward(*arguments, **options)[0].transpose(1, 2)

    return [
        aten._scaled_dot_product_flash_attention(q, k, k, is_causal=True)[0],
        aten._scaled_dot_product_efficient_attention(q, k, k, None, False, is_causal=True)[0],
        aten._scaled_dot_product_cudnn_attention(q, k, k, None, False, is_causal=True)[0],
        efficient(1),
        efficient(2),
        efficient(2, window_size=5),
        flash(False, window_size_left=4, window_size_right=2),
    ]


def kernels_by_mask(q, k):
    seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool)
    end = k.shape[2] - q.shape[2]
    top, bottom = seen.tril(), seen.tril(end)
    masks = [bottom, top, top, top, bottom, bottom.triu(end - 4), seen.tril(end + 2).triu(end - 4)]
    return [attend(q, k, k, mask) for mask in masks]


@pytest.mark.parametrize("lengths", [exhaustive((8, 24)), (24, 8)])
def test_each_kernels_causal_corner(target, lengths):
    args = tuple(torch.randn(1, 2, length, 64).half() for length in lengths)
    mod = relax_blas.from_torch(Function(kernels), tuple(x.to("meta") for x in args))
    assert len(offloaded(mod, target)) == 14
    check([target, without_libs(target)], mod, kernels_by_mask, args)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [(64, 192), (192, 64)])
def test_the_corners_are_those_of_torchs_kernels(lengths):
    q, k = (torch.randn(1, 2, length, 64).half() for length in lengths)
    pairs = zip(kernels(q.cuda(), k.cuda()), kernels_by_mask(q.double(), k.double()), strict=True)
    for index, (actual, exact) in enumerate(pairs):
        torch.testing.assert_close(actual.cpu().double(), exact, rtol=0, atol=4e-3, msg=str(index))


@pytest.mark.filterwarnings("error:relax_blas leaves")
@pytest.mark.parametrize("dtype", [exhaustive(torch.float32), torch.float16])
def test_compiled_attention_at_a_second_length(target, dtype, caplog):
    def function(q, k, bias):
        return attend(q, q, q, is_causal=True), attend(q[0], q[0], q[0]), attend(q, k, k, bias)

    torch._dynamo.reset()
    compiled = torch.compile(function, backend="relax_blas", fullgraph=True)
    k = torch.randn(2, 4, 24, 16).to(device_of(target), dtype)
    for length in 8, 12:
        q, bias = torch.randn(2, 4, length, 16).to(k), causal_lower_right(length, 24)
        caplog.clear()
        with caplog.at_level("INFO", "relax_blas"):
            actual = [to_numpy(x) for x in compiled(q, k, bias)]
        assert "6 of 6 matmuls offloaded" in caplog.text
        exact = function(
            q.cpu().double(), k.cpu().double(), torch.ones(length, 24).tril(24 - length) > 0
        )
        assert_near(actual, {i: x.numpy() for i, x in enumerate(exact)})


def norms(x, weight, special):
    return [
        F.layer_norm(x, x.shape[-1:], weight, weight),
        F.layer_norm(x, x.shape[-2:]),
        F.rms_norm(x, x.shape[-1:], weight, 1e-6),
        F.group_norm(x, 2, weight[:4], weight[4:8]),
        x.softmax(1),
        special.softmax(-1),
        special.log_softmax(-1),
        aten._safe_softmax(special, -1),
        weight[0].softmax(0),
    ]


@pytest.mark.parametrize(
    "dtype", [exhaustive(torch.float64), torch.float32, exhaustive(torch.float16), torch.bfloat16]
)
def test_softmax_and_norms(target, dtype):
    special = torch.tensor(
        [[NAN, 1, 2], [1, INF, 2], [-INF] * 3, [-INF, 1, 2], [-3e4] * 3, [0, -INF, -INF]]
    )
    # A mean of 1000, in steps that keep float32's sums and means exact.
    x = 1000 + 4 * torch.randint(-3, 4, (2, 4, 64))
    args = x.to(dtype), torch.randn(64).to(dtype), special.to(dtype)
    mod = relax_blas.from_torch(Function(norms), args)
    names = operators(canonicalize(mod, CPU) if dtype == torch.float64 else mod)
    counts = [names.count(f"nn.{name}") for name in ("layer_norm", "rms_norm", "softmax")]
    assert counts == [3, 1, 4]
    # Long sums round more often than their results do.
    check([target, without_libs(target)], mod, norms, args, 4 if dtype.itemsize == 2 else 16)


def test_pooling_keeps_nan_and_infinity(target):
    def function(x):
        return [
            F.max_pool2d(x, 2),
            F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
            F.max_pool2d(x, (2, 3), 1, dilation=2),
            F.avg_pool2d(x, 2, 3, ceil_mode=True, divisor_override=3),
            F.avg_pool2d(x, 3, 2, 1, divisor_override=5),
            F.max_pool1d(x[0], 3, 2, 1),
            F.max_pool3d(x, (2, 3, 3), padding=1),
            F.avg_pool3d(x, 2, padding=1, ceil_mode=True, count_include_pad=False),
        ]

    x = torch.randn(2, 4, 5, 7).half()
    x[0, 0, 0, 0], x[0, 1, 3, 3], x[1, :2] = NAN, NAN, -INF
    check([target], relax_blas.from_torch(Function(function), (x,)), function, (x,))


def test_wide_windows_on_the_cpu_over_images_of_any_size():
    def function(x):
        return [F.max_pool2d(x, 13, 1, 6), F.max_pool2d(x, (5, 33), (3, 2), (2, 16), (2, 1))]

    mod = relax_blas.from_torch(
        Function(function), (torch.randn(2, 3, 20, 21),), (({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},),)
    )
    x = torch.randn(2, 3, 31, 18)
    x[0, 0, 9, 9], x[1, 1] = NAN, -INF
    check([tvm.target.Target({"kind": "llvm", "libs": ["cblas"]})], mod, function, (x,))


def test_a_window_far_larger_than_its_image(target):
    def function(x):
        wide = {"kernel_size": 1280, "ceil_mode": True}
        tall = {"kernel_size": (900, 2), "stride": (900, 2), "ceil_mode": True}
        return [
            F.avg_pool2d(x, **wide),
            F.avg_pool2d(x, **wide, padding=(1, 2)),
            F.avg_pool2d(x, **wide, padding=(1, 0), count_include_pad=False),
            F.avg_pool2d(x, **tall),
            F.max_pool2d(x, **wide, padding=3),
            F.max_pool2d(x, **tall),
        ]

    x = torch.randn(2, 8, 5, 7)
    mod = relax_blas.from_torch(Function(function), (x,))
    check([target], mod, function, (x,))
    script = canonicalize(mod, target).script()
    assert "1280" in mod.script() and "1280" not in script and "900" not in script


def test_a_term_whose_factor_is_zero_is_not_read(target):
    def function(nan, x):
        return [
            torch.addmm(x[0], nan, x, alpha=0, beta=2),
            torch.addmm(nan, nan, x, alpha=0, beta=0),
            torch.baddbmm(x, nan[None], x[None], alpha=0),
            torch.addmv(x[0], nan, x[1], alpha=0),
            torch.addmv(nan[0], x, x[1], beta=0),
            torch.addbmm(nan, x.view(2, 8, 4), x.view(2, 4, 8), beta=0),
        ]

    def plainly(_, x):
        products = x @ x[1], (x.view(2, 8, 4) @ x.view(2, 4, 8)).sum(0)
        return [2 * x[0].expand(8, 8), 0 * x, x[None], x[0], *products]

    args = torch.full((8, 8), NAN), torch.randn(8, 8)
    mod = relax_blas.from_torch(Function(function), args)
    assert len(offloaded(mod, target)) == 2
    check([target], mod, plainly, args)


def test_a_clamp_is_fused_and_keeps_nan(target):
    skip_on_a_gpu_without_fp8(target)

    def function(x, w):
        normed = (F.rms_norm(x, [64]) * 300).clamp(-448, 448)
        return F.relu6(F.linear(x, w)), F.linear(w, x).clamp(2, 1), normed.to(torch.float8_e4m3fn)

    x, w = (torch.randint(-2, 3, (rows, 64)).bfloat16() for rows in (8, 16))
    x[1, 1] = NAN
    mod = relax_blas.from_torch(Function(function), (x, w))
    assert all("clip" in each.fused for each in candidates(relax_blas.explain(mod, target)))
    assert set(operators(relax_blas.Offload(target)(mod))) == {"call_dps_packed"}
    *products, codes = run(mod, target, {"x": to_numpy(x), "w": to_numpy(w)})
    for actual, exact in zip(products, function(x.double(), w.double()), strict=False):
        np.testing.assert_array_equal(actual.astype("float64"), exact.numpy())
    exact = (F.rms_norm(x.double(), [64]) * 300).clamp(-448, 448).numpy()
    np.testing.assert_allclose(codes.astype("float64"), exact, rtol=2**-4 + 2**-7)


def test_a_clamp_keeps_a_float64_bound(target):
    x = torch.tensor([-1, 0.2, 1e300, NAN], dtype=torch.float64)
    mod = relax_blas.from_torch(Function(lambda x: (x.clamp(0.1, 1e200), -x)), (x,))
    np.testing.assert_array_equal(run(mod, target, {"x": x.numpy()})[0], [0.1, 0.2, 1e200, NAN])
