"""A published model in float32 gives the greedy tokens of `transformers`, by both routes."""

import pytest
import torch
import transformers

from relax_blas import TextGenerator
from support import language_models as lm

pytestmark = [pytest.mark.pretrained, pytest.mark.filterwarnings("error:relax_blas leaves")]

NAME, COUNT = "HuggingFaceTB/SmolLM2-135M-Instruct", 24
PROMPTS = ["Why is the sky blue?", "What is the capital of France? Say only its name, please."]


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32").eval()


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(NAME)


def encoded(tokenizer, prompt):
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def test_from_a_library(model, tokenizer):
    generator = TextGenerator(NAME, dtype="float32", max_length=256)
    expected = [lm.greedy(model, encoded(tokenizer, prompt), COUNT) for prompt in PROMPTS]
    assert lm.by_prompt(generator.tokens(PROMPTS, COUNT), 2) == expected
    assert generator.generate(PROMPTS[1]) == tokenizer.decode(expected[1], skip_special_tokens=True)


@torch.no_grad()
def test_through_torch_compile(model, tokenizer, caplog):
    caplog.set_level("INFO", "relax_blas")
    prompt = encoded(tokenizer, PROMPTS[0])
    expected, cache = lm.greedy(model, prompt, COUNT), transformers.StaticCache(model.config, 128)
    fast, ids, tokens = torch.compile(model, backend="relax_blas"), torch.tensor([prompt]), []
    for step in [model, *[fast] * (len(expected) - 1)]:
        ids = step(ids, past_key_values=cache).logits[:, -1:].argmax(-1)
        tokens.append(ids.item())
    assert tokens == expected
    (report,) = [record.args[0] for record in caplog.records if record.name == "relax_blas"]
    assert len(report.entries) > 270 and all(entry.backend for entry in report.entries)
