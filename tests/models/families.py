"""Tiny models that differ in the ways that matter to a prefix tree."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests import tiny

_WINDOW = {"sliding_window": 6}
_MIXED_LAYERS = {**_WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10_000.0,
    "short_factor": [1.0] * 4,
    "long_factor": [1.0, 3.0, 5.0, 9.0],
    "original_max_position_embeddings": 30,
}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 4}

ON_TREE = {
    "grouped heads": ("llama", {}),
    "tied embeddings": ("qwen2", {"tie_word_embeddings": True}),
    "normed queries": ("qwen3", {}),
    "sliding window": ("mistral", _WINDOW),
    "local and global layers": ("gemma3_text", _MIXED_LAYERS),
    "capped scores and logits": (
        "gemma2",
        {**_MIXED_LAYERS, "attn_logit_softcapping": 0.1, "final_logit_softcapping": 2.0, "attention": "eager"},
    ),
    "per-layer head size": ("gemma4_text", {}),
    "multiplied logits": ("cohere", {"logit_scale": 0.3}),
    "divided logits": ("granite", {"logits_scaling": 4.0, "attention_multiplier": 0.7}),
    "biased head": ("phi", {}),
    "learned positions": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "offset positions": ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.15}),
    "partial rotation": ("gpt_neox", {}),
    "one key head": ("gpt_bigcode", {"num_key_value_heads": 1}),
    "experts": ("mixtral", _EXPERTS),
    "attention sinks": ("gpt_oss", {**_EXPERTS, **_MIXED_LAYERS}),
    "latent attention": ("deepseek_v3", {**_LATENT, "num_key_value_heads": 4, "first_k_dense_replace": 2}),
    "length-dependent rotation": ("phi3", {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 30}),
    "wide enough for oneDNN": ("llama", {"hidden_size": 256, "intermediate_size": 320, "mlp_bias": True}),
    "transposed weights on oneDNN": ("gpt2", {"hidden_size": 192, "initializer_range": 0.05}),
}

ON_ROWS = {
    "ALiBi": ("bloom", {}),
    "ALiBi by option": ("falcon", {"alibi": True}),
    "recurrent": ("mamba", {"state_size": 4}),
    "convolutional": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "counts tokens itself": (
        "llama4_text",
        {**_EXPERTS, "intermediate_size_mlp": 32, "no_rope_layers": [1, 0], "floor_scale": 40},
    ),
    "positions from the pad id": ("roberta", {"is_decoder": True}),
}


def build_gemma4_config(**overrides):
    """Global layers have fewer and wider key-value heads than local ones."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "hidden_size_per_layer_input": 4}
    sizes |= {"vocab_size": tiny.VOCABULARY, "vocab_size_per_layer_input": tiny.VOCABULARY, "initializer_range": 0.15}
    heads = {"head_dim": 8, "num_key_value_heads": 2, "global_head_dim": 16, "num_global_key_value_heads": 1}
    layers = {"num_hidden_layers": 2, "layer_types": _MIXED_LAYERS["layer_types"]}
    options = {
        **_WINDOW,
        "attention_k_eq_v": True,
        "final_logit_softcapping": 5.0,
        "bos_token_id": 1,
        "eos_token_id": 3,
    }
    return AutoConfig.for_model("gemma4_text", **sizes | heads | layers | options | overrides)


def build(name):
    family, overrides = (ON_TREE | ON_ROWS)[name]
    if family == "gemma4_text":  # `tiny.model` reads `head_dim`, which raises for it
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(build_gemma4_config(**overrides)).eval()
    model = tiny.model(family, **overrides).eval()
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("bias"):  # they start at zero, where forgetting one would not show
            parameter.data.normal_(std=0.3)
    return model
