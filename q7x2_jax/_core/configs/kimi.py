"""The decoder of Kimi Linear. Its checkpoints and transformers have two names for some keys."""

from q7x2_jax._core.configs import linear
from q7x2_jax._core.configs.config import Config
from q7x2_jax._core.configs.stack import (
    DENSE,
    FULL,
    LINEAR,
    SPARSE,
    Experts,
    LatentAttention,
    Layer,
    Stack,
    read_depth,
)

FIXED = {
    "tie_word_embeddings": False,
    "hidden_act": "silu",
    "q_lora_rank": None,
    "mla_use_nope": True,
    "moe_router_activation_func": "sigmoid",
    **dict.fromkeys(("n_group", "num_expert_group", "topk_group", "moe_layer_freq"), 1),
    # Kimi K3's.
    "mla_use_output_gate": False,
    **dict.fromkeys(("routed_expert_hidden_size", "attn_res_block_size"), 0),
}


def read_stack(config: Config) -> Stack:
    depth, heads = read_depth(config), config.size("num_attention_heads")
    if config.get("num_key_value_heads") not in (None, heads):
        raise config.wrong("num_key_value_heads", str(heads), config.get("num_key_value_heads"))
    nested = config.section("linear_attn_config")
    for key in filter(nested.get, ("gate_lower_bound", "use_full_rank_gate")):
        raise nested.wrong(key, "absent, since transformers ignores it", nested.get(key))
    mixers = config.per_layer("layer_types", depth, linear.LAYER_TYPES) or read_mixers(
        config, depth
    )
    kinds = config.per_layer("mlp_layer_types", depth, {"dense": DENSE, "sparse": SPARSE})
    first = config.size("first_k_dense_replace", 1, least=0)
    kinds = kinds or [DENSE if index < first else SPARSE for index in range(depth)]
    return Stack(
        layers=tuple(map(Layer, mixers, kinds)),
        hidden=config.size("hidden_size"),
        vocabulary=config.size("vocab_size"),
        tied_embeddings=False,
        attention=LatentAttention(
            heads,
            q_rank=0,
            kv_rank=config.size("kv_lora_rank", 512),
            plain_dim=config.size("qk_nope_head_dim", 128),
            rotary_dim=config.size("qk_rope_head_dim", 64, least=0),
            v_dim=config.size("v_head_dim", 128),
        ),
        qk_norm=False,
        output_gate=False,
        linear=linear.kimi(config),
        mlp_width=config.size("intermediate_size") if DENSE in kinds else 0,
        experts=_experts(config) if SPARSE in kinds else None,
    )


def read_mixers(config: Config, depth: int) -> list[str]:
    """A checkpoint lists the layers of each kind, and counts them from 1."""
    nested = config.section("linear_attn_config")
    delta, full = (nested.items(key, int) for key in ("kda_layers", "full_attn_layers"))
    if delta is None or full is None:
        return [FULL if index and index % 4 == 0 else LINEAR for index in range(depth)]
    if sorted(delta + full) != list(range(1, depth + 1)):
        expected = f"the layers from 1 to {depth}, each once"
        raise nested.wrong("kda_layers and full_attn_layers", expected, sorted(delta + full))
    return [LINEAR if index + 1 in delta else FULL for index in range(depth)]


def _experts(config: Config) -> Experts:
    def either(key: str, other: str) -> str:
        if {key, other} <= config.values.keys() and config.get(key) != config.get(other):
            raise config.wrong(other, f"the same as {key}", config.get(other))
        return other if other in config.values else key

    width = config.size("moe_intermediate_size")
    return Experts(
        count=config.size(either("num_experts", "num_local_experts")),
        active=config.size(either("num_experts_per_token", "num_experts_per_tok")),
        width=width,
        shared_width=width * config.size(either("num_shared_experts", "n_shared_experts"), 1),
        shared_gate=False,
        normalize_shares=config.flag(either("moe_renormalize", "norm_topk_prob"), True),
        sigmoid_scale=config.positive("routed_scaling_factor", 2.446),
    ).checked(config)
