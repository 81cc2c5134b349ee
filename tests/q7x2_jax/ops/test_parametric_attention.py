from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import q7x2_jax
from pallas_kernels.parametric_attention.offsets import find_sequences
from q7x2_jax import parametric_attention, parametric_attention_pool, reference
from tests.support import (
    assert_close,
    assert_matches_reference,
    cotangents_for,
    normal,
    tolerance,
    with_gradients,
)

# The kernels cut these rows every 32: sequences that end on a cut, begin on one, and cross several.
LENGTHS = [0, 3, 1, 0, 0, 28, 32, 5, 100, 23, 40, 0]
ROWS = 300


@pytest.fixture(params=["parametric_attention", "parametric_attention_pool"])
def name(request):
    return request.param


def inputs(lengths=LENGTHS, rows=ROWS, width=80, key_width=None, dtype="float32"):
    rng = np.random.default_rng(0)
    return {
        "x": normal(rng, rows, width, dtype=dtype),
        "query": normal(rng, key_width or width, scale=0.3),
        "lengths": np.array(lengths, np.int32),
        "keys": key_width and normal(rng, rows, key_width, dtype=dtype),
    }


def check(name, arrays, implementation, **options):
    bounds = tolerance(arrays["x"].dtype)
    return assert_matches_reference(name, arrays, bounds, implementation=implementation, **options)


@pytest.mark.parametrize(
    ("dtype", "key_width", "clip"), [("float32", None, None), ("bfloat16", 7, 0.5)]
)
def test_uneven_sequences_and_padding_of_nan(name, implementation, dtype, key_width, clip):
    arrays = inputs(key_width=key_width, dtype=dtype)
    cotangents = cotangents_for(getattr(q7x2_jax, name), arrays)
    for rows in (arrays["x"], arrays["keys"], cotangents[0]):
        if rows is not None:
            rows[sum(LENGTHS) :] = np.nan
    (y,), gradients = check(name, arrays, implementation, cotangents=cotangents, logit_clip=clip)
    assert y.dtype == dtype
    assert not np.any(gradients["x"][sum(LENGTHS) :])
    assert not np.any(y[arrays["lengths"] == 0] if "pool" in name else y[sum(LENGTHS) :])


def test_a_long_sequence_of_float16_whose_sums_overflow(implementation):
    arrays = inputs([2, 4500, 9], 4511, width=3, key_width=1, dtype="float16")
    arrays["x"] *= np.float16(1000)
    arrays["x"][:, 0] = 1000
    check("parametric_attention_pool", arrays, implementation)


@pytest.mark.parametrize(("lengths", "rows"), [([], 0), ([], 3), ([0, 0], 0), ([0] * 200, 1)])
def test_no_sequences_or_only_empty_ones(name, implementation, lengths, rows):
    arrays, op = inputs(lengths, rows, 4), getattr(q7x2_jax, name)
    (y,), gradients = with_gradients(
        op, arrays, cotangents_for(op, arrays), implementation=implementation
    )
    assert y.shape == (len(lengths) if "pool" in name else rows, 4)
    assert not any(np.any(x) for x in (y, *gradients.values()))


@pytest.mark.parametrize(("clip", "weights"), [(None, [0.0067, 0.9933]), (20.0, [0.5, 0.5])])
def test_large_logits(name, implementation, clip, weights):
    keys = np.float32([[25], [30], [-1e4], [-1e4 + 5], [-np.inf], [50]])
    arrays = np.eye(6, dtype=np.float32), np.ones(1, np.float32), np.int32([2, 2, 2])
    y = getattr(q7x2_jax, name)(*arrays, keys=keys, logit_clip=clip, implementation=implementation)
    np.testing.assert_allclose(y.sum(0), [*weights, *weights, 0, 1], atol=1e-4)


@pytest.mark.parametrize("spoiled", [1, 8])
def test_nan_stays_within_its_sequence(name, implementation, spoiled):
    op, arrays = getattr(q7x2_jax, name), inputs(key_width=7, dtype="bfloat16")
    run = partial(
        with_gradients, op, arrays, cotangents_for(op, arrays), implementation=implementation
    )
    (clean,), clean_gradients = jax.block_until_ready(run(logit_clip=0.5))
    start = sum(LENGTHS[:spoiled])
    arrays["keys"][start + 1, 2] = np.nan
    (y,), gradients = run(logit_clip=0.5)
    inside = (np.arange(ROWS) >= start) & (np.arange(ROWS) < start + LENGTHS[spoiled])
    own = np.arange(len(LENGTHS)) == spoiled if "pool" in name else inside
    assert jnp.isnan(y[own]).all()
    np.testing.assert_array_equal(y[~own], clean[~own])
    for key in ("x", "keys"):
        np.testing.assert_array_equal(gradients[key][~inside], clean_gradients[key][~inside])


def test_lengths_whose_sum_wraps_round_give_nan(implementation):
    x, query, _, _ = inputs().values()
    op = jax.jit(partial(parametric_attention_pool, implementation=implementation))
    assert np.isnan(op(x, query, np.int32([4, 0, 50, 2**31 - 1, 2**31 - 1, 3]))).all()


def test_the_offsets_of_many_sequences():
    lengths = np.random.default_rng(0).integers(0, [[9], [2**19]], (2, 2500), np.int32)
    got = jax.jit(lambda lengths: find_sequences(lengths, 2**31 - 5).offsets)(lengths)
    np.testing.assert_array_equal(got.reshape(2, -1), np.pad(lengths.cumsum(1), ((0, 0), (1, 0))))


def test_vmap_of_grad(name, implementation):
    x, query, _, _ = inputs().values()
    x, lengths = x.reshape(3, 100, -1), np.int32([[70, 0, 30], [0, 0, 0], [5, 60, 2]])

    def gradients(op):
        loss = jax.value_and_grad(lambda *arrays: jnp.sin(op(*arrays)).sum(), (0, 1))
        return jax.jit(jax.vmap(loss, (0, None, 0)))(x, query, lengths)

    got = gradients(partial(getattr(q7x2_jax, name), implementation=implementation))
    jax.tree.map(lambda x, y: assert_close(x, y, 1e-4), got, gradients(getattr(reference, name)))


def test_a_very_long_sequence_keeps_float32s_accuracy():
    rows = 500_000
    ones = np.ones((rows, 1), np.float32)
    y = parametric_attention_pool(ones, ones[0], np.array([rows]))
    assert_close(y, ones[:1], 1e-5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lengths": np.array([5, -1])}, ValueError, "lengths must not be negative, got -1"),
        ({"lengths": np.array([300, 1])}, ValueError, "at most x's rows, T=300, got 301"),
        ({"lengths": np.full(4, 2**62)}, ValueError, "lengths must sum to at most"),
        ({"lengths": np.ones(2)}, TypeError, "lengths must have an integer dtype"),
        ({"lengths": [1, 2]}, TypeError, "lengths must be an array, got list"),
        ({"query": np.ones(3)}, ValueError, r"query must have shape \[D=80\]"),
        ({"keys": np.ones((299, 80))}, ValueError, r"keys must have shape \[T=300, Dk=80\]"),
        ({"logit_clip": 0}, ValueError, "logit_clip must be above 0"),
    ],
)
def test_bad_input_is_named(name, change, error, message):
    with pytest.raises(error, match=message):
        getattr(q7x2_jax, name)(**inputs() | change)


def test_the_layer_starts_with_a_small_query_and_uses_x_as_keys():
    layer, (x, _, lengths, _) = (
        q7x2_jax.nn.ParametricAttention(80, rngs=nnx.Rngs(0)),
        inputs().values(),
    )
    query = layer.query[...]
    assert -0.1 <= query.min() < -0.08 and 0.08 < query.max() <= 0.1
    assert_close(layer(x, lengths), parametric_attention(x, query, lengths), 1e-6)
    with pytest.raises(ValueError, match="width must be at least 1, got 0"):
        q7x2_jax.nn.ParametricAttention(0, rngs=nnx.Rngs(0))
