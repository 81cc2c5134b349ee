"""Adapters: what they cost, where they work, and what their folders may hold."""

import math
import re

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from q7x2_jax.models import CausalLM
from tests.support import assert_close, normal
from tests.support.causal_lm import (
    DENSE,
    FULL,
    IDS,
    LINEAR,
    MIXED,
    SEGMENTS,
    abstract_model,
    edit,
    lora_gradients,
    make_model,
    named_leaves,
    states_during,
    with_layers,
)
from tests.support.meshes import make_mesh

SMALL, ALL = with_layers(DENSE, FULL), ["all-linear", "experts", "gate"]
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def tuned(model, rank=3, scale=0.1, **options):
    model, rng = nnx.clone(model), np.random.default_rng(0)
    model.add_lora(rank, **options, rngs=nnx.Rngs(0))
    adapters = nnx.state(model, nnx.LoRAParam)
    nnx.update(model, jax.tree.map(lambda x: normal(rng, *x.shape, scale=scale), adapters))
    return model


def is_same(x, y):
    is_alike = jax.tree.structure(x) == jax.tree.structure(y)
    return is_alike and all(map(np.array_equal, jax.tree.leaves(x), jax.tree.leaves(y)))


def test_new_adapters_are_float32_and_change_nothing():
    plain = make_model(SMALL, param_dtype="bfloat16")
    model = nnx.clone(plain)
    model.add_lora(4, rngs=nnx.Rngs(0))
    adapters = jax.tree.leaves(nnx.state(model, nnx.LoRAParam))
    assert [x.dtype for x in adapters] == ["float32"] * 14
    assert_close(model(IDS)[0], plain(IDS)[0], 1e-2)
    assert [x.any() for x in jax.tree.leaves(lora_gradients(model, IDS))] == [False, True] * 7
    model.merge_lora()
    assert is_same(model, plain)


@pytest.mark.parametrize(
    ("targets", "wanted"),
    [
        ("down_proj", [{"down_proj"}, {"down_proj"}]),
        (["layers.1.self_attn.q_proj", "in_proj_ba"], [{"in_proj_ba"}, {"q_proj"}]),
        (["experts", "gate"], [set(), {"experts_gate_up_proj", "experts_down_proj", "gate"}]),
        (["experts.down_proj"], [set(), {"experts_down_proj"}]),
    ],
)
def test_targets(targets, wanted):
    assert [set(x.adapters) for x in tuned(make_model(), targets=targets).layers] == wanted


@pytest.mark.parametrize("remat", [False, True])
def test_no_frozen_weight_is_differentiated_or_copied(remat):
    """An array with the model's width, 37, must also have the tokens or a sum of ranks."""
    config = with_layers(DENSE, *[LINEAR, FULL] * 2) | {"hidden_size": 37}
    model = abstract_model(config, param_dtype="bfloat16", remat=remat)
    model.add_lora(11, rngs=nnx.Rngs(0))
    text = lora_gradients.lower(model, IDS[:1, :13]).as_text()
    pattern = r"stablehlo\.(?:dot_general|concatenate|dynamic_slice).*tensor<([\dx]+)x\w+>\n"
    shapes = {tuple(map(int, x.split("x"))) for x in re.findall(pattern, text)}
    wide = [x for x in shapes if 37 in x and x != (1, 8, 37)]  # A block of the loss has 8 tokens.
    assert len(wide) > 3 and [x for x in wide if not {13, 11, 22, 33, 44, 66} & {*x}] == []


def test_adapters_keep_no_more_activations():
    def kept(model):
        def pull_back(model):
            graph, trained, frozen = nnx.split(model, wrt, ...)
            return jax.vjp(lambda x: nnx.merge(graph, x, frozen).loss(np.tile(IDS, 50)), trained)[1]

        return sum(math.prod(x.shape) for x in jax.tree.leaves(jax.eval_shape(pull_back, model)))

    wrt, config = nnx.Param, with_layers(DENSE, FULL, LINEAR)
    full = kept(make_model(config))
    wrt = nnx.LoRAParam
    assert kept(tuned(make_model(config), rank=1)) < 1.1 * full


def test_generating_one_row_equals_the_merged_models():
    model = tuned(make_model(), targets=ALL)
    merged = nnx.clone(model)
    merged.merge_lora()
    found, wanted = (
        x.generate(IDS[:1], max_new_tokens=6, return_log_probs=True) for x in (model, merged)
    )
    assert found[0].tolist() == wanted[0].tolist()
    assert_close(found[1], wanted[1], 1e-4)


def test_the_experts_kernels_serve_a_small_rank():
    config = with_layers(MIXED, FULL) | {"mlp_only_layers": []}
    found, wanted = (
        lora_gradients(tuned(make_model(config, implementation=x), targets="experts"), IDS[:1])
        for x in ("triton", "xla")
    )
    for x, exact in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert_close(x, exact, 1e-3)


def test_sharded_packed_and_with_remat(tmp_path):
    model = tuned(make_model(), targets=ALL)
    wanted = named_leaves(lora_gradients(model, IDS, segment_ids=SEGMENTS))
    make_model().save_pretrained(tmp_path)
    model.save_adapter(tmp_path)
    with jax.set_mesh(make_mesh("Explicit", data=2, model=2)):
        sharding = {"embed": "data", "heads": "model"}
        sharded = CausalLM.from_pretrained(tmp_path, sharding=sharding, remat=True)
        found = lora_gradients(sharded, IDS, segment_ids=SEGMENTS)
        sharded.save_adapter(tmp_path)
        before = sharded.layers[1].mlp.experts_up_kernel.get_value().sharding
        sharded.merge_lora()
    assert named_leaves(found).keys() == wanted.keys()
    for name, x in named_leaves(found).items():
        assert_close(x, wanted[name], 1e-3, name)
    model.merge_lora()
    assert sharded.layers[1].mlp.experts_up_kernel.get_value().sharding == before
    for x, exact in zip(jax.tree.leaves(sharded), jax.tree.leaves(model), strict=True):
        assert_close(x, exact, 1e-6)


def test_a_merge_that_rounding_would_spoil_is_refused():
    model = tuned(make_model(SMALL, param_dtype="bfloat16"), scale=0.003)
    before = nnx.clone(model)
    with pytest.raises(ValueError, match=r"update by \d+%. Load the model with param_dtype"):
        model.merge_lora()
    assert is_same(model, before)
    tuned(make_model(SMALL, param_dtype="bfloat16")).merge_lora()


def test_no_save_drops_an_adapter_or_applies_it_twice(tmp_path):
    model = tuned(make_model(SMALL))
    with pytest.raises(ValueError, match="Call save_adapter, or call merge_lora first"):
        model.save_pretrained(tmp_path)
    model.save_adapter(tmp_path)
    with pytest.raises(ValueError, match="has adapters already"):
        model.load_adapter(tmp_path)
    model.merge_lora()
    with pytest.raises(ValueError, match="has an adapter, which loading would add"):
        model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no adapters to save"):
        model.save_adapter(tmp_path)


def test_a_killed_save_leaves_the_old_adapter_or_the_new(tmp_path, monkeypatch):
    old, new = tuned(make_model(SMALL)), tuned(make_model(SMALL), scale=1, alpha=7)
    old.save_adapter(folder := tmp_path / "adapter")
    seen = []
    for state in states_during(new.save_adapter, folder, tmp_path / "states", monkeypatch):
        (model := nnx.clone(make_model(SMALL))).load_adapter(state)
        seen.append(is_same(model, new))
        assert seen[-1] or is_same(model, old)
        old.save_adapter(state)
        assert len(list(state.iterdir())) == 2
    assert seen == sorted(seen) and not seen[0] and seen[-1]


@pytest.mark.parametrize(
    ("settings", "arrays", "message"),
    [
        ({"use_dora": True}, {}, "sets use_dora to True"),
        ({"init_lora_weights": "pissa"}, {}, "sets init_lora_weights to 'pissa'"),
        ({"modules_to_save": ["lm_head"]}, {}, "sets modules_to_save"),
        ({"peft_type": "IA3"}, {}, "sets peft_type to 'IA3'"),
        ({"a_new_variant": {"size": 1}}, {}, "sets a_new_variant"),
        ({"r": 4}, {}, r"lora_A.weight as F32\[3, \d+\], and a rank of 4"),
        ({"lora_alpha": "16"}, {}, "lora_alpha must be a number above 0"),
        ({"rank_pattern": {"(": 2}}, {}, "rank_pattern must be a regular expression"),
        ({}, {"base_model.model.lm_head.lora_A.weight": (3, 32)}, "fit no projection .*lm_head"),
        ({}, {f"{Q_PROJ}.lora_A.weight": (3, 64)}, r"fit no projection .*q_proj.* \[3, 64\]"),
    ],
)
def test_what_cannot_be_honoured_is_named(tmp_path, settings, arrays, message):
    tuned(make_model(SMALL)).save_adapter(tmp_path)
    edit(tmp_path / "adapter_config.json", **settings)
    path = tmp_path / "adapter_model.safetensors"
    save_file(load_file(path) | {k: np.ones(x, np.float32) for k, x in arrays.items()}, path)
    model = nnx.clone(make_model(SMALL))
    with pytest.raises(ValueError, match=message):
        model.load_adapter(tmp_path)
    assert is_same(model, make_model(SMALL))


def test_a_multimodal_models_adapter_loads_and_is_not_written_over(tmp_path):
    (wanted := tuned(make_model(SMALL))).save_adapter(tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    arrays = {k.replace(".layers", ".language_model.layers"): x for k, x in load_file(path).items()}
    save_file(arrays | {"base_model.model.model.visual.qkv.lora_A.weight": np.ones(3)}, path)
    (model := nnx.clone(make_model(SMALL))).load_adapter(tmp_path)
    assert is_same(model, wanted)
    with pytest.raises(ValueError, match=r"would lose .*visual"):
        model.save_adapter(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "rank must be at least 1"),
        ({"alpha": 0}, "alpha must be above 0"),
        ({"targets": []}, "targets must be a list"),
        ({"targets": ["q_proj", "lm_head"]}, "targets has lm_head, .* has down_proj, gate_proj"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tuned(make_model(SMALL), **options)
