"""Configs and checkpoints that cannot be served, and saving over an older checkpoint."""

import json
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from huggingface_hub import constants
from safetensors.numpy import load_file, save_file

from q7x2_jax.models import CausalLM, _checkpoint
from tests.support.causal_lm import DENSE, IDS, MIXED, abstract_model, make_model, named_leaves

EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    make_model().save_pretrained(tmp_path / "new" / "model")
    return tmp_path / "new" / "model"


def assert_holds(folder, model):
    found, wanted = named_leaves(CausalLM.from_pretrained(folder)), named_leaves(model)
    assert found.keys() == wanted.keys()
    for name, x in wanted.items():
        np.testing.assert_array_equal(found[name], x, strict=True)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "model_type must be one of .* got 'llama'"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4}}, "no RoPE scaling, got 'yarn'"),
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


@pytest.mark.parametrize("changes", [{"attention_dropout": 0.1}, {"output_router_logits": True}])
def test_a_setting_for_training_stops_only_the_loss(changes):
    with pytest.raises(ValueError, match=f"{min(changes)} must be .* for loss"):
        abstract_model(MIXED | changes).loss(IDS)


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


def test_a_head_beside_tied_embeddings_must_equal_them(folder):
    edit(folder / "config.json", tie_word_embeddings=True)
    with pytest.raises(ValueError, match=r"lm_head\.weight that differs from the embedding"):
        CausalLM.from_pretrained(folder)
    arrays = load_file(folder / "model.safetensors")
    arrays["lm_head.weight"] = arrays["model.embed_tokens.weight"]
    save_file(arrays | {"mtp.fc.weight": np.ones(3, np.int8)}, folder / "model.safetensors")
    assert CausalLM.from_pretrained(folder).head is None


def test_a_broken_file_is_named(folder, monkeypatch):
    monkeypatch.setattr(_checkpoint, "_LARGEST_SHARD", 30_000)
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


@pytest.mark.parametrize("old_shard", [2**30, 50_000], ids=["single", "shards"])
@pytest.mark.parametrize("new_shard", [2**30, 50_000], ids=["single", "shards"])
def test_a_save_that_ends_at_any_step_leaves_a_whole_checkpoint(
    tmp_path, monkeypatch, old_shard, new_shard
):
    old = make_model(DENSE)
    new = jax.tree.map(np.negative, old)
    (tmp_path / "tokenizer.json").write_text("{}")
    monkeypatch.setattr(_checkpoint, "_LARGEST_SHARD", old_shard)
    old.save_pretrained(tmp_path)
    seen = []

    def watched(function):
        def call(*args, **kwargs):
            loaded = jax.tree.leaves(CausalLM.from_pretrained(tmp_path))
            (sign,) = {
                np.sign(np.vdot(x, y)) for x, y in zip(loaded, jax.tree.leaves(old), strict=True)
            }
            seen.append(sign)
            return function(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(_checkpoint, "_LARGEST_SHARD", new_shard)
        for owner, name in ((_checkpoint, "save_file"), (Path, "replace"), (Path, "unlink")):
            patch.setattr(owner, name, watched(getattr(owner, name)))
        new.save_pretrained(tmp_path)
    assert seen[0] == 1 and seen == sorted(seen, reverse=True)
    assert_holds(tmp_path, new)
    files = {x.name for x in _checkpoint.weight_files(tmp_path)}
    files |= {"config.json", "generation_config.json", "tokenizer.json"}
    assert {x.name for x in tmp_path.iterdir()} - {_checkpoint.INDEX} == files
    assert len({x.stat().st_mode for x in tmp_path.iterdir()}) == 1


def test_a_save_that_fails_leaves_the_folder_as_it_was(folder, monkeypatch):
    def full_disk(arrays, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    before = {x: x.read_bytes() for x in folder.iterdir()}
    monkeypatch.setattr(_checkpoint, "save_file", full_disk)
    with pytest.raises(OSError, match="No space left"):
        make_model(DENSE).save_pretrained(folder)
    assert before == {x: x.read_bytes() for x in folder.iterdir()}
