"""`TextGenerator`, the commands, and the folder between them."""

import copy
import io
import itertools
import json
import os
import shutil

import pytest
import safetensors.torch
import torch

from relax_blas import TextGenerator
from relax_blas.cli import main
from relax_blas.frontends.errors import ModelError
from relax_blas.generation import chat, compiling, folder
from relax_blas.generation.detokenizer import Detokenizer
from relax_blas.weights import save_weights
from support import language_models as lm
from support.processes import run_python, run_without_extras

LENGTH = 48
ON_CPU = ["--target", "llvm", "--max-length", str(LENGTH)]


@pytest.fixture(scope="module")
def model():
    return lm.build("llama")


@pytest.fixture(scope="module")
def checkpoint(model, tmp_path_factory):
    return lm.save(model, tmp_path_factory.mktemp("mon modèle"), max_shard_size="20KB")


@pytest.fixture(scope="module")
def compiled(checkpoint, tmp_path_factory):
    first, moved = (tmp_path_factory.mktemp("out") / name for name in ("a", "b 'c' $d"))
    assert main(["compile", str(checkpoint), "-o", str(first), *ON_CPU]) == 0
    return first.rename(moved)


@pytest.fixture(scope="module")
def generator(compiled):
    return TextGenerator(compiled)


def reply(model, prompt, count):
    tokenizer, messages = lm.byte_tokenizer(), [{"role": "user", "content": prompt}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    return tokenizer.decode(lm.greedy(model, ids, count), skip_special_tokens=True)


def assert_one_line(capsys, arguments, *words):
    assert main(list(map(str, arguments))) == 1
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1 and all(word in err for word in words), err


def test_the_command_prints_only_new_text_and_needs_no_torch(model, compiled):
    done = run_python(
        """
        from relax_blas.cli import main
        assert main(sys.argv[1:]) == 0
        assert not {"torch", "transformers"} & sys.modules.keys()
        """,
        *("generate", compiled, "--prompt", "{{ héllo }}", "--max-new-tokens", 9),
        env={**os.environ, "PYTHONUTF8": "1"},
    )
    assert done.stdout.splitlines() == (reply(model, "{{ héllo }}", 9) + "\n").splitlines()
    assert "tokens/s" in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.parametrize("runtime_only", ["0", "1"])
def test_a_compiled_folder_needs_no_extra(model, compiled, runtime_only, monkeypatch):
    monkeypatch.setenv("TVM_USE_RUNTIME_LIB", runtime_only)
    done = run_without_extras("generate", compiled, "--prompt", "hello", "--max-new-tokens", 9)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == (reply(model, "hello", 9) + "\n").splitlines()


def test_text_for_one_prompt_or_many(model, generator):
    prompts = ["a", "a longer one", [{"role": "user", "content": "a"}]]
    expected = [reply(model, text, 8) for text in ("a", "a longer one", "a")]
    assert generator.generate(prompts, 8) == expected
    assert generator.generate("a", 8) == "".join(generator.stream("a", 8)) == expected[0]
    assert generator.encode("ab", chat=False) == lm.byte_tokenizer().encode("ab")
    assert (generator.generate([], 8), generator.generate("a", 0)) == ([], "")


def test_a_sequence_stops_at_its_end_and_the_others_go_on(model, compiled, tmp_path):
    prompts = [[5, 6, 7], [9]]
    whole = [lm.greedy(model, prompt, 8) for prompt in prompts]
    end = next(token for token in whole[0][2:] if token not in whole[1])
    manifest = shutil.copytree(compiled, tmp_path / "m") / folder.MANIFEST
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"end_tokens": [end]}))
    steps = TextGenerator(manifest.parent).tokens(prompts, 8)
    assert lm.by_prompt(steps, 2) == [whole[0][: whole[0].index(end) + 1], whole[1]]


def test_a_prompt_that_fills_the_cache_does_not_shorten_another(model, generator):
    prompts = [list(range(4, LENGTH + 2)), [9], list(range(4, LENGTH + 4))]
    expected = [lm.greedy(model, prompt, n) for prompt, n in zip(prompts, (3, 6, 1), strict=True)]
    assert lm.by_prompt(generator.tokens(prompts, 6), 3) == expected
    assert generator.statistics.reached_max_length


def test_more_prompts_than_a_batch_holds(model, generator):
    count = folder.MAX_SEQUENCES + 1
    assert (
        lm.by_prompt(generator.tokens([[8]] * count, 3), count)
        == [lm.greedy(model, [8], 3)] * count
    )


def test_an_earlier_stream_goes_on_beside_a_later_call(model, generator):
    first = generator.tokens([[5]], 9)
    taken = [next(first)]
    assert generator.generate("a", 2) == reply(model, "a", 2)
    assert lm.by_prompt([*taken, *first], 1) == [lm.greedy(model, [5], 9)]


def test_the_commands_settings(compiled, generator, capsys, monkeypatch):
    settings = {"temperature": 2, "top_k": 30, "min_p": 0.01, "repetition_penalty": 1.2, "seed": 1}
    flags = [x for name, value in settings.items() for x in (f"--{name}".replace("_", "-"), value)]
    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": "a"}]
    whole = generator.generate(messages, 12, logit_bias={70: 4.0}, **settings)
    flags += [
        "--logit-bias",
        "70=4",
        "--system",
        "s",
        f"--stop={whole[-1]}",
        "--max-new-tokens",
        12,
    ]
    monkeypatch.setattr("sys.stdin", io.StringIO("a"))
    assert main(list(map(str, ["generate", compiled, *flags]))) == 0
    assert capsys.readouterr().out == whole.partition(whole[-1])[0] + "\n"


def test_a_conversation_on_a_terminal(compiled, generator, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n\nb\n"))
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    assert main(["generate", str(compiled), "--max-new-tokens", "2"]) == 0
    turns = [("user", "a"), ("assistant", first := generator.generate("a", 2)), ("user", "b")]
    second = generator.generate([{"role": role, "content": text} for role, text in turns], 2)
    assert capsys.readouterr().out == f"> {first}\n> > {second}\n> \n"


def test_a_character_that_is_split_over_tokens_comes_whole():
    tokenizer = lm.byte_tokenizer().backend_tokenizer
    text = Detokenizer(tokenizer, tokenizer.encode("日本語").ids)
    pieces = [text.add(token) for token in tokenizer.encode("a€ 😀").ids]
    assert [piece for piece in pieces if piece] + [text.rest()] == ["a", "€", " ", "😀", ""]


@pytest.mark.parametrize(
    "template",
    ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}", "{{ raise_exception('no') }}"],
)
def test_a_template_stays_in_its_sandbox(template):
    with pytest.raises(ModelError, match="chat template failed"):
        list(chat.render_in_pieces(template, [], {}))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--prompt", "x" * LENGTH], f"--max-length {LENGTH}"),
        (["--prompt", "", "--raw"], "empty"),
        (["--prompt", "\udcff"], "UTF-8"),
        (["--prompt", "a", "--temperature", "-1"], "temperature"),
        (["--prompt", "a", "--top-p", "0"], "top-p"),
        (["--prompt", "a", "--json-schema", "{"], "--json-schema"),
        (["--prompt", "a", "--max-length", "9"], "already compiled"),
    ],
)
def test_a_bad_request_gets_one_line(compiled, capsys, options, words):
    assert_one_line(capsys, ["generate", compiled, *options], words)


def _zeroed(share):
    def damage(path):
        content = bytearray(path.read_bytes())
        start = int(share * (len(content) - 256))
        while not any(content[start : start + 256]):
            start -= 256
        content[start : start + 256] = bytes(256)
        path.write_bytes(content)

    return damage


@pytest.mark.parametrize("name", folder.FILES)
@pytest.mark.parametrize(
    "damage", [os.remove, lambda path: os.truncate(path, 100), *map(_zeroed, (0, 0.3, 0.6, 1))]
)
def test_a_damaged_folder_gets_one_line(compiled, tmp_path, capsys, name, damage):
    damage(shutil.copytree(compiled, tmp_path / "m") / name)
    assert_one_line(capsys, ["generate", tmp_path / "m", "--prompt", "a"], name)


def test_the_weights_of_another_model_are_refused(compiled, tmp_path, capsys):
    path = shutil.copytree(compiled, tmp_path / "m") / folder.WEIGHTS
    with safetensors.safe_open(path, "numpy") as file:
        names = [name for name, _ in json.loads(file.metadata()["relax_blas.parameters"])]
        arrays = {name: -file.get_tensor(name) for name in names}
    save_weights(arrays, path)
    assert_one_line(capsys, ["generate", path.parent, "--prompt", "a"], path.name, "checksum")


def test_a_newer_format_asks_for_an_upgrade(tmp_path, capsys):
    (tmp_path / folder.MANIFEST).write_text('{"format": 3}')
    assert_one_line(capsys, ["generate", tmp_path, "--prompt", "a"], "format 3", "upgrade")


@torch.no_grad()
def test_an_overflow_is_an_error(target, tmp_path):
    model, all_nan, one_infinite = lm.build("llama", torch.float16, tie_word_embeddings=False), 7, 8
    embedding, layer = model.model.embed_tokens.weight, model.model.layers[0]
    # Each of the two tokens has a channel to itself, which overflows in the norm or in the head.
    embedding[:, :2] = layer.self_attn.o_proj.weight[:2] = layer.mlp.down_proj.weight[:2] = 0
    embedding[all_nan, 0] = embedding[one_infinite, 1] = 100
    model.model.norm.weight[0] = model.lm_head.weight[9, 1] = 6e4
    model.lm_head.weight[:, 0] = 0
    compiling.compile_model(model, lm.byte_tokenizer(), tmp_path, LENGTH, target)
    generator = TextGenerator(tmp_path)
    assert len(list(generator.tokens([[5], [6]], 3))) == 6
    for bad, temperature in itertools.product((all_nan, one_infinite), (0, 1)):
        with pytest.raises(ValueError, match="logits are not finite"):
            list(generator.tokens([[5], [5, bad]], 3, temperature=temperature))
    # A later step, which a GPU launches before it has read the bad token's logits.
    for bad in (all_nan, one_infinite):
        good = generator.tokens([[5]], 9, logit_bias={6: 99})
        with pytest.raises(ValueError, match="logits are not finite"):
            generator.generate([[5]], 9, logit_bias={bad: 99})
        assert lm.by_prompt(good, 1) == [[6] * 9]


def _configured(**changes):
    def change(path):
        config = json.loads((path / "config.json").read_text())
        (path / "config.json").write_text(json.dumps(config | changes))
        (path / "own.py").write_text(f"open({str(path / 'ran')!r}, 'w')")

    return change


def _without_a_weight(path):
    shard = max(path.glob("*.safetensors"))
    tensors = safetensors.torch.load(shard.read_bytes())
    safetensors.torch.save_file(dict(list(tensors.items())[1:]) | {"x": torch.ones(1)}, shard)


FAULTS = {
    "are missing": lambda path: min(path.glob("*.safetensors")).unlink(),
    "cannot read": lambda path: os.truncate(min(path.glob("*.safetensors")), 999),
    "lacks 1 of": _without_a_weight,
    "tokenizer.json is missing": lambda path: (path / "tokenizer.json").unlink(),
    "generation_config.json": lambda path: os.truncate(path / "generation_config.json", 9),
    "does not fit": _configured(intermediate_size=32),
    "not a causal": _configured(model_type="vit"),
    "an encoder-decoder": _configured(model_type="bart", is_encoder_decoder=True),
    "quantized by hqq": _configured(quantization_config={"quant_method": "hqq"}),
    "never run": _configured(model_type="own", auto_map={"AutoConfig": "own.Config"}),
    "--max-length must be from 4 to 16": _configured(max_position_embeddings=16),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_bad_checkpoint_gets_one_line_and_replaces_nothing(
    checkpoint, compiled, tmp_path, capsys, words
):
    source, out = (
        shutil.copytree(x, tmp_path / name) for x, name in [(checkpoint, "in"), (compiled, "out")]
    )
    FAULTS[words](source)
    assert_one_line(capsys, ["compile", source, "-o", out, *ON_CPU], words)
    assert sorted(os.listdir(tmp_path)) == ["in", "out"] and not (source / "ran").exists()
    assert folder.read_manifest(out) == folder.read_manifest(compiled)


def test_only_a_compiled_folder_is_replaced(checkpoint, compiled, tmp_path, capsys):
    assert_one_line(capsys, ["compile", checkpoint, "-o", checkpoint], "is not replaced")
    out = shutil.copytree(compiled, tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    with folder.replacing(out) as new:
        (new / folder.MANIFEST).write_text("new")
        assert folder.read_manifest(out)
    assert {path.name: path.read_text() for path in out.iterdir()} == {
        folder.MANIFEST: "new",
        "notes.txt": "mine",
    }


def test_a_checkpoint_and_its_adapter_are_compiled_once(model, checkpoint, tmp_path, monkeypatch):
    adapted, layer = copy.deepcopy(model), "model.layers.0.mlp.down_proj"
    factors = {
        f"{layer}.lora_A.weight": torch.randn(2, 64),
        f"{layer}.lora_B.weight": torch.randn(32, 2),
    }
    safetensors.torch.save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 2}')
    adapted.get_submodule(layer).weight.data += torch.matmul(*reversed(factors.values()))
    options = {"target": "llvm", "max_length": LENGTH, "adapter": tmp_path}
    for _ in range(2):
        generator = TextGenerator(checkpoint, **options)
        assert generator.generate("a", 6) == reply(adapted, "a", 6) != reply(model, "a", 6)
        monkeypatch.setattr(compiling, "compile_checkpoint", lambda *_, **__: 1 / 0)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 3}')
    with pytest.raises(ZeroDivisionError):
        TextGenerator(checkpoint, **options)
