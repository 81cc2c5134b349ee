"""The convolution on pools with the channels first, or with a column for each draft."""

from functools import cache

import jax
import numpy as np
import pytest

import q7x2_jax
from tests.support import assert_close, normal
from tests.support.pools import (
    SNAPSHOTS,
    changed,
    check_call,
    in_jax,
    run_alone,
    tokens_and_pool,
)

PROMPT, STEP = "causal_conv1d", "causal_conv1d_update"
ways = pytest.mark.parametrize("way", ["reference", "xla", "triton"])
# A full step, an empty one, a padding row and a short step.
STEPS = {
    "cu_seqlens": [1, 4, 4, 6, 8],
    "state_indices": [3, 0, -1, 1],
    "num_accepted_tokens": [3, 2, 0, 1],
}
FAULTS = {
    "none accepted": (changed(STEPS, num_accepted_tokens=(3, 0)), [3], "got 0 for sequence 3"),
    "too many": (changed(STEPS, num_accepted_tokens=(0, 4)), [0], "= 3, got 4 for sequence 0"),
    "too long": (changed(STEPS, cu_seqlens=(0, 0)), [0], "step's tokens .* got 4 for sequence 0"),
    "twice": (changed(STEPS, state_indices=(1, 3)), [0], "slot 3 2 times"),
    "past the pool": (changed(STEPS, state_indices=(3, 5)), [3], "must be below"),
}


@cache
def caller(name, way, **options):
    if way == "reference":
        return in_jax(name, q7x2_jax.reference, **options)
    return in_jax(name, implementation=way, **options)


def on_pool(name, way, layout, pool, arrays):
    """Takes and returns the pool with its columns first."""
    given = {"state" if name == STEP else "initial_state": pool.mT if layout == "cw" else pool}
    arrays = {key: np.int32(x) if type(x) is list else x for key, x in arrays.items()}
    y, pool = caller(name, way, state_layout=layout, num_drafts=2)(arrays | given)
    return np.asarray(y), np.asarray(pool.mT if layout == "cw" else pool)


@ways
def test_a_pool_with_the_channels_first(way):
    call = caller(PROMPT, way, state_layout="cw")
    check_call(call, PROMPT, *tokens_and_pool(PROMPT, 1, 290, 10), SNAPSHOTS, turn=True)


@ways
def test_the_channels_first_without_a_pool(way):
    tokens, weights, state = tokens_and_pool(STEP, 2, 2, 2)
    y, after = caller(STEP, way, state_layout="cw")(tokens | weights | {"state": state.mT})
    for row in range(2):
        outputs, states = run_alone(STEP, {"x": tokens["x"][row]}, weights, state[row])
        assert_close(y[row], np.array(outputs), 1e-5)
        assert np.array_equal(after[row].T, states[-1])


@ways
@pytest.mark.parametrize("layout", ["wc", "cw"])
def test_speculation_in_one_slot_equals_the_accepted_tokens_alone(way, layout):
    rng, (tokens, weights, _) = np.random.default_rng(0), tokens_and_pool(STEP, 1, 9, 0)
    pool, slots, offsets = np.full((5, 5, 24), np.nan, np.float32), [3, 0, -1, 1], [0, 5, 6, 7, 9]
    where = {"cu_seqlens": offsets, "state_indices": slots, "start_indices": [-1] * 4}
    _, pool = on_pool(PROMPT, way, layout, pool, tokens | weights | where)
    assert np.isnan(pool[:, 3:]).all()
    known = np.split(tokens["x"][0], offsets[1:-1])  # Each sequence's tokens, drafts included.
    accepted, rejected = [1] * 4, [0] * 4
    for lengths in [3, 2, 1, 3], [3, 0, 2, 1], [1, 3, 0, 3], [2, 3, 1, 2]:
        x, offsets = normal(rng, 1, 9, 24), np.cumsum([0, *lengths]).tolist()
        where = {"cu_seqlens": offsets, "state_indices": slots, "num_accepted_tokens": accepted}
        y, pool = on_pool(STEP, way, layout, pool, {"x": x} | weights | where)
        for n in np.flatnonzero(lengths):
            own = slice(offsets[n], offsets[n + 1])
            known[n] = np.vstack([known[n][: len(known[n]) - rejected[n]], x[0, own]])
            outputs, _ = run_alone(STEP, {"x": known[n]}, weights, np.zeros((3, 24)))
            assert_close(y[0, own], np.array(outputs[-lengths[n] :]) * (slots[n] >= 0), 1e-5)
            accepted[n] = int(rng.integers(lengths[n])) + 1
            rejected[n] = lengths[n] - accepted[n]
    assert np.isnan(pool[[2, 4]]).all()


@ways
def test_a_bad_speculative_step_gives_nan_and_writes_nothing(way):
    (tokens, weights, _), pool = tokens_and_pool(STEP, 1, 9, 0), np.float32(np.ones((5, 5, 24)))
    good_y, good_pool = on_pool(STEP, way, "wc", pool, tokens | weights | STEPS)
    for indices, (refused,), _ in FAULTS.values():
        y, after = on_pool(STEP, way, "wc", pool, tokens | weights | indices)
        wanted_y, wanted_pool = good_y.copy(), good_pool.copy()
        wanted_y[0, slice(*indices["cu_seqlens"][refused : refused + 2])] = np.nan
        wanted_pool[STEPS["state_indices"][refused]] = 1
        np.testing.assert_array_equal(y, wanted_y)
        np.testing.assert_array_equal(after, wanted_pool)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *((indices, message) for indices, _, message in FAULTS.values()),
        ({"start_indices": [3, 0, -1, 1]}, "and no start_indices"),
        ({"num_accepted_tokens": [1]}, r"num_accepted_tokens must have shape \[sequences=4\]"),
        ({"state_indices": None}, "num_drafts is for a pool"),
        ({"num_drafts": 0}, r"\[P, W-1=3, C=24\], got \[5, 5, 24\]"),
        ({"state_layout": "cw"}, r"\[P, C=24, W-1\+num_drafts=5\], got \[5, 5, 24\]"),
    ],
)
def test_a_bad_speculative_step_raises_on_the_host(changes, message):
    tokens, weights, _ = tokens_and_pool(STEP, 1, 9, 0)
    given = {"state": np.zeros((5, 5, 24)), "num_drafts": 2} | STEPS | changes
    given = {key: np.int32(x) if type(x) is list else x for key, x in given.items()}
    with pytest.raises(ValueError, match=message):
        q7x2_jax.causal_conv1d_update(**tokens, **weights, **given)


def test_a_pool_with_the_channels_first_stays_sharded():
    tokens, weights, pool = tokens_and_pool(STEP, 2, 1, 3)
    arrays = tokens | weights | {"state": pool.mT, "state_indices": np.int32([2, 0])}
    call = caller(STEP, "xla", state_layout="cw")
    wanted = call(arrays)
    cuts = {"x": (None, None, "c"), "weight": ("c",), "bias": ("c",), "state": (None, "c")}
    with jax.set_mesh(jax.make_mesh((2,), ("c",), devices=jax.devices("cpu")[:2])):
        got = call({key: jax.device_put(x, jax.P(*cuts.get(key, ()))) for key, x in arrays.items()})
    assert got[1].sharding.shard_shape(got[1].shape) == (3, 12, 3)
    for x, y in zip(got, wanted, strict=True):
        assert_close(x, y, 1e-6)
