"""Complex arithmetic, which is computed on pairs of real tensors."""

import pytest
import torch
import transformers
from torch import nn

import relax_blas
from support.models import FirstOutput, compile_module, device_of

pytestmark = pytest.mark.filterwarnings("error:relax_blas leaves")


class Arithmetic(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(4, 9, dtype=torch.complex64).T)

    def forward(self, x, angles):
        z = torch.view_as_complex(x.unflatten(-1, (4, 2)))
        turn = torch.polar(torch.full_like(angles, 2.0), angles)[:, None] * 0.5
        rotated = z * turn * self.table[1 : x.shape[0] + 1].conj()
        mixed = torch.cat([rotated, angles[:, None]], 1) * (1 - 2j) + 1
        mixed = torch.sub(mixed, torch.complex(x[:, :5], x[:, 3:]), alpha=3)
        return torch.view_as_real(mixed).flatten(1), rotated.real - rotated.imag


def test_arithmetic_with_a_constant(target):
    model, rows = Arithmetic(), torch.export.Dim("rows", max=7)
    args = torch.randn(3, 8), torch.randn(3)
    main = compile_module(relax_blas.from_torch(model, args, [{0: rows}] * 2), target)
    args = torch.randn(5, 8), 1000 * torch.randn(5)
    torch.testing.assert_close([x.cpu() for x in main(*args)], list(model(*args)))


def test_torch_compile_takes_a_complex_buffer(target, fresh_dynamo, reports):
    model = Arithmetic().to(device_of(target))
    args = [torch.randn(n, device=device_of(target)) for n in ((5, 8), (5,))]
    compiled = torch.compile(model, backend="relax_blas", fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(compiled(*args), model(*args))
        model.table.mul_(1j)
    assert len(reports()) == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda z: z, "a complex result is not supported"),
        (lambda z: z.exp().real, r"aten\.exp\.default: it is not supported for complex numbers"),
    ],
)
def test_refusals(function, message):
    class Model(nn.Module):
        def forward(self, x):
            return function(torch.view_as_complex(x))

    with pytest.raises(relax_blas.ModelError, match=message):
        relax_blas.from_torch(Model(), (torch.ones(3, 2),))


_SIZES = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
_FAMILIES = {
    "llama4_text": {"head_dim": 16, "intermediate_size_mlp": 48, "num_local_experts": 2},
    "deepseek_v2": {
        **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8, "kv_lora_rank": 8},
        **{"q_lora_rank": 8, "first_k_dense_replace": 1},
    },
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", _FAMILIES)
def test_rotary_embeddings(target, fresh_dynamo, reports, family):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(family, **_SIZES, **heads, **_FAMILIES[family])
    model = FirstOutput(transformers.AutoModelForCausalLM.from_config(config), use_cache=False)
    model, ids = model.eval().to(device_of(target)), torch.randint(97, (2, 9)).to(device_of(target))
    actual = torch.compile(model, backend="relax_blas", fullgraph=True)(ids)
    torch.testing.assert_close(actual, model(ids), rtol=1e-4, atol=1e-4)
    assert len(reports()) == 1
