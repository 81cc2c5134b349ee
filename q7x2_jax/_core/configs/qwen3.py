"""The decoder of Qwen3.5, dense or with experts, and of Qwen3-Next.

A size for which transformers falls back on that of one released model must be given, unless all
released models share it.
"""

from q7x2_jax._core.configs import linear
from q7x2_jax._core.configs.config import Config
from q7x2_jax._core.configs.rope import rope_settings
from q7x2_jax._core.configs.stack import (
    DENSE,
    FULL,
    LINEAR,
    SPARSE,
    Attention,
    Experts,
    Layer,
    Stack,
    read_depth,
)

FIXED = {"attn_output_gate": True, "use_qk_norm": True, "kv_lora_rank": 0}


def read_stack(config: Config) -> Stack:
    depth = read_depth(config)
    if (mixers := config.per_layer("layer_types", depth, linear.LAYER_TYPES)) is None:
        period = config.size("full_attention_interval", 4)
        mixers = [LINEAR if (index + 1) % period else FULL for index in range(depth)]
    feed_forwards = _feed_forwards(config, depth)
    return Stack(
        layers=tuple(map(Layer, mixers, feed_forwards)),
        hidden=config.size("hidden_size"),
        vocabulary=config.size("vocab_size"),
        tied_embeddings=config.flag("tie_word_embeddings"),
        attention=read_attention(config),
        qk_norm=True,
        output_gate=True,
        linear=linear.qwen(config),
        mlp_width=config.size("intermediate_size") if DENSE in feed_forwards else 0,
        experts=_experts(config) if SPARSE in feed_forwards else None,
    )


def read_attention(config: Config) -> Attention:
    head_dim, rotated = config.size("head_dim", 256), _rotated(config)
    heads, kv_heads = config.size("num_attention_heads"), config.size("num_key_value_heads")
    return Attention(heads, kv_heads, head_dim, rotated + rotated % 2).checked(config)


def read_rope_base(config: Config) -> float:
    """transformers rounds an odd rotary size up to whole pairs, but not in the exponents."""
    base, rotated = rope_settings(config).positive("rope_theta", 10000.0), _rotated(config)
    return base ** (1 + 1 / rotated) if rotated % 2 else base


def _rotated(config: Config) -> int:
    return int(
        config.size("head_dim", 256) * rope_settings(config).fraction("partial_rotary_factor", 0.25)
    )


def _feed_forwards(config: Config, depth: int) -> list[str]:
    if config.family != "qwen3_next":
        return [SPARSE if config.family == "qwen3_5_moe" else DENSE] * depth
    if config.size("num_experts", least=0) == 0:
        return [DENSE] * depth
    dense, step = config.items("mlp_only_layers", int) or (), config.size("decoder_sparse_step", 1)
    return [DENSE if index in dense or (index + 1) % step else SPARSE for index in range(depth)]


def _experts(config: Config) -> Experts:
    shared_width = config.size("shared_expert_intermediate_size", least=0)
    return Experts(
        count=config.size("num_experts"),
        active=config.size("num_experts_per_tok"),
        width=config.size("moe_intermediate_size"),
        shared_width=shared_width,
        shared_gate=shared_width > 0,
        normalize_shares=config.family != "qwen3_next" or config.flag("norm_topk_prob", True),
    ).checked(config)
