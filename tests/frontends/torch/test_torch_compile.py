"""`torch.compile(model, backend="relax_blas")`."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import relax_blas
from relax_blas.frontends.torch import runner
from relax_blas.frontends.torch.compiled import _warn_of_copies
from support import models
from support.models import (
    allocated_by,
    assert_as_accurate_as_torch,
    assert_offloaded,
    compile_module,
    device_of,
)

# A graph left to torch would pass any comparison with torch.
pytestmark = [
    pytest.mark.filterwarnings("error:relax_blas leaves"),
    pytest.mark.usefixtures("fresh_dynamo"),
]


@pytest.fixture
def device(target):
    return device_of(target)


def compiled(model, **options):
    return torch.compile(model, backend="relax_blas", **options)


def mlp(device):
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)).to(device)


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "vit"])
def test_transformers(device, reports, name):
    model = models.build(name, torch.bfloat16, device)
    fast = compiled(model, fullgraph=True, dynamic=name == "llama")
    for batch, length in [(2, 8), (3, 13)] if name == "llama" else [(2, 8)]:
        args = models.inputs(name, batch, length, torch.bfloat16, device)
        assert_as_accurate_as_torch(fast(*args), model, args)
    models.assert_model_offloaded(reports()[0], name)


@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_own_encoder_layer(device, reports, norm_first):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=norm_first)
    layer = layer.to(device).eval()
    x = torch.randn(2, 5, 16, device=device)
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    future = torch.ones(5, 5, dtype=torch.bool, device=device).triu(1) if norm_first else None
    torch.testing.assert_close(compiled(layer)(x, future, padding), layer(x, future, padding))
    assert_offloaded(*reports(), 6)


def test_torchs_own_attention_layer(device, reports):
    layer = nn.MultiheadAttention(16, 2, batch_first=True).to(device).eval()
    x = torch.randn(2, 5, 16, device=device)
    torch.testing.assert_close(compiled(layer)(x, x, x), layer(x, x, x))
    assert_offloaded(*reports(), 4)


def test_generation_with_a_growing_cache(device):
    model = models.build("gpt2", device=device).model
    prompt = torch.randint(1, models.VOCABULARY, (1, 5), device=device)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(prompt, **options).logits
    model.forward = compiled(model.forward)
    actual = model.generate(prompt, **options).logits
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_a_literal_tensor(device):
    x = torch.eye(2, device=device)
    fast = compiled(lambda x: x @ torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=x.device))
    assert fast(x).tolist() == [[1, 2], [3, 4]]


def test_new_shapes_share_one_more_compilation(device, reports):
    model = mlp(device)
    fast = compiled(model)
    for shape in [(2, 3, 32), (4, 5, 32), (7, 2, 32), (3, 130, 32)]:
        x = torch.randn(shape, device=device)
        torch.testing.assert_close(fast(x), model(x))
    assert len(reports()) == 2
    for report in reports():
        assert_offloaded(report, 2)


def test_an_empty_batch(device):
    assert compiled(mlp(device))(torch.zeros(0, 32, device=device)).shape == (0, 32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_product_over_an_empty_axis_is_zero(device, dtype):
    a, b = (torch.ones(shape, dtype=dtype, device=device) for shape in [(30, 0), (0, 50)])
    assert compiled(lambda a, b: a @ b + 1)(a, b).tolist() == [[1] * 50] * 30


def test_changes_to_weights_are_seen(device, reports):
    model, x = mlp(device), torch.randn(4, 32, device=device)
    fast = compiled(model)
    before = fast(x)
    model[0].weight.mul_(2)
    model[2].bias.data = torch.ones(32, device=device)
    torch.testing.assert_close(fast(x), model(x))
    assert not torch.allclose(before, fast(x))
    assert len(reports()) == 1


@pytest.mark.parametrize("transposed", [False, True])
def test_only_the_result_is_allocated(device, transposed):
    x, weight = torch.randn(8, 256, device=device), torch.randn(256, 256, device=device)
    weight = weight.T if transposed else weight
    fast = compiled(lambda x, weight: x @ weight)
    torch.testing.assert_close(fast(x, weight), x @ weight, rtol=1e-5, atol=1e-4)
    assert [size for size in allocated_by(lambda: fast(x, weight)) if size > 0] == [x.nbytes]


def test_strided_and_unaligned_inputs(device):
    model, data = mlp(device), torch.randn(1024, device=device)
    fast = compiled(model)
    for x in data[1:129].view(4, 32), data[:256].view(4, 64)[:, ::2], data[:32].expand(4, 32):
        torch.testing.assert_close(fast(x), model(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cpu_reads_a_mapped_weight_where_it_is(dtype):
    """In a safetensors file a tensor may start at any multiple of its element's size."""

    def function(x, weight, table):
        return (x @ weight.T).flip(0) * table.reshape(8, 256)

    shapes = (8, 256), (256, 256), (2048,)
    aligned = [torch.randint(-1, 2, shape).to(dtype) for shape in shapes]
    shifted = [torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape) for x in aligned]
    fast = compiled(function)
    assert torch.equal(fast(*shifted), function(*aligned))
    fast(*aligned)
    assert allocated_by(lambda: fast(*shifted)) == allocated_by(lambda: fast(*aligned))


def test_a_weight_between_elements_is_copied_with_a_warning(caplog):
    model, x = mlp("cpu"), torch.randn(4, 32)
    expected, weight = model(x), model[0].weight
    stored = bytearray(1) + weight.detach().numpy().tobytes()
    weight.data = torch.frombuffer(stored, dtype=weight.dtype, offset=1).view(weight.shape)
    _warn_of_copies.cache_clear()
    fast = compiled(model)
    for _ in range(2):
        torch.testing.assert_close(fast(x), expected)
    assert caplog.text.count("copies a weight on every call") == 1


def test_results_are_the_callers_own(device):
    def function(x):
        y = x @ x
        return y, y.clone(), x.clone(), torch.ones(4, 4, device=x.device), y.T * 2

    x = torch.randn(4, 4, device=device)
    expected, fast = function(x), compiled(function)
    first, second = fast(x), fast(x)
    assert [y.stride() for y in first] == [y.stride() for y in expected]
    for count, result in enumerate(first):
        result.fill_(count)
    del fast
    torch.compiler.reset()
    gc.collect()
    assert [result.unique().item() for result in first] == [0, 1, 2, 3, 4]
    torch.testing.assert_close(second, expected)
    torch.testing.assert_close(function(x), expected)


def test_writes_to_inputs_and_graph_breaks(device, reports):
    def function(x, cache, position):
        cache[position] = (x @ x).sum(0)
        torch._dynamo.graph_break()
        return (cache @ x).relu() * position, cache.shape[0] + position

    x = torch.randn(4, 4, device=device)
    ours, theirs = torch.zeros(2, 6, 4, device=device).unbind()
    ours, fast = ours.clone(), compiled(function)
    for position in range(2, 6):
        torch.testing.assert_close(fast(x, ours, position), function(x, theirs, position))
    torch.testing.assert_close(ours, theirs)
    for report in reports():
        assert_offloaded(report, 1)


def test_autocast(device, reports):
    model, x = mlp(device), torch.randn(8, 32, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert_as_accurate_as_torch(compiled(model)(x), model, (x,))
    assert_offloaded(*reports(), 2)


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_the_attention_kernels_that_torch_picks_on_a_gpu(target, kernel):
    operator = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention")
    q, k, v, bias = torch.randn(4, 2, 2, 8, 8).unbind()

    def attend(q, k, v, bias):
        extra = () if kernel == "flash" else (bias, False)
        return operator(q, k, v, *extra, is_causal=True, scale=0.2)[0]

    placeholders = tuple(torch.empty_like(x, device="meta") for x in (q, k, v, bias))
    main = compile_module(relax_blas.from_torch(models.Function(attend), placeholders), target)
    mask = torch.full((8, 8), -torch.inf).triu(1) + (0 if kernel == "flash" else bias)
    expected = F.scaled_dot_product_attention(q, k, v, mask, scale=0.2)
    torch.testing.assert_close(*main(q, k, v, bias), expected)


def test_a_graph_that_needs_gradients_runs_in_torch(device):
    model, x = mlp(device), torch.randn(4, 32, device=device)
    fast = compiled(model)
    with torch.enable_grad(), pytest.warns(UserWarning, match="needs gradients") as caught:
        fast(x).sum().backward()
        fast(x).sum().backward()
    assert sum("relax_blas" in str(warning.message) for warning in caught) == 1
    torch.testing.assert_close(model[2].bias.grad, torch.full((32,), 8.0, device=device))


@pytest.mark.parametrize(
    "stage",
    ["dynamo.aot_autograd", "compiled.Translator", "compiled.Runner", "runner.Runner.__call__"],
)
def test_a_failure_of_any_kind_runs_in_torch(monkeypatch, tmp_path, stage):
    def fail(*_args, **_options):
        raise KeyError("a fault")

    def function(x):
        return x.add_(1) @ x

    monkeypatch.setenv("RELAX_BLAS_CACHE", str(tmp_path))
    monkeypatch.setattr(f"{runner.__package__}.{stage}", fail)
    ours, theirs, fast = torch.eye(4), torch.eye(4), compiled(function)
    with pytest.warns(UserWarning, match="a fault") as caught:
        results = [fast(ours), fast(ours), ours]
    assert sum("relax_blas" in str(warning.message) for warning in caught) == 1
    torch.testing.assert_close(results, [function(theirs), function(theirs), theirs])


def test_a_call_that_eager_refuses_raises_eagers_error(monkeypatch):
    monkeypatch.setattr(runner.Runner, "__call__", lambda *_: 1 / 0)
    with pytest.raises(IndexError, match="out of range"):
        compiled(F.embedding)(torch.tensor([-1]), torch.ones(3, 2))


def test_a_negative_integer_argument():
    x, fast = torch.ones(4), compiled(lambda x, n: x * max(n, 0) + n, dynamic=True)
    assert fast(x, 3).tolist() == [6] * 4
    with pytest.warns(UserWarning, match="an integer argument is negative"):
        assert fast(x, -3).tolist() == [-3] * 4


def test_a_negative_axis_as_an_argument():
    fast = compiled(lambda x, axis: x.sum(axis) * axis, dynamic=True)
    assert fast(torch.ones(2, 3), -1).tolist() == [-3, -3]


def test_a_backend_for_another_device_runs_in_torch():
    model, x = mlp("cpu"), torch.randn(4, 32)
    with pytest.warns(UserWarning, match="needs a cuda target"):
        assert torch.equal(compiled(model, options={"backends": ["cublas"]})(x), model(x))


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("tuned", True, "tuned"),
        ("backends", ["cblass"], "no backend"),
        ("architectures", "hopper", "not a CUDA architecture"),
    ],
)
def test_a_misspelt_option_is_an_error(option, value, message):
    with pytest.raises(RuntimeError, match=message):
        compiled(mlp("cpu"), options={option: value})(torch.randn(4, 32))


def test_each_call_has_torchs_number_of_threads(monkeypatch):
    limit, seen, before = runner._limit_threads, [], torch.get_num_threads()
    call = runner._call_with_allocator

    def spy(*arguments):
        seen.append(limit(0))
        limit(seen[-1])
        return call(*arguments)

    monkeypatch.setattr(runner, "_call_with_allocator", spy)
    fast, x = compiled(lambda x: x @ x), torch.ones(256, 256)
    try:
        for count in (1, 2, 1):
            torch.set_num_threads(count)
            assert fast(x).eq(256).all()
    finally:
        torch.set_num_threads(before)
    assert seen == [1, 2, 1]
    assert limit(0) == 0


def test_threads_on_their_own_streams(device):
    model = mlp(device)
    fast = compiled(model)
    inputs = [torch.randn(64, 32, device=device) for _ in range(8)]
    fast(inputs[0])
    streams = getattr(torch, device)
    streams.synchronize()

    def work(x):
        with torch.no_grad(), streams.stream(streams.Stream()):
            results = torch.stack([fast(x) for _ in range(20)])
            streams.synchronize()
            return results

    with ThreadPoolExecutor(8) as pool:
        for x, results in zip(inputs, pool.map(work, inputs), strict=True):
            torch.testing.assert_close(results, model(x).expand_as(results))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and torch built for CUDA")
def test_capture_in_a_cuda_graph():
    """Capture records only the current stream, so a replay proves that every kernel is on it."""
    model, x = mlp("cuda"), torch.randn(16, 32, device="cuda")
    fast = compiled(lambda x: model(x).softmax(-1))
    fast(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fast(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, model(x).softmax(-1))
