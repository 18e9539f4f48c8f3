"""Prompts give the tokens of `transformers`, and those that cannot fit are refused early."""

import dataclasses
import enum
import random
import types

import numpy as np
import pytest
import tokenizers
import transformers
from tokenizers import models, normalizers, pre_tokenizers

from relax_blas.generation.compiling import tokenizer_settings
from relax_blas.generation.detokenizer import Detokenizer
from relax_blas.generation.folder import Manifest
from relax_blas.generation.prompts import PromptEncoder
from support import language_models as lm

LENGTH = 400


def encoder_for(tokenizer):
    manifest = Manifest("cpu", LENGTH, 999, [], [], sizes={}, **tokenizer_settings(tokenizer))
    saved = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    return PromptEncoder(saved, manifest)


def assert_same_chat(tokenizer, messages):
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert encoder_for(tokenizer).encode(messages, True) == expected


def sentencepiece(kind=transformers.LlamaTokenizer, **settings):
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", *(f"<0x{x:02X}>" for x in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    return kind(vocab=vocabulary, merges=[("▁", "a")], **settings)


SEPARATED = "{% for m in messages %}{{ bos_token }}{{ m.content }}<tool></s>{% endfor %}"
CUTTING = "{% for m in messages %}{{ m.content.split('<tool>') | join }}</s>{% endfor %}"


@pytest.mark.parametrize("make", [lm.byte_tokenizer, sentencepiece])
@pytest.mark.parametrize("template", [SEPARATED, CUTTING])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"split_special_tokens": True},
        {"add_bos_token": True, "add_eos_token": True},
        {"sanitize_control_tokens": True},
        {"sanitize_control_tokens": True, "chat_control_tokens": []},
    ],
    ids=",".join,
)
def test_special_tokens_that_the_user_types(make, template, settings, tmp_path):
    if "sanitize_control_tokens" in settings and not hasattr(make(), "sanitize_control_tokens"):
        pytest.skip("this release of transformers has no such setting")
    first = make()
    first.add_tokens(["<tool>"])
    first.save_pretrained(tmp_path)
    tokenizer = type(first).from_pretrained(tmp_path, chat_template=template, **settings)
    for text in ["a</s>b", "</s></s> a <s>", "a<tool>a", "<<tool>/s>", "a\U000f0000", "a b"]:
        assert encoder_for(tokenizer).encode(text, False) == tokenizer.encode(text)
        assert_same_chat(tokenizer, [{"role": "user", "content": text}] * 2)


@dataclasses.dataclass
class Message:
    role: str
    content: str | None = None


class Role(str, enum.Enum):
    USER = "user"


MESSAGES = [
    [{"role": "assistant", "content": None, "tool_calls": [{"arguments": {"x": None}}]}],
    [{"role": "assistant", "content": "a", "tool_calls": None}],
    [{"role": "assistant", "content": "a", "reasoning": "r", "thinking": None}],
    [{"role": "assistant", "thinking": "t", "reasoning_content": "r"}],
    [Message("user", "é"), Message("assistant")],
    [types.MappingProxyType({"role": Role.USER, "content": np.str_("a"), "n": np.bool_(False)})],
    [types.SimpleNamespace(model_dump=lambda: {"role": "user", "content": [np.ones(2), (1, 2.0)]})],
]


@pytest.mark.skipif(
    not hasattr(transformers.utils.chat_template_utils, "_normalize_chat_messages"),
    reason="this release of transformers gives messages to the template as they are",
)
@pytest.mark.parametrize("messages", MESSAGES)
def test_messages_as_apis_give_them(messages):
    template = "{% for m in messages %}{{ m.role }}{{ m.content }}{{ m | tojson }}{% endfor %}"
    assert_same_chat(lm.byte_tokenizer(template), messages)


def test_a_field_that_is_none_is_absent():
    template = "{% for m in messages %}<{{ m.content }}{{ m.tool_calls | length }}>{% endfor %}"
    encoder = encoder_for(lm.byte_tokenizer(template))
    messages = [{"content": None, "tool_calls": [{}]}, {"content": "a", "tool_calls": None}]
    assert encoder.encode(messages, True) == encoder.encode("<1><a0>", False)


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages | tojson(false, 2) }}{{ messages | tojson(separators=(',', ':')) }}",
        "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}",
        "{{ dict.fromkeys(['a']) }}{{ strftime_now(format='%Y') }}{{ eos_token }}{{ tools }}\n",
    ],
)
def test_what_templates_use(template):
    assert_same_chat(lm.byte_tokenizer(template), [{"role": "user", "content": "é"}])


@pytest.mark.parametrize("text", ["a b<FILL_ME>a", "<FILL_ME> a", "a<FILL_ME>", "a"])
def test_a_gap_to_fill(text):
    tokenizer = sentencepiece(transformers.CodeLlamaTokenizer)
    assert encoder_for(tokenizer).encode(text, False) == tokenizer.encode(text)


def words(vocabulary, normalizer=None, **settings):
    backend = tokenizers.Tokenizer(models.WordLevel({x: i for i, x in enumerate(vocabulary)}, "a"))
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **settings)


def test_spaces_are_cleaned_up_as_the_text_streams():
    vocabulary = ["a", "word", ".", ",", "'", "n", "t", "n't", "s", "'s", "ve", "?"]
    tokenizer, draws = words(vocabulary, clean_up_tokenization_spaces=True), random.Random(0)
    for _ in range(300):
        tokens = draws.choices(sorted(tokenizer.get_vocab().values()), k=9)
        text = Detokenizer(
            tokenizer.backend_tokenizer, [], tokenizer_settings(tokenizer)["clean_up_spaces"]
        )
        assert "".join([*map(text.add, tokens), text.rest()]) == tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("prompt", "chat"),
    [
        (lambda: "ab " * 7_000_000, False),
        (lambda: "a" * 20_000_000, True),
        (lambda: [{"role": "user", "content": "ab"}] * 20_000, True),
        (lambda: range(10**12), True),
    ],
)
def test_a_long_prompt_is_refused_unread(prompt, chat):
    encoder, read = encoder_for(lm.byte_tokenizer()), []
    tokenize = encoder._from_text
    encoder._from_text = lambda text, **more: read.append(len(text)) or tokenize(text, **more)
    with pytest.raises(ValueError, match=f"--max-length {LENGTH}"):
        encoder.encode(prompt(), chat)
    assert sum(read) < 20 * LENGTH


def test_a_long_prompt_that_fits_is_not_refused():
    tokenizer = words(
        "ab", normalizers.Replace("#", ""), chat_template="{{ messages[-1].content }}"
    )
    encoder = encoder_for(tokenizer)
    for filler in " #c":  # It is skipped, deleted, or fused into one unknown word.
        text = "b " * (LENGTH - 2) + filler * 100_000 + " b"
        assert encoder.encode(text, False) == tokenizer.encode(text)
    assert encoder.encode([{"content": "a " * 10**6}, {"content": "b"}], True) == [1]
    assert len(encoder.encode("b " * LENGTH, False)) == LENGTH
    with pytest.raises(ValueError, match=f"has {LENGTH + 1} tokens"):
        encoder.encode("b " * (LENGTH + 1), False)
