"""Guesses the decoder of a model whose family has no reader, for shape grids and estimates."""

from q7x2_jax._core.configs.config import Config
from q7x2_jax._core.configs.kimi import read_mixers
from q7x2_jax._core.configs.linear import qwen
from q7x2_jax._core.configs.stack import (
    DENSE,
    FULL,
    LINEAR,
    SLIDING,
    SPARSE,
    Attention,
    Experts,
    LatentAttention,
    Layer,
    LinearAttention,
    Stack,
    read_depth,
)
from q7x2_jax.shapes._loose_config import LooseConfig

_MIXERS = {
    **dict.fromkeys(("full_attention", "attention", "chunked_attention"), FULL),
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention"), FULL),
    "sliding_attention": SLIDING,
    "linear_attention": LINEAR,
}
_STATE_SPACE_KEYS = "layers_block_type", "hybrid_override_pattern", "mamba_d_state"
_NORMED = ("qwen3", "olmo2", "olmo3", "olmoe", "gemma3")


def guess_attention(config: LooseConfig) -> Attention | LatentAttention:
    heads = config.size("num_attention_heads")
    if kv_rank := config.size("kv_lora_rank", 0, least=0):
        v_dim = config.size("v_head_dim", 128)
        return LatentAttention(
            heads,
            q_rank=config.size("q_lora_rank", 0, least=0),
            kv_rank=kv_rank,
            plain_dim=config.size("qk_nope_head_dim", 128, least=0),
            rotary_dim=config.size("qk_rope_head_dim", 64, least=0),
            v_dim=v_dim,
            gate_dim=v_dim
            if config.flag("mla_use_output_gate")
            else int(config.flag("attn_output_gate")),
        )
    one_kv_head = config.flag("multi_query") and not config.flag("new_decoder_architecture")
    kv_heads = 1 if one_kv_head else config.size("num_key_value_heads", heads)
    if config.get("head_dim") is not None:
        head_dim = config.size("head_dim")
    elif not (head_dim := config.size("hidden_size") // heads):
        raise config.wrong("hidden_size", f"at least the {heads} heads", config.get("hidden_size"))
    rotated = int(head_dim * config.fraction("partial_rotary_factor", 1.0))
    # transformers rounds an odd share up to whole pairs.
    rotary_dim = config.size("rotary_dim", rotated + rotated % 2, least=0)
    return Attention(heads, kv_heads, head_dim, rotary_dim).checked(config)


def guess_linear_attention(config: LooseConfig) -> LinearAttention | None:
    """A layer like Qwen's, if the config has any of its four sizes. It must then have all."""
    names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim"
    keys = [f"linear_{name}" for name in names]
    if all(config.get(key) is None for key in keys):
        return None
    sizes = {key: config.size(key) for key in keys}
    sizes["linear_conv_kernel_dim"] = config.get("linear_conv_kernel_dim", 4)
    return qwen(Config(config.source, sizes))


def guess_stack(config: LooseConfig, linear: LinearAttention | None) -> Stack:
    depth = read_depth(config)
    mixers, feed_forwards = _mixers(config, linear, depth), _feed_forwards(config, depth)
    mlp_key = "intermediate_size_mlp" if config.family == "llama4" else "intermediate_size"
    return Stack(
        layers=tuple(map(Layer, mixers, feed_forwards)),
        hidden=config.size("hidden_size"),
        vocabulary=config.size("vocab_size"),
        tied_embeddings=config.flag("tie_word_embeddings", config.family.startswith("gemma")),
        attention=guess_attention(config),
        qk_norm=config.flag("use_qk_norm", config.family.startswith(_NORMED)),
        output_gate=config.flag("attn_output_gate"),
        window=config.size("sliding_window") if SLIDING in mixers else 0,
        linear=linear,
        mlp_width=config.size(mlp_key) if DENSE in feed_forwards else 0,
        experts=_experts(config) if SPARSE in feed_forwards else None,
    )


def _mixers(config: LooseConfig, linear: LinearAttention | None, depth: int) -> list[str]:
    if any(config.get(key) is not None for key in _STATE_SPACE_KEYS):
        raise ValueError(f"{config.source} has state-space layers, which an estimate cannot trace")
    if mixers := config.per_layer("layer_types", depth, _MIXERS):
        if LINEAR in mixers and linear is None:
            raise ValueError(
                f"{config.source} has linear attention, but lacks linear_num_key_heads"
            )
        return mixers
    if config.family == "kimi_linear":
        return read_mixers(config, depth)
    if linear:
        other, period = LINEAR, config.size("full_attention_interval", 4)
    elif config.get("sliding_window") and config.family.startswith("gemma"):
        usual = 2 if config.family == "gemma2" else 6
        other, period = SLIDING, config.size("sliding_window_pattern", usual)
    elif config.get("sliding_window") and config.flag("use_sliding_window", True):
        first = config.size("max_window_layers", 0, least=0)
        return [FULL if index < first else SLIDING for index in range(depth)]
    else:
        return [FULL] * depth
    return [other if (index + 1) % period else FULL for index in range(depth)]


def _feed_forwards(config: LooseConfig, depth: int) -> list[str]:
    if config.size("num_experts", 0, least=0) < 2:
        return [DENSE] * depth
    if listed := config.per_layer("mlp_layer_types", depth, {"dense": DENSE, "sparse": SPARSE}):
        return listed
    dense = {*range(min(config.size("first_k_dense_replace", 0, least=0), depth))}
    dense.update(config.items("mlp_only_layers", int) or ())
    step = config.size("decoder_sparse_step", config.size("interleave_moe_layer_step", 1))
    return [DENSE if index in dense or (index + 1) % step else SPARSE for index in range(depth)]


def _experts(config: LooseConfig) -> Experts:
    is_own = config.get("moe_intermediate_size") is not None
    width = config.size("moe_intermediate_size" if is_own else "intermediate_size")
    gated = config.size("shared_expert_intermediate_size", 0, least=0)
    plain = config.size("n_shared_experts", int(config.family == "llama4"), least=0)
    return Experts(
        count=config.size("num_experts"),
        active=config.size("num_experts_per_tok"),
        width=width,
        shared_width=gated or plain * width,
        shared_gate=gated > 0,
        normalize_shares=config.flag("norm_topk_prob", True),
        latent=config.size("routed_expert_hidden_size", 0, least=0),
    ).checked(config)
