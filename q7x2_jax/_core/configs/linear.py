"""Each family's linear-attention layer, as its config describes it."""

from typing import Literal

from q7x2_jax._core.configs.config import Config
from q7x2_jax._core.configs.stack import FULL, LINEAR, LayerOptions, LinearAttention

LAYER_TYPES = {"linear_attention": LINEAR, "full_attention": FULL}
ACTIVATIONS: dict[str, Literal["silu", "sigmoid"]] = {
    "silu": "silu",
    "swish": "silu",
    "sigmoid": "sigmoid",
}
"""Our name for each of transformers' activations that we have."""


def qwen(config: Config, key_heads: int = 16) -> LinearAttention:
    """`key_heads` is the family's default."""
    options = LayerOptions(config.positive("rms_norm_eps", 1e-6), _gate_activation(config))
    return LinearAttention(
        *_head_counts(config, key_heads, 2 * key_heads),
        k_dim=config.size("linear_key_head_dim", 128),
        v_dim=config.size("linear_value_head_dim", 128),
        taps=config.size("linear_conv_kernel_dim", 4),
        options=options,
    )


def olmo(config: Config) -> LinearAttention:
    """A size that is absent or null follows from the attention's. The norm's epsilon is fixed."""
    is_flipping = config.flag("linear_allow_neg_eigval", True)
    config = Config(config.source, {k: x for k, x in config.values.items() if x is not None})
    heads = config.size("num_attention_heads", 30)
    k_heads, v_heads = _head_counts(config, heads, heads)
    k_dim = config.size("linear_key_head_dim", 3 * config.size("hidden_size", 3840) // 4 // k_heads)
    return LinearAttention(
        k_heads,
        v_heads,
        k_dim,
        v_dim=config.size("linear_value_head_dim", 2 * k_dim),
        taps=config.size("linear_conv_kernel_dim", 4),
        options=LayerOptions(1e-5, _gate_activation(config), is_flipping),
    )


def kimi(config: Config) -> LinearAttention:
    """transformers does not read the two keys that Kimi K3 added. vLLM and SGLang do."""
    nested = config.section("linear_attn_config")
    lower_bound = nested.negative_or_none("gate_lower_bound")
    return _low_rank(config, 32, lower_bound, full_rank_gate=nested.flag("use_full_rank_gate"))


def glm(config: Config) -> LinearAttention:
    nested = config.section("linear_attn_config")
    outer_bound = config.negative_or_none("linear_lower_bound", -5.0)
    lower_bound = nested.negative_or_none("gate_lower_bound", outer_bound)
    has_section = config.get("linear_attn_config") is not None
    if lower_bound is None and nested.flag("safe_gate", has_section):
        lower_bound = -5.0
    return _low_rank(config, 64, lower_bound)


def ling(config: Config) -> LinearAttention:
    # transformers overwrites `head_dim` with the rotary size, and keeps the layer's beside it.
    size = config.size("linear_head_dim" if "linear_head_dim" in config.values else "head_dim", 128)
    heads, lower_bound = config.size("num_attention_heads", 32), None
    if config.flag("kda_safe_gate", True):
        lower_bound = config.negative_or_none("kda_lower_bound", -5.0)
    options = LayerOptions(config.positive("rms_norm_eps", 1e-6), "sigmoid", False, lower_bound)
    taps = config.size("short_conv_kernel_size", 4)
    return LinearAttention(heads, heads, size, size, taps, options, has_channel_gates=True)


def _low_rank(
    config: Config, usual_heads: int, lower_bound: float | None, **flags: bool
) -> LinearAttention:
    """Checkpoints have the sizes in a section, which overrides transformers' own keys."""
    nested = config.section("linear_attn_config")
    heads = nested.size("num_heads", config.size("linear_num_heads", usual_heads))
    size = nested.size("head_dim", config.size("linear_head_dim", 128))
    taps = nested.size("short_conv_kernel_size", config.size("linear_conv_kernel_dim", 4))
    options = LayerOptions(config.positive("rms_norm_eps", 1e-5), "sigmoid", False, lower_bound)
    return LinearAttention(
        heads, heads, size, size, taps, options, has_channel_gates=True, low_rank=True, **flags
    )


def _head_counts(config: Config, usual_keys: int, usual_values: int) -> tuple[int, int]:
    keys = config.size("linear_num_key_heads", usual_keys)
    if (values := config.size("linear_num_value_heads", usual_values)) % keys:
        raise config.wrong("linear_num_value_heads", f"a multiple of the {keys} key heads", values)
    return keys, values


def _gate_activation(config: Config) -> Literal["silu", "sigmoid"]:
    """transformers reads it only for Qwen4, and vLLM for the others too."""
    name = config.get("output_gate_type") or "silu"
    return ACTIVATIONS[config.choice("output_gate_type", name, ACTIVATIONS)]
