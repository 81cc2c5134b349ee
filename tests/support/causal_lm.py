"""Small configs and models for `CausalLM`, set up so that every part shows in the logits."""

import functools
import json
import os
import re
import shutil
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from q7x2_jax.models import CausalLM
from tests.support import normal

LINEAR, FULL = "linear_attention", "full_attention"
VOCABULARY, LENGTH = 40, 24
DENSE = {
    "model_type": "qwen3_5_text",
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "layer_types": [LINEAR, FULL],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "linear_conv_kernel_dim": 4,
    "intermediate_size": 48,
    "rms_norm_eps": 1e-3,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 12,
    "shared_expert_intermediate_size": 20,
}
# Both kinds of mixer and of MLP in two layers.
MIXED = DENSE | EXPERTS | {"model_type": "qwen3_next", "mlp_only_layers": [0]}
OLMO = DENSE | {"model_type": "olmo_hybrid", "rope_parameters": {"rope_theta": None}}
OLMO |= {"pad_token_id": 3, "eos_token_id": None}
KIMI = {key: DENSE[key] for key in ("vocab_size", "hidden_size", "intermediate_size")} | {
    "model_type": "kimi_linear",
    "num_hidden_layers": 2,
    "linear_attn_config": {
        "num_heads": 2,
        "head_dim": 16,
        "kda_layers": [1],
        "full_attn_layers": [2],
    },
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "num_experts": 4,
    "num_experts_per_token": 2,
    "moe_intermediate_size": 12,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}

IDS = np.random.default_rng(0).integers(0, VOCABULARY, (4, LENGTH), np.int32)
# Whole, padded on the left, with holes and padded on the right, and with one token.
MASK = np.ones_like(IDS)
MASK[1, :9] = MASK[2, 3:7] = MASK[2, 12] = MASK[2, 20:] = MASK[3, 1:] = 0
SEGMENTS = np.array(
    [[1] * 24, [0] * 2 + [7] * 9 + [0] * 3 + [7] * 10, [3] * 5 + [2] + [3] * 15 + [0] * 3, [0] * 24]
)


def with_layers(config, *kinds):
    return config | {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


def abstract_model(config=MIXED, **options):
    return nnx.eval_shape(lambda: CausalLM(config, **options, rngs=nnx.Rngs(0)))


def make_model(config=MIXED, **options):
    """Its weights are NumPy arrays, and do not depend on the options."""
    return _make_model(json.dumps(config), json.dumps(options))


@functools.cache
def _make_model(config, options):
    rng = np.random.default_rng(1)

    def draw(path, x):
        offset = -5 * ("dt_bias" in jax.tree_util.keystr(path))  # So that the state is kept.
        return (normal(rng, *x.shape, scale=0.25) + offset).astype(x.dtype)

    return jax.tree.map_with_path(draw, abstract_model(json.loads(config), **json.loads(options)))


@jax.jit
def loss_and_gradients(model, *args, **kwargs):
    return jax.value_and_grad(lambda model: model.loss(*args, **kwargs))(model)


def named_leaves(tree):
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tree)}


def assert_holds(folder, model):
    found, wanted = named_leaves(CausalLM.from_pretrained(folder)), named_leaves(model)
    assert found.keys() == wanted.keys()
    for name, x in wanted.items():
        np.testing.assert_array_equal(found[name], x, strict=True)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def states_during(save, folder, copies, monkeypatch):
    """Copies of the folder as a kill would leave it, before each rename or deletion, and after."""
    states = []

    def copy():
        states.append(shutil.copytree(folder, copies / str(len(states))))

    def watched(function):
        def call(*args, **kwargs):
            copy()
            return function(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        save(folder)
    copy()
    return states


def manuals_code(title):
    manual = (Path(__file__).parents[2] / "docs" / "model.md").read_text(encoding="utf-8")
    return re.search(rf"## {title}\n.*?```python\n(.*?)```", manual, re.DOTALL)[1]


@jax.jit
def lora_gradients(model, ids, **rows):
    return nnx.grad(lambda x: x.loss(ids, **rows), argnums=nnx.DiffState(0, nnx.LoRAParam))(model)
