"""On eight devices the model gives what it gives on one."""

from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx
from jax import P

from q7x2_jax.models import CausalLM
from tests.support import assert_close
from tests.support.causal_lm import (
    DENSE,
    FULL,
    IDS,
    LINEAR,
    MASK,
    MIXED,
    SEGMENTS,
    abstract_model,
    loss_and_gradients,
    make_model,
    named_leaves,
    with_layers,
)
from tests.support.meshes import compile_quickly, make_mesh, traffic

BOTH = {"embed": "data", "heads": "model"}
SCANNED = with_layers(MIXED, LINEAR, FULL, LINEAR, FULL) | {"mlp_only_layers": [1, 3]}


def load(config, folder, **options):
    make_model(config).save_pretrained(folder)
    return CausalLM.from_pretrained(folder, **options)


@pytest.mark.parametrize(
    ("config", "kind", "data", "sharding"),
    [
        (SCANNED, "Explicit", 4, BOTH),
        (MIXED, "Auto", 2, BOTH),  # Four devices cannot share two heads, but do share the MLPs.
        (MIXED, ("Explicit", "Auto"), 4, None),
    ],
)
def test_the_loss_and_its_gradients(config, kind, data, sharding, tmp_path):
    wanted = named_leaves(loss_and_gradients(make_model(config), IDS, segment_ids=SEGMENTS))
    with jax.set_mesh(make_mesh(kind, data=data, model=8 // data)):
        model = load(config, tmp_path, sharding=sharding)
        ids, segments = jax.device_put((IDS, SEGMENTS), P("data"))
        found = loss_and_gradients(model, ids, segment_ids=segments)
    for name, x in named_leaves(found).items():
        assert_close(x, wanted[name], 1e-3 if x.ndim else 1e-5, name)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_caches_and_generation(kind, tmp_path):
    wanted_logits, _ = make_model()(IDS, attention_mask=MASK)
    wanted_tokens = make_model().generate(IDS, attention_mask=MASK, max_new_tokens=10)
    with jax.set_mesh(make_mesh(kind, data=4, model=2)):
        model = load(MIXED, tmp_path, sharding=BOTH)
        empty = model.init_cache(4, 32)
        logits, cache = model(jax.device_put(IDS, P("data")), attention_mask=MASK, cache=empty)
        tokens = model.generate(IDS, attention_mask=MASK, max_new_tokens=10)
    assert_close(logits, wanted_logits, 1e-4)
    np.testing.assert_array_equal(tokens, wanted_tokens)
    for before, after in zip(*map(jax.tree.leaves, (empty.layers, cache.layers)), strict=True):
        assert before.addressable_shards[0].data.size == before.size // 8
        assert after.sharding.is_equivalent_to(before.sharding, after.ndim)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_the_calls_for_post_training(kind, tmp_path):
    def results(model, ids):
        model.resize_embeddings(44, rngs=nnx.Rngs(0))
        hidden, _ = model.hidden_states(ids)
        samples = model.generate(ids, max_new_tokens=3, num_samples=2, return_log_probs=True)
        scores, pull_back = jax.vjp(lambda x: x.log_probs(ids), model)
        head = pull_back(scores)[0].head[...]
        return model.logits(hidden), model.expert_loads(ids), *samples, scores, head

    config = with_layers(MIXED, FULL) | {"mlp_only_layers": []}
    wanted = results(load(config, tmp_path), IDS)
    with jax.set_mesh(make_mesh(kind, data=2, model=2)):
        model = load(config, tmp_path, sharding=BOTH)
        found = results(model, jax.device_put(IDS, P("data")))
    assert model.embedding.get_value().addressable_shards[0].data.shape == (22, 16)
    for x, exact in zip(found, wanted, strict=True):
        assert_close(x, exact, 1e-4)


def test_loading_shards_as_the_constructor_does_and_saving_gathers(tmp_path):
    with jax.set_mesh(make_mesh("Explicit", data=4, model=2)):
        loaded = load(MIXED, tmp_path, sharding=BOTH)
        made = jax.jit(lambda: CausalLM(MIXED, sharding=BOTH, rngs=nnx.Rngs(0)))()
        loaded.save_pretrained(tmp_path)
    for (name, x), y in zip(named_leaves(loaded).items(), jax.tree.leaves(made), strict=True):
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim), name
        if x.ndim > 2 and "conv" not in name:
            assert x.addressable_shards[0].data.size == x.size // 8, name
    again = named_leaves(CausalLM.from_pretrained(tmp_path))
    for name, x in named_leaves(make_model()).items():
        np.testing.assert_array_equal(again[name], x)


def test_with_sharded_heads_only_each_blocks_sum_crosses_devices(tmp_path):
    with jax.set_mesh(make_mesh(model=2)):
        model = load(DENSE, tmp_path, sharding={"heads": "model"})
        compiled = compile_quickly(lambda model, ids: model(ids)[0], model, IDS)
    assert traffic(compiled) == {"all-reduce": 5 * IDS.size * 32}  # The embedding's too.


def test_a_call_outside_the_models_mesh_says_so(tmp_path):
    with jax.set_mesh(make_mesh("Explicit", data=2, model=2)):
        model = load(MIXED, tmp_path, sharding=BOTH)
    calls = [partial(x, IDS) for x in (model, model.loss, model.log_probs, model.expert_loads)]
    calls += [
        partial(model.generate, IDS, max_new_tokens=2),
        partial(model.logits, np.ones(32, "f")),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r"mesh \{'data': 2, 'model': 2\}.*jax.set_mesh"):
            call()


def test_an_axis_that_the_mesh_lacks_is_named():
    with pytest.raises(ValueError, match=r"sharding\['embed'\] must name .* has none, got 'data'"):
        abstract_model(sharding=BOTH)
