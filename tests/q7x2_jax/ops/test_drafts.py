"""The recurrent kernel's way of taking eight bfloat16 tokens at a time."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from q7x2_jax import recurrent_gated_delta_rule, reference
from tests.support import as_numpy, assert_close, float64, is_float, lower_for_cuda
from tests.support.pools import DRAFT_FAULTS, DRAFTS, RULES, check_call, in_jax, tokens_and_pool
from tests.support.rule import (
    TOKENS,
    assert_positive_gates_give_the_value_or_nan,
    raw_inputs,
    rule_inputs,
)

SIZES = 32, 128
OFFSETS = [2, 5, 5, 6, 14, 35]  # Padding, and sequences of 3, 0, 1, 8 and 21 tokens.


@cache
def caller(**options):
    return in_jax(RULES[1], implementation="triton", **options)


def check(arrays, **options):
    """The states keep far more bits than the inputs have."""
    out, state = caller(output_final_state=True, **options)(arrays)
    rule = partial(reference.recurrent_gated_delta_rule, output_final_state=True, **options)
    with float64():
        wide = {name: as_numpy(x) if is_float(x) else x for name, x in arrays.items()}
        wanted = jax.jit(lambda arrays: rule(**arrays))(wide)
    assert_close(out, wanted[0], 2.5e-3, "output")
    assert_close(state, wanted[1], 1e-4, "state")


def packed():
    return rule_inputs(1, 37, (2, 4), SIZES, "bfloat16", offsets=OFFSETS)


def test_they_take_the_tensor_cores():
    rule = partial(recurrent_gated_delta_rule, implementation="triton")
    assert "mma.sync" in lower_for_cuda(lambda arrays: rule(**arrays), packed())


@pytest.mark.parametrize("gate", [0, -0.1, -1e4, -np.inf])
def test_packed_sequences(gate):
    arrays = packed()
    arrays["g"][0, [3, 9, 13, 20]] = gate
    check(arrays)


def test_one_key_repeated_with_beta_near_two():
    arrays = packed()
    arrays["k"][:], arrays["g"][:], arrays["beta"][:] = arrays["k"][:, :1], 0, 1.99
    check(arrays)


@pytest.mark.parametrize("sizes", [(16, 64), pytest.param((96, 192), marks=pytest.mark.gpu)])
def test_raw_inputs_from_no_state(sizes):
    arrays = raw_inputs(2, 5, (1, 2), sizes, "bfloat16", per_channel=False, state=False)
    arrays["q"] *= 8
    arrays["k"] /= 4
    arrays["k"][0, 2] = 0
    check(arrays, normalize_qk=True, scale=0.3, state_layout="vk")


def test_nan_reaches_no_earlier_token():
    arrays, call = packed(), caller(output_final_state=True)
    clean = np.asarray(call(arrays)[0])
    for name in TOKENS:
        arrays[name][0, 10] = np.nan
    out = np.asarray(call(arrays)[0])
    assert np.isnan(np.float32(out[0, 10:14])).all()
    assert np.array_equal(*(np.delete(x, np.s_[10:14], axis=1) for x in (out, clean)))


def test_a_state_for_each_draft():
    arrays = tokens_and_pool(RULES[1], 1, 11, 10, "bfloat16", SIZES)
    for indices, refused, _ in [(DRAFTS, (), ""), *DRAFT_FAULTS.values()]:
        call = caller(state_layout="vk")
        check_call(call, RULES[1], *arrays, indices, refused=refused, bound=2.5e-3, turn=True)


@pytest.mark.parametrize("turn", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_replay_writes_a_16_bit_pool_now_and_then(turn):
    tokens, _, pool = tokens_and_pool(RULES[1], 2, 18, 5, "bfloat16", SIZES)
    tokens["v"][1, 13] = np.nan  # In a draft after the last state that is written.
    slots = np.full((2, 18), -1)
    slots[0, [2, 7, 17]], slots[1, 11] = [0, 1, 2], 4
    indices = {"state_indices": slots, "start_indices": [0, 3]}
    call, pool = caller(state_layout="vk" if turn else "kv"), pool.astype(jnp.float16)
    check_call(call, RULES[1], tokens, {}, pool, indices, bound=2.5e-3, turn=turn)


def test_positive_gates():
    assert_positive_gates_give_the_value_or_nan(
        lambda x: caller(output_final_state=True)(x)[0], packed()
    )
