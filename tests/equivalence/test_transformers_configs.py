"""The config reader and the estimate's decoder, against the models that transformers builds."""

import json
import math
import re
from dataclasses import astuple

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from q7x2_jax._command.blocks import ModelStep
from q7x2_jax._command.decoder import Decoder
from q7x2_jax._command.estimate import CHECKED_FAMILIES
from q7x2_jax._core.configs.families import FAMILIES
from q7x2_jax._core.configs.stack import LINEAR, SLIDING
from q7x2_jax.shapes._loose_config import _DEFAULTS
from q7x2_jax.shapes._models import find_model, read_stack

# What a family's class leaves without a usable default.
SIZES = {"glm4_moe": {"head_dim": 128}}


def text_config(family, **changes):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    return type(AutoConfig.for_model(family).get_text_config())(**changes)


@pytest.mark.parametrize("family", CHECKED_FAMILIES)
def test_the_decoder_has_the_matrices_of_the_model(family, tmp_path):
    config = text_config(family, num_hidden_layers=6, **SIZES.get(family, {}))
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = (AutoModel if family == "glm5_next" else AutoModelForCausalLM).from_config(config)
    # An estimate says that it leaves the indexer and hyper-connections out.
    left_out = re.compile("indexer|_hc|A_log")
    matrices = [
        x for name, x in model.named_parameters() if x.ndim > 1 and not left_out.search(name)
    ]

    stack = read_stack(find_model(tmp_path), 1)
    decoder = Decoder(stack, ModelStep(1, 1, 0))
    blocks = [block for region in decoder._regions for block in decoder._blocks[region]]
    weights = [x for block in blocks for x in block.weights.items()]
    ours = [x for name, x in weights if x.ndim > 1 and name not in ("a_log", "dt_bias")]
    ours += [decoder.arrays["head"]] * (
        2 if model.get_output_embeddings() and not stack.tied_embeddings else 1
    )
    assert sum(math.prod(x.shape) for x in ours) == sum(x.numel() for x in matrices)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma2", {}),
        ("gemma3", {}),
        ("bailing_hybrid", {}),
        ("bailing_hybrid", {"layer_group_size": 4}),
        ("kimi_linear", {}),
        ("olmo_hybrid", {}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 5}),
        ("qwen3", {}),
        ("qwen3_next", {}),
    ],
)
def test_layer_types_that_a_file_leaves_out(family, changes, tmp_path):
    config = text_config(family, **changes).to_dict()
    expected = config.pop("layer_types")
    (tmp_path / "config.json").write_text(json.dumps(config))
    names = {LINEAR: "linear_attention", SLIDING: "sliding_attention"}
    layers = read_stack(find_model(tmp_path), 1).layers
    assert [names.get(layer.mixer, "full_attention") for layer in layers] == expected


@pytest.mark.parametrize("family", sorted({*_DEFAULTS, *FAMILIES}))
def test_head_sizes_that_a_file_leaves_out(family, tmp_path):
    sizes = {"hidden_size": 640, "num_attention_heads": 8, "num_key_value_heads": 8}
    config = text_config(family, **sizes)
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": config.model_type}))
    heads, head_dim = find_model(tmp_path).attention, getattr(config, "head_dim", 80)
    if hasattr(config, "kv_lora_rank"):
        keys = "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
        assert astuple(heads)[:6] == (
            8,
            config.q_lora_rank or 0,
            *(getattr(config, x) for x in keys),
        )
        linear = find_model(tmp_path).linear
        assert (linear.v_heads, linear.k_dim) == (config.linear_num_heads, config.linear_head_dim)
        return
    rotated = config.rope_parameters.get("partial_rotary_factor", 1) * head_dim
    assert (heads.head_dim, heads.rotary_dim) == (head_dim, rotated)
