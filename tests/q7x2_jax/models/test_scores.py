"""Hidden states, log-probabilities, weighted losses and the experts' loads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from q7x2_jax.models import CausalLM
from q7x2_jax.models._feed_forward import Loads
from tests.support import assert_close, normal
from tests.support.causal_lm import (
    DENSE,
    FULL,
    IDS,
    MASK,
    MIXED,
    SEGMENTS,
    make_model,
    named_leaves,
    with_layers,
)
from tests.support.rule import segments_of

SMALL = with_layers(DENSE, FULL)
ROWS = {
    "attention_mask": (MASK, [(row, np.flatnonzero(x)) for row, x in enumerate(MASK)]),
    "segment_ids": (SEGMENTS, [(row, np.arange(24)[span]) for row, span in segments_of(SEGMENTS)]),
}
WEIGHTS = np.random.default_rng(2).uniform(0, 3, IDS.shape).astype(np.float32)


def by_hand(model, kind, temperature=1.0):
    """From all logits. A token is predicted by the real one before it, across any padding."""
    rows, sequences = ROWS[kind]
    before = np.full_like(IDS, -1)
    for row, places in sequences:
        before[row, places[1:]] = places[:-1]
    scores = jax.nn.log_softmax(model(IDS, **{kind: rows})[0] / temperature)
    return jnp.where(before < 0, 0, scores[np.arange(4)[:, None], before, IDS])


def assert_same_trees(found, wanted, bound=1e-4):
    for (name, x), y in zip(named_leaves(found).items(), jax.tree.leaves(wanted), strict=True):
        assert_close(x, y, bound, name)


@pytest.mark.parametrize("kind", ROWS)
def test_log_probs_and_their_gradients(kind):
    @jax.jit
    def both(model):
        found, ours = jax.vjp(lambda x: x.log_probs(IDS, temperature=0.7, **rows), model)
        wanted, theirs = jax.vjp(lambda x: by_hand(x, kind, 0.7), model)
        cotangent = jnp.where(wanted == 0, jnp.nan, WEIGHTS - 1)
        return (found, ours(cotangent)), (wanted, theirs(cotangent))

    rows = {kind: ROWS[kind][0]}
    found, wanted = both(make_model(SMALL))
    np.testing.assert_array_equal(found[0] == 0, wanted[0] == 0)
    assert_same_trees(found, wanted)


def test_log_probs_of_traced_ids_without_a_meaning_are_nan():
    ids = IDS.copy()
    ids[0, -1], ids[1, -1] = -100, 40
    scores = jax.jit(make_model(SMALL).log_probs)(ids)
    assert np.isnan(scores[:2, -1]).all() and np.isfinite(scores[2:]).all()


def test_weights_and_their_gradients():
    def weighted(model, weights):
        scores = jnp.where(labels < 0, 0, by_hand(model, "attention_mask"))
        return -jnp.sum(weights * scores) / jnp.sum(weights * (scores != 0))

    def loss(model, weights):
        return model.loss(IDS, labels, weights=weights, attention_mask=MASK)

    labels, model = np.where(IDS % 5 == 0, -100, IDS), make_model(SMALL)
    found, wanted = (jax.jit(jax.value_and_grad(x, (0, 1))) for x in (loss, weighted))
    assert_same_trees(found(model, np.where(MASK, WEIGHTS, np.nan)), wanted(model, WEIGHTS))
    assert not any(x.any() for x in jax.tree.leaves(found(model, 0 * WEIGHTS)[1][0]))
    assert np.isnan(found(model, WEIGHTS - 1)[0])
    with pytest.raises(ValueError, match="weights must be finite and not negative, got -"):
        loss(model, WEIGHTS - 1)
    assert_close(loss(model, labels >= 0), loss(model, 7 * MASK), 1e-6)


def test_hidden_states_and_embeddings_give_the_logits():
    model = make_model(SMALL)
    wanted, _ = model(IDS, attention_mask=MASK)
    embeds = np.where(MASK[..., None], model.embedding.get_value()[IDS], np.nan)
    hidden, cache = model.hidden_states(
        inputs_embeds=embeds, attention_mask=MASK, cache=model.init_cache(4, 24)
    )
    assert cache.lengths.tolist() == MASK.sum(axis=1).tolist()
    assert_close(model.logits(hidden), wanted, 1e-5)
    assert_close(model.logits(hidden[0, 5]), wanted[0, 5], 1e-5)
    with pytest.raises(ValueError, match="input_ids and inputs_embeds cannot both be given"):
        model.hidden_states(IDS, inputs_embeds=embeds)
    with pytest.raises(ValueError, match=r"inputs_embeds must have shape \[B, T, D=32\]"):
        model.hidden_states(inputs_embeds=embeds[..., 1:])


def test_a_frozen_16_bit_model_has_a_gradient_for_its_inputs():
    def total(embeds):
        return model.hidden_states(inputs_embeds=embeds)[0].astype(jnp.float32).sum()

    model = make_model(SMALL, param_dtype="bfloat16")
    embeds = normal(np.random.default_rng(0), 2, 3, 32)
    assert jax.eval_shape(jax.grad(total), embeds).shape == embeds.shape


def test_loads_count_the_real_tokens():
    model = make_model(with_layers(MIXED, FULL, FULL))
    loads = model.expert_loads(IDS, attention_mask=MASK)
    assert loads.shape == (1, 4) and loads.sum() == 2 * MASK.sum()
    other = model.expert_loads(np.where(MASK, IDS, 3), attention_mask=MASK)
    np.testing.assert_array_equal(loads, other)
    assert jax.eval_shape(make_model(SMALL).expert_loads, IDS).shape == (0, 0)


def test_a_balance_loss_for_each_layer_sees_what_pooling_hides():
    """Each of two layers sends all 10 tokens to one of two experts."""
    loads = Loads(10 * np.eye(2), 10 * np.eye(2))
    assert (
        loads.balance_loss(1, per_layer=False) == 1 and loads.balance_loss(1, per_layer=True) == 2
    )


@pytest.mark.parametrize("is_tied", [False, True])
def test_resizing_keeps_the_old_tokens_and_makes_no_new_one_likely(is_tied, tmp_path):
    old = make_model(SMALL | {"tie_word_embeddings": is_tied, "eos_token_id": 30})
    model = jax.tree.map(np.copy, old)
    model.resize_embeddings(48, rngs=nnx.Rngs(0))
    model.save_pretrained(tmp_path)
    model = CausalLM.from_pretrained(tmp_path)
    np.testing.assert_array_equal(model.embedding[:40], old.embedding.get_value())
    shares = jax.nn.softmax(model(IDS + 8)[0])
    assert shares.shape[2] == 48 and (shares[..., 40:] < 1 / 40).all()
    with pytest.raises(ValueError, match="must keep the end or padding token 30, got 30"):
        model.resize_embeddings(30, rngs=nnx.Rngs(0))
    model.resize_embeddings(40, rngs=nnx.Rngs(0))
    assert all(map(np.array_equal, jax.tree.leaves(model), jax.tree.leaves(old)))
