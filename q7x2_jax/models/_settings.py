"""What a `config.json` asks of the model. A setting that the model cannot honour raises."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from q7x2_jax._core.configs.config import Config
from q7x2_jax._core.configs.families import FAMILIES, read_family
from q7x2_jax._core.configs.rope import Yarn, read_yarn, rope_section, rope_settings
from q7x2_jax._core.configs.stack import Attention, Stack
from q7x2_jax.models._migration import (
    OLD,
    OLD_FAMILIES,
    READS_AS,
    TRANSFORMERS,
    check_undisputed,
    read_old,
)

# These may be absent, or have this value.
_FIXED = {"attention_bias": False, "is_causal": True}
_FIXED_IN_TRAINING = {"attention_dropout": 0}


@dataclass(frozen=True)
class Settings:
    """A model's static part. It is hashable, so the two files that it keeps are JSON text."""

    stack: Stack
    eps: float
    norm_offset: float
    rope_base: float
    yarn: Yarn | None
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
    readings = (TRANSFORMERS, OLD) if config.family in OLD_FAMILIES else (TRANSFORMERS,)
    is_old = config.choice(READS_AS, text.setdefault(READS_AS, TRANSFORMERS), readings) == OLD
    stack, base = read_old(config) if is_old else (reader.stack(config), reader.rope_base(config))
    heads = stack.attention if isinstance(stack.attention, Attention) else None
    yarn = read_yarn(config, heads.rotary_dim if heads else 0)
    if yarn and base != rope_settings(config).get("rope_theta"):
        raise ValueError("config asks for YaRN, which needs an even rotary size")
    for each in (config, Config("config", values)):  # Users also add these at the top.
        _check_honoured(each, reader.fixed, rope_section(config).values if yarn else None)
        if heads and not is_old:
            check_undisputed(each, heads)
    for key, usual in reader.token_ids.items():
        text.setdefault(key, usual if usual < stack.vocabulary else None)
    pad_ids = token_ids("config's pad_token_id", text.get("pad_token_id"))
    ends = text.get("eos_token_id")
    return Settings(
        stack=stack,
        eps=config.positive("rms_norm_eps", reader.eps),
        norm_offset=reader.norm_offset,
        rope_base=base,
        yarn=yarn,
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


def _check_honoured(
    config: Config, fixed: Mapping[str, Any], yarn: Mapping[str, Any] | None
) -> None:
    """Raises for what the model lacks. `yarn` is the section of the scaling that it follows."""
    if config.get("quantization_config"):
        raise ValueError(
            "config has a quantization_config, and CausalLM reads no quantised weights"
        )
    _check_fixed(config, {**_FIXED, **fixed}, "CausalLM")
    for key in ("rope_parameters", "rope_scaling"):
        section = config.section(key)
        for own in (section, section.section("full_attention")):
            for kind in (own.get("rope_type"), own.get("type")) if own.values != yarn else ():
                if kind not in (None, "default", "mrope"):  # For text, mrope is the plain rotation.
                    expected = '"default", or "yarn" where transformers reads it for the text model'
                    raise config.wrong(f"the type of {key}", expected, kind)
