"""Finds and checks the values in a transformers `config.json`."""

import reprlib
from dataclasses import dataclass
from typing import Any

from q7x2_jax._core.families import FAMILIES, family_name

LARGEST_SIZE = 2**24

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
# A file may leave out what its class in transformers supplies.
_DEFAULTS: dict[str, dict[str, Any]] = {
    **{name: family.defaults for name, family in FAMILIES.items()},
    **{name: {"head_dim": 256} for name in ("gemma", "gemma2", "gemma3")},
    **{name: {"head_dim": 128} for name in ("qwen3", "qwen3_vl", "llama4")},
    **{name: {"partial_rotary_factor": 0.5} for name in ("glm4_moe", "nemotron", "phi")},
    **{name: {"partial_rotary_factor": 0.25} for name in ("gpt_neox", "stablelm")},
    **dict.fromkeys(("glm", "glm4"), _GLM),
    "gpt_oss": {"head_dim": 64},
}


@dataclass(frozen=True)
class Config:
    """A language model's settings. Errors name the `source`, and a null counts as absent."""

    source: str
    values: dict[str, Any]

    @property
    def family(self) -> str:
        return family_name(self.values.get("model_type"))

    def get(self, key: str) -> Any:
        return self._find(key)[1]

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        """A whole number, which must be there if it has no default."""
        name, value = self._find(key)
        if value is None:
            if default is None:
                raise ValueError(f"{self.source} lacks {key}")
            return default
        if not _is_number(value) or not least <= value <= LARGEST_SIZE or value != int(value):
            raise self.wrong(name, f"a whole number from {least} to {LARGEST_SIZE}", value)
        return int(value)

    def fraction(self, key: str, default: float) -> float:
        name, value = self._find(key)
        if value is not None and not (_is_number(value) and 0 <= value <= 1):
            raise self.wrong(name, "a number from 0 to 1", value)
        return default if value is None else value

    def flag(self, key: str, default: bool = False) -> bool:
        name, value = self._find(key)
        if value is not None and not isinstance(value, bool):
            raise self.wrong(name, "true or false", value)
        return default if value is None else value

    def items(self, key: str, kind: type) -> list[Any] | None:
        name, value = self._find(key)
        if value is None or (isinstance(value, list) and all(type(x) is kind for x in value)):
            return value
        raise self.wrong(name, f"a list of {'names' if kind is str else 'whole numbers'}", value)

    def section(self, key: str) -> "Config":
        """The settings that are nested under the key. There may be none."""
        value = self.get(key)
        if not isinstance(value, dict | None):
            raise self.wrong(key, "an object", value)
        return Config(f"{self.source}, {key}", value or {})

    def wrong(self, key: str, expected: str, value: Any) -> ValueError:
        return ValueError(f"{self.source}: {key} must be {expected}, got {reprlib.repr(value)}")

    def _find(self, key: str) -> tuple[str, Any]:
        for name in (key, *_OTHER_NAMES.get(key, ())):
            if self.values.get(name) is not None:
                return name, self.values[name]
        return key, _DEFAULTS.get(self.family, {}).get(key)


def language_config(source: str, values: dict[str, Any]) -> Config:
    """The language model's part of a config, with its rotary settings lifted to the top."""
    for section in _SECTIONS:
        if isinstance(inner := values.get(section), dict) and inner:
            # The outer sizes may be another tower's.
            values = {key: values.get(key) for key in _INHERITED} | inner
    rope = values.get("rope_parameters") or values.get("rope_scaling")
    if isinstance(rope, dict):
        rope = rope.get("full_attention", rope)
    if values.get("model_type") == "olmo_hybrid" and "rope_parameters" in values:
        # A null base is its way to say that it has no RoPE.
        theta = rope.get("rope_theta") if isinstance(rope, dict) else None
        values = values if theta else values | {"partial_rotary_factor": 0}
    if isinstance(rope, dict) and rope.get("partial_rotary_factor") is not None:
        values = values | {"partial_rotary_factor": rope["partial_rotary_factor"]}
    return Config(source, values)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
