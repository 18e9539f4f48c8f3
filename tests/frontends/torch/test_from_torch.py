"""`from_torch`, operator by operator, against torch."""

import pytest
import torch
import torch.nn.functional as F
import tvm
from torch import nn
from torch.export import Dim
from tvm import relax

import relax_blas
from relax_blas.frontends.errors import ModelError
from support.index_errors import raises_index_error
from support.models import (
    Function,
    assert_as_accurate_as_torch,
    assert_offloaded,
    compile_module,
    device_of,
)
from support.platforms import skip_on_a_gpu_without_fp8

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
E4M3 = torch.float8_e4m3fn
NAN, INF = float("nan"), float("inf")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def check(target, function, *args, dynamic_shapes=None, run_on=None):
    """Compare each result, at torch's default tolerances, with float64 rounded to its dtype."""
    mod = relax_blas.from_torch(Function(function), args, dynamic_shapes and (dynamic_shapes,))
    args = run_on or args
    dtypes = [result.dtype for result in function(*args)]
    exact = function(*(x.double() if x.is_floating_point() else x for x in args))
    actual = compile_module(mod, target)(*args)
    for i, (ours, value, dtype) in enumerate(zip(actual, exact, dtypes, strict=True)):
        torch.testing.assert_close(
            ours, value.to(dtype), equal_nan=True, msg=lambda text, i=i: f"result {i}: {text}"
        )
    return mod


def elementwise(x, y):
    return [
        *(f(x) for f in (torch.erf, torch.exp, torch.sigmoid, torch.sin, torch.cos, torch.atan)),
        *(f(x) for f in (F.gelu, F.silu, F.relu, F.elu, F.leaky_relu, F.hardtanh, F.softplus)),
        *(f(x) for f in (torch.floor, torch.ceil, torch.round, torch.trunc, torch.sign, torch.neg)),
        *(f(x.abs()) for f in (torch.log, torch.log2, torch.log10, torch.sqrt, torch.rsqrt)),
        torch.tanh(x),
        F.gelu(x, approximate="tanh"),
        torch.expm1(x * 2**-10) * 2**10,
        torch.log1p(x.abs() * 2**-10) * 2**10,
        torch.add(x, y, alpha=3),
        torch.sub(x, y, alpha=0.5),
        1 - x,
        x / y,
        x**3,
        x**-2,
        2**x,
        x.clamp(-0.5, 0.25),
        torch.where(x > y, x, 0.5),
        x.masked_fill(y < 0, -INF),
    ]


@pytest.mark.parametrize("dtype", FLOATS)
def test_elementwise(target, dtype):
    check(target, elementwise, torch.randn(5, 8).to(dtype), torch.randn(8).to(dtype))


def test_nan_and_infinity(target):
    def function(x, y):
        comparisons = [x != y, x == y, x < y, x >= y, x.isnan(), x.isinf(), x.bool()]
        return [*comparisons, x.maximum(y), x.minimum(y), x.clamp(-1, 1), x.amax(1), x.amin(1)]

    x = torch.tensor([[NAN, 1, 0], [-INF, -INF, -INF], [INF, -2, 3]])
    check(target, function, x, x.T.contiguous())


def test_integers_and_promotion(target):
    def function(i, x):
        divisions = [i // 3, torch.div(i, 3, rounding_mode="trunc"), i % 3, i.fmod(3), i / 2]
        logic = [i & 5, ~i, (i > 0) | (x > 0), ~(i > 2.5), (i > 0) ^ (i > 3), (i > 0).any(0)]
        return [*divisions, *logic, i * 0.5, i + x, i**2, (i > 0).cumsum(-1), i.int().sum(1)]

    check(target, function, torch.arange(-6, 6).reshape(3, 4), torch.randn(3, 4))


def rearrangements(x):
    written = x.clone()
    written[:, 1::2] = x[:, :1]
    written[-1] = 7
    return [
        x[:, -1],
        x[1:, -3:, ::2],
        x[:, 1:100],
        *x.split([1, x.shape[1] - 1], 1),
        torch.cat([x, x[:, :2], x.new_zeros(0)], 1),
        torch.stack([x, -x], 1),
        x.flip(0, 2),
        x.repeat(2, 1, 2, 1),
        x.transpose(0, 1).flatten(1),
        F.pad(x, (1, -1, 0, 2), value=3),
        torch.arange(2, 3 * x.shape[1], 2),
        torch.ones(x.shape[1], x.shape[1]).tril(),
        x * x.shape[1],
        written,
    ]


def test_rearrangements(target):
    check(target, rearrangements, torch.randn(3, 6, 4))


def test_rearrangements_of_dynamic_shapes(target):
    axes = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    x, other = torch.randn(3, 6, 4), torch.randn(5, 9, 4)
    check(target, rearrangements, x, dynamic_shapes=(axes,), run_on=(other,))


def test_attention_over_a_growing_cache(target):
    def function(x, cache):
        keys = torch.cat([cache, x], 2)
        return [F.scaled_dot_product_attention(x, keys, keys), keys]

    axes = ({0: Dim("batch")}, {0: Dim("batch"), 2: Dim("past")})
    example, other = (
        (torch.randn(b, 2, 1, 8), torch.randn(b, 2, n, 8)) for b, n in [(3, 5), (2, 9)]
    )
    mod = check(target, function, *example, dynamic_shapes=axes, run_on=other)
    assert_offloaded(relax_blas.explain(mod, target), 2)


def test_indexing(target):
    def function(x, i):
        indexed = [x[i], x[:, i - 3], x[i, :, i[0]], x[:, i, i[:, :1]], x.index_select(2, i[0])]
        return [*indexed, x[0].gather(1, i), F.embedding(i, x[1])]

    check(target, function, torch.randn(3, 4, 5), torch.tensor([[2, 0, 1], [1, 1, 0]]))


@pytest.mark.index_error
@pytest.mark.parametrize("token", [4, -1, 2**40])
def test_a_token_out_of_range(target, token):
    model, ids = nn.Embedding(4, 8), torch.tensor([3, 0, 1, 2])
    main = compile_module(relax_blas.from_torch(model, (ids,)), target)
    assert torch.equal(*main(ids), model.weight[ids])
    with raises_index_error(target):
        main(torch.tensor([0, 1, token, 2]))


@pytest.mark.parametrize("dtype", FLOATS)
def test_reductions_accumulate_in_float32(target, dtype):
    def function(x, weight):
        return [
            *(x.sum(-1), x.mean((0, 2), keepdim=True), x.mean(), x.var(-1), x.cumsum(-1)),
            *(*x.max(1), x.argmin(-1), x.softmax(-1), x.softmax(0), x.log_softmax(-1)),
            F.layer_norm(x, x.shape[-1:], weight, weight),
            F.layer_norm(x, x.shape[-2:]),
            x.norm(dim=-1),
            (x - x[..., :1]).pow(2).mean(-1),
            F.rms_norm(x, x.shape[-1:], weight, 1e-6),
        ]

    # Sums that stall in half precision, of numbers whose sums float32 holds exactly.
    x = torch.randint(32, 96, (2, 2, 1024)) / 16
    check(target, function, x.to(dtype), torch.randn(1024).to(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_matmuls(target, dtype):
    def function(a, b, c):
        return [
            F.linear(a, b[0].T, c[0]),
            a @ b,
            torch.addmm(c, a[0], b[0], alpha=0.5, beta=2),
            torch.addmm(c * NAN, a[1], b[1], beta=0),
            torch.baddbmm(c, a, b, alpha=-1),
            torch.einsum("bmk,kn->bmn", a, b[1]),
            torch.einsum("bii,in->bn", a[..., :8], c),
        ]

    a, b, c = (torch.randn(shape).to(dtype) for shape in [(2, 8, 32), (2, 32, 16), (8, 16)])
    assert_offloaded(relax_blas.explain(check(target, function, a, b, c), target), 7)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_matmul_left_to_tvm_accumulates_in_float32(dtype):
    x = torch.ones(2, 4096, dtype=dtype)
    mod = relax_blas.from_torch(Function(F.linear), (x, x))
    main = tvm.relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())["main"]
    result = main(tvm.runtime.from_dlpack(x), tvm.runtime.from_dlpack(x))
    assert torch.equal(torch.from_dlpack(result), torch.full((2, 2), 4096, dtype=dtype))


def test_attention(target):
    def function(q, k, v, allowed, bias):
        attend = F.scaled_dot_product_attention
        return [
            attend(q, k, v, scale=0.3),
            attend(q, k, v, allowed),
            attend(q, k, v, bias.masked_fill(~allowed, -INF)),
            attend(q, k, v, is_causal=True),
            attend(q, k[:, :2], v[:, :2], allowed, enable_gqa=True),
            attend(q[0, 0], k[0, 0], v[0, 0]),
        ]

    allowed = torch.rand(2, 1, 4, 6) < 0.7
    allowed[0, 0, 1] = False
    q, k, v = torch.randn(2, 4, 4, 8), torch.randn(2, 4, 6, 8), torch.randn(2, 4, 6, 16)
    mod = check(target, function, q, k, v, allowed, torch.randn(4, 6))
    assert_offloaded(relax_blas.explain(mod, target), 12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_convolution_and_pooling(target, dtype):
    def function(x, w, bias):
        return [
            F.conv2d(x, w[:, :, :2], bias, stride=(2, 3)),
            F.conv2d(x, w, bias, stride=2, padding=1),
            F.conv2d(x, w[:, :2], dilation=2, groups=2),
            F.conv1d(x[:, :, 0], w[:, :, 0], bias, padding=2),
            F.conv_transpose2d(x, w, bias, stride=2, padding=1, output_padding=1),
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1),
            F.adaptive_avg_pool2d(x, 1),
            F.batch_norm(x, bias, bias.abs(), bias, bias),
            F.group_norm(x, 2, bias, bias),
            F.interpolate(x, scale_factor=2),
        ]

    x, w, bias = (torch.randn(shape).to(dtype) for shape in [(2, 4, 6, 6), (4, 4, 3, 3), (4,)])
    report = relax_blas.explain(check(target, function, x, w, bias), target)
    # Only a GPU makes a matmul of the first.
    assert_offloaded(report, int(target.kind.name != "llvm"))
    if target.kind.name == "llvm":
        assert [each.backend for each in report.operations if each.kind == "conv"] == ["cblas"] * 5


def test_output_padding_beyond_a_stride(cpu):
    def function(x, w):
        return [F.conv_transpose2d(x, w, None, (3, 2), (1, 2), (2, 3), groups=2, dilation=4)]

    check(cpu.target, function, torch.randn(2, 2, 4, 4), torch.randn(2, 2, 4, 5))


def test_integers_are_pooled_with_a_divisor_and_counted_down(cpu):
    def function(x):
        return [
            F.avg_pool2d(x, 3, 1, 1, True, False, -2),
            torch.arange(2, -9, -3, dtype=torch.int32),
        ]

    check(cpu.target, function, torch.randint(-9, 9, (1, 3, 5, 6)))


def test_bytes_are_interpolated_with_one_rounding(cpu):
    model = Function(lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"))
    x = torch.randint(256, (2, 3, 5, 6), dtype=torch.uint8)
    (actual,) = compile_module(relax_blas.from_torch(model, (x,)), cpu.target)(x)
    assert actual.dtype == torch.uint8 and (actual - model(x.double())).abs().max() < 0.501


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)).eval()


def encoder_layer():
    return nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True).eval()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("block", "matmuls"), [(mlp, 2), (encoder_layer, 6)])
def test_dynamic_batch_and_sequence(target, block, matmuls, dtype):
    model = block().to(device_of(target), dtype)
    example = torch.randn(3, 5, 16).to(device_of(target), dtype)
    mod = relax_blas.from_torch(model, (example,), ({0: Dim("batch"), 1: Dim("length")},))
    assert_offloaded(relax_blas.explain(mod, target), matmuls)
    main = compile_module(mod, target)
    for shape in [(2, 33, 16), (1, 7, 16), (9, 1, 16)]:
        x = torch.randn(shape).to(example)
        assert_as_accurate_as_torch(*main(x), model, (x,))


def test_sizes_that_take_another_branch_are_refused(target):
    model = Function(lambda x: x + 1 if x.shape[0] % 3 == 0 else x - 1)
    mod = relax_blas.from_torch(model, (torch.ones(6),), (({0: Dim("n")},),))
    main = compile_module(mod, target)
    assert torch.equal(*main(torch.ones(9)), torch.full([9], 2.0))
    with pytest.raises(ValueError, match="requires"):
        main(torch.ones(7))


def test_an_empty_tensor_needs_no_kernel(target):
    model = Function(lambda x: torch.cat([x[:, :0] * 2, x], 1))
    mod = relax_blas.from_torch(model, (torch.ones(3, 4),), (({0: Dim("n")},),))
    assert "multiply" not in relax.transform.DeadCodeElimination()(mod).script()
    x = torch.randn(5, 4)
    assert torch.equal(*compile_module(mod, target)(x), x)


def test_sizes_outside_the_exported_range_are_refused(target):
    table = torch.randn(8, 4)
    model = Function(lambda x: x + table[: x.shape[0]])
    axes = {0: 2 * Dim("pairs", max=4)}
    main = compile_module(relax_blas.from_torch(model, (torch.ones(4, 4),), ((axes,),)), target)
    assert torch.equal(*main(torch.ones(6, 4)), 1 + table[:6])
    with pytest.raises(ValueError, match=r"requires .*shape\[0\](/2 <= 4| <= 8)"):
        main(torch.ones(10, 4))
    with pytest.raises(ValueError, match=r"requires .*shape\[0\], 2"):
        main(torch.ones(5, 4))


def test_an_exported_program_with_a_single_output_and_copied_weights():
    model, x = mlp(), torch.randn(3, 16)
    expected = model(x).detach()
    mod = relax_blas.from_torch(torch.export.export(model, (x,)))
    model[0].weight.data.zero_()
    main = tvm.relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())["main"]
    torch.testing.assert_close(torch.from_dlpack(main(tvm.runtime.from_dlpack(x))), expected)


class ScaledLinear(nn.Module):
    def __init__(self, weight, weight_scale, bias, dtype):
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("weight_scale", weight_scale)
        self.register_buffer("bias", bias)
        self.dtype = dtype

    def forward(self, x, scale):
        return torch._scaled_mm(
            x, self.weight.T, scale, self.weight_scale, self.bias, out_dtype=self.dtype
        )


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("scales", [((), ()), ((16, 1), (1, 32))], ids=["tensor", "row"])
def test_scaled_mm(target, scales, has_bias):
    skip_on_a_gpu_without_fp8(target)
    # Small integers, so that the sums are exact even in a tensor core's short accumulator.
    x, weight = (torch.randint(-4, 5, (rows, 64)).to(E4M3) for rows in (16, 32))
    x_scale, weight_scale = (torch.rand(shape) + 0.5 for shape in scales)
    bias = torch.randn(32).bfloat16() if has_bias else None
    model = ScaledLinear(weight, weight_scale, bias, torch.bfloat16)
    mod = relax_blas.from_torch(model, (x, x_scale))
    assert_offloaded(relax_blas.explain(mod, target), 1)
    exact = x.double() @ weight.double().T * x_scale * weight_scale + (bias if has_bias else 0)
    torch.testing.assert_close(*compile_module(mod, target)(x, x_scale), exact.bfloat16())


def scaled_mm_on_meta(*args):
    """Imports `_scaled_mm` with scales that only some GPUs' torch would run."""
    model = Function(
        lambda x, w, *scales: torch._scaled_mm(x, w.T, *scales, out_dtype=torch.bfloat16)
    )
    return relax_blas.from_torch(model, tuple(x.to("meta") for x in args))


def test_scaled_mm_with_block_scales(target):
    x, weight = (torch.randint(-4, 5, (rows, 512)).to(E4M3) for rows in (16, 256))
    # torch wants both with the axis of K outermost.
    x_scale, weight_scale = torch.rand(4, 16).T + 0.5, torch.rand(2, 4).T + 0.5
    mod = scaled_mm_on_meta(x, weight, x_scale, weight_scale)
    assert_offloaded(relax_blas.explain(mod, target), 1)
    a = x.double() * x_scale.repeat_interleave(128, 1)
    b = weight.double().T * weight_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    actual = compile_module(mod, target)(x, weight, x_scale, weight_scale)
    torch.testing.assert_close(*actual, (a @ b).bfloat16(), rtol=1.6e-2, atol=1e-3)


def test_scaled_mm_with_mxfp8_scales(target):
    x, weight = (torch.randint(-4, 5, (128, 128)).to(E4M3) for _ in range(2))
    exponents = torch.randint(125, 129, (2, 128, 4), dtype=torch.uint8)
    swizzled = exponents.reshape(2, 4, 32, 4).transpose(1, 2).reshape(2, -1)
    scales = swizzled.view(torch.float8_e8m0fnu).unbind()
    mod = scaled_mm_on_meta(x, weight, *scales)
    assert_offloaded(relax_blas.explain(mod, target), 1)
    factors = (2 ** (exponents.double() - 127)).repeat_interleave(32, 2)
    exact = (x.double() * factors[0]) @ (weight.double() * factors[1]).T
    torch.testing.assert_close(*compile_module(mod, target)(x, weight, *scales), exact.bfloat16())


@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2])
def test_every_fp8_code(target, dtype):
    def function(codes, x):
        moved = torch.cat([codes.reshape(16, 16).T[1:], codes.reshape(16, 16)])
        return [codes.float(), moved.bfloat16(), x.to(dtype).float()]

    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    x = torch.randn(256) * torch.logspace(-4, 2, 256)
    main = compile_module(relax_blas.from_torch(Function(function), (codes, x)), target)
    torch.testing.assert_close(main(codes, x), function(codes, x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Function(lambda x: torch.fft.rfft(x).real), "unsupported operator: .*aten._fft_r2c"),
        (Function(lambda x: x * x.sum().item()), "depends on the values in a tensor"),
        (Function(lambda x: (x, 3)), "must return one tensor or more"),
        (Function(lambda x: x if x.sum() > 0 else -x), "cannot export the model: .*data-dependent"),
        (Function(lambda x: x @ x[:3]), "cannot export the model"),
        (Function(lambda x: {}["key"]), "cannot export the model: 'key'"),
        (nn.Dropout(), r"dropout.*model\.eval\(\)"),
    ],
)
def test_what_cannot_be_imported_is_named(model, message):
    with pytest.raises(ModelError, match=message):
        relax_blas.from_torch(model, (torch.randn(4, 4),))


def test_a_report_names_sizes_as_the_model_does():
    axes = ({0: Dim("batch"), 1: Dim("length")},)
    mod = relax_blas.from_torch(mlp(), (torch.randn(3, 5, 16),), axes)
    for entry in relax_blas.explain(mod, "llvm").entries:
        assert "batch" in entry.shape
        assert "length" in entry.shape


def test_example_args_must_be_a_tuple():
    with pytest.raises(TypeError, match=r"such as \(x,\)"):
        relax_blas.from_torch(mlp(), torch.randn(1, 16))
