"""`round_tf32` against a definition in float64 arithmetic, which touches no bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import q7x2_jax
from tests.support.patches import nearest_tf32

both = pytest.mark.parametrize("function", [q7x2_jax.round_tf32, q7x2_jax.reference.round_tf32])


def rounded_bits(function, bits, ties):
    x = np.asarray(bits, np.uint32).view(np.float32)
    return np.asarray(jax.jit(function, static_argnames="ties")(x, ties=ties)).view(np.uint32)


@both
@pytest.mark.parametrize("ties", ["even", "away"])
def test_around_every_tf32_value(function, ties):
    dropped = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x1FFF], np.uint32)
    bits = (np.arange(2**19, dtype=np.uint32)[:, None] << 13) | dropped
    x = bits.view(np.float32)
    wanted = np.where(np.isnan(x), bits, nearest_tf32(x, ties).view(np.uint32))
    np.testing.assert_array_equal(rounded_bits(function, bits, ties), wanted)


@both
def test_known_values(function):
    given, even, away = zip(
        (0x3F801000, 0x3F800000, 0x3F802000),  # A tie above an even value.
        (0xBF803000, 0xBF804000, 0xBF804000),  # And one above an odd value.
        (0x00001000, 0x00000000, 0x00002000),  # Subnormals.
        (0x807FFFFF, 0x80800000, 0x80800000),
        (0x7F7FEFFF, 0x7F7FE000, 0x7F7FE000),  # The last that stays finite.
        (0x7F7FFFFF, 0x7F800000, 0x7F800000),
        (0xFF800000, 0xFF800000, 0xFF800000),
        (0x7F800001, 0x7F800001, 0x7F800001),  # NaNs.
        (0xFFFFFFFF, 0xFFFFFFFF, 0xFFFFFFFF),
        strict=True,
    )
    assert tuple(rounded_bits(function, given, "even")) == even
    assert tuple(rounded_bits(function, given, "away")) == away


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_no_16_bit_value_changes(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    got = q7x2_jax.round_tf32(x)
    assert got.dtype == dtype
    np.testing.assert_array_equal(np.asarray(got, np.float32), nearest_tf32(x.astype(np.float32)))


@both
def test_gradients_pass_straight_through(function):
    gradient = jax.vmap(jax.grad(lambda x: function(x) ** 2))(jnp.array([2049.0, -3.0]))
    assert gradient.tolist() == [4096.0, -6.0]


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="ties must be one of 'even', 'away', got 'up'"):
        q7x2_jax.round_tf32(jnp.ones(2), ties="up")
    with pytest.raises(TypeError, match=r"x must be float32, .*got int32"):
        q7x2_jax.round_tf32(jnp.arange(2))
    with pytest.raises(TypeError, match="x must be an array, got float"):
        q7x2_jax.round_tf32(1.0)
