"""Calls in which some rows have offsets, slots, lengths or a mask without a meaning."""

from typing import NamedTuple

import numpy as np

from tests.support import as_numpy, assert_close, normal
from tests.support.rule import rule_inputs

LENGTH = 24


class Case(NamedTuple):
    op: str
    arrays: dict  # With good values.
    bad: dict  # What replaces some of them.
    options: dict
    refused: np.ndarray  # Over the output's leading axes.


def cases():
    rng = np.random.default_rng(0)
    good = np.int32([[0, 9, 20]] * 4)
    bad = {"cu_seqlens": np.int32([[0, 12, 0], [0, 9, 20], [-1, 9, 20], [0, 9, 25]])}
    rows, final = np.array([True, False, True, True]), {"output_final_state": True}
    rule = rule_inputs(4, LENGTH, sizes=(16, 16), offsets=good)
    wide = rule_inputs(4, LENGTH, dtype="bfloat16", offsets=good)
    conv = {"x": normal(rng, 4, LENGTH, 8), "weight": normal(rng, 8, 4)}
    packed_conv = conv | {"cu_seqlens": good, "initial_state": normal(rng, 8, 3, 8)}

    slots = {"state_indices": np.int32([-1, 5, -1, -1, -1])}
    bad_slots = {"state_indices": np.int32([6, 5, 2, -1, 2])}
    misplaced = np.array([True, False, True, False, True])
    step = rule_inputs(5, 1, sizes=(16, 16)) | {"initial_state": normal(rng, 6, 2, 16, 16)}
    conv_step = conv | {"x": normal(rng, 5, 1, 8), "state": normal(rng, 6, 3, 8)}

    masked = {"hidden_states": conv["x"], "attention_mask": np.ones((4, LENGTH + 1), np.float32)}
    additive = np.where(np.arange(LENGTH + 1) < [[1], [0], [0], [0]], -1e9, [[0], [1], [0], [2]])
    ragged = {"x": normal(rng, LENGTH, 8), "query": normal(rng, 8), "lengths": np.int32([9, 15])}
    return {
        "chunked rule": Case("chunk_gated_delta_rule", rule, bad, final, rows),
        "chunked rule, heads of 128": Case("chunk_gated_delta_rule", wide, bad, final, rows),
        "recurrent rule": Case("recurrent_gated_delta_rule", rule, bad, final, rows),
        "convolution": Case("causal_conv1d", packed_conv, bad, final, rows),
        "rule in a pool": Case(
            "recurrent_gated_delta_rule", step | slots, bad_slots, {}, misplaced
        ),
        "convolution in a pool": Case(
            "causal_conv1d_update", conv_step | slots, bad_slots, {}, misplaced
        ),
        "mask": Case(
            "apply_padding_mask", masked, {"attention_mask": np.float32(additive)}, {}, rows
        ),
        "mask of float zeros": Case(
            "apply_padding_mask",
            masked,
            {"attention_mask": 0 * masked["attention_mask"]},
            {},
            np.ones(4, bool),
        ),
        "lengths past the end": Case(
            "parametric_attention",
            ragged,
            {"lengths": np.int32([9, 16])},
            {},
            np.ones(LENGTH, bool),
        ),
        "a negative length": Case(
            "parametric_attention_pool",
            ragged,
            {"lengths": np.int32([9, -1])},
            {},
            np.ones(2, bool),
        ),
    }


def assert_refused(case, run):
    """`run(arrays)` gives the op's results as a list."""
    (out, *states), (wanted, *wanted_states) = run(case.arrays | case.bad), run(case.arrays)
    pairs = [(out, wanted, case.refused)]
    for got, good in zip(states, wanted_states, strict=True):
        if "state_indices" in case.arrays:  # Only the good slot is written.
            np.testing.assert_array_equal(as_numpy(got), as_numpy(good))
        else:
            pairs.append((got, good, case.refused.repeat(2)))
    for got, good, refused in pairs:
        assert np.isnan(as_numpy(got)[refused]).all()
        assert_close(as_numpy(got)[~refused], as_numpy(good)[~refused], 1e-5)
