from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from q7x2_jax import reference, rope_cache, split_qkv_rmsnorm_rope
from tests.support import (
    DTYPES,
    assert_close,
    assert_matches_reference,
    cotangents_for,
    float64,
    normal,
    tolerance,
    with_gradients,
)

PARAMETERS = ("q_weight", "k_weight", "q_bias", "k_bias")
HEADS = {"num_q_heads": 6, "num_kv_heads": 2}


def inputs(tokens=(2, 19), size=32, rotary=32, dtype="float32", heads=10, given=PARAMETERS):
    rng = np.random.default_rng(0)
    return {
        "qkv": normal(rng, *tokens, heads * size, dtype=dtype, scale=3),
        "cos_sin_cache": np.asarray(rope_cache(50, rotary, base=100.0)),
        "positions": np.asarray(rng.integers(50, size=tokens)),
    } | {name: normal(rng, size) for name in given}


def check(arrays, implementation, **options):
    bounds = tolerance(arrays["qkv"].dtype)
    return assert_matches_reference(
        "split_qkv_rmsnorm_rope", arrays, bounds, implementation=implementation, **HEADS | options
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_whole_heads(implementation, dtype):
    arrays = inputs(size=128, rotary=128, dtype=dtype)
    arrays["qkv"] *= arrays["qkv"].dtype.type(200)  # The squares overflow float16.
    (q, k, v), _ = check(arrays, implementation, weight_offset=1.0)
    assert q.dtype == k.dtype == v.dtype == dtype
    np.testing.assert_array_equal(v, arrays["qkv"][..., -256:])


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_rest_of_a_head_is_normalised_and_not_rotated(implementation, interleaved):
    arrays = inputs(size=81, rotary=20, heads=13, given=PARAMETERS[:2])
    options = {"num_q_heads": 7, "num_kv_heads": 3, "eps": 0.0, "interleaved": interleaved}
    (q, _, _), _ = check(arrays, implementation, **options)
    x = arrays["qkv"].reshape(2, 19, 13, 81)[:, :, :7]
    normalised = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True)) * arrays["q_weight"]
    assert_close(q.reshape(x.shape)[..., 20:], normalised[..., 20:], 1e-5)


@pytest.mark.parametrize(
    ("tokens", "size", "rotary", "given"),
    [((), 2, 2, ()), ((0,), 8, 4, PARAMETERS), ((1,), 256, 64, ("k_weight",)), ((3,), 8, 0, ())],
)
def test_small_cases(implementation, tokens, size, rotary, given):
    check(inputs(tokens, size, rotary, given=given), implementation)


@pytest.mark.parametrize("shape", [(5,), (2, 1, 5), (3, 1), ()])
def test_positions_broadcast(shape):
    arrays = inputs((2, 3, 5)) | {"positions": inputs(shape)["positions"]}
    spelled_out = arrays | {"positions": np.broadcast_to(arrays["positions"], (2, 3, 5))}
    got, wanted = (split_qkv_rmsnorm_rope(**x, **HEADS) for x in (arrays, spelled_out))
    jax.tree.map(np.testing.assert_array_equal, got, wanted)


def test_a_traced_position_outside_the_cache_spoils_its_token_alone(implementation):
    arrays = inputs((6,), rotary=16)
    outside = np.array([False, True, False, True, True, False])
    spoiled = arrays | {"positions": np.where(outside, [0, -1, 0, 50, 2**31 - 1, 0], 7)}
    cotangents = cotangents_for(split_qkv_rmsnorm_rope, arrays, **HEADS)
    ((q, k, v), gradients), ((*wanted, wanted_v), wanted_gradients) = (
        with_gradients(
            split_qkv_rmsnorm_rope, spoiled, cotangents, **HEADS, implementation=implementation
        ),
        with_gradients(reference.split_qkv_rmsnorm_rope, spoiled, cotangents, **HEADS),
    )
    for got, right in zip((q, k), wanted, strict=True):
        assert np.isnan(got[outside]).all()
        assert_close(got[~outside], right[~outside], 1e-5)
    np.testing.assert_array_equal(v, wanted_v)
    jax.tree.map(lambda x, y: assert_close(x, y, 1e-4), gradients, wanted_gradients)


def test_vmap_of_grad(implementation):
    arrays = inputs((3, 5), given=["q_weight"])

    def gradients(op):
        def loss(qkv, weight, positions):
            results = op(qkv, arrays["cos_sin_cache"], positions, q_weight=weight, **HEADS)
            return sum(jnp.sin(x).sum() for x in results)

        each = jax.jit(jax.vmap(jax.grad(loss, (0, 1)), (0, None, 0)))
        return each(arrays["qkv"], arrays["q_weight"], arrays["positions"])

    got = gradients(partial(split_qkv_rmsnorm_rope, implementation=implementation))
    wanted = gradients(reference.split_qkv_rmsnorm_rope)
    jax.tree.map(lambda x, y: assert_close(x, y, 1e-4), got, wanted)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_cache_has_float32_angles_in_any_dtype(dtype):
    with float64():
        wanted = np.asarray(reference.rope_cache(600, 24, base=5e5, dtype=jnp.float64))
    cache = rope_cache(600, 24, base=5e5, dtype=dtype)
    assert cache.dtype == dtype
    assert_close(cache, wanted, tolerance(dtype).outputs)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"num_q_heads": 5}, ValueError, "width must be a positive multiple of .* = 9, got 320"),
        ({"num_kv_heads": 0}, ValueError, "num_kv_heads must be at least 1"),
        ({"num_q_heads": 6.0}, TypeError, "num_q_heads must be an int"),
        ({"cos_sin_cache": np.ones((50, 7))}, ValueError, "rotary size, must be even.*got 7"),
        ({"cos_sin_cache": np.ones((50, 34))}, ValueError, "at most the head size, D=32, got 34"),
        ({"cos_sin_cache": np.ones((0, 32))}, ValueError, "at least one row"),
        ({"positions": np.arange(18)}, ValueError, r"positions must broadcast .*\[2, 19\]"),
        ({"positions": np.array(50)}, ValueError, "from 0 to 49, got 50"),
        ({"positions": np.array(-1)}, ValueError, "from 0 to 49, got -1"),
        ({"positions": np.zeros(19)}, TypeError, "positions must have an integer dtype"),
        ({"k_weight": None}, ValueError, "k_bias needs k_weight"),
        ({"q_weight": np.ones(192)}, ValueError, r"q_weight must have shape \[D=32\]"),
        ({"weight_offset": None}, TypeError, "weight_offset must be a number"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        split_qkv_rmsnorm_rope(**inputs() | HEADS | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"rotary_dim": 7}, ValueError, "rotary_dim must be even, got 7"),
        ({"max_positions": 0}, ValueError, "max_positions must be at least 1"),
        ({"base": 0}, ValueError, "base must be above 0"),
        ({"dtype": jnp.int32}, TypeError, "dtype must be float32"),
    ],
)
def test_a_bad_cache_is_named(change, error, message):
    with pytest.raises(error, match=message):
        rope_cache(**{"max_positions": 4, "rotary_dim": 8} | change)
