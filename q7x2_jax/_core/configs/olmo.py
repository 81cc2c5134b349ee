"""The decoder of OLMo-Hybrid."""

from q7x2_jax._core.configs import linear
from q7x2_jax._core.configs.config import Config
from q7x2_jax._core.configs.rope import rope_settings
from q7x2_jax._core.configs.stack import DENSE, FULL, LINEAR, Attention, Layer, Stack, read_depth

FIXED = {"attn_output_gate": False}


def read_stack(config: Config) -> Stack:
    depth = read_depth(config)
    if (mixers := config.per_layer("layer_types", depth, linear.LAYER_TYPES)) is None:
        mixers = [LINEAR if (i + 1) % min(depth, 4) else FULL for i in range(depth)]
    return Stack(
        layers=tuple(Layer(mixer, DENSE) for mixer in mixers),
        hidden=config.size("hidden_size"),
        vocabulary=config.size("vocab_size"),
        tied_embeddings=config.flag("tie_word_embeddings"),
        attention=_attention(config),
        qk_norm=True,
        output_gate=False,
        linear=linear.olmo(config),
        mlp_width=config.size("intermediate_size"),
        olmo_norms=True,
    )


def read_rope_base(config: Config) -> float:
    """0 without RoPE, as in the released models."""
    rope = rope_settings(config)
    if "rope_theta" not in rope.values:
        raise ValueError(f"{config.source} lacks rope_theta. It is null for a model without RoPE")
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise rope.wrong("partial_rotary_factor", "1", rope.get("partial_rotary_factor"))
    return 0 if rope.get("rope_theta") is None else rope.positive("rope_theta", None)


def _attention(config: Config) -> Attention:
    heads = config.size("num_attention_heads")
    size = config.size("head_dim", config.size("hidden_size") // heads)
    kv_heads = config.size("num_key_value_heads") if config.get("num_key_value_heads") else heads
    return Attention(heads, kv_heads, size, size if read_rope_base(config) else 0).checked(config)
