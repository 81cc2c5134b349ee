"""Finds the sizes of any transformers model, under whichever names its family gives them."""

from typing import Any

from q7x2_jax._core.configs.config import Config

_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config")
_INHERITED = ("model_type", "quantization_config", "tie_word_embeddings")
_OTHER_NAMES = {
    "hidden_size": ("n_embd", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_key_value_heads": ("num_kv_heads", "multi_query_group_num"),
    "head_dim": ("attention_head_dim", "kv_channels"),
    "partial_rotary_factor": ("rotary_pct",),
    "intermediate_size": ("ffn_hidden_size", "n_inner"),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("num_experts_per_token", "top_k_experts", "moe_topk", "moe_k"),
    "full_attention_interval": ("layer_group_size",),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
}
_GLM = {"head_dim": 128, "partial_rotary_factor": 0.5}
_QWEN4 = {"head_dim": 256, "use_qk_norm": True, "attn_output_gate": True}
_GLM5 = {"q_lora_rank": 1536, "qk_nope_head_dim": 256, "qk_rope_head_dim": 0, "v_head_dim": 256}
_LING = {"full_attention_interval": 6, "attn_output_gate": True}
# A file may leave out what its class in transformers supplies.
_DEFAULTS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("qwen4", "qwen4_exp", "qwen4_moe"), _QWEN4),
    "bailing_hybrid": _LING | {"kv_lora_rank": 512, "first_k_dense_replace": 2},
    "glm5_next": _GLM5 | {"kv_lora_rank": 512, "first_k_dense_replace": 3},
    "kimi_linear": {"kv_lora_rank": 512, "first_k_dense_replace": 1},
    "lara_mini": {"head_dim": 128, "use_qk_norm": True, "tie_word_embeddings": True},
    "olmo_hybrid": {"use_qk_norm": True},
    **{name: {"head_dim": 256} for name in ("gemma", "gemma2", "gemma3")},
    **{name: {"head_dim": 128} for name in ("qwen3", "qwen3_vl", "llama4")},
    **{name: {"partial_rotary_factor": 0.5} for name in ("glm4_moe", "nemotron", "phi")},
    **{name: {"partial_rotary_factor": 0.25} for name in ("gpt_neox", "stablelm")},
    **dict.fromkeys(("glm", "glm4"), _GLM),
    "gpt_oss": {"head_dim": 64},
}


class LooseConfig(Config):
    """A key may have another family's name, and a null counts as absent."""

    def _find(self, key: str, default: Any) -> tuple[str, Any]:
        for name in (key, *_OTHER_NAMES.get(key, ())):
            if self.values.get(name) is not None:
                return name, self.values[name]
        return key, _DEFAULTS.get(self.family, {}).get(key, default)


def language_config(source: str, values: dict[str, Any]) -> Config:
    """The language model's part of a config."""
    for section in _SECTIONS:
        if isinstance(inner := values.get(section), dict) and inner:
            # The outer sizes may be another tower's.
            values = {key: values[key] for key in _INHERITED if values.get(key) is not None} | inner
    return Config(source, values)


def loosened(config: Config) -> LooseConfig:
    """The same, with its rotary settings lifted to the top."""
    values = dict(config.values)
    rope = values.get("rope_parameters") or values.get("rope_scaling")
    if isinstance(rope, dict):
        rope = rope.get("full_attention", rope)
    if values.get("model_type") == "olmo_hybrid" and "rope_parameters" in values:
        # A null base is its way to say that it has no RoPE.
        theta = rope.get("rope_theta") if isinstance(rope, dict) else None
        values = values if theta else values | {"partial_rotary_factor": 0}
    if isinstance(rope, dict) and rope.get("partial_rotary_factor") is not None:
        values = values | {"partial_rotary_factor": rope["partial_rotary_factor"]}
    return LooseConfig(config.source, values)
