"""The manual's mixer of one's own serves wherever the model's mixers do."""

import jax
import numpy as np
import pytest
from flax import nnx

from q7x2_jax.models import CausalLM, Mixer
from tests.support import assert_close
from tests.support.causal_lm import (
    DENSE,
    FULL,
    IDS,
    MASK,
    SEGMENTS,
    abstract_model,
    loss_and_gradients,
    make_model,
    manuals_code,
    with_layers,
)

exec(manuals_code("A mixer of your own").partition("\nconfig ")[0], names := {"nnx": nnx})
Shift = names["Shift"]


@pytest.fixture(scope="module")
def model():
    model = jax.tree.map(np.copy, make_model(with_layers(DENSE, FULL, FULL)))
    for seed, layer in enumerate(model.layers):
        layer.mixer = Shift(model.options, nnx.Rngs(seed))
    return model


def test_it_is_packed_and_trained(model):
    packed, plain = model(IDS, segment_ids=SEGMENTS)[0], model(np.roll(IDS, -6, axis=1))[0]
    assert_close(packed[2, 6:21], plain[2, :15], 1e-5)
    _, gradients = loss_and_gradients(model, IDS)
    assert all(x.mixer.out.kernel[...].any() for x in gradients.layers)


def test_it_gets_no_tree_unless_it_says_that_it_follows_one(model):
    with pytest.raises(ValueError, match="follows_trees, and Shift does not"):
        model(IDS[:1], cu_seqlens=np.int32([0, 9, 24]), parents=np.int32([-1, 0]))


def test_it_generates(model):
    tokens = model.generate(IDS, attention_mask=MASK, max_new_tokens=6)
    logits, _ = model(np.hstack([IDS[:, 6:], tokens]))
    np.testing.assert_array_equal(logits[:2, -7:-1].argmax(axis=2), tokens[:2])
    assert len(np.unique(tokens[:2])) > 3


def test_it_is_saved_and_loaded(model, tmp_path):
    model.save_pretrained(tmp_path)
    loaded = CausalLM.from_pretrained(tmp_path, mixers=[Shift])
    assert loaded.config["layer_types"] == ["shift", "shift"]
    assert all(map(np.array_equal, jax.tree.leaves(loaded), jax.tree.leaves(model)))
    with pytest.raises(ValueError, match=r"layer_types must be one of .* got 'shift'"):
        CausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("mixers", "message"),
    [
        (Shift, "must be a list of subclasses of Mixer"),
        ([nnx.Linear], "must be a list of subclasses of Mixer"),
        ([Mixer], "Mixer.layer_type must be a name of its own, got None"),
        ([type(Shift)("Twin", (Shift,), {"layer_type": FULL})], "Twin.layer_type must be a name"),
    ],
)
def test_bad_mixers(mixers, message):
    with pytest.raises((TypeError, ValueError), match=message):
        abstract_model(mixers=mixers)
