"""Configs and checkpoints that cannot be served, and those that are unusual."""

import json
import os
import re
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from huggingface_hub import constants
from safetensors.numpy import load_file, save_file

from q7x2_jax.models import CausalLM, _checkpoint, _saving
from tests.support.causal_lm import (
    DENSE,
    IDS,
    MIXED,
    abstract_model,
    assert_holds,
    edit,
    make_model,
)

EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    make_model().save_pretrained(tmp_path / "new" / "model")
    return tmp_path / "new" / "model"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "model_type must be one of .* got 'llama'"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        (
            {"rope_parameters": {"rope_type": "linear", "factor": 4}},
            "rope_parameters.*got 'linear'",
        ),
        ({"rope_scaling": {"type": "linear"}}, "the type of rope_scaling .* got 'linear'"),
        ({"rope_parameters": {"rope_theta": "1e7"}}, "rope_theta must be a number above 0"),
        ({"rope_parameters": {"rope_theta": None}}, "rope_theta must be a number above 0"),
        ({"attention_bias": True}, "attention_bias must be false"),
        ({"attn_output_gate": False}, "attn_output_gate must be true"),
        ({"hidden_act": "gelu"}, "hidden_act must be one of"),
        (
            {"hidden_act": "gelu", "layer_types": ["full_attention"] * 2},
            "hidden_act must be one of",
        ),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "got 'sliding_attention'"),
        ({"vocab_size": None}, "config lacks vocab_size"),
        ({"eos_token_id": "2"}, "eos_token_id must be a token id"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        abstract_model(DENSE | changes)
    with pytest.raises((TypeError, ValueError), match=message):
        abstract_model(
            {"model_type": changes.get("model_type", "qwen3_5"), "text_config": DENSE | changes}
        )


def test_a_setting_for_training_stops_only_the_loss_and_can_be_overridden(folder):
    text = json.loads((folder / "config.json").read_text()) | {"attention_dropout": 0.1}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "qwen3_next", "text_config": text})
    )
    with pytest.raises(ValueError, match=r"attention_dropout must be .* for loss"):
        CausalLM.from_pretrained(folder).loss(IDS)
    model = CausalLM.from_pretrained(folder, overrides={"attention_dropout": 0})
    assert model.config["attention_dropout"] == 0 and jax.eval_shape(model.loss, IDS).shape == ()


def test_the_base_of_rope_is_found_where_older_configs_have_it():
    config = MIXED | {"rope_parameters": None, "rope_scaling": None}
    model = make_model(config | {"rope_theta": 50, "partial_rotary_factor": 0.5})
    np.testing.assert_array_equal(model(IDS)[0], make_model()(IDS)[0])


def test_a_new_model_starts_near_chance():
    model = jax.jit(lambda: CausalLM(MIXED, rngs=nnx.Rngs(0)))()
    assert model.loss(IDS) == pytest.approx(np.log(40), abs=0.05)
    assert np.std(model.layers[1].mlp.experts_up_kernel[...]) == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({EXPERT: None}, f"lacks {EXPERT}$"),
        ({"model.embed_tokens.weight": None}, "lacks model.embed_tokens.weight$"),
        ({"lm_head.weight": None}, "lacks lm_head.weight$"),
        ({"score.weight": np.ones(3, np.float32)}, "has no use for score.weight$"),
        ({EXPERT: np.ones((32, 12), np.float32)}, rf"{EXPERT} in shape \[32, 12\], .* \[12, 32\]"),
        ({EXPERT: np.ones((12, 32), np.int8)}, f"{EXPERT} as I8. .* no quantised weights"),
        ({"model.language_model.norm.weight": np.ones(32, np.float32)}, "and so has"),
    ],
)
def test_a_wrong_array_is_named(folder, changes, message):
    arrays = load_file(folder / "model.safetensors") | changes
    save_file({k: x for k, x in arrays.items() if x is not None}, folder / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        CausalLM.from_pretrained(folder)


def test_a_head_beside_tied_embeddings_is_used_if_it_differs(folder):
    edit(folder / "config.json", tie_word_embeddings=True)
    assert_holds(folder, make_model())
    assert not CausalLM.from_pretrained(folder).config["tie_word_embeddings"]
    arrays = load_file(folder / "model.safetensors")
    arrays["lm_head.weight"] = arrays["model.embed_tokens.weight"]
    save_file(arrays | {"mtp.fc.weight": np.ones(3, np.int8)}, folder / "model.safetensors")
    assert CausalLM.from_pretrained(folder).head is None
    del arrays["model.embed_tokens.weight"]
    save_file(arrays, folder / "model.safetensors")
    model = CausalLM.from_pretrained(folder)
    assert model.head is None and (model.embedding[...] == arrays["lm_head.weight"]).all()


def test_a_broken_file_is_named(folder, monkeypatch):
    monkeypatch.setattr(_saving, "_LARGEST_SHARD", 30_000)
    make_model().save_pretrained(folder)
    shard = max(folder.glob("*.safetensors"))
    steps = [
        (lambda: os.truncate(shard, shard.stat().st_size - 1), f"{shard.name} is cut off"),
        (lambda: shard.write_text("version 1"), f"{shard.name} is cut off, or is not"),
        (shard.unlink, f"{shard.name} is missing"),
        (
            lambda: edit(folder / _checkpoint.INDEX, weight_map={"x": "../a.safetensors"}),
            "own folder",
        ),
        (lambda: edit(folder / _checkpoint.INDEX, weight_map=[]), "must have a weight_map"),
        ((folder / _checkpoint.INDEX).unlink, "has neither model.safetensors nor"),
        (
            lambda: os.truncate(folder / "config.json", 50),
            r"config\.json, line \d+: not valid JSON",
        ),
        ((folder / "config.json").unlink, "has no config.json"),
    ]
    for damage, message in steps:
        damage()
        with pytest.raises(ValueError, match=message):
            CausalLM.from_pretrained(folder)


def test_a_name_is_looked_up_on_the_hub(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    entry, commit = tmp_path / "models--some--model", "0" * 40
    (entry / "refs").mkdir(parents=True)
    (entry / "refs" / "main").write_text(commit)
    (entry / "snapshots").mkdir()
    folder.rename(entry / "snapshots" / commit)
    assert_holds("some/model", make_model())
    for name in ("some/other", "./no/such/folder"):
        with pytest.raises(
            ValueError, match="is no folder, and the hub gave no model of that name"
        ):
            CausalLM.from_pretrained(name)
    with pytest.raises(ValueError, match=r"is not a folder\. Give the one that holds config\.json"):
        CausalLM.from_pretrained(entry / "snapshots" / commit / "config.json")


def test_dtypes(folder):
    narrow = CausalLM.from_pretrained(folder, param_dtype="bfloat16")
    assert {x.dtype.name for x in jax.tree.leaves(narrow)} == {"bfloat16"}
    mixed = CausalLM.from_pretrained(folder, dtype="float16")
    loss, gradients = jax.eval_shape(jax.value_and_grad(lambda x: x.loss(IDS)), mixed)
    assert {x.dtype.name for x in jax.tree.leaves((mixed, loss, gradients))} == {"float32"}
    assert jax.eval_shape(lambda: mixed(IDS)[0]).dtype == "float16"


def test_the_generation_config_gives_the_end_tokens_and_is_kept(folder, tmp_path):
    edit(folder / "config.json", eos_token_id=1)
    edit(folder / "generation_config.json", eos_token_id=[5, 6], top_k=20, do_sample=True)
    model = CausalLM.from_pretrained(folder)
    assert model.eos_token_ids == (5, 6)
    model.save_pretrained(tmp_path)
    kept = json.loads((tmp_path / "generation_config.json").read_text())
    assert kept == {"eos_token_id": [5, 6], "top_k": 20, "do_sample": True}


END = {"id": 7, "content": "<|im_end|>"}


@pytest.mark.parametrize(
    ("config", "tokenizer"),
    [
        ({"eos_token": "<|im_end|>", "added_tokens_decoder": {"7": END}}, None),
        ({"eos_token": "<|im_end|>"}, {"added_tokens": [END], "model": {"vocab": {"a": 0}}}),
        ({"eos_token": END}, {"added_tokens": [], "model": {"vocab": {"<|im_end|>": 7}}}),
    ],
)
def test_the_tokenizers_end_token_is_added_and_kept(folder, tmp_path, config, tokenizer):
    edit(folder / "config.json", eos_token_id=1)
    (folder / "generation_config.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    if tokenizer:
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    model = CausalLM.from_pretrained(folder)
    assert model.eos_token_ids == (1, 7)
    model.save_pretrained(tmp_path)
    assert CausalLM.from_pretrained(tmp_path).eos_token_ids == (1, 7)


def test_an_end_token_that_cannot_be_found_is_named(folder):
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    with pytest.warns(UserWarning, match="names the end token .*im_end"):
        CausalLM.from_pretrained(folder)
    (folder / "tokenizer.json").write_text('{"added_tokens": 3}')
    with pytest.raises(ValueError, match=r"tokenizer\.json is not a tokenizer's file"):
        CausalLM.from_pretrained(folder)


def test_the_config_is_checked_before_the_weights_are_downloaded(folder, tmp_path, monkeypatch):
    def download(name, revision, allow_patterns):
        assert revision in (None, cache.name)
        for pattern in allow_patterns:
            for path in folder.glob(pattern):
                shutil.copy(path, cache)
        return cache

    (cache := tmp_path / "commit").mkdir()
    monkeypatch.setattr(_checkpoint, "snapshot_download", download)
    edit(folder / "config.json", attention_bias=True)
    with pytest.raises(ValueError, match="attention_bias"):
        CausalLM.from_pretrained("some/model")
    assert not list(cache.glob("*.safetensors"))
    edit(folder / "config.json", attention_bias=False)
    config = {"eos_token": "<|im_end|>", "added_tokens_decoder": {"7": END}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert CausalLM.from_pretrained("some/model").eos_token_ids == (7,)


@pytest.mark.parametrize(
    "prefix", ["", "language_model.", "model.language_model.language_model.language_model."]
)
def test_the_prefixes_that_transformers_classes_add(folder, prefix):
    arrays = load_file(folder / "model.safetensors")
    arrays = {re.sub(r"^model\.", prefix, key): x for key, x in arrays.items()}
    arrays["model.language_model.visual.pos_embed.weight"] = np.ones(3, np.float32)
    save_file(arrays, folder / "model.safetensors")
    assert_holds(folder, make_model())


def test_a_config_may_name_its_weights(folder):
    (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    edit(folder / "config.json", transformers_weights="tuned.safetensors")
    model = CausalLM.from_pretrained(folder)
    model.save_pretrained(folder)
    assert not (folder / "tuned.safetensors").exists()
    assert_holds(folder, make_model())
