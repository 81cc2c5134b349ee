"""Keeps the meaning of the checkpoints that version 0.2.0 saved.

That version also obeyed other families' keys, which transformers ignores, and guessed absent sizes.
It saved a config as it was given, with no mark of its own. Later versions add the key `READS_AS`.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from q7x2_jax._core.configs import qwen3
from q7x2_jax._core.configs.config import Config
from q7x2_jax._core.configs.families import FAMILIES
from q7x2_jax._core.configs.stack import DENSE, SPARSE, Attention, Experts, Stack

READS_AS, TRANSFORMERS, OLD = "q7x2_reads_as", "transformers", "0.2.0"
OLD_FAMILIES = "qwen3_5", "qwen3_5_moe", "qwen3_next"

_DISPUTED = "rotary_dim", "rotary_pct", "output_gate_type"
# Part of a stored format, and so not shared with the estimates' guesses, which may change.
_OTHER_NAMES = {
    "hidden_size": ("n_embd", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_key_value_heads": ("num_kv_heads", "multi_query_group_num"),
    "head_dim": ("attention_head_dim", "kv_channels"),
    "partial_rotary_factor": ("rotary_pct",),
    "intermediate_size": ("ffn_hidden_size", "n_inner"),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("num_experts_per_token", "top_k_experts", "moe_topk", "moe_k"),
    "full_attention_interval": ("layer_group_size",),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
    "decoder_sparse_step": ("interleave_moe_layer_step",),
}


def migrate(saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's config with the overrides, marked if it needs version 0.2.0's meaning."""
    config = {**saved, **overrides}
    if READS_AS in config or not (_may_be_old(saved) and _differs(saved) and _differs(config)):
        return config
    if "transformers_version" not in saved:  # transformers always writes it.
        return config | {READS_AS: OLD}
    theirs = {READS_AS: TRANSFORMERS} | {key: None for key in _DISPUTED if key in config}
    raise ValueError(
        f"config.json means one model to transformers and another to q7x2 {OLD}, and either may "
        f"have saved it. For q7x2 {OLD}'s, pass overrides={ {READS_AS: OLD} }. For transformers', "
        f"pass overrides={theirs}"
    )


def check_undisputed(config: Config, heads: Attention) -> None:
    """Raises for what transformers ignores, and version 0.2.0 and other readers obey."""
    rotary = {"rotary_dim": heads.rotary_dim, "rotary_pct": heads.rotary_dim / heads.head_dim}
    for key, wanted in rotary.items():
        if config.get(key) not in (None, wanted):
            expected = f"{wanted} for this head_dim and partial_rotary_factor"
            raise config.wrong(key, expected, config.get(key))
    config.choice("output_gate_type", config.get("output_gate_type") or "silu", ("silu", "swish"))


def read_old(given: Config) -> tuple[Stack, float]:
    """The stack and the base of its RoPE, as version 0.2.0 read them."""
    values = {key: x for key, x in given.values.items() if x is not None}
    for key, names in _OTHER_NAMES.items():
        for name in filter(values.__contains__, names):
            values.setdefault(key, values[name])
    config = Config(given.source, values)
    heads, base = _attention(config)
    plain = {"model_type": "qwen3_5", "intermediate_size": 1, "num_key_value_heads": heads.kv_heads}
    plain |= {"rope_scaling": {"partial_rotary_factor": 0}}
    stack = qwen3.read_stack(Config(given.source, values | plain))  # The rest has not changed.
    kinds = _feed_forwards(config, len(stack.layers))
    layers = (x._replace(feed_forward=kind) for x, kind in zip(stack.layers, kinds, strict=True))
    width = config.size("intermediate_size") if DENSE in kinds else 0
    experts = _experts(config) if SPARSE in kinds else None
    stack = replace(stack, layers=tuple(layers), attention=heads, mlp_width=width, experts=experts)
    return stack, base


def _may_be_old(saved: Mapping[str, Any]) -> bool:
    """Version 0.2.0 saved only text models, and always wrote these keys."""
    written = saved.get("model_type"), saved.get("architectures")
    readers = [x.decoder for name, x in FAMILIES.items() if name in OLD_FAMILIES and x.decoder]
    return "dtype" in saved and written in [(x.model_type, [x.architecture]) for x in readers]


def _differs(values: Mapping[str, Any]) -> bool:
    """Whether version 0.2.0 read the config, and as another model than transformers does."""
    config = Config("config", values)
    try:
        old = read_old(config)
    except ValueError:
        return False
    try:
        new = qwen3.read_stack(config), qwen3.read_rope_base(config)
        check_undisputed(config, qwen3.read_attention(config))
    except ValueError:
        return True
    return old != new


def _attention(config: Config) -> tuple[Attention, float]:
    heads, size = config.size("num_attention_heads"), config.size("head_dim", 256)
    is_shared = config.flag("multi_query") and not config.flag("new_decoder_architecture")
    base, sections = config.positive("rope_theta", 10000.0), []
    for key in filter(config.get, ("rope_parameters", "rope_scaling")):
        own = config.section(key)
        sections.append(own.section("full_attention") if "full_attention" in own.values else own)
        base = sections[-1].positive("rope_theta", base)
    stated = [x for x in sections[:1] if x.get("partial_rotary_factor") is not None]
    rotated = int(size * [*stated, config][0].fraction("partial_rotary_factor", 0.25))
    rotary_dim = config.size("rotary_dim", rotated + rotated % 2, least=0)
    kv_heads = 1 if is_shared else config.size("num_key_value_heads", heads)
    return Attention(heads, kv_heads, size, rotary_dim).checked(config), base


def _feed_forwards(config: Config, depth: int) -> list[str]:
    if config.size("num_experts", 0, least=0) < 2:
        return [DENSE] * depth
    if listed := config.per_layer("mlp_layer_types", depth, {"dense": DENSE, "sparse": SPARSE}):
        return listed
    first = config.size("first_k_dense_replace", 0, least=0)
    dense, step = config.items("mlp_only_layers", int) or (), config.size("decoder_sparse_step", 1)
    return [DENSE if i < first or i in dense or (i + 1) % step else SPARSE for i in range(depth)]


def _experts(config: Config) -> Experts:
    width = config.size("moe_intermediate_size", config.get("intermediate_size"))
    gated = config.size("shared_expert_intermediate_size", 0, least=0)
    return Experts(
        count=config.size("num_experts"),
        active=config.size("num_experts_per_tok"),
        width=width,
        shared_width=gated or width * config.size("n_shared_experts", 0, least=0),
        shared_gate=gated > 0,
        normalize_shares=config.family == "qwen3_5_moe" or config.flag("norm_topk_prob", True),
    ).checked(config)
