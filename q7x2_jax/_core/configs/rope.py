"""RoPE's settings in a config, and YaRN's scaling of it for long contexts."""

import math
from typing import NamedTuple

from q7x2_jax._core.configs.config import Config


class Yarn(NamedTuple):
    """Each pair's frequency is multiplied by its `slowing`, and q and k by `amplitude`."""

    slowing: tuple[float, ...]
    amplitude: float


def rope_section(config: Config) -> Config:
    """`rope_scaling` replaces `rope_parameters` whole."""
    section = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    return Config(section.source, section.section("full_attention").values or section.values)


def rope_settings(config: Config) -> Config:
    """The section, in which keys at the top fill in."""
    return Config(config.source, {**config.values, **rope_section(config).values})


def read_yarn(config: Config, rotary_dim: int) -> Yarn | None:
    """Pairs that turn often within the original context keep their speed, and the others slow."""
    section = rope_section(config)
    if section.get("rope_type", section.get("type")) != "yarn":
        return None
    own = Config(section.source, {k: x for k, x in section.values.items() if x is not None})
    # A default would hide that a new section has dropped the checkpoint's base.
    base = rope_settings(config).positive("rope_theta", None)
    if not rotary_dim or base <= 1:
        raise ValueError(f"{config.source} asks for YaRN, which needs RoPE with a base above 1")
    key = "original_max_position_embeddings"
    length = (config if config.get(key) else own).size(key, config.get("max_position_embeddings"))
    factor = own.positive("factor", None)

    def pair_with(turns: float) -> float:
        return rotary_dim / 2 * math.log(length / (2 * math.pi * turns), base)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_with(own.positive("beta_fast", 32)), pair_with(own.positive("beta_slow", 1))
    if own.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary_dim - 1)
    ramp = (min(max((i - first) / (last - first or 1e-3), 0), 1) for i in range(rotary_dim // 2))
    usual = gain(1)
    if own.get("mscale") and own.get("mscale_all_dim"):
        usual = gain(own.positive("mscale", None)) / gain(own.positive("mscale_all_dim", None))
    return Yarn(tuple(1 - x + x / factor for x in ramp), own.positive("attention_factor", usual))
