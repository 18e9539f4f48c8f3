"""Shrinks the default config of any causal language model, and keeps each kind of its layers."""

import torch
import transformers

from support.language_models import END, VOCABULARY

_MOST_PARAMETERS = 20_000_000
_LAYER_COUNTS = (
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "encoder_layers",
)
# Each value, and the names under which configs have it.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    128: "max_position_embeddings n_positions max_seq_len n_ctx context_length",
    64: "hidden_size n_embd d_model emb_dim embed_dim word_embed_proj_dim embedding_size lru_width",
    32: """intermediate_size ffn_dim n_inner d_ff dff ffn_hidden_size decoder_ffn_dim dim_ff
        encoder_ffn_dim intermediate_size_mlp moe_intermediate_size shared_intermediate_size
        shared_expert_intermediate_size moe_shared_expert_intermediate_size dense_intermediate_size
        expert_ffn_hidden_size mamba_d_head mamba_head_dim""",
    16: """head_dim d_head dim_head kv_channels global_head_dim swa_head_dim v_head_dim q_lora_rank
        kv_lora_rank linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim
        mamba_d_state ssm_state_size state_size hidden_size_per_layer_input""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window attention_chunk_size
        mamba_chunk_size chunk_size laurel_rank""",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads
        encoder_attention_heads num_key_value_heads num_local_experts num_experts n_routed_experts
        moe_num_experts mamba_n_heads mamba_num_heads linear_num_value_heads linear_num_heads""",
    2: """num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts index_n_heads
        linear_num_key_heads""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
# What the rules above leave inconsistent, or what a default config lacks.
_CHANGES = {
    "bamba": {"attn_layer_indices": [1]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_d_head": 32},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "ministral": {"head_dim": 16},
    # As published, its window spans all its positions. Only its cache slides, and not its mask.
    "moshi": {"sliding_window": 128},
    "nemotron": {"num_key_value_heads": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "rwkv": {"attention_hidden_size": 64},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"head_dim": 32},
}


def _shrunk(settings):
    counts = [settings[x] for x in _LAYER_COUNTS if isinstance(settings.get(x), int)]
    kinds = settings.get("layer_types") or settings.get("layers_block_type") or []
    # The first layer of each kind, or else the first two.
    kept = [kinds.index(x) for x in dict.fromkeys(kinds)]
    kept = kept if len(kept) > 1 else [0, 1]
    small = {}
    for name, value in settings.items():
        if name == "per_layer_config" and value:
            own = {int(i): _shrunk(x) for i, x in value.items()}
            value = {place: own[i] for place, i in enumerate(kept) if i in own}
        elif isinstance(value, dict) and name.endswith("config"):
            value = _shrunk(value)
        elif isinstance(value, list) and len(value) in (*counts, len(kinds)) and len(value) > 3:
            value = [min(value[i], _SMALL[name]) if name in _SMALL else value[i] for i in kept]
        elif type(value) is int and name in (*_LAYER_COUNTS, "depth"):
            value = len(kept)
        elif type(value) is int and name in _SMALL:
            value = min(value, _SMALL[name])
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id"):
            value = END
        elif name in ("initializer_range", "init_std"):
            value = 0.2  # The default makes attention uniform, which would hide a wrong mask.
        small[name] = value
    if small.get("qk_rope_head_dim") and "head_dim" in small:
        is_rotary = settings["head_dim"] == settings["qk_rope_head_dim"]
        small["head_dim"] = small["qk_rope_head_dim"] if is_rotary else small["head_dim"]
    small.pop("qk_head_dim", None)
    if "num_kv_shared_layers" in small:
        small["num_kv_shared_layers"] = 0
    return small | ({"is_decoder": True} if "is_decoder" in small else {})


def tiny_model(family):
    """Raises whatever `transformers` raises for a config that does not fit."""
    default = transformers.AutoConfig.for_model(family)
    settings = _shrunk(default.to_dict()) | _CHANGES.get(family, {})
    config = type(default).from_dict(settings)
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    options = {"attn_implementation": "eager", "dtype": torch.float32}
    model = transformers.AutoModelForCausalLM.from_config(config, **options).eval()
    for weight in model.parameters():
        # A router of zeros ties all its experts, and torch may choose any of them.
        if weight.ndim > 1 and not weight.any():
            torch.nn.init.normal_(weight, std=0.2)
    model.generation_config.forced_eos_token_id = None  # It would replace the last token.
    return model
