"""The model families of transformers that have layers on the delta rule, one row for each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

Layout = Literal[
    "qwen3_5", "qwen3_next", "olmo_hybrid", "kimi_linear", "glm5_next", "bailing_hybrid"
]


@dataclass(frozen=True)
class Family:
    """What sets a family apart.

    Attributes:
        layout: The family that first named and arranged the layer's weights in this way.
        defaults: What the model uses for a key that its `config.json` leaves out.
        eps: The epsilon of the layer's gated norm, if it does not follow `rms_norm_eps`.
    """

    layout: Layout
    defaults: dict[str, Any]
    eps: float | None = None

    @property
    def has_channel_gates(self) -> bool:
        return self.layout in ("kimi_linear", "glm5_next", "bailing_hybrid")

    @property
    def has_low_rank_gates(self) -> bool:
        return self.layout in ("kimi_linear", "glm5_next")


_QWEN4 = {"head_dim": 256, "use_qk_norm": True, "attn_output_gate": True}
_QWEN3 = _QWEN4 | {"partial_rotary_factor": 0.25}
_LARA = {"head_dim": 128, "use_qk_norm": True, "tie_word_embeddings": True}
_OLMO = {"use_qk_norm": True, "linear_allow_neg_eigval": True}

_KIMI = {"linear_num_heads": 32, "linear_head_dim": 128, "rms_norm_eps": 1e-5, "kv_lora_rank": 512}
_GLM = _KIMI | {"linear_num_heads": 64, "linear_lower_bound": -5.0}
_GLM |= {"q_lora_rank": 1536, "qk_nope_head_dim": 256, "qk_rope_head_dim": 0, "v_head_dim": 256}
_LING = {"head_dim": 128, "kda_safe_gate": True, "kda_lower_bound": -5.0, "kv_lora_rank": 512}
_LING |= {"full_attention_interval": 6, "attn_output_gate": True}

FAMILIES = {
    "bailing_hybrid": Family("bailing_hybrid", _LING | {"first_k_dense_replace": 2}),
    "glm5_next": Family("glm5_next", _GLM | {"first_k_dense_replace": 3}),
    "kimi_linear": Family("kimi_linear", _KIMI | {"first_k_dense_replace": 1}),
    "lara_mini": Family("qwen3_5", _LARA),
    "olmo_hybrid": Family("olmo_hybrid", _OLMO, eps=1e-5),
    "qwen3_5": Family("qwen3_5", _QWEN3),
    "qwen3_5_moe": Family("qwen3_5", _QWEN3),
    "qwen3_next": Family("qwen3_next", _QWEN3),
    "qwen4": Family("qwen3_5", _QWEN4),
    "qwen4_exp": Family("qwen3_5", _QWEN4),
    "qwen4_moe": Family("qwen3_5", _QWEN4),
}
"""Each key is a `model_type` without `_text`, and a folder of `transformers.models`."""


def family_name(model_type: Any) -> str:
    """Returns the name that a multimodal model and its text model share, or "" for a non-string."""
    return model_type.removesuffix("_text") if isinstance(model_type, str) else ""


def channel_settings(name: str, config: Mapping[str, Any]) -> dict[str, tuple[str, Any]]:
    """For a family with channel gates, the layer's arguments, each with the key that gave it."""
    values = FAMILIES[name].defaults | dict(config)
    keys = {
        "num_heads": "linear_num_heads",
        "head_dim": "linear_head_dim",
        "conv_kernel_size": "linear_conv_kernel_dim",
        "lower_bound": "linear_lower_bound" if name == "glm5_next" else "",
    }
    nested = values.get("linear_attn_config") or {}
    if not isinstance(nested, Mapping):
        raise TypeError(f"config's linear_attn_config must be a dict, got {type(nested).__name__}")
    if name == "bailing_hybrid":
        # transformers overwrites `head_dim` with the rotary size, and keeps the layer's beside it.
        keys["head_dim"] = "linear_head_dim" if "linear_head_dim" in values else "head_dim"
        keys |= {"num_heads": "num_attention_heads", "conv_kernel_size": "short_conv_kernel_size"}
        keys["lower_bound"], nested = "kda_lower_bound" if values["kda_safe_gate"] else "", {}
    inner = "num_heads", "head_dim", "short_conv_kernel_size", "gate_lower_bound"
    found = {
        argument: (own, nested[own]) if key and own in nested else (key, values.get(key))
        for (argument, key), own in zip(keys.items(), inner, strict=True)
    }
    if found["conv_kernel_size"][1] is None:
        found["conv_kernel_size"] = keys["conv_kernel_size"], 4
    if name == "glm5_next" and found["lower_bound"][1] is None and nested.get("safe_gate", nested):
        found["lower_bound"] = keys["lower_bound"], _GLM["linear_lower_bound"]
    return found
