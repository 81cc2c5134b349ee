"""A linear-attention layer's constructor arguments, from transformers' `config.json`."""

from collections.abc import Mapping
from typing import Any

from q7x2_jax._blocks.linear_attention import Dims
from q7x2_jax._core.configs.config import Config
from q7x2_jax._core.configs.families import FAMILIES, Layout, read_family
from q7x2_jax._core.configs.stack import LayerOptions, LinearAttention


def read_config(
    config: Mapping[str, Any], has_channel_gates: bool
) -> tuple[Layout, dict[str, Any]]:
    """How the model names the layer's weights, and the layer's arguments."""
    usual = {name: x.read_layer(Config("defaults", {})) for name, x in FAMILIES.items()}
    served = [name for name, x in usual.items() if x.has_channel_gates == has_channel_gates]
    family, text = read_family(config, served)
    return family.layout, layer_arguments(text.size("hidden_size"), family.read_layer(text))


def layer_arguments(hidden_size: int, heads: LinearAttention) -> dict[str, Any]:
    """For `KimiDeltaAttention` if `heads` has channel gates, and otherwise for `GatedDeltaNet`."""
    shared = {"hidden_size": hidden_size, "conv_kernel_size": heads.taps, **heads.options._asdict()}
    if heads.has_channel_gates:
        ranks = {"low_rank": heads.low_rank, "full_rank_gate": heads.full_rank_gate}
        return shared | ranks | {"num_heads": heads.k_heads, "head_dim": heads.k_dim}
    del shared["lower_bound"]
    counts = {"num_k_heads": heads.k_heads, "num_v_heads": heads.v_heads}
    return shared | counts | {"head_k_dim": heads.k_dim, "head_v_dim": heads.v_dim}


def usual_model(dims: Dims) -> tuple[Layout, LayerOptions]:
    """The layout and options of Qwen3.5, Ling-3.0, Kimi K3 or Kimi Linear: the first that fits."""
    if not dims.has_channel_gates:
        return "qwen3_5", LayerOptions()
    if not dims.R:
        return "bailing_hybrid", LayerOptions(1e-6, "sigmoid", lower_bound=-5.0)
    bound = -5.0 if dims.full_rank_gate else None
    return "kimi_linear", LayerOptions(1e-5, "sigmoid", lower_bound=bound)
