"""A config means to `CausalLM` what it means to transformers, or raises."""

import copy
import json
import math

import jax
import numpy as np
import pytest
import torch
import transformers

from q7x2_jax.models import CausalLM
from tests.support.causal_lm import (
    DENSE,
    EXPERTS,
    KIMI,
    MIXED,
    OLMO,
    YARN,
    abstract_model,
    make_model,
    named_leaves,
)

MOE = DENSE | EXPERTS | {"model_type": "qwen3_5_moe_text"}
ROPE = DENSE["rope_parameters"] | YARN


def without(config, *keys):
    return {key: x for key, x in config.items() if key not in keys}


@pytest.mark.parametrize(
    "config",
    [
        DENSE | EXPERTS,
        DENSE | {"rotary_dim": 8, "multi_query": True, "n_layer": 7},
        DENSE | {"rope_scaling": {"rope_type": "default"}},
        DENSE | {"rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.45}},
        DENSE | {"pad_token_id": -1},
        without(DENSE, "layer_types") | {"layer_group_size": 2},
        without(DENSE, "head_dim", "linear_key_head_dim", "rope_parameters", "rms_norm_eps"),
        MOE | {"mlp_only_layers": [0], "first_k_dense_replace": 1, "norm_topk_prob": False},
        MOE | {"num_experts": 1, "num_experts_per_tok": 1, "routed_expert_hidden_size": 8},
        MIXED | {"mlp_layer_types": ["dense", "dense"], "n_shared_experts": 3},
        MIXED | {"num_experts": 0},
        DENSE | {"rope_scaling": ROPE | {"truncate": False, "beta_fast": 4, "beta_slow": 0.5}},
        DENSE | {"rope_parameters": ROPE | {"mscale": 2.0, "mscale_all_dim": 0.5}},
        DENSE | {"rope_parameters": ROPE | {"attention_factor": 1.5, "beta_fast": None}},
        DENSE | {"rope_parameters": ROPE, "original_max_position_embeddings": 20},
        DENSE
        | {
            "rope_parameters": without(ROPE, "original_max_position_embeddings"),
            "max_position_embeddings": 30,
        },
    ],
)
def test_a_config_has_transformers_meaning(config):
    ours = abstract_model(config)
    their_config = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(their_config).model
    for layer, their_layer in zip(ours.layers, theirs.layers, strict=True):
        count = sum(math.prod(x.shape) for x in jax.tree.leaves(layer))
        assert count == sum(x.numel() for x in their_layer.parameters())
    settings = ours.options.settings
    size = settings.stack.attention.rotary_dim
    rope, (slowing, amplitude) = type(theirs.rotary_emb)(their_config), settings.yarn or (1, 1)
    frequencies = settings.rope_base ** -(np.arange(0, size, 2) / size) * slowing
    np.testing.assert_allclose(frequencies, rope.inv_freq, rtol=1e-5)
    assert amplitude == pytest.approx(rope.attention_scaling)
    assert (settings.eps, settings.pad_id) == (theirs.norm.eps, theirs.embed_tokens.padding_idx)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (DENSE | {"rotary_dim": 16}, "rotary_dim must be 8 for this head_dim and partial_rotary"),
        (DENSE | {"rotary_pct": 1.0}, "rotary_pct must be 0.5"),
        (DENSE | {"output_gate_type": "sigmoid"}, "output_gate_type must be one of silu, swish"),
        (without(DENSE, "rope_parameters") | {"partial_rotary_factor": None}, "got None"),
        (without(DENSE, "num_key_value_heads"), "lacks num_key_value_heads"),
        (without(DENSE, "hidden_size") | {"d_model": 32}, "lacks hidden_size"),
        (without(MIXED, "num_experts"), "lacks num_experts"),
        (without(MOE, "moe_intermediate_size"), "lacks moe_intermediate_size"),
        ({"model_type": "qwen3_5", "text_config": DENSE, "rope_scaling": YARN}, "got 'yarn'"),
        ({"model_type": "qwen3_5", "text_config": DENSE, "rope_parameters": YARN}, "got 'yarn'"),
        (DENSE | {"rope_scaling": YARN}, "rope_theta must be a number above 0, got None"),
        (
            DENSE | {"rope_parameters": ROPE | {"partial_rotary_factor": 0.45}},
            "an even rotary size",
        ),
        (DENSE | {"rope_parameters": ROPE | {"rope_type": "llama3"}}, "got 'llama3'"),
        (OLMO | {"rope_parameters": None}, "lacks rope_theta. It is null for a model without RoPE"),
        (OLMO | {"q7x2_reads_as": "0.2.0"}, "must be one of transformers"),
        (KIMI | {"num_expert_group": 2}, "num_expert_group must be 1"),
        (KIMI | {"n_shared_experts": 1, "num_shared_experts": 2}, "the same as num_shared_experts"),
        (KIMI | {"q_lora_rank": 8}, "q_lora_rank must be null"),
        (KIMI | {"linear_attn_config": {"gate_lower_bound": -5}}, "transformers ignores it"),
    ],
)
def test_a_config_that_others_read_differently_raises(config, message):
    with pytest.raises(ValueError, match=message):
        abstract_model(config)


@pytest.mark.parametrize(
    "implied",
    [
        {"num_key_value_heads": 4, "num_experts": 0},
        {"moe_intermediate_size": 48, "shared_expert_intermediate_size": 0},
    ],
)
def test_a_checkpoint_that_was_saved_without_some_sizes_still_opens(implied, tmp_path):
    model = make_model(MIXED | implied)
    model.save_pretrained(tmp_path)
    saved = json.loads((file := tmp_path / "config.json").read_text())
    file.write_text(json.dumps(without(saved, *implied, "q7x2_reads_as")))
    loaded = CausalLM.from_pretrained(tmp_path)
    np.testing.assert_equal(*(named_leaves(jax.tree.map(np.asarray, x)) for x in (loaded, model)))


def test_overrides_give_a_multimodal_checkpoint_yarn(tmp_path):
    make_model(DENSE).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "qwen3_5", "text_config": DENSE})
    )
    loaded = CausalLM.from_pretrained(tmp_path, overrides={"rope_parameters": ROPE})
    assert loaded.options.settings.yarn.amplitude == pytest.approx(1 + math.log(4) / 10)
