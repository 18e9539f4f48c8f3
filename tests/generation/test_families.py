"""Each family of models, from a checkpoint to the tokens of `transformers`."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers

from relax_blas import ModelError, TextGenerator
from relax_blas.frontends.torch.importer import exported
from relax_blas.generation import paged_runner, repeats, tracing
from relax_blas.generation.compiling import compile_checkpoint, compile_model
from relax_blas.generation.folder import read_manifest
from relax_blas.generation.independence import check_independence
from relax_blas.generation.packed_layers import cache_argument
from relax_blas.generation.positions import longest_sequence
from relax_blas.generation.scheduler import Group, Scheduler
from support import language_models as lm
from support.emulated_sampler import runner_as_on_a_gpu
from support.tiny_configs import tiny_model

PROMPTS = [[5, 9, 200, 17, 33, 8, 120, 64, 77], [42], [7, 7, 250, 3]]
# The others differ from these only in operators that have tests of their own.
_SAMPLE = ("gpt2", "bart", "lfm2")


def compiled(model, folder, target):
    report = compile_checkpoint(
        str(lm.save(model, folder / "in")), folder / "out", 32, target=target
    )
    declined = [each for each in report.operations if not each.backend]
    # On a GPU, TVM runs the experts of a model in float32.
    if target.kind.name == "cuda" and model.dtype == torch.float32:
        declined = [each for each in declined if "no experts" not in each.reason]
    assert declined == []
    generator = TextGenerator(folder / "out")
    has_pages = any(each.kind == "paged_attention" for each in report.operations)
    assert generator._manifest.page_size and has_pages == (model.config.model_type != "mamba")
    return generator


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


def test_heads_that_a_gpu_pads(target, tmp_path, monkeypatch):
    as_on_a_gpu = partial(tracing._head_multiple, "cuda")
    monkeypatch.setattr(tracing, "_head_multiple", lambda _, kv_dtype: as_on_a_gpu(kv_dtype))
    model = lm.build("llama", head_dim=10)
    generator = compiled(model, tmp_path, target)
    assert {size for *_, size in generator._manifest.caches} == {16}
    expected = [lm.greedy(model, prompt, 12) for prompt in PROMPTS]
    assert lm.by_prompt(generator.tokens(PROMPTS, 12), 3) == expected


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


@pytest.mark.parametrize(("family", "function"), [("bloom", "decode"), ("xglm", "extend")])
def test_a_model_with_its_own_attention_runs_one_sequence_at_a_time(
    target, tmp_path, caplog, family, function
):
    model = lm.build(family) if family == "bloom" else tiny_model(family)
    model.generation_config.eos_token_id = lm.END
    compile_model(model, lm.byte_tokenizer(), tmp_path, 32, target)
    assert "one sequence at a time" in caplog.text
    assert function in read_manifest(tmp_path).functions
    generator, penalties = TextGenerator(tmp_path), [1.0, 3.0, 1.0]
    pairs = zip(PROMPTS, penalties, strict=True)
    expected = [lm.greedy(model, x, 12, repetition_penalty=penalty) for x, penalty in pairs]
    assert lm.by_prompt(generator.tokens(PROMPTS, 12, repetition_penalty=penalties), 3) == expected


@pytest.mark.parametrize(
    ("mix", "words"),
    [
        (lambda x, _: x.cumsum(0), "cumsum across"),
        (lambda x, _: x - x.mean(0), "across"),
        (lambda x, _: torch.cat([x[:1], x[:-1]]), "across"),
        (lambda x, _: x @ x.T @ x, "across"),
        (lambda x, _: x + torch.arange(x.shape[0])[:, None], "positions"),
        (lambda x, offsets: x + (torch.arange(x.shape[0]) + offsets)[:, None], None),
        (lambda x, _: x.cumsum(1)[torch.arange(x.shape[0]).repeat_interleave(2)], None),
    ],
)
def test_tokens_that_are_mixed_outside_attention_cannot_be_packed(mix, words):
    class Model(torch.nn.Module):
        def forward(self, ids, offsets, logit_rows, query_starts):
            return mix(ids[:, None] * torch.ones(4), offsets)[logit_rows]

    tokens, examples = {0: torch.export.Dim.DYNAMIC}, tuple(map(torch.arange, (5, 5, 2, 3)))
    graph = exported(Model(), examples, (tokens, tokens, None, None)).graph
    with pytest.raises(ModelError, match=words) if words else contextlib.nullcontext():
        check_independence(graph, {x.name: x for x in graph.find_nodes(op="placeholder")})


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen3_5_text", "granitemoehybrid"])
def test_a_state_is_carried_over_chunks_and_rebuilt_after_preemption(
    target, tmp_path, monkeypatch, family
):
    model = lm.build(family)
    compile_model(model, lm.byte_tokenizer(), tmp_path, 128, target)
    limits = TextGenerator(tmp_path)._engine.runner.limits
    small = replace(limits, step_tokens=8, sequences=3, groups=(Group(3),))
    monkeypatch.setattr(paged_runner, "plan_limits", lambda *_: small)
    prompts = [list(range(4, 64)), list(range(90, 150)), *PROMPTS]
    expected = [lm.greedy(model, prompt, 12) for prompt in prompts]
    generator = TextGenerator(tmp_path)
    assert lm.by_prompt(generator.tokens(prompts, 12), 5) == expected
    if target.kind.name == "llvm":
        runner = runner_as_on_a_gpu(generator._engine.runner._model, tmp_path, monkeypatch)
        generator._engine.runner, generator._engine.scheduler = runner, Scheduler(small)
        assert lm.by_prompt(generator.tokens(prompts, 12), 5) == expected


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["mistral3", "qwen3_vl"])
def test_the_text_part_of_a_model_that_also_sees(target, tmp_path, family):
    text = lm.build("mistral" if family == "mistral3" else "qwen3").config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1}
    if family == "qwen3_vl":
        text |= {"rope_parameters": text["rope_parameters"] | {"mrope_section": [4, 2, 2]}}
        vision |= {"num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": []}
        del text["model_type"]
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    tokens = compiled(model, tmp_path, target).tokens(PROMPTS, 8)
    assert lm.by_prompt(tokens, 3) == [lm.greedy(model, prompt, 8) for prompt in PROMPTS]


@pytest.mark.exhaustive
def test_an_fp8_cache_has_the_error_of_rounded_keys_and_values(target, tmp_path):
    class Rounding(transformers.DynamicCache):
        def update(self, keys, values, *others, **options):
            rounded = (x.to(torch.float8_e4m3fn).to(x.dtype) for x in (keys, values))
            return super().update(*rounded, *others, **options)

    model = lm.build("qwen3", torch.bfloat16, head_dim=64, initializer_range=0.1)
    generator = TextGenerator(
        lm.save(model, tmp_path), kv_dtype="fp8", max_length=96, target=target
    )
    assert {dtype for dtype, _, _ in generator._manifest.caches} == {"float8_e4m3fn"}

    def rounding(ids):
        return model(ids, **{cache_argument(model): Rounding()})

    prompts = [*PROMPTS, list(range(4, 66))]
    lm.assert_as_accurate(generator, rounding, copy.deepcopy(model).double(), prompts, 5)


def test_only_a_layer_that_computes_the_same_is_copied(cpu, tmp_path, monkeypatch):
    """These layers differ only in their weights, and one also in a number."""
    model, copied = lm.build("llama", num_hidden_layers=4), []
    model.model.layers[2].self_attn.scaling *= 3
    repeat = repeats._repeat
    monkeypatch.setattr(repeats, "_repeat", lambda *x: copied.append(None) or repeat(*x))
    compile_model(model, lm.byte_tokenizer(), tmp_path, 32, cpu.target)
    tokens = lm.by_prompt(TextGenerator(tmp_path).tokens(PROMPTS, 12), 3)
    assert (tokens, len(copied)) == ([lm.greedy(model, prompt, 12) for prompt in PROMPTS], 2)
