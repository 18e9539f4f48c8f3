"""Attention as torch's users and `transformers` write it, through `torch.compile`."""

import math

import pytest
import torch
import transformers
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa

from relax_blas.transform import codegen
from support import models
from support.models import FirstOutput, Function, assert_as_accurate_as_torch

pytestmark = [
    pytest.mark.usefixtures("fresh_dynamo"),
    pytest.mark.filterwarnings("error:relax_blas leaves"),
    pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]),
]
S, T = 20, 37


def attention_of(reports):
    return [x for report in reports() for x in report.operations if x.kind == "attention"]


def ones(q):
    return torch.ones(S, T, device=q.device)


def masked_fill(q, k, v, keep):
    scores = (q @ k.mT / math.sqrt(16)).masked_fill(ones(q).tril() == 0, -math.inf)
    return scores.masked_fill(~keep, -math.inf).softmax(-1) @ v


def penalty(q, k, v, keep):
    bias = (1 - keep.to(q.dtype)) * -10000
    return torch.softmax((q * 0.25) @ k.mT + bias, -1, torch.float32).to(v.dtype) @ v


def lowest(q, k, v, keep):
    """The second sequence is masked whole, and so attends to every key alike."""
    hidden = ones(q).triu(1).bool() | ~(keep & keep[..., -1:])
    bias = torch.zeros_like(hidden, dtype=q.dtype).masked_fill(hidden, torch.finfo(q.dtype).min)
    return (q @ k.mT + bias).softmax(-1) @ v


def merged_heads(q, k, v, keep):
    slopes = torch.arange(8, device=q.device)[:, None, None] / -8
    alibi = (slopes * torch.arange(T, device=q.device)).to(q.dtype)
    scores = torch.baddbmm(alibi, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.25)
    return torch.bmm(scores.softmax(-1), v.flatten(0, 1))


def einsum(q, k, v, keep):
    scores = torch.einsum("bhsd,bhtd->bhst", q, k)
    return torch.einsum("bhst,bhtd->bshd", (scores * 0.25).softmax(-1), v)


def sinks(q, k, v, keep):
    column = v[0, :, :1, :1].expand(2, 4, S, 1)
    scores = torch.cat([q @ k.mT * 0.25, column], -1)
    scores = scores - scores.max(-1, keepdim=True).values
    return scores.softmax(-1)[..., :-1] @ v


def by_hand(q, k, v, keep):
    scores = 3 * torch.tanh(q.float() @ k.float().mT / 12)
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return (powers / powers.sum(-1, keepdim=True)).to(v.dtype) @ v


FORMS = {
    "padded": (lambda q, k, v, keep: sdpa(q, k, v, keep), "mask"),
    "masked_whole": (lambda q, k, v, keep: sdpa(q, k, v, attn_mask=keep & keep[..., -1:]), "mask"),
    "grouped": (
        lambda q, k, v, _: sdpa(q, k[:, :2], v[:, 2:], is_causal=True, enable_gqa=True),
        "mask",
    ),
    "lower_right": (lambda q, k, v, _: sdpa(q, k, v, causal_lower_right(S, T)), "mask"),
    "one_head": (lambda q, k, v, _: sdpa(q[0, 0], k[0, 0], v[0, 0], scale=0.1), "softmax"),
    "masked_fill": (masked_fill, "mask"),
    "penalty": (penalty, "bias"),
    "lowest": (lowest, "mask"),
    "merged_heads": (merged_heads, "bias"),
    "einsum": (einsum, "softmax"),
    "sinks": (sinks, "sinks"),
    "by_hand": (by_hand, "cap"),
}


def arguments(device):
    q, k, v = (torch.randn(2, 4, n, 16, dtype=torch.bfloat16, device=device) for n in (S, T, T))
    keep = torch.arange(T, device=device) < torch.tensor([[T], [15]], device=device)
    return q, k, v, keep[:, None, None]


@pytest.mark.parametrize("form", FORMS)
def test_each_spelling_is_one_call(device, reports, form):
    (function, fused), args = FORMS[form], arguments(device)
    result = torch.compile(function, backend="relax_blas")(*args)
    (attention,) = attention_of(reports)
    assert attention.backend and fused in attention.fused, attention
    assert [entry.backend for entry in reports()[-1].entries] == [attention.backend] * 2
    assert_as_accurate_as_torch(result, Function(function), args)


def image_bias(q, k, v, _):
    """As SAM has it, for 4 x 5 pixels."""
    pixels = q.reshape(8, 4, 5, 16)
    rows = torch.einsum("bhwc,hkc->bhwk", pixels, v[0, :, :4] / 4)
    columns = torch.einsum("bhwc,wkc->bhwk", pixels, k[0, 0, :25].reshape(5, 5, 16) / 4)
    bias = (rows[..., :, None] + columns[..., None, :]).reshape(2, 4, S, S)
    return sdpa(q, k[:, :, :S], v[:, :, :S], bias)


def gathered_bias(q, k, v, keep):
    """As DeBERTa has it."""
    distance = torch.arange(S, device=q.device)[:, None] - torch.arange(T, device=q.device)
    index = (distance + 8).clamp(0, 15)
    of_queries = (q @ v[:, :, :16].mT).gather(-1, index.expand(2, 4, S, T))
    of_keys = (k @ v[:, :, 16:32].mT).gather(-1, index.mT.expand(2, 4, T, S)).mT
    scores = q @ k.mT / 7 + (of_queries / 7 + of_keys / 7)
    return scores.masked_fill(~keep, torch.finfo(q.dtype).min).softmax(-1) @ v


@pytest.fixture
def described(monkeypatch, tmp_path):
    """Each attention that a module is generated for."""
    monkeypatch.setenv("RELAX_BLAS_CACHE", str(tmp_path))  # A kept graph would need none.
    found, create_module = [], codegen.create_module

    def record(backend, symbol, description, *others):
        found.extend([description] * (description.kind == "attention"))
        return create_module(backend, symbol, description, *others)

    monkeypatch.setattr(codegen, "create_module", record)
    return found


@pytest.mark.parametrize("function", [image_bias, gathered_bias])
def test_a_bias_of_smaller_tensors_is_not_stored(device, reports, described, function):
    args = arguments(device)
    result = torch.compile(function, backend="relax_blas")(*args)
    (attention,) = attention_of(reports)
    assert attention.backend and not described[-1].has_only_stored_biases
    assert_as_accurate_as_torch(result, Function(function), args)


def test_what_only_resembles_attention_keeps_its_matmuls(device, reports):
    def function(q, k, v, _):
        weights = (q @ k.mT).softmax(-1)
        return torch.cat([weights @ v, weights, (q @ v.mT).softmax(-2) @ k], -1)

    args = arguments(device)
    result = torch.compile(function, backend="relax_blas")(*args)
    assert [x.reason for x in attention_of(reports)] == [
        "its scores or probabilities are needed elsewhere"
    ]
    models.assert_offloaded(reports()[0], 4)
    assert_as_accurate_as_torch(result, Function(function), args)


SMALL = {"vocab_size": models.VOCABULARY, "hidden_size": 64, "intermediate_size": 64}
SMALL |= {"num_hidden_layers": 1, "num_attention_heads": 4, "initializer_range": 0.2}
DECODER = SMALL | {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 6}
TOKENS = dict.fromkeys(
    ["pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 0
)
MODELS = {
    "mistral": (transformers.MistralModel, DECODER, "sdpa", {"mask"}),
    "gemma2": (transformers.Gemma2Model, DECODER, "eager", {"cap", "mask"}),
    "modernbert": (
        transformers.ModernBertModel,
        SMALL | TOKENS | {"local_attention": 6, "layer_types": ["sliding_attention"]},
        "sdpa",
        {"mask"},
    ),
    "t5": (
        transformers.T5EncoderModel,
        SMALL | {"d_kv": 16, "d_ff": 64},
        "sdpa",
        {"bias", "mask"},
    ),
}


@pytest.mark.parametrize(
    ("name", "dynamic"),
    [
        pytest.param(
            name, dynamic, marks=() if dynamic == (name == "gemma2") else pytest.mark.exhaustive
        )
        for name in MODELS
        for dynamic in (False, True)
    ],
)
def test_a_models_mask_is_not_stored(device, reports, described, name, dynamic):
    kind, sizes, implementation, fused = MODELS[name]
    model = kind(kind.config_class(**sizes, attn_implementation=implementation))
    options = {"use_cache": False} if "head_dim" in sizes else {}
    model = FirstOutput(model, **options).eval().to(device, torch.bfloat16)
    compiled = torch.compile(model, backend="relax_blas", dynamic=dynamic)
    for length in (19, 23) if dynamic else (19,):
        ids, mask = models.inputs(name, 2, length, device=device)
        mask[-1] = torch.arange(length) < length - 2
        assert_as_accurate_as_torch(compiled(ids, mask), model, (ids, mask))
    (attention,) = attention_of(reports)
    assert attention.backend and set(attention.fused) == {"softmax", *fused}
    assert [flag.operand.varies_by_row for flag in described[-1].mask.flags] == [False]


def test_dynamic_shapes_keep_the_size_of_a_head(device, reports):
    def function(q, k, v, _):
        return sdpa(q, k[:, :2], v[:, :2], enable_gqa=True)

    args = arguments(device)
    result = torch.compile(function, backend="relax_blas", dynamic=True)(*args)
    assert [bool(attention.backend) for attention in attention_of(reports)] == [True]
    assert_as_accurate_as_torch(result, Function(function), args)


def test_a_float_that_changes_is_not_fixed_again(device, reports):
    model = Function(lambda x: x * model.factor)
    compiled, x = (
        torch.compile(model, backend="relax_blas", dynamic=True),
        torch.ones(3, device=device),
    )
    for factor in (2.0, 3.0, 4.0, 5.0):
        model.factor = factor
        assert compiled(x).tolist() == [factor] * 3
    assert len(reports()) == 2
