"""The chunked rule against its definition, on every implementation.

Tests share shapes where they can, since compiling takes most of their time.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from q7x2_jax import chunk_gated_delta_rule
from tests.support import (
    DTYPES,
    Tolerance,
    assert_close,
    assert_matches_reference,
    cotangents_for,
    normal,
    tolerance,
    with_gradients,
)
from tests.support.rule import (
    IMPLEMENTATIONS,
    TOKENS,
    assert_positive_gates_give_the_value_or_nan,
    rule_inputs,
    skip_unless_served,
    unit,
)

PACK = [3, 78, 78, 142, 290]  # Padding at both ends, a ragged, an empty and a one-chunk sequence.
LONG = 4200  # Enough for the kernels to cut a sequence into pieces.
wide_and_narrow = pytest.mark.parametrize(
    "dtype", ["float32", "bfloat16", pytest.param("float16", marks=pytest.mark.hopper)]
)


@pytest.fixture(params=IMPLEMENTATIONS)
def implementation(request):
    return request.param


def packed(dtype, offsets=PACK):
    return rule_inputs(length=300, dtype=dtype, offsets=offsets)


def repeated_key(dtype, beta, g):
    arrays = packed(dtype)
    gates = {"g": np.full_like(arrays["g"], g), "beta": np.full_like(arrays["beta"], beta)}
    return arrays | gates | {"k": np.repeat(arrays["k"][:, :1], 300, axis=1)}


def long(dtype, offsets=(0, LONG, LONG)):
    sizes = (32, 32) if dtype == "float32" else (128, 128)
    return rule_inputs(length=LONG, heads=(1, 1), sizes=sizes, dtype=dtype, offsets=offsets)


def check(arrays, implementation, bounds=None, **options):
    skip_unless_served(arrays, implementation)
    return assert_matches_reference(
        "chunk_gated_delta_rule",
        arrays,
        bounds or tolerance(arrays["v"].dtype, rule=True),
        implementation=implementation,
        gates=("g", "beta"),
        **{"output_final_state": True} | options,
    )


def run(arrays, implementation, cotangents=None):
    skip_unless_served(arrays, implementation)
    cotangents = cotangents or cotangents_for(
        chunk_gated_delta_rule, arrays, output_final_state=True
    )
    options = {"implementation": implementation, "output_final_state": True}
    return jax.tree.map(
        np.asarray, with_gradients(chunk_gated_delta_rule, arrays, cotangents, **options)
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_packed_sequences(implementation, dtype):
    (out, state), _ = check(packed(dtype), implementation)
    assert (out.dtype, state.dtype) == (dtype, jnp.float32)


@wide_and_narrow
def test_a_batch_without_states_and_with_the_norm(implementation, dtype):
    arrays = rule_inputs(2, 130, (2, 4), dtype=dtype, state=False)
    arrays["q"], arrays["k"] = (
        arrays[x] * arrays[x].dtype.type(n) for x, n in (("q", 8), ("k", 16))
    )
    arrays["k"][0, 5] = 0
    check(arrays, implementation, normalize_qk=True, scale=0.3, output_final_state=False)


def test_packed_sequences_without_states(implementation):
    arrays = rule_inputs(length=300, dtype="bfloat16", offsets=[0, 40, 140, 140, 290], state=False)
    check(arrays, implementation, output_final_state=False)


@pytest.mark.parametrize(
    ("heads", "sizes", "dtype", "chunk_size"),
    [
        ((10, 30), (96, 192), "bfloat16", 64),
        pytest.param((2, 10), (128, 128), "bfloat16", 16, marks=pytest.mark.hopper),
        pytest.param((2, 4), (32, 128), "float16", 64, marks=pytest.mark.hopper),
        ((1, 1), (256, 256), "bfloat16", 64),
        ((1, 1), (256, 40), "float32", 64),
        ((2, 2), (5, 3), "float32", 32),
        ((1, 17), (64, 64), "bfloat16", 16),
    ],
)
def test_other_heads_with_beta_up_to_two(implementation, heads, sizes, dtype, chunk_size):
    offsets = [[2, 70]] if heads[1] == 30 else [[0, 70], [9, 75]]
    arrays = rule_inputs(len(offsets), 75, heads, sizes, dtype, offsets=offsets)
    arrays["beta"] *= 2
    arrays["beta"][:, ::7] = 0
    check(arrays, implementation, chunk_size=chunk_size)


@pytest.mark.hopper
@pytest.mark.parametrize(("sizes", "dtype"), [((96, 192), "bfloat16"), ((128, 256), "float16")])
def test_a_cut_sequence_of_other_mosaic_heads(sizes, dtype):
    arrays = rule_inputs(1, LONG, (1, 2), sizes, dtype, offsets=[3, 70, 70, LONG - 5])
    arrays["g"][..., 0] /= 1000
    arrays["beta"] /= 4
    check(arrays, "mosaic", normalize_qk=sizes[0] == 96)


def test_gates_and_state_in_other_dtypes(implementation):
    arrays = rule_inputs(length=1, dtype="bfloat16")
    for name, dtype in (
        ("g", jnp.float16),
        ("beta", jnp.bfloat16),
        ("initial_state", jnp.bfloat16),
    ):
        arrays[name] = arrays[name].astype(dtype)
    check(arrays, implementation)


@wide_and_narrow
def test_gates_that_forget_at_every_token(implementation, dtype):
    arrays = packed(dtype)
    arrays["g"] += -29.7
    check(arrays, implementation, vanishing=("g",))


@wide_and_narrow
@pytest.mark.parametrize("gate", [-np.inf, -1e9, -1e4])
def test_one_huge_gate_among_small_ones(implementation, dtype, gate):
    arrays = packed(dtype)
    arrays["g"][0, [20, 141, 206]] = gate
    _, gradients = check(arrays, implementation)
    assert not np.asarray(gradients["g"])[0, [20, 141, 206]].any()


@wide_and_narrow
def test_small_gates_after_a_run_of_huge_ones(implementation, dtype):
    arrays = packed(dtype)
    arrays["g"][0, 78:134] = -50.0
    check(arrays, implementation)


@wide_and_narrow
def test_unnormalised_keys_with_strong_decay(implementation, dtype):
    arrays = packed(dtype)
    arrays["k"] = normal(np.random.default_rng(2), *arrays["k"].shape, dtype=dtype)
    arrays["g"] += -5
    check(arrays, implementation)


@wide_and_narrow
def test_keys_that_are_nearly_alike(implementation, dtype):
    arrays = packed(dtype)
    keys = arrays["k"].astype(np.float32)
    arrays["k"] = unit(keys[:, :1] + 0.01 * keys, dtype)
    arrays["beta"] = 1 - 0.01 * arrays["beta"]
    arrays["g"] *= 0
    check(arrays, implementation, None if dtype == "float32" else Tolerance(3e-2, 3e-2, 3e-2))


def test_keys_that_a_silu_has_made_alike(implementation):
    arrays, rng = packed("bfloat16"), np.random.default_rng(2)
    for name in "qkv":
        arrays[name] = unit(jax.nn.silu(normal(rng, *arrays[name].shape) + 1), "bfloat16")
    arrays["beta"] *= 2
    arrays["g"] *= 0
    check(arrays, implementation, Tolerance(1e-2, 2e-2, 2e-2))


@wide_and_narrow
def test_positive_gates(implementation, dtype):
    assert_positive_gates_give_the_value_or_nan(
        lambda x: run(x, implementation)[0][0], packed(dtype)
    )


def test_a_float16_state_above_its_range(implementation):
    arrays = packed("float16")
    arrays["initial_state"] *= 1e5
    arrays["q"] *= np.float16(0.25)
    cotangents = cotangents_for(chunk_gated_delta_rule, arrays, output_final_state=True)
    cotangents = [cotangents[0] * np.float16(0.05), cotangents[1] * 1e-3]
    (_, state), _ = check(arrays, implementation, cotangents=cotangents)
    assert np.abs(state[0]).max() > 1e4


@wide_and_narrow
@pytest.mark.parametrize("gates", ["none", "usual", "now and then"])
@pytest.mark.parametrize("offsets", [(0, LONG, LONG), (37, 2500, LONG - 5)])
def test_thousands_of_tokens(implementation, dtype, gates, offsets):
    arrays = long(dtype, offsets)
    if gates != "usual":
        arrays["g"] *= 0
        arrays["beta"] *= 0.1  # So that the first tokens still matter at the end.
    if gates == "now and then":
        arrays["g"][0, 2000] = -np.inf
    check(arrays, implementation)


@wide_and_narrow
def test_keys_that_make_up_for_the_decay(implementation, dtype):
    """The gates alone would forget, so a kernel that looked only at them would drop the state."""
    arrays = long(dtype)
    # Every 64th token multiplies one row of the state by −512, which undoes most of its decay.
    arrays["k"][..., 0] = arrays["k"][:, ::64] = 0
    arrays["k"][:, ::64, :, 0], arrays["beta"][:, ::64] = 32, 513 / 1024
    arrays["g"][:] = -np.log(512 / 0.6) / 64
    check(arrays, implementation)


@wide_and_narrow
def test_sequences_and_padding_keep_their_nan_to_themselves(implementation, dtype):
    arrays = packed(dtype)
    cotangents = cotangents_for(chunk_gated_delta_rule, arrays, output_final_state=True)
    (out, state), gradients = run(arrays, implementation, cotangents)
    poisoned = np.r_[0:3, 78:142, 290:300]
    for x in (*(arrays[name] for name in TOKENS), cotangents[0]):
        x[0, poisoned] = np.nan
    arrays["initial_state"][2] = cotangents[1][2] = np.nan
    (new_out, new_state), new_gradients = run(arrays, implementation, cotangents)

    others, padding = np.r_[3:78, 142:290], np.r_[0:3, 290:300]
    for old, new in ((out, new_out), *((gradients[x], new_gradients[x]) for x in TOKENS)):
        assert np.array_equal(old[0, others], new[0, others])
        assert not new[0, padding].any()
    for old, new in (
        (state, new_state),
        (gradients["initial_state"], new_gradients["initial_state"]),
    ):
        assert np.array_equal(old[[0, 1, 3]], new[[0, 1, 3]])
    assert np.isnan(new_out[0, 78:142].astype(np.float32)).all()


@wide_and_narrow
def test_an_empty_sequence_passes_its_state_through(implementation, dtype):
    arrays = packed(dtype)
    (_, state), _ = run(arrays, implementation)
    assert np.array_equal(state[1], arrays["initial_state"][1])


@wide_and_narrow
@pytest.mark.parametrize(
    "offsets",
    [[0, 1, 2, 3, 4], [0, 64, 128, 192, 300], [0, 128, 257, 257, 300], [7] * 5, [0, 0, 0, 0, 300]],
)
def test_other_packings(implementation, dtype, offsets):
    check(packed(dtype, offsets), implementation)


@wide_and_narrow
@pytest.mark.parametrize("offsets", [[-9, 50, 2**31 - 1, 10, 400], [300, 200, 100, 50, 0]])
def test_traced_offsets_without_a_meaning_give_nan(implementation, dtype, offsets):
    for result in jax.tree.leaves(run(packed(dtype, offsets), implementation)):
        assert np.isnan(result).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("beta", "g"), [(0.9, 0), (1.8, 0), (1.9, -0.002), (1.99, 0)])
def test_one_key_repeated(implementation, dtype, beta, g):
    arrays = repeated_key(dtype, beta, g) | {"cu_seqlens": np.int32([0, 256, 256, 300, 300])}
    check(arrays, implementation, Tolerance(5e-2, 1e-1, 1e-1))


def test_one_key_for_thousands_of_tokens(implementation):
    arrays = long("bfloat16")
    arrays["k"][:], arrays["g"][:] = arrays["k"][:, :1], 0
    check(arrays, implementation, Tolerance(3e-2, 3e-2, 3e-2))


@wide_and_narrow
def test_cutting_a_sequence_and_carrying_the_state(implementation, dtype):
    whole = packed(dtype, [0, 300, 300, 300, 300])
    (out, state), _ = run(whole, implementation)
    (head, middle), _ = run(
        whole | {"cu_seqlens": np.int32([0, 101, 101, 101, 101])}, implementation
    )
    rest = whole | {"cu_seqlens": np.int32([101, 300, 300, 300, 300]), "initial_state": middle}
    (tail, final), _ = run(rest, implementation)
    assert_close(head + tail, out, tolerance(dtype, rule=True).outputs)
    assert_close(final[0], state[0], tolerance(dtype, rule=True).outputs)


def test_the_same_bits_at_every_call(implementation):
    arrays = long("bfloat16", (37, 2500, LONG - 5))
    first, second = (jax.tree.leaves(run(arrays, implementation)) for _ in range(2))
    assert all(map(np.array_equal, first, second))


@pytest.mark.hopper
def test_the_mosaic_pipeline_has_no_race_in_a_thousand_calls():
    arrays = jax.device_put(rule_inputs(1, 8000, (16, 32), dtype="bfloat16", offsets=[9, 99, 7000]))
    options = {"output_final_state": True, "normalize_qk": True, "implementation": "mosaic"}
    cotangents = jax.device_put(cotangents_for(chunk_gated_delta_rule, arrays, **options))

    def call():
        return jax.tree.leaves(
            with_gradients(chunk_gated_delta_rule, arrays, cotangents, **options)
        )

    same = jax.jit(lambda xs, ys: jnp.stack(list(map(jnp.array_equal, xs, ys))).all())
    first = call()
    assert all([same(call(), first) for _ in range(1000)])


@pytest.mark.parametrize(
    ("batch", "length", "offsets"), [(2, 0, None), (0, 5, None), (1, 0, [0, 0, 0]), (1, 5, [2])]
)
def test_nothing_to_do(implementation, batch, length, offsets):
    arrays = rule_inputs(batch, length, offsets=offsets)
    cotangents = cotangents_for(chunk_gated_delta_rule, arrays, output_final_state=True)
    (out, state), gradients = run(arrays, implementation, cotangents)
    assert out.shape == arrays["v"].shape
    assert not out.any()
    assert np.array_equal(state, arrays["initial_state"])
    assert np.array_equal(gradients["initial_state"], cotangents[1])
