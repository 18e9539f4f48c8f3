"""Each family of models, from a checkpoint to the tokens of `transformers`."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from relax_blas import TextGenerator
from relax_blas.generation.compiling import compile_checkpoint
from relax_blas.generation.positions import longest_sequence
from support import language_models as lm

PROMPTS = [[5, 9, 200, 17, 33, 8, 120, 64, 77], [42], [7, 7, 250, 3]]
# The others differ from these only in operators that have tests of their own.
_SAMPLE = ("qwen3", "gemma2", "gpt2")


def compiled(model, folder, target):
    report = compile_checkpoint(
        str(lm.save(model, folder / "in")), folder / "out", 32, target=target
    )
    declined = [each for each in report.operations if not each.backend]
    # On a GPU, TVM runs the experts and the paged attention of a model in float32.
    if target.kind.name == "cuda" and model.dtype == torch.float32:
        declined = [
            x for x in declined if x.kind != "paged_attention" and "no experts" not in x.reason
        ]
    assert declined == []
    attentions = [
        x for x in report.operations if (x.kind, x.function) == ("paged_attention", "step")
    ]
    assert len(attentions) == model.config.num_hidden_layers
    return TextGenerator(folder / "out")


@pytest.mark.parametrize(
    "family",
    [pytest.param(x, marks=[] if x in _SAMPLE else pytest.mark.exhaustive) for x in lm.FAMILIES],
)
def test_greedy_tokens_of_prompts_of_different_lengths(target, tmp_path, family):
    model = lm.build(family)
    generator = compiled(model, tmp_path, target)
    expected = [lm.greedy(model, prompt, 12) for prompt in PROMPTS]
    assert lm.by_prompt(generator.tokens(PROMPTS, 12), 3) == expected
    assert lm.by_prompt(generator.tokens(PROMPTS[1:2], 12), 1) == expected[1:2]
    steps, taken = generator.tokens(PROMPTS[1:2], 12), []
    for _ in expected[1]:
        with ThreadPoolExecutor() as new_thread:
            taken.append(new_thread.submit(next, steps).result())
    assert lm.by_prompt(taken, 1) == expected[1:2]


def test_logits_in_bfloat16(target, tmp_path):
    """Wide enough for the decode kernels, and with a vocabulary that no tile divides."""
    wide = {"hidden_size": 512, "intermediate_size": 1024, "initializer_range": 0.05}
    model = lm.build("llama", torch.bfloat16, vocab_size=1031, **wide)
    generator, precise = compiled(model, tmp_path, target), copy.deepcopy(model).double()
    for size in (1, 20, 70) if target.kind.name == "cuda" else (1, 7):
        prompts = torch.randint(1031, (size, 5), generator=torch.Generator().manual_seed(size))
        lm.assert_as_accurate(generator, model, precise, prompts.tolist(), 5)


_YARN = {"rope_type": "yarn", "factor": 4.0}
_BANDS = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("rope", "longest"),
    [
        ({"rope_type": "default"}, 128),
        (_YARN, 512),
        (_YARN | {"original_max_position_embeddings": 100}, 400),
        (_YARN | {"original_max_position_embeddings": 32}, 128),
        ({"rope_type": "linear", "factor": 2.0}, 256),
        (_BANDS | {"factor": 8.0, "original_max_position_embeddings": 64}, 512),
        (_BANDS | {"factor": 8.0, "original_max_position_embeddings": 8}, 128),
        ({"rope_type": "dynamic", "factor": 4.0}, 128),
        (lm.FAMILIES["phi3"]["rope_parameters"] | {"factor": 2.0}, 128),
    ],
)
def test_the_length_that_a_rope_type_reaches(rope, longest):
    assert (
        longest_sequence(lm.build("llama", rope_parameters={"rope_theta": 1e4} | rope)) == longest
    )


def test_yarn_goes_past_max_position_embeddings(target, tmp_path):
    rope = _YARN | {"rope_theta": 1e4}
    model = lm.build("llama", max_position_embeddings=8, rope_parameters=rope)
    tokens = compiled(model, tmp_path, target).tokens(PROMPTS[:1], 23)
    assert lm.by_prompt(tokens, 1) == [lm.greedy(model, PROMPTS[0], 23)]
