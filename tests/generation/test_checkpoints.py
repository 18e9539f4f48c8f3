"""Each tensor of a checkpoint is used, known to be harmless, or refused by name."""

import io
import json
import re

import pytest
import safetensors.torch
import torch

from relax_blas.frontends.errors import ModelError
from relax_blas.generation.checkpoint_files import locate
from relax_blas.generation.checkpoints import load_model, load_tokenizer
from support import checkpoint_formats as formats
from support import language_models as lm
from support.processes import run_python

LAYER = "model.layers.0"
Q_PROJ = f"{LAYER}.self_attn.q_proj"
both_kinds = pytest.mark.parametrize("name", [None, "fp8"], ids=["plain", "quantized"])


def saved(folder, name, family="llama", **changes):
    """Returns the model with the values that the checkpoint holds."""
    model = lm.build(family, **changes)
    if name:
        return formats.save_quantized(model, folder, name)
    lm.save(model, folder)
    return model


@both_kinds
def test_harmless_tensors_are_left_out(tmp_path, name):
    expected = saved(tmp_path, name, num_nextn_predict_layers=1)
    harmless = [
        *(f"{LAYER}.self_attn.{x}" for x in ("rotary_emb.inv_freq", "masked_bias", "k_scale")),
        *("model.layers.1.eh_proj.weight", "mtp.fc.weight", "v_head.summary.weight"),
        *("vision_tower.patch.weight", "model.multi_modal_projector.linear.weight"),
        *([f"{Q_PROJ}.input_scale"] if name else []),
    ]
    with formats.changed_tensors(tmp_path) as tensors:
        tensors |= {key: torch.ones(4) for key in harmless} | {f"{Q_PROJ}.bias": torch.zeros(32)}
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    formats.assert_same_weights(load_model(tmp_path, None), expected)


@both_kinds
@pytest.mark.parametrize(
    "key",
    [
        f"{Q_PROJ}.bias",
        f"{Q_PROJ}.pre_quant_scale",
        f"{Q_PROJ}.lora_A.weight",
        f"{Q_PROJ}.weight_zero_point",
        f"{LAYER}.self_attn.q_norm.weight",
        f"{LAYER}.mlp.act_fn.scales",
        "model.layers.1.input_layernorm.weight",
        "model.norm.weight_scale",
        "norm.weight",  # A second value for model.norm.weight.
    ],
)
def test_any_other_tensor_is_refused_by_name(tmp_path, name, key):
    saved(tmp_path, name)
    with formats.changed_tensors(tmp_path) as tensors:
        tensors[key] = torch.full([32], 2.0)
    with pytest.raises(ModelError, match=rf" {key}\b"):
        load_model(tmp_path, None)


def test_a_refusal_is_one_line_whatever_transformers_imports(tmp_path):
    saved(tmp_path / "in", None)
    with formats.changed_tensors(tmp_path / "in") as tensors:
        tensors["stray"] = torch.ones(1)
    code = "import torch; from relax_blas.cli import main; assert main() == 1"
    done = run_python(code, "compile", tmp_path / "in", "-o", tmp_path / "out", "--target", "llvm")
    assert re.fullmatch("relax-blas: .* as stray\n", done.stderr)


@both_kinds
def test_a_missing_buffer_is_refused_by_name(tmp_path, name):
    saved(tmp_path, name, "deepseek_v3")
    with formats.changed_tensors(tmp_path) as tensors:
        del tensors[f"{LAYER}.mlp.gate.e_score_correction_bias"]
    with pytest.raises(ModelError, match=r"lacks 1 of .*e_score_correction_bias"):
        load_model(tmp_path, None)


@both_kinds
def test_either_of_two_tied_weights_fills_both(tmp_path, name):
    expected = saved(tmp_path, name)
    with formats.changed_tensors(tmp_path) as tensors:
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    read = load_model(tmp_path, None)
    formats.assert_same_weights(read, expected)
    assert read.lm_head.weight is read.model.embed_tokens.weight


@both_kinds
def test_the_file_that_the_config_names_has_the_weights(tmp_path, name):
    expected = saved(tmp_path, name)
    (tmp_path / "model.safetensors").rename(tmp_path / "tuned.safetensors")
    safetensors.torch.save_file({"x": torch.ones(1)}, tmp_path / "model.safetensors")
    formats.change_json(tmp_path / "config.json", transformers_weights="tuned.safetensors")
    formats.assert_same_weights(load_model(tmp_path, None), expected)


@pytest.mark.pretrained
def test_a_published_checkpoint_with_old_masks():
    from transformers import AutoModelForCausalLM

    name = "distilbert/distilgpt2"
    read = load_model(locate(name), None)
    formats.assert_same_weights(read, AutoModelForCausalLM.from_pretrained(name))


def add_adapter(folder, layer=Q_PROJ, **changes):
    """Returns the product of its two factors."""
    down, up = torch.randn(4, 32), torch.randn(32, 4)
    factors = {"lora_A": down, "lora_B": up}
    tensors = {f"base_model.model.{layer}.{name}.weight": x for name, x in factors.items()}
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 2, "use_dora": False} | changes
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return up @ down


@pytest.mark.parametrize(
    ("changes", "scaling"),
    [({}, 0.5), ({"use_rslora": True}, 1), ({"alpha_pattern": {"proj": 1, "q_proj": 8}}, 2)],
)
def test_an_adapter_is_merged(tmp_path, changes, scaling):
    expected = saved(tmp_path, None)
    expected.get_submodule(Q_PROJ).weight.data += scaling * add_adapter(tmp_path, **changes)
    formats.assert_same_weights(load_model(tmp_path, None), expected)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        (None, {"use_dora": True}, "use_dora=True"),
        (None, {"peft_type": "IA3"}, "peft_type=IA3"),
        (None, {"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        (None, {"layer": "model.layers.7.mlp.up_proj"}, "layers.7.mlp.up_proj.lora_A"),
        (None, {"layer": f"{LAYER}.mlp.up_proj"}, "up_proj.lora_A.* does not fit"),
        ("fp8", {}, "adapter_model.safetensors: .*q_proj.weight is quantized"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path, name, changes, words):
    saved(tmp_path, name)
    add_adapter(tmp_path, **changes)
    with pytest.raises(ModelError, match=words):
        load_model(tmp_path, None)


@pytest.mark.parametrize("lost", ["adapter_config.json", "adapter_model.safetensors"])
def test_half_an_adapter_is_refused(tmp_path, lost):
    saved(tmp_path, None), add_adapter(tmp_path)
    (tmp_path / lost).unlink()
    with pytest.raises(ModelError, match=f"{lost} .* missing"):
        load_model(tmp_path, None)


def test_a_tokenizer_from_sentencepiece_alone(tmp_path):
    library, text = pytest.importorskip("sentencepiece"), "the sky is blue and the sea is green"
    settings = {"model_type": "bpe", "vocab_size": 290, "byte_fallback": True, "minloglevel": 2}
    trained = io.BytesIO()
    library.SentencePieceTrainer.train(
        sentence_iterator=iter([text]), model_writer=trained, **settings
    )
    lm.build("llama").config.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(trained.getvalue())
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    own, prompt = library.SentencePieceProcessor(model_proto=trained.getvalue()), "the blue € sea"
    backend = load_tokenizer(tmp_path).backend_tokenizer
    assert backend.encode(prompt, add_special_tokens=False).ids == own.encode(prompt)
