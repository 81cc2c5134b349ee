import jax
import numpy as np
import pytest

from q7x2_jax import causal_conv1d, causal_conv1d_update, reference
from q7x2_jax._ops.conv.op import causal_conv1d_split
from tests.support import (
    DTYPES,
    assert_close,
    assert_matches_reference,
    cotangents_for,
    normal,
    tolerance,
    with_gradients,
)

# Sequences that are empty, shorter than the kernel, and longer than a program's stretch.
OFFSETS = [[3, 3, 4, 6, 47, 66], [0, 15, 17, 17, 32, 70]]


def conv_inputs(batch=2, length=70, channels=40, taps=4, dtype="float32", offsets=None):
    rng = np.random.default_rng(0)
    count = 1 if offsets is None else len(offsets[0]) - 1
    arrays = {
        "x": normal(rng, batch, length, channels, dtype=dtype),
        "weight": normal(rng, channels, taps, scale=0.5),
        "bias": normal(rng, channels),
        "initial_state": normal(rng, batch * count, taps - 1, channels, dtype=dtype),
    }
    return arrays if offsets is None else arrays | {"cu_seqlens": np.int32(offsets)}


def check(arrays, implementation, **options):
    options = {"implementation": implementation, "output_final_state": True} | options
    return assert_matches_reference(
        "causal_conv1d", arrays, tolerance(arrays["x"].dtype), **options
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_packed_sequences(implementation, dtype):
    (y, state), _ = check(conv_inputs(dtype=dtype, offsets=OFFSETS), implementation)
    assert y.dtype == state.dtype == dtype


@pytest.mark.parametrize(
    ("taps", "length", "channels"), [(2, 70, 1030), (8, 5, 1), (4, 1, 1024), (3, 0, 8)]
)
def test_other_sizes(implementation, taps, length, channels):
    check(conv_inputs(length=length, channels=channels, taps=taps), implementation)


def test_nothing_optional(implementation):
    arrays = {
        name: x for name, x in conv_inputs(dtype="bfloat16").items() if name in ("x", "weight")
    }
    check(arrays, implementation, activation=None, output_final_state=False)


def test_float16_with_larger_sums_in_between(implementation):
    x, weight = np.full((1, 4, 1), 6e4, np.float16), np.float16([[2, 2, -2, -1.5]])
    y, _ = causal_conv1d(x, weight, implementation=implementation)
    assert y[0, 3, 0] == 3e4


def test_documents_and_padding_keep_their_nan_to_themselves(implementation):
    arrays = conv_inputs(offsets=OFFSETS)
    options = {"implementation": implementation, "output_final_state": True}
    cotangents = cotangents_for(causal_conv1d, arrays, output_final_state=True)
    clean = jax.tree.map(np.asarray, with_gradients(causal_conv1d, arrays, cotangents, **options))
    for x in (arrays["x"], cotangents[0]):
        x[0, :3] = x[0, 66:] = np.nan
    padded = with_gradients(causal_conv1d, arrays, cotangents, **options)
    jax.tree.map(np.testing.assert_array_equal, padded, clean)
    for x in (arrays["x"], cotangents[0]):
        x[0, 4:6] = np.nan
    (y, _), gradients = with_gradients(causal_conv1d, arrays, cotangents, **options)
    others = np.r_[:4, 6:70]
    np.testing.assert_array_equal(np.asarray(y)[:, others], clean[0][0][:, others])
    np.testing.assert_array_equal(np.asarray(gradients["x"])[:, others], clean[1]["x"][:, others])


@pytest.mark.parametrize("piece", [1, 2])
def test_a_prompt_in_pieces_shorter_than_the_kernel(implementation, piece):
    x, weight, bias, state = conv_inputs(length=6).values()
    wanted = reference.causal_conv1d(x, weight, bias, initial_state=state, output_final_state=True)
    outputs = []
    for part in np.split(x, 6 // piece, axis=1):
        y, state = causal_conv1d_update(part, state, weight, bias, implementation=implementation)
        outputs.append(y)
    assert_close(np.concatenate(outputs, axis=1), wanted[0], 1e-5)
    np.testing.assert_array_equal(state, wanted[1])


@pytest.mark.parametrize("length", [1, 2, 300])
def test_a_pool(implementation, length):
    x, weight, bias, _ = conv_inputs(4, length, 600, dtype="bfloat16").values()
    pool, indices = normal(np.random.default_rng(1), 6, 3, 600), np.int32([4, -1, 0, -99])
    update = jax.jit(causal_conv1d_update, static_argnames="implementation")
    y, new = update(x, pool, weight, bias, state_indices=indices, implementation=implementation)
    wanted = reference.causal_conv1d_update(x, pool, weight, bias, state_indices=indices)
    assert_close(y, wanted[0], 5e-3)
    assert not np.asarray(y)[[1, 3]].any()
    np.testing.assert_array_equal(new, wanted[1])


def test_split_outputs_are_the_columns_of_the_whole(implementation):
    arrays = conv_inputs(offsets=OFFSETS)
    options = {"implementation": implementation, "output_final_state": True}
    dy, d_state = cotangents_for(causal_conv1d, arrays, output_final_state=True)
    (y, state), wanted = with_gradients(causal_conv1d, arrays, [dy, d_state], **options)
    cotangents = [*np.split(dy, [7, 16], axis=2), d_state]
    (*parts, new_state), got = with_gradients(
        causal_conv1d_split, arrays, cotangents, parts=(7, 9, 24), **options
    )
    assert_close(np.concatenate(parts, axis=2), y, 1e-6)
    jax.tree.map(lambda x, y: assert_close(x, y, 1e-6), (new_state, got), (state, wanted))


def test_gradients_for_each_example_and_for_each_weight(implementation):
    x, weight, *_ = conv_inputs(length=9, channels=8).values()
    xs, weights = np.stack([x, 2 * x, -x]), np.stack([weight, -weight, 3 * weight])

    def mapped(conv, **options):
        gradient = jax.grad(lambda x, weight: (conv(x, weight, **options)[0] ** 2).sum(), (0, 1))
        return jax.vmap(gradient, (0, None))(xs, weight), jax.vmap(gradient, (None, 0))(x, weights)

    got = jax.jit(lambda: mapped(causal_conv1d, implementation=implementation))()
    jax.tree.map(lambda x, y: assert_close(x, y, 1e-4), got, mapped(reference.causal_conv1d))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": np.zeros((4, 40), np.float32)}, r"weight must have shape \[C=40, W\]"),
        ({"weight": np.zeros((40, 9), np.float32)}, "from 2 to 8 taps, got W=9"),
        ({"initial_state": np.zeros((2, 4, 40), np.float32)}, r"\[sequences=2, W-1=3, C=40\]"),
        ({"activation": "gelu"}, "activation must be one of 'silu', None"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        causal_conv1d(**conv_inputs() | change)
