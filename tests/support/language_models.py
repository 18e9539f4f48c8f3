"""Tiny causal models with random weights, saved as a checkpoint with a tokenizer."""

import tokenizers
import torch
import transformers

VOCABULARY, END = 260, 0
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}\n[{{ message.role }}]{{ message.content }}"
    "{% endfor %}\n{% if add_generation_prompt %}[reply]{% endif %}"
)
_WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0, 1.5, 2.0, 2.5],
    "long_factor": [9.0] * 4,
}
_SWITCHING = {"original_max_position_embeddings": 12}
_ROUTED = {"num_experts_per_tok": 3, "moe_intermediate_size": 32}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {"head_dim": 16, "num_hidden_layers": 1},
    "gemma": {"head_dim": 16},
    "gemma2": {"head_dim": 16, "attn_logit_softcapping": 0.5, **_WINDOWED},
    "gemma3_text": {"head_dim": 16, **_WINDOWED},
    "phi": {},
    "phi3": {"rope_parameters": _LONGROPE | _SWITCHING, **_SWITCHING},
    "mistral": {"sliding_window": 6},
    "gpt2": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 8, "norm_topk_prob": True, **_ROUTED},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, **_WINDOWED},
    "deepseek_v3": {
        **{"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0},
        **{"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16},
        **{"v_head_dim": 16, "num_key_value_heads": 4, **_ROUTED},
    },
}
_SHARING = {"num_kv_shared_layers": 2, "num_hidden_layers": 4, "sliding_window": 6, "head_dim": 16}
_SHARING |= {"layer_types": _WINDOWED["layer_types"] * 2, "hidden_size_per_layer_input": 8}
_SHARING |= {"vocab_size_per_layer_input": VOCABULARY}
_MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 32, "mamba_chunk_size": 8}
# Those whose cache or positions differ from the ones above.
FAMILIES |= {
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 64}
    | {"init_std": 0.3, "is_encoder_decoder": False, "forced_eos_token_id": None},
    "gemma3n_text": _SHARING
    | {"activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0], "laurel_rank": 8},
    "gemma4_text": _SHARING | {"global_head_dim": 32},
    "llama4_text": {"head_dim": 16, "attention_chunk_size": 8, "floor_scale": 4, "attn_scale": 1.0}
    | {
        "num_hidden_layers": 2,
        "no_rope_layer_interval": 2,
        "moe_layers": [],
        "intermediate_size_mlp": 64,
    },
    "phimoe": {"num_local_experts": 4, **_SWITCHING}
    | {"rope_parameters": _LONGROPE | _SWITCHING | {"short_mscale": 1.0, "long_mscale": 1.5}},
    "qwen3_5_text": {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "head_dim": 16}
    | {"linear_key_head_dim": 32, "linear_value_head_dim": 16}
    | {"layer_types": ["linear_attention", "full_attention"]},
    "granitemoehybrid": _MAMBA_2 | {"layer_types": ["mamba", "attention"], "num_local_experts": 0},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 8},
}
MIXTURES = ("mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3")


def build(family, dtype=torch.float32, **changes):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2 if "layer_types" in FAMILIES.get(family, ()) else 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 128,
        # The default of 0.02 makes attention uniform, which would hide a wrong mask or position.
        "initializer_range": 0.3,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": END,
        "pad_token_id": END,
    }
    config = transformers.AutoConfig.for_model(
        family, **settings | FAMILIES.get(family, {}) | changes
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return model.eval().to(dtype)


def byte_tokenizer(template=TEMPLATE):
    names = ["</s>", "<s>", "<a>", "<b>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(names)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", bos_token="<s>", chat_template=template
    )


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    byte_tokenizer().save_pretrained(folder)
    return folder


def greedy(model, prompt, count, **settings):
    ids = torch.tensor([prompt], device=model.device)
    results = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **settings
    )
    return results[0, len(prompt) :].tolist()


def by_prompt(steps, count):
    tokens = [[] for _ in range(count)]
    for index, token in steps:
        tokens[index].append(token)
    return tokens


@torch.no_grad()
def assert_as_accurate(generator, model, exact, prompts, count):
    """The likeliest tokens' log-probabilities err at most twice as much as those of `model`."""
    ours, theirs = [], []
    for prompt, reply in zip(prompts, generator.generate(prompts, count, logprobs=20), strict=True):
        ids = torch.tensor([prompt + reply.tokens[:-1]])
        own, wanted = (
            x(ids).logits[0, len(prompt) - 1 :].double().log_softmax(1) for x in (model, exact)
        )
        theirs.append((own - wanted).abs().max())
        for token, top, row in zip(reply.tokens, reply.top_logprobs, wanted, strict=True):
            assert token == next(iter(top))
            ours += [abs(value - row[each]) for each, value in top.items()]
            ours.append(abs(top[token] - row.max()))
    assert max(ours) <= 2 * max(theirs)
