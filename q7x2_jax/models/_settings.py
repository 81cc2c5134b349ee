"""What a `config.json` asks of the model. A setting that the model cannot honour raises."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from q7x2_jax._core.configs.config import Config
from q7x2_jax._core.configs.families import FAMILIES, read_family
from q7x2_jax._core.configs.stack import Stack
from q7x2_jax.models._migration import OLD, READS_AS, TRANSFORMERS, check_undisputed, read_old

# These may be absent, or have this value.
_FIXED = {
    "attention_bias": False,
    "attn_output_gate": True,
    "use_qk_norm": True,
    "kv_lora_rank": 0,
    "is_causal": True,
}
_FIXED_IN_TRAINING = {"attention_dropout": 0}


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
    family, given = read_family(values, [name for name, x in FAMILIES.items() if x.decoder])
    reader = family.decoder
    assert reader is not None
    text = json.loads(json.dumps(dict(given.values), default=str))
    text |= {"model_type": reader.model_type, "architectures": [reader.architecture]}
    if values.get("tie_word_embeddings") is not None:  # A multimodal model goes by the outer one.
        text["tie_word_embeddings"] = values["tie_word_embeddings"]

    config = Config("config", text)
    reads_as = config.choice(READS_AS, text.setdefault(READS_AS, TRANSFORMERS), (TRANSFORMERS, OLD))
    is_old = reads_as == OLD
    stack, base = read_old(config) if is_old else (reader.stack(config), reader.rope_base(config))
    for each in (config, Config("config", values)):  # Users also add these at the top.
        _check_honoured(each)
        if not is_old:
            check_undisputed(each, reader.attention(config))
    pad_ids = token_ids("config's pad_token_id", text.get("pad_token_id"))
    ends = text.get("eos_token_id")
    return Settings(
        stack=stack,
        eps=config.positive("rms_norm_eps", 1e-6),
        rope_base=base,
        initial_deviation=config.positive("initializer_range", 0.02),
        # As in `torch.nn.Embedding`, a negative one counts from the end.
        pad_id=pad_ids[0] + stack.vocabulary * (pad_ids[0] < 0) if pad_ids else None,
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


def _check_honoured(config: Config) -> None:
    """Raises for what the model lacks."""
    if config.get("quantization_config"):
        raise ValueError(
            "config has a quantization_config, and CausalLM reads no quantised weights"
        )
    _check_fixed(config, _FIXED, "CausalLM")
    for key in ("rope_parameters", "rope_scaling"):
        section = config.section(key)
        for own in (section, section.section("full_attention")):
            for kind in (own.get("rope_type"), own.get("type")):
                if kind not in (None, "default", "mrope"):  # For text, mrope is the plain rotation.
                    raise config.wrong(
                        f"the type of {key}", '"default", with no RoPE scaling', kind
                    )
