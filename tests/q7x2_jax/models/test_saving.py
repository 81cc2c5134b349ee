"""A save leaves the old checkpoint or the new one, and deletes nothing else."""

import json
import os
import threading
import tracemalloc

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

from q7x2_jax.models import CausalLM, _saving
from tests.support.causal_lm import (
    DENSE,
    FULL,
    assert_holds,
    edit,
    make_model,
    states_during,
    with_layers,
)
from tests.support.meshes import make_mesh

SMALL = with_layers(DENSE, FULL)
SINGLE, SHARDS = 2**30, 30_000
INDEX = "model.safetensors.index.json"


def contents(folder):
    return {x.name: x.is_dir() or x.read_bytes() for x in folder.iterdir()}


def assert_clean(folder, *others):
    weights = {"model.safetensors"}
    if (folder / INDEX).exists():
        weights = {INDEX, *json.loads((folder / INDEX).read_text())["weight_map"].values()}
    assert contents(folder).keys() == {"config.json", "generation_config.json", *weights, *others}
    assert len({x.stat().st_mode for x in folder.iterdir()}) == 1


def clone(model):
    return jax.tree.map(np.copy, model)


@pytest.mark.parametrize(
    ("old_shard", "new_shard"),
    [(SINGLE, SINGLE), (SINGLE, SHARDS), (SHARDS, SINGLE), (SHARDS,) * 2],
)
def test_a_kill_at_any_step_leaves_one_checkpoint_and_the_next_save_cleans_up(
    tmp_path, monkeypatch, old_shard, new_shard
):
    old = make_model(SMALL)
    new = jax.tree.map(np.negative, make_model(SMALL | {"rms_norm_eps": 0.5, "eos_token_id": 2}))
    (folder := tmp_path / "model").mkdir()
    (folder / "notes.txt").write_text("kept")
    monkeypatch.setattr(_saving, "_LARGEST_SHARD", old_shard)
    old.save_pretrained(folder)
    monkeypatch.setattr(_saving, "_LARGEST_SHARD", new_shard)
    seen = []
    for state in states_during(new.save_pretrained, folder, tmp_path / "states", monkeypatch):
        loaded = CausalLM.from_pretrained(state)
        seen.append(loaded.config["rms_norm_eps"] == 0.5)
        wanted = new if seen[-1] else old
        assert loaded.eos_token_ids == wanted.eos_token_ids
        assert all(map(np.array_equal, jax.tree.leaves(loaded), jax.tree.leaves(wanted)))
        old.save_pretrained(state)
        assert_clean(state, "notes.txt")
    assert seen == sorted(seen) and not seen[0] and sum(seen) > 3
    assert_clean(folder, "notes.txt")


def test_a_save_that_fails_leaves_the_folder_as_it_was(tmp_path, monkeypatch):
    def full_disk(arrays, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    make_model(SMALL).save_pretrained(tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(_saving, "save_file", full_disk)
    with pytest.raises(OSError, match="No space left"):
        make_model(DENSE).save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_an_interrupt_between_two_renames_finishes_the_save(tmp_path, monkeypatch):
    def interrupted(source, target):
        replace(source, target)
        if os.path.basename(target) == "config.json":
            monkeypatch.undo()
            raise KeyboardInterrupt

    make_model(SMALL).save_pretrained(tmp_path)
    replace = os.replace
    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        make_model(DENSE).save_pretrained(tmp_path)
    assert_clean(tmp_path)
    assert_holds(tmp_path, make_model(DENSE))


def test_a_second_save_waits_and_does_not_discard_the_first_ones_files(tmp_path, monkeypatch):
    def write(arrays, path, metadata):
        save_file(arrays, path, metadata)
        if threading.current_thread() is not second:
            second.start()
            second.join(1)  # It can end only if it does not wait.
            assert path.exists() and second.is_alive()

    second = threading.Thread(target=make_model(DENSE).save_pretrained, args=[tmp_path])
    monkeypatch.setattr(_saving, "save_file", write)
    make_model(SMALL).save_pretrained(tmp_path)
    second.join()
    assert_holds(tmp_path, make_model(DENSE))


def test_a_plan_cannot_reach_outside_its_folder(tmp_path):
    (draft := tmp_path / "model" / ".q7x2-other").mkdir(parents=True)
    (draft / "plan.json").write_text('{"move": ["config.json"], "delete": ["../kept"]}')
    (tmp_path / "kept").touch()
    with pytest.raises(ValueError, match="must name files of"):
        make_model(SMALL).save_pretrained(tmp_path / "model")
    assert (tmp_path / "kept").exists()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (
            "model.visual.w",
            lambda x: (x / "model-1.safetensors").unlink(),
            "cannot tell .* missing",
        ),
        (
            "model.visual.w",
            lambda x: os.truncate(x / "model-1.safetensors", 9),
            "cannot .* cut off",
        ),
        ("model.visual.w", lambda x: os.truncate(x / INDEX, 9), "cannot tell .* not valid JSON"),
        ("model.visual.w", lambda x: (x / INDEX).unlink(), "would lose .* model.visual.w"),
        ("mtp.w", lambda x: save_file({}, x / "model.safetensors"), "would lose .* mtp.w"),
        ("model.language_model.visual.w", lambda _: None, "would lose .*visual.w"),
        ("score.weight", lambda _: None, "would lose .* score.weight"),
        ("lm_head.weight", lambda x: (x / "pytorch_model.bin").touch(), "would lose .*model.bin"),
    ],
)
def test_saving_over_what_may_hold_more_than_a_text_model_is_refused(
    tmp_path, name, damage, message
):
    files = {"model.norm.weight": "model-1.safetensors", name: "model-2.safetensors"}
    for key, file in files.items():
        save_file({key: np.ones(3, np.float32)}, tmp_path / file)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": files}))
    (tmp_path / "config.json").write_text('{"vision_config": {}}')
    damage(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        make_model(SMALL).save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def pad(parameter):
    parameter.set_value(np.pad(parameter.get_value(), ((0, 8), (0, 0))))


def test_the_config_follows_a_padded_embedding_and_a_head_that_is_tied(tmp_path):
    model = clone(make_model(SMALL))
    pad(model.embedding), pad(model.head)
    model.save_pretrained(tmp_path)
    assert_holds(tmp_path, model)
    model.head = None
    model.save_pretrained(tmp_path)
    assert_holds(tmp_path, model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: pad(x.embedding), r"head is float32\[40, 32\], .* shape \[48, 32\]"),
        (lambda x: pad(x.layers[0].mlp.down_kernel), r"layers.0.mlp.down_kernel is float32\[56"),
        (lambda x: x.norm.set_value(np.ones(32, np.int8)), r"norm is int8\[32\]"),
        (lambda x: x.layers.pop(), "lacks: layers.0.mixer"),
        (lambda x: setattr(x, "reward", nnx.Param(np.ones(32))), "has more: reward"),
    ],
)
def test_a_model_that_would_not_load_whole_is_not_saved(tmp_path, change, message):
    make_model(SMALL).save_pretrained(tmp_path)
    before, model = contents(tmp_path), clone(make_model(SMALL))
    change(model)
    with pytest.raises(ValueError, match=message):
        model.save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_the_config_announces_no_draft_layers(tmp_path):
    make_model(SMALL).save_pretrained(tmp_path)
    edit(tmp_path / "config.json", mtp_num_hidden_layers=1, num_nextn_predict_layers=1)
    CausalLM.from_pretrained(tmp_path).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["mtp_num_hidden_layers"] == config["num_nextn_predict_layers"] == 0


def test_the_host_holds_about_one_shard(tmp_path, monkeypatch):
    """Sharded arrays are put together by NumPy, whose memory is traced, as a GPU's would be."""
    shard, config = 12 * 2**20, with_layers(DENSE, *[FULL] * 24) | {"intermediate_size": 2**13}
    monkeypatch.setattr(_saving, "_LARGEST_SHARD", shard)
    make_model(config).save_pretrained(tmp_path)
    with jax.set_mesh(make_mesh(data=2)):
        model = CausalLM.from_pretrained(tmp_path, sharding={"embed": "data"})
    assert sum(x.nbytes for x in jax.tree.leaves(model)) > 6 * shard
    tracemalloc.start()
    try:
        model.save_pretrained(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 1.5 * shard
    finally:
        tracemalloc.stop()
