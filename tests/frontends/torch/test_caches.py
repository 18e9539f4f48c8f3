"""Writes to a cache happen in place, through `torch.compile` and `from_torch`."""

import pytest
import torch
import torch.nn.functional as F
import transformers
import tvm
from torch import nn

import relax_blas
from relax_blas.target_libs import stock_pipeline
from support import language_models as lm
from support import models
from support.index_errors import raises_index_error
from support.models import (
    Function,
    allocated_by,
    assert_offloaded,
    device_of,
    fused_attentions,
    load,
)

pytestmark = [
    pytest.mark.filterwarnings("error:relax_blas leaves"),
    pytest.mark.usefixtures("fresh_dynamo"),
]

SLOTS = 512


def by_index_copy(cache, position, x):
    return cache.index_copy_(2, position, x).sum(2)


def by_index(cache, position, x):
    cache[:, :, position] = x
    return cache[:, :, 1:4] * 2


def by_index_for_each_sequence(cache, position, x):
    cache[torch.arange(2, device=x.device), :, position - torch.arange(2, device=x.device)] = x[
        :, :, 0
    ]
    return cache.sum(2)


def by_scatter(cache, position, x):
    return cache.scatter_(2, position.expand(x.shape), x).sum(2)


def by_slices(cache, position, x):
    cache[1:, :, 5:6] = x[1:] + position
    return cache.sum(2)


def through_views(cache, position, x):
    cache[0].transpose(0, 1)[position] = x[0].transpose(0, 1)
    first = cache[0, :, 3]
    cache[1].view(-1, 8)[position] = x[1, 0] + first[0]
    return cache.sum(2)


def after_a_read(cache, position, x):
    old = cache[:, :, position] * 2
    cache[:, :, position] = x
    return old[:, :, 0] + cache.sum(2)


def never_read(cache, position, x):
    cache[:, :, position] = x
    return x + 1


def with_a_counter(cache, position, x):
    cache.index_copy_(2, torch.arange(1, device=x.device) + position, x)
    before = position * 1
    position.sub_(1)
    return cache.sum(2) + before


def kept_before(cache, position, x):
    old = cache.clone()
    cache[:, :, position] = x
    return old - 2 * cache


def returned_before(cache, position, x):
    old = cache + 0
    cache[:, :, position] = x
    return old


def cloned_after(cache, position, x):
    cache[:, :, position] = x
    return cache.clone()


def rolling(cache, position, x):
    rolled = cache.roll(-1, 2)
    rolled[:, :, position.new_full((1,), -1)] = x
    return cache.copy_(rolled)[:, :, -3:] * 1


def shifted(cache, position, x):
    cache[:, :, :-1] = cache[:, :, 1:].clone()
    cache[:, :, position] = x
    return cache.sum(2)


IN_PLACE = [
    *(by_index_copy, by_index, by_index_for_each_sequence, by_scatter, by_slices),
    *(through_views, after_a_read, never_read, with_a_counter),
]
COPYING = [kept_before, returned_before, cloned_after, rolling, shifted]


def operands(device, position=3):
    cache, x = (torch.randint(-4, 5, (2, 3, n, 8), device=device).float() for n in (SLOTS, 1))
    return cache, torch.tensor([position], device=device), x


def assert_steps_agree(ours, function, device, cache=None):
    """Also that no result of an earlier step is changed by a later one."""
    cache = operands(device)[0] if cache is None else cache
    caches, results = (cache, cache.clone()), ([], [])
    for slot in (3, SLOTS - 1, 3, 1):
        _, position, x = operands(device, slot)
        positions = position, position.clone()
        for side, run in enumerate((ours, function)):
            results[side].append(run(caches[side], positions[side], x))
        assert torch.equal(*caches) and torch.equal(*positions)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("function", IN_PLACE + COPYING)
def test_through_torch_compile(target, function):
    fast, device = torch.compile(function, backend="relax_blas", fullgraph=True), device_of(target)
    assert_steps_agree(fast, function, device)
    given = operands(device)
    if function in IN_PLACE:
        assert max(allocated_by(lambda: fast(*given))) < given[0].nbytes / 8


@pytest.mark.parametrize("function", IN_PLACE + COPYING)
def test_through_from_torch(target, function):
    mod = relax_blas.from_torch(Function(function), operands("cpu"))
    if function in IN_PLACE:
        assert "alloc_tensor" not in mod.script() and "def slice_scatter" not in mod.script()
    # TVM's own pipeline for a target fuses, and may reorder what is not tied together.
    for pipeline in ("blas", stock_pipeline(target)):
        main = load(mod, target, pipeline)["main"]
        assert_steps_agree(lambda *x, f=main: torch.from_dlpack(f(*x)), function, device_of(target))


@pytest.mark.parametrize("layout", ["permuted", "with gaps", "unaligned"])
def test_a_cache_that_is_not_dense(target, layout):
    device = device_of(target)
    data = torch.zeros(2 * 3 * SLOTS * 16 + 1, device=device)
    cache = {
        "permuted": data[: data.numel() // 2].view(2, SLOTS, 3, 8).transpose(1, 2),
        "with gaps": data[:-1].view(2, 3, SLOTS, 16)[..., :8],
        "unaligned": data[1 : data.numel() // 2 + 1].view(2, 3, SLOTS, 8),
    }[layout]
    fast = torch.compile(by_index, backend="relax_blas")
    assert_steps_agree(fast, by_index, device, cache)
    if layout == "permuted":
        given = operands(device)[1:]
        assert max(allocated_by(lambda: fast(cache, *given))) < cache.nbytes / 8


def test_a_slice_at_a_symbolic_position(target):
    def function(cache, start, x):
        cache[:, :, start : start + x.shape[2]] = x
        return cache[:, :, : start + x.shape[2]].sum(2)

    fast, device = torch.compile(function, backend="relax_blas", dynamic=True), device_of(target)
    ours, theirs = (torch.zeros(2, 3, SLOTS, 8, device=device) for _ in range(2))
    for start, length in [(4, 5), (9, 7), (20, 4)]:
        x = torch.randint(-4, 5, (2, 3, length, 8), device=device).float()
        assert torch.equal(fast(ours, start, x), function(theirs, start, x))
    assert torch.equal(ours, theirs)
    assert max(allocated_by(lambda: fast(ours, 30, x))) < ours.nbytes / 8


def test_a_graph_that_only_writes(target):
    def function(cache, position, x):
        cache[:, :, position] = x

    cache, position, x = operands(device_of(target))
    main = load(relax_blas.from_torch(Function(function), operands("cpu")), target)["main"]
    for run in (torch.compile(function, backend="relax_blas"), main):
        run(cache, position, x.add_(1))
        assert torch.equal(cache[:, :, position], x)


def test_two_inputs_that_swap(target):
    def function(a, b, cache):
        old = a.clone()
        a.copy_(b), b.copy_(old)
        cache[0] = old
        return a - 2 * b

    ours, theirs = (
        [x.to(device_of(target)) for x in (torch.ones(4), torch.arange(4.0), torch.eye(4))]
        for _ in range(2)
    )
    main = load(relax_blas.from_torch(Function(function), tuple(x.clone() for x in ours)), target)[
        "main"
    ]
    for run in (
        torch.compile(function, backend="relax_blas"),
        lambda *x: torch.from_dlpack(main(*x)),
    ):
        torch.testing.assert_close([run(*ours), *ours], [function(*theirs), *theirs])


@pytest.mark.index_error
def test_a_position_past_the_end(target):
    fast, device = torch.compile(by_index_copy, backend="relax_blas"), device_of(target)
    cache, position, x = operands(device, SLOTS)
    before = cache.clone()
    with raises_index_error(target):
        fast(cache, position, x)
        cache.cpu()
    assert torch.equal(cache, before)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(32, 96)
        self.register_buffer("keys", torch.full((1, 2, SLOTS, 16), torch.nan), persistent=False)
        self.register_buffer("values", torch.full((1, 2, SLOTS, 16), torch.nan))
        self.register_buffer("filled", torch.tensor(0))

    def forward(self, x):
        slots = torch.arange(x.shape[1], device=x.device) + self.filled
        self.filled += x.shape[1]
        q, k, v = (y.unflatten(-1, (2, 16)).transpose(1, 2) for y in self.qkv(x).chunk(3, -1))
        self.keys[:, :, slots], self.values[:, :, slots] = k, v
        mask = torch.arange(SLOTS, device=x.device) <= slots[:, None]
        return F.scaled_dot_product_attention(q, self.keys, self.values, mask)

    def whole(self, x):
        q, k, v = (y.unflatten(-1, (2, 16)).transpose(1, 2) for y in self.qkv(x).chunk(3, -1))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def test_buffers_that_two_functions_share(target, tmp_path):
    """The slots past the filled length hold NaN, and so are not read."""
    model, x = Attending(), torch.randn(1, 9, 32)
    examples = {"prefill": (x[:, :4].clone(),), "decode": (x[:, :1].clone(),)}
    shapes = {"prefill": ({1: torch.export.Dim("length", max=SLOTS)},)}
    mod = relax_blas.from_torch(model, examples, shapes, weights_file=tmp_path / "state")
    assert {p.name for p in mod["decode"].params[1:]} == {"keys", "values", "filled"}
    assert fused_attentions(relax_blas.explain(mod, target)) == 2
    vm, device = load(mod, target), tvm.device_from_target(target)
    state = relax_blas.load_weights(tmp_path / "state", device)
    steps = [("prefill", x[:, :6]), *(("decode", x[:, i : i + 1]) for i in range(6, 9))]
    results = [vm[name](tvm.runtime.tensor(y.numpy(), device), *state).numpy() for name, y in steps]
    actual = torch.cat([torch.from_numpy(y) for y in results], 2)
    torch.testing.assert_close(actual, model.whole(x))
    assert model.filled == 0


def static_cache(model, device):
    cache = transformers.StaticCache(model.config, 64)
    model(torch.randint(models.VOCABULARY, (2, 5), device=device), past_key_values=cache)
    return cache


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_one_graph_serves_every_step_of_a_static_cache(target, reports, mode):
    device = device_of(target)
    model = models.build("llama", device=device).model
    caches = []
    for _ in range(2):
        torch.manual_seed(0)
        caches.append(static_cache(model, device))
    fast = torch.compile(model, backend="relax_blas", fullgraph=True, mode=mode)
    for _ in range(5):
        tokens = torch.randint(models.VOCABULARY, (2, 1), device=device)
        ours, theirs = (
            f(tokens, past_key_values=c).logits for f, c in zip((fast, model), caches, strict=True)
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)
    assert_offloaded(*reports(), models.MATMULS["llama"])
    assert fused_attentions(*reports()) == models.LAYERS


def test_generate_with_a_window_that_rolls(target):
    """Its prefill makes the cache, and its decode steps go past the window."""
    model = lm.build("mistral").to(device_of(target))
    ids = torch.tensor([[5, 9, 200, 17], [0, 0, 7, 3]], device=model.device)
    options = {"max_new_tokens": 5, "cache_implementation": "static", "disable_compile": True}
    expected = model.generate(ids, attention_mask=ids > 0, **options)
    model.forward = torch.compile(model.forward, backend="relax_blas", mode="reduce-overhead")
    assert torch.equal(model.generate(ids, attention_mask=ids > 0, **options), expected)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and torch built for CUDA")
def test_a_position_that_changes_under_a_captured_graph():
    model, x = Attending().cuda().half(), torch.randn(1, 8, 32, device="cuda").half()
    fast, step = torch.compile(model, backend="relax_blas"), x[:, :1].clone()
    results, graph = [fast(step)], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fast(step)
    for position in range(1, 8):
        step.copy_(x[:, position : position + 1])
        graph.replay()
        results.append(result.clone())
    torch.testing.assert_close(torch.cat(results, 2), model.whole(x), rtol=0, atol=2e-3)
