"""What a model's decoder stack is made of, on one GPU of a tensor-parallel group."""

from dataclasses import dataclass
from typing import NamedTuple

from q7x2_jax.shapes._config import Config
from q7x2_jax.shapes._heads import Attention, LatentAttention, LinearAttention
from q7x2_jax.shapes._models import Model

FULL, SLIDING, LINEAR = "full attention", "sliding attention", "linear attention"
DENSE, SPARSE = "MLP", "MoE"

_MOST_LAYERS = 1000
_MIXERS = {
    **dict.fromkeys(("full_attention", "attention", "chunked_attention"), FULL),
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention"), FULL),
    "sliding_attention": SLIDING,
    "linear_attention": LINEAR,
}
_STATE_SPACE_KEYS = "layers_block_type", "hybrid_override_pattern", "mamba_d_state"
_NORMED = ("qwen3", "olmo2", "olmo3", "olmoe", "gemma3")


class Layer(NamedTuple):
    mixer: str
    feed_forward: str


@dataclass(frozen=True)
class Experts:
    count: int
    active: int
    width: int
    shared_width: int
    shared_gate: bool
    normalize_shares: bool  # Whether the chosen experts' shares are scaled to a sum of 1.


@dataclass(frozen=True)
class Stack:
    """Heads, widths and the vocabulary are one GPU's. A size that no layer uses is 0 or None."""

    layers: tuple[Layer, ...]
    hidden: int
    vocabulary: int
    tied_embeddings: bool
    attention: Attention | LatentAttention
    qk_norm: bool
    output_gate: bool
    window: int
    linear: LinearAttention | None
    mlp_width: int
    experts: Experts | None


def read_stack(model: Model, tp: int) -> Stack:
    config = model.config
    depth = config.size("num_hidden_layers")
    if depth > _MOST_LAYERS:
        raise config.wrong("num_hidden_layers", f"at most {_MOST_LAYERS}", depth)
    mixers, feed_forwards = _mixers(model, depth), _feed_forwards(config, depth)
    attention, linear = _split_heads(model, tp)
    dense = DENSE in feed_forwards
    mlp_key = "intermediate_size_mlp" if config.family == "llama4" else "intermediate_size"
    return Stack(
        layers=tuple(map(Layer, mixers, feed_forwards)),
        hidden=config.size("hidden_size"),
        vocabulary=_share(config.size("vocab_size"), tp),
        tied_embeddings=config.flag("tie_word_embeddings", config.family.startswith("gemma")),
        attention=attention,
        qk_norm=config.flag("use_qk_norm", config.family.startswith(_NORMED)),
        output_gate=config.flag("attn_output_gate"),
        window=config.size("sliding_window") if SLIDING in mixers else 0,
        linear=linear,
        mlp_width=_share(config.size(mlp_key), tp) if dense else 0,
        experts=_experts(config, tp) if SPARSE in feed_forwards else None,
    )


def _share(size: int, tp: int) -> int:
    return -(-size // tp)


def _split_heads(
    model: Model, tp: int
) -> tuple[Attention | LatentAttention, LinearAttention | None]:
    def splits(size: int) -> bool:
        return bool(model.attention.split(size) and (not model.linear or model.linear.split(size)))

    attention = model.attention.split(tp)
    if attention is None or not splits(tp):
        sizes = ", ".join(str(size) for size in range(1, 257) if splits(size))
        raise ValueError(
            f"{model.name}'s heads cannot be split over {tp} GPUs. --tp may be {sizes}"
        )
    return attention, model.linear and model.linear.split(tp)


def _per_layer(config: Config, key: str, depth: int, kinds: dict[str, str]) -> list[str] | None:
    if (names := config.items(key, str)) is None:
        return None
    if len(names) != depth:
        raise ValueError(f"{config.source}: {key} has {len(names)} entries for {depth} layers")
    for name in names:
        if name not in kinds:
            raise config.wrong(f"each of {key}", f"one of {', '.join(kinds)}", name)
    return [kinds[name] for name in names]


def _mixers(model: Model, depth: int) -> list[str]:
    config = model.config
    if any(config.get(key) is not None for key in _STATE_SPACE_KEYS):
        raise ValueError(f"{model.name} has state-space layers, which an estimate cannot trace")
    if mixers := _per_layer(config, "layer_types", depth, _MIXERS):
        if LINEAR in mixers and model.linear is None:
            raise ValueError(f"{model.name} has linear attention, but lacks linear_num_key_heads")
        return mixers
    if config.family == "kimi_linear":
        return _kimi_mixers(config.section("linear_attn_config"), depth)
    if model.linear:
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


def _kimi_mixers(config: Config, depth: int) -> list[str]:
    """Kimi Linear lists the layers of each kind, and counts them from 1."""
    linear, full = (config.items(key, int) for key in ("kda_layers", "full_attn_layers"))
    if linear is None or full is None:
        return [FULL if index and index % 4 == 0 else LINEAR for index in range(depth)]
    if sorted(linear + full) != list(range(1, depth + 1)):
        expected = f"the layers from 1 to {depth}, each once"
        raise config.wrong("kda_layers and full_attn_layers", expected, sorted(linear + full))
    return [LINEAR if index + 1 in linear else FULL for index in range(depth)]


def _feed_forwards(config: Config, depth: int) -> list[str]:
    if config.size("num_experts", 0, least=0) < 2:
        return [DENSE] * depth
    if listed := _per_layer(config, "mlp_layer_types", depth, {"dense": DENSE, "sparse": SPARSE}):
        return listed
    dense = {*range(min(config.size("first_k_dense_replace", 0, least=0), depth))}
    dense.update(config.items("mlp_only_layers", int) or ())
    step = config.size("decoder_sparse_step", config.size("interleave_moe_layer_step", 1))
    return [DENSE if index in dense or (index + 1) % step else SPARSE for index in range(depth)]


def _experts(config: Config, tp: int) -> Experts:
    count, active = config.size("num_experts"), config.size("num_experts_per_tok")
    if active > count:
        raise config.wrong("num_experts_per_tok", f"at most the {count} experts", active)
    width = config.size("moe_intermediate_size", 0) or config.size("intermediate_size")
    gated = config.size("shared_expert_intermediate_size", 0, least=0)
    plain = config.size("n_shared_experts", int(config.family == "llama4"), least=0)
    normalize = config.family == "qwen3_5_moe" or config.flag("norm_topk_prob", True)
    shared_width = _share(gated or plain * width, tp)
    return Experts(count, active, _share(width, tp), shared_width, gated > 0, normalize)
