"""However a sequence reaches the model, it gets the results that it gets alone."""

import itertools

import jax
import numpy as np
import pytest

from tests.support import assert_close
from tests.support.causal_lm import (
    IDS,
    LENGTH,
    MASK,
    SEGMENTS,
    VOCABULARY,
    loss_and_gradients,
    make_model,
    named_leaves,
)
from tests.support.rule import segments_of

MASKED = [(row, np.flatnonzero(x)) for row, x in enumerate(MASK)]
PACKED = [(row, np.arange(LENGTH)[span]) for row, span in segments_of(SEGMENTS)]
# Masked tokens are skipped first, which joins the two 3s of the third row.
BOTH = [(0, np.arange(24)), (1, np.arange(9, 11)), (1, np.arange(14, 24)), MASKED[2]]
CASES = {
    "mask": ({"attention_mask": MASK}, MASKED),
    "segments": ({"segment_ids": SEGMENTS}, PACKED),
    "both": ({"attention_mask": MASK, "segment_ids": SEGMENTS}, BOTH),
}


def at_the_front(tokens, fill=0):
    """A batch whose first row starts with the tokens. What follows them cannot change them."""
    rows = np.full_like(IDS, fill)
    rows[0, : len(tokens)] = tokens
    return rows


def alone(tokens):
    return np.asarray(make_model()(at_the_front(tokens))[0])[0, : len(tokens)]


def with_junk_in_padding(sequences):
    ids = np.full_like(IDS, -100)
    for row, places in sequences:
        ids[row, places] = IDS[row, places]
    return ids


@pytest.mark.parametrize("case", CASES)
def test_logits(case):
    arguments, sequences = CASES[case]
    ids = with_junk_in_padding(sequences)
    logits = np.asarray(make_model()(ids, **arguments)[0])
    assert not logits[ids < 0].any()
    for row, places in sequences:
        assert_close(logits[row, places], alone(IDS[row, places]), 1e-4)


@pytest.mark.parametrize("case", ["mask", "segments"])
def test_the_loss_and_its_gradients(case):
    arguments, sequences = CASES[case]
    total = sum(len(places) - 1 for _, places in sequences)
    parts = []
    for row, places in sequences:
        tokens, share = IDS[row, places], (len(places) - 1) / total
        found = loss_and_gradients(make_model(), at_the_front(tokens), at_the_front(tokens, -100))
        parts.append({name: share * np.asarray(x) for name, x in named_leaves(found).items()})
    found = loss_and_gradients(make_model(), with_junk_in_padding(sequences), **arguments)
    for name, x in named_leaves(found).items():
        assert_close(x, sum(part[name] for part in parts), 1e-3, name)


@pytest.mark.parametrize("mask", [None, MASK], ids=["plain", "masked"])
def test_prefill_in_pieces_and_decoding_equal_one_pass(mask):
    model, logits = make_model(), []
    cache = model.init_cache(len(IDS), LENGTH)
    for start, end in itertools.pairwise([0, 1, 11, 12, 13, 23, 24]):
        own = None if mask is None else mask[:, start:end]
        piece, cache = model(IDS[:, start:end], attention_mask=own, cache=cache)
        logits.append(piece)
    assert_close(np.concatenate(logits, axis=1), model(IDS, attention_mask=mask)[0], 1e-4)
    assert cache.lengths.tolist() == ([LENGTH] * 4 if mask is None else mask.sum(1).tolist())


def test_the_kernels_give_the_same():
    wanted = loss_and_gradients(make_model(), IDS, segment_ids=SEGMENTS)
    found = loss_and_gradients(make_model(implementation="triton"), IDS, segment_ids=SEGMENTS)
    for (name, x), y in zip(named_leaves(found).items(), jax.tree.leaves(wanted), strict=True):
        assert_close(x, y, 1e-3, name)


def test_overrunning_a_cache_raises_or_gives_nan():
    model, mask = make_model(), np.arange(10) < np.array([[10], [6], [7], [0]])
    _, cache = model(IDS[:, :10], attention_mask=mask, cache=model.init_cache(4, 12))
    with pytest.raises(ValueError, match=r"a row would have 20 tokens, and .* max_length is 12"):
        model(IDS[:, :10], attention_mask=mask, cache=jax.device_get(cache))
    logits, _ = jax.jit(lambda cache: model(IDS[:, :10], attention_mask=mask, cache=cache))(cache)
    assert np.isnan(logits[0, 2:]).all() and np.isnan(logits[2, 5:7]).all()
    assert_close(logits[1, :6], alone(np.tile(IDS[1, :6], 2))[6:], 1e-4)


def test_traced_values_without_a_meaning_give_nan_in_their_rows():
    model, ids, mask = make_model(), IDS.copy(), MASK.copy()
    ids[0, 0], ids[1, 9], mask[3, 5] = VOCABULARY, -1, 2
    logits = np.asarray(jax.jit(lambda ids, mask: model(ids, attention_mask=mask)[0])(ids, mask))
    assert np.isnan(logits[0]).all() and np.isnan(logits[1, 9:]).all() and np.isnan(logits[3]).all()
    assert_close(logits[2, MASK[2] == 1], alone(IDS[2, MASK[2] == 1]), 1e-4)
    for label in (VOCABULARY, -1):
        loss, gradients = loss_and_gradients(model, IDS, np.where(IDS == 7, label, IDS))
        assert np.isnan(loss) and np.isnan(gradients.norm[...]).all()


def test_a_mask_of_float_zeros_is_not_taken_for_padding():
    model, additive = make_model(), np.zeros(IDS.shape, np.float32)
    with pytest.raises(ValueError, match="like an additive mask without padding"):
        model.loss(IDS, attention_mask=additive)
    with pytest.raises(ValueError, match="like an additive mask without padding"):
        model.generate(IDS, attention_mask=additive, max_new_tokens=1)
    assert np.isnan(jax.jit(lambda mask: model.loss(IDS, attention_mask=mask))(additive))


def test_a_batch_with_nothing_to_predict_has_no_loss():
    found = loss_and_gradients(make_model(), IDS, np.full_like(IDS, -100))
    assert not any(x.any() for x in jax.tree.leaves(found))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": IDS[0]}, r"input_ids must have shape \[B, T\], got \[24\]"),
        ({"input_ids": IDS[:, :0]}, "input_ids must hold a token"),
        ({"input_ids": IDS / 1}, "input_ids must have an integer dtype"),
        ({"input_ids": "Hello"}, "input_ids must be an array, got str"),
        ({"input_ids": [[1, 40]]}, "input_ids must be from 0 to 39, got 40"),
        ({"input_ids": [[1, 2**32]]}, "input_ids must be from 0 to 39, got 4294967296"),
        ({"attention_mask": np.ones((4, 25))}, r"attention_mask must have shape \[B=4, T=24\]"),
        ({"attention_mask": SEGMENTS}, "attention_mask must hold only 0 and 1, got 7"),
        ({"segment_ids": SEGMENTS << 32}, "segment_ids must be from"),
        ({"labels": IDS[:, 1:]}, r"labels must have shape \[B=4, T=24\]"),
        ({"labels": IDS - 1}, "labels other than -100 must be from 0 to 39, got -1"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_model().loss(**{"input_ids": IDS} | arguments)


def test_bad_caches():
    model = make_model()
    cache = model.init_cache(4, LENGTH)
    with pytest.raises(ValueError, match="with a batch_size of 2, got one with 4 rows"):
        model(IDS[:2], cache=cache)
    with pytest.raises(ValueError, match="segment_ids and cache cannot both be given"):
        model(IDS, segment_ids=SEGMENTS, cache=cache)
    with pytest.raises(TypeError, match="cache must come from init_cache, got tuple"):
        model(IDS, cache=cache.layers)
