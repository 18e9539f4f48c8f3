"""Every causal family, plain or quantized, is read from the names that its checkpoints use."""

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from relax_blas.generation.checkpoints import load_model
from support import checkpoint_formats as formats
from support import language_models as lm

# A renamed head, a vision tower that is kept and one that is left out, experts with a router's
# buffer, layers that are split, and filters that are joined.
_SAMPLE = ("gpt_neox", "gemma3", "mllama", "exaone_moe", "hrm_text", "olmo_hybrid")
_SIZES = {
    64: "hidden_size n_embd d_model word_embed_proj_dim intermediate_size ffn_dim ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size output_channels",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "q_lora_rank kv_lora_rank hidden_size_per_layer_input image_size mlp_dim",
    16: "head_dim global_head_dim v_head_dim patch_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_attention_heads n_head attention_heads num_key_value_heads num_kv_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts mm_tokens_per_image",
    2: "num_hidden_layers n_layer num_layers num_experts_per_tok moe_k num_blocks",
    1: "n_group topk_group first_k_dense_replace n_shared_experts n_input_layers "
    "n_recurrent_layers",
    0: "bos_token_id eos_token_id num_kv_shared_layers n_output_layers",
    None: "pad_token_id",
    lm.VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}


def shrunk(settings):
    """A default config's settings at a tiny size. Those for each layer are cut to two layers."""
    layers, small = settings.get("num_hidden_layers"), {}
    for name, value in settings.items():
        if name in ("per_layer_config", "qk_head_dim"):  # A config derives them from the others.
            continue
        if isinstance(value, dict) and name.endswith("_config"):
            small[name] = shrunk(value)
        elif isinstance(value, list) and len(value) == layers:
            small[name] = [_SMALL[name]] * 2 if name in _SMALL else [value[0], value[-1]]
        else:
            small[name] = _SMALL.get(name, value)
    return small


def tiny(family):
    kind = transformers.CONFIG_MAPPING[family]
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[kind]
    # Such a checkpoint also has towers, which the causal model leaves out.
    is_text_part = causal.config_class is kind.sub_configs.get("text_config")
    auto = transformers.AutoModelForImageTextToText
    auto = auto if is_text_part else transformers.AutoModelForCausalLM
    try:
        config = kind.from_dict(shrunk(kind().to_dict()))
        with torch.device("meta"):
            size = auto.from_config(config).num_parameters()
    except Exception as error:  # noqa: BLE001
        pytest.skip(f"its default config cannot be shrunk: {error!r:.80}")
    if size > 3e7 or config.is_encoder_decoder:
        pytest.skip("it stays large, or has an encoder")
    torch.manual_seed(0)
    model = auto.from_config(config).float()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_()
    return model


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(x, marks=[] if x in _SAMPLE else pytest.mark.exhaustive)
        for x in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    ],
)
def test_each_tensor_reaches_its_place(tmp_path, family):
    model = tiny(family)
    plain = lm.save(model, tmp_path / "plain")
    expected = transformers.AutoModelForCausalLM.from_pretrained(plain)
    formats.assert_same_weights(load_model(plain, None), expected)
    for name in "gptq", "fp8":
        expected = formats.save_quantized(model, tmp_path / name, name)
        read = load_model(tmp_path / name, None)
        assert any(key.endswith("_codes") for key in read.state_dict())
        formats.assert_same_weights(read, expected)
