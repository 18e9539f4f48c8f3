"""The hybrid language models of `transformers`, whose recurrences are one operator each."""

import copy
import importlib
import pickle
import sys
from unittest import mock

import pytest
import torch
import transformers
import tvm
from torch import nn

import relax_blas
from relax_blas.frontends.torch import hybrid_calls
from relax_blas.frontends.torch.recurrent_states import PackedStates
from relax_blas.loading.model import Model
from support.models import FirstOutput, compile_module, device_of

pytestmark = pytest.mark.filterwarnings("error:relax_blas leaves")
exhaustive = pytest.mark.exhaustive

_COMMON = {
    **{"vocab_size": 97, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2},
}
_DELTA = {
    **{"linear_num_key_heads": 1, "linear_num_value_heads": 2, "head_dim": 16},
    **{"linear_key_head_dim": 32, "linear_value_head_dim": 16},
    "layer_types": ["linear_attention", "full_attention"],
}
_MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 32, "mamba_chunk_size": 8}
# Each family's config, and how many of its layers have linear attention.
FAMILIES = {
    "qwen3_5_text": (_DELTA, 1),
    "qwen3_next": (_DELTA | {"mlp_only_layers": [0, 1]}, 1),
    "granitemoehybrid": (
        _MAMBA_2 | {"layer_types": ["mamba", "attention"], "num_local_experts": 0},
        1,
    ),
    "falcon_h1": (_MAMBA_2 | {"mamba_d_ssm": 64, "mamba_n_groups": 2, "head_dim": 16}, 2),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, 0),
    "mamba": ({"state_size": 8, "intermediate_size": 64}, 2),
}


def families(*always):
    return [x if x in always else pytest.param(x, marks=exhaustive) for x in FAMILIES]


def build(family, **changed):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_COMMON | FAMILIES[family][0] | changed)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # Slow decays, or the state would hardly matter.
            parameter.uniform_(-4, -1)
        elif parameter.ndim == 1:
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def assert_close(actual, expected):
    rms = expected.square().mean().sqrt().item()
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=2e-4, atol=2e-4 * rms)


@pytest.fixture
def imported():
    """The modules that `torch.compile` has imported from its graphs."""
    from relax_blas.frontends.torch import compiled

    with mock.patch.object(compiled, "library_for", side_effect=compiled.library_for) as spy:
        yield lambda: [call.args[0] for call in spy.call_args_list]


def scans_in(mod):
    return mod["main"].script().count("linear_attention")


@exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_one_function_serves_every_length(target, family):
    model = FirstOutput(build(family), use_cache=False)
    length = torch.export.Dim("length", max=512)
    mod = relax_blas.from_torch(model, (torch.randint(97, (2, 9)),), ({1: length},))
    assert scans_in(mod) == FAMILIES[family][1]
    main = compile_module(mod, target)
    for count in 2, 70:
        ids = torch.randint(97, (2, count))
        assert_close(*main(ids), model(ids))


@pytest.mark.parametrize("family", families("qwen3_5_text"))
def test_torch_compile_decodes_from_a_cache(target, fresh_dynamo, imported, family):
    model = build(family).to(device_of(target))
    ids = torch.randint(97, (2, 23), device=model.device)
    compiled = torch.compile(model, backend="relax_blas", dynamic=False)
    name = "cache_params" if family == "mamba" else "past_key_values"
    cache = transformers.StaticCache(model.config, 32)
    model(ids[:, :20], **{name: cache}, use_cache=True)
    own = copy.deepcopy(cache)
    for step in ids[:, 20:].split(1, 1):
        actual = compiled(step, **{name: own}, use_cache=True).logits
        assert_close(actual, model(step, **{name: cache}, use_cache=True).logits)
    (mod,) = imported()
    if family != "mamba":  # Its step has no loop, and is traced as it is.
        assert scans_in(mod) == FAMILIES[family][1]
        assert ('"in_place\\": true' in mod.script()) == bool(scans_in(mod))


@exhaustive
def test_other_backends_and_eager_calls_are_left_alone(fresh_dynamo):
    model, ids, graphs = build("mamba", num_hidden_layers=1), torch.randint(97, (1, 3)), []
    before = model(ids, use_cache=False).logits
    hybrid_calls.wrap_recurrences()
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids, use_cache=False).logits, before)

    def record(graph, _inputs):
        graphs.append(graph.code)
        return graph.forward

    torch.compile(model, backend=record)(ids, use_cache=False)
    assert graphs and not any("relax_blas" in code for code in graphs)


def test_a_model_that_is_imported_after_the_backend(fresh_dynamo, imported):
    importlib.import_module("relax_blas.frontends.torch.dynamo")
    name = "transformers.models.olmo_hybrid.modeling_olmo_hybrid"
    with mock.patch.dict(sys.modules):
        sys.modules.pop(name, None)
        module = importlib.import_module(name)

        def rule(x):
            gate = x[..., 0].sigmoid()
            return module.torch_recurrent_gated_delta_rule(x, x, x, g=-gate, beta=gate)[0]

        x = torch.randn(1, 5, 2, 8) / 3
        assert_close(torch.compile(rule, backend="relax_blas")(x), rule(x))
    assert list(map(scans_in, imported())) == [1]


def test_kimi_delta_attention(fresh_dynamo, imported):
    module = importlib.import_module("transformers.models.kimi_linear.modeling_kimi_linear")
    hybrid_calls.wrap_recurrences()
    (q, k, v, g), beta = torch.randn(4, 2, 7, 2, 8), torch.rand(2, 7, 2)
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}

    def rule(state):
        return module.chunk_kimi_delta_attention(
            q, k, v, g=-g.abs() / 9, beta=beta, initial_state=state, **options
        )

    state = torch.randn(2, 2, 8, 8)
    compiled = torch.compile(rule, backend="relax_blas", dynamic=True, fullgraph=True)
    for actual, expected in zip(compiled(state), rule(state), strict=True):
        assert_close(actual, expected)
    assert list(map(scans_in, imported())) == [1]


class _Packed(nn.Module):
    """One mixer on packed tokens. Called without pools, it lists those that it needs."""

    def __init__(self, mixer):
        super().__init__()
        self.mixer, self.needed = mixer, []

    def forward(self, x, starts, rows, positions, *pools):
        left = list(pools)

        def pool(shape, dtype):
            if not pools:
                self.needed.append(torch.full((4, *shape), torch.nan, dtype=dtype))
            return left.pop(0) if pools else self.needed[-1].clone()

        with hybrid_calls.tracing_recurrences(PackedStates(starts, rows, positions, pool)):
            return self.mixer(x[None])[0]


@pytest.mark.parametrize(
    ("family", "mixer"),
    [
        pytest.param("qwen3_5_text", "model.layers.0.linear_attn", marks=exhaustive),
        ("granitemoehybrid", "model.layers.0.mamba"),
        pytest.param("lfm2", "model.layers.0.conv", marks=exhaustive),
        pytest.param("mamba", "backbone.layers.0.mixer", marks=exhaustive),
    ],
)
def test_a_state_is_carried_over_the_chunks_of_packed_prompts(target, family, mixer):
    packed, whole = _Packed(build(family).get_submodule(mixer)), torch.randn(3, 24, 32)
    expected, done = packed.mixer(whole), [0, 0, 0]

    def step(counts):
        """The arguments for so many more tokens of some sequences, and their expected results."""
        spans = [(s, torch.arange(done[s], done[s] + n)) for s, n in counts.items()]
        x, y = (torch.cat([each[s, span] for s, span in spans]) for each in (whole, expected))
        starts = torch.tensor([0, *counts.values()]).cumsum(0)
        places = starts, 3 - torch.tensor(list(counts)), torch.cat([span for _, span in spans])
        return (x, *(each.int() for each in places)), y

    example, _ = step({0: 3, 1: 4})
    packed(*example)
    tokens, sequences = (torch.export.Dim(x, max=256) for x in ("tokens", "sequences"))
    shapes = {0: tokens}, {0: sequences + 1}, {0: sequences}, {0: tokens}
    shapes += ((None,) * len(packed.needed),)
    mod = relax_blas.from_torch(packed, (*example, *packed.needed), shapes)
    device = device_of(target)
    model = Model(tvm.compile(mod, target, relax_pipeline="blas").jit())
    pools = [x.to(device) for x in packed.needed]
    for counts in {0: 2, 2: 1}, {1: 19, 0: 1, 2: 1}, {2: 20}, {0: 1, 1: 1, 2: 1}, {0: 18, 1: 2}:
        arguments, results = step(counts)
        (output,) = model(*(x.to(device) for x in arguments), *pools).values()
        assert_close(torch.from_dlpack(output), results)
        for sequence, count in counts.items():
            done[sequence] += count
    assert all(x[0].isnan().all() for x in pools)
