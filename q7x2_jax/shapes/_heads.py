"""A model's attention heads, and the share of them that one GPU holds."""

from dataclasses import dataclass, replace
from typing import Self

from q7x2_jax._core.families import FAMILIES, channel_settings
from q7x2_jax.shapes._config import Config


@dataclass(frozen=True)
class Attention:
    q_heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int

    def split(self, tp: int) -> Self | None:
        """One of `tp` GPUs' heads. KV heads are replicated if there are fewer than GPUs."""
        if self.q_heads % tp or (self.kv_heads % tp and tp % self.kv_heads):
            return None
        return replace(self, q_heads=self.q_heads // tp, kv_heads=max(self.kv_heads // tp, 1))


@dataclass(frozen=True)
class LatentAttention:
    """Multi-head latent attention (MLA). `q_rank` is 0 if the queries are not compressed."""

    heads: int
    q_rank: int
    kv_rank: int
    plain_dim: int
    rotary_dim: int
    v_dim: int

    def split(self, tp: int) -> Self | None:
        return None if self.heads % tp else replace(self, heads=self.heads // tp)


@dataclass(frozen=True)
class LinearAttention:
    """The decay and the output gate pass through `rank` channels, unless it is None."""

    k_heads: int
    v_heads: int
    k_dim: int
    v_dim: int
    taps: int
    has_channel_gates: bool = False
    rank: int | None = None

    @property
    def channels(self) -> int:
        """Of q, k and v together, which the convolution runs over."""
        return 2 * self.k_heads * self.k_dim + self.v_heads * self.v_dim

    def split(self, tp: int) -> Self | None:
        if self.k_heads % tp:
            return None
        return replace(self, k_heads=self.k_heads // tp, v_heads=self.v_heads // tp)


def read_attention(config: Config) -> Attention | LatentAttention:
    heads = config.size("num_attention_heads")
    for key in ("global_head_dim", "per_layer_config"):
        if config.get(key):
            raise ValueError(
                f"{config.source} sets {key}, and only one size of attention head can be read. "
                "Give a copy without it for each kind of layer"
            )
    if kv_rank := config.size("kv_lora_rank", 0, least=0):
        return LatentAttention(
            heads,
            q_rank=config.size("q_lora_rank", 0, least=0),
            kv_rank=kv_rank,
            plain_dim=config.size("qk_nope_head_dim", 128, least=0),
            rotary_dim=config.size("qk_rope_head_dim", 64, least=0),
            v_dim=config.size("v_head_dim", 128),
        )
    one_kv_head = config.flag("multi_query") and not config.flag("new_decoder_architecture")
    kv_heads = 1 if one_kv_head else config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.wrong("num_key_value_heads", f"a divisor of the {heads} query heads", kv_heads)
    head_dim = config.size("head_dim", 0) or config.size("hidden_size") // heads
    if head_dim == 0:
        raise config.wrong("hidden_size", f"at least the {heads} heads", config.get("hidden_size"))
    rotated = int(head_dim * config.fraction("partial_rotary_factor", 1.0))
    # transformers rounds an odd share up to whole pairs.
    rotary_dim = config.size("rotary_dim", rotated + rotated % 2, least=0)
    if rotary_dim % 2 or rotary_dim > head_dim:
        expected = f"even and at most the head size, {head_dim}"
        raise config.wrong("the rotary size", expected, rotary_dim)
    return Attention(heads, kv_heads, head_dim, rotary_dim)


def read_linear_attention(config: Config) -> LinearAttention | None:
    """The heads of the layers on the delta rule, if the model has such layers."""
    if config.family in FAMILIES and FAMILIES[config.family].has_channel_gates:
        return _read_channel_gated(config)
    keys = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim"
    if all(config.get(f"linear_{key}") is None for key in keys):
        return None
    k_heads, v_heads, k_dim, v_dim = (config.size(f"linear_{key}") for key in keys)
    if v_heads % k_heads:
        expected = f"a multiple of the {k_heads} key heads"
        raise config.wrong("linear_num_value_heads", expected, v_heads)
    return LinearAttention(k_heads, v_heads, k_dim, v_dim, config.size("linear_conv_kernel_dim", 4))


def _read_channel_gated(config: Config) -> LinearAttention:
    config.section("linear_attn_config")
    given = {key: value for key, value in config.values.items() if value is not None}
    found = channel_settings(config.family, given)
    keyed = (found[name] for name in ("num_heads", "head_dim", "conv_kernel_size"))
    heads, size, taps = (Config(config.source, {key: value}).size(key) for key, value in keyed)
    rank = size if FAMILIES[config.family].has_low_rank_gates else None
    return LinearAttention(heads, heads, size, size, taps, True, rank)
