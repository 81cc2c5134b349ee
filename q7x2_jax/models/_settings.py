"""What a `config.json` asks of the model. A setting that the model cannot honour raises."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from q7x2_jax._blocks.stack import Stack, read_stack
from q7x2_jax._core.checks import check_choice
from q7x2_jax.nn._transformers import read_family
from q7x2_jax.shapes._config import Config, language_config
from q7x2_jax.shapes._models import model_of

# By family, transformers' `model_type` and class of the text model.
_TEXT_MODELS = {
    "qwen3_5": ("qwen3_5_text", "Qwen3_5ForCausalLM"),
    "qwen3_5_moe": ("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
    "qwen3_next": ("qwen3_next", "Qwen3NextForCausalLM"),
}
# These may be absent, or have this value.
_FIXED = {
    "attention_bias": False,
    "attn_output_gate": True,
    "use_qk_norm": True,
    "kv_lora_rank": 0,
    "is_causal": True,
}
_FIXED_IN_TRAINING = {"attention_dropout": 0, "output_router_logits": False}


@dataclass(frozen=True)
class Settings:
    """A model's static part. It is hashable, so the two files that it keeps are JSON text."""

    stack: Stack
    eps: float
    rope_base: float
    initial_deviation: float
    pad_id: int | None
    end_ids: tuple[int, ...]
    config: str
    generation_config: str

    def with_generation_config(self, values: Mapping[str, Any], source: str) -> "Settings":
        ends = values.get("eos_token_id")
        if ends is None:
            values, ends = {**values, "eos_token_id": list(self.end_ids) or None}, self.end_ids
        end_ids = token_ids(f"{source}: eos_token_id", ends)
        return replace(self, end_ids=end_ids, generation_config=json.dumps(values))

    def check_trainable(self) -> None:
        _check_fixed(Config("config", json.loads(self.config)), _FIXED_IN_TRAINING, "loss")


def read_settings(values: Mapping[str, Any]) -> Settings:
    family, given = read_family(values, _TEXT_MODELS)
    model_type, architecture = _TEXT_MODELS[family]
    text = json.loads(json.dumps(dict(given), default=str))
    if values.get("quantization_config") or text.get("quantization_config"):
        raise ValueError(
            "config has a quantization_config, and CausalLM reads no quantised weights"
        )
    text = text | {"model_type": model_type, "architectures": [architecture]}
    if values.get("tie_word_embeddings") is not None:  # A multimodal model goes by the outer one.
        text["tie_word_embeddings"] = values["tie_word_embeddings"]

    config = language_config("config", text)
    _check_fixed(config, _FIXED, "CausalLM")
    for kind in config.items("layer_types", str) or ():
        check_choice("each of config's layer_types", kind, ("linear_attention", "full_attention"))
    config.size("linear_num_key_heads")  # It raises, where the stack would guess another model.
    pad_ids = token_ids("config's pad_token_id", text.get("pad_token_id"))
    ends = text.get("eos_token_id")
    return Settings(
        stack=read_stack(model_of(config), tp=1),
        eps=_positive(config, "rms_norm_eps", 1e-6),
        rope_base=_rope_base(config),
        initial_deviation=_positive(config, "initializer_range", 0.02),
        pad_id=pad_ids[0] if pad_ids else None,
        end_ids=(),
        config=json.dumps(text),
        generation_config="",
    ).with_generation_config(
        {"eos_token_id": values.get("eos_token_id") if ends is None else ends}, "config"
    )


def token_ids(name: str, value: Any) -> tuple[int, ...]:
    """An id, a list of them or None, as a tuple."""
    value = value.tolist() if hasattr(value, "tolist") else value
    ids = () if value is None else value if isinstance(value, list | tuple) else (value,)
    if not all(type(x) is int or getattr(x, "dtype", "") in ("int32", "int64") for x in ids):
        raise TypeError(f"{name} must be a token id or a list of them, got {value!r}")
    return tuple(map(int, ids))


def _check_fixed(config: Config, fixed: Mapping[str, Any], reader: str) -> None:
    for key, wanted in fixed.items():
        if config.get(key) not in (None, wanted):
            raise config.wrong(key, f"{json.dumps(wanted)} for {reader}", config.get(key))


def _positive(config: Config, key: str, default: float) -> float:
    value = config.values.get(key, default)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise config.wrong(key, "a number above 0", value)
    return float(value)


def _rope_base(config: Config) -> float:
    """transformers has kept the base at the top and in two sections. Any may ask for a scaling."""
    values = config.values
    for key in ("rope_parameters", "rope_scaling"):
        section = config.get(key) or {}
        if not isinstance(section, dict):
            raise config.wrong(key, "an object", section)
        section = section.get("full_attention", section)
        for kind in (section.get("rope_type"), section.get("type")):
            if kind not in (None, "default", "mrope"):  # For text, mrope is the plain rotation.
                raise config.wrong(f"the type of {key}", '"default", with no RoPE scaling', kind)
        values = values | {x: section[x] for x in ["rope_theta"] if x in section}
    return _positive(Config(config.source, values), "rope_theta", 10000.0)
