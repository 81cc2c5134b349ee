import numpy as np
import pytest

from q7x2_jax import gated_rmsnorm
from tests.support import DTYPES, assert_matches_reference, normal, tolerance


def norm_inputs(shape=(2, 37, 3, 128), dtype="float32"):
    rng = np.random.default_rng(0)
    x, z = (normal(rng, *shape, dtype=dtype, scale=3) for _ in "xz")
    return {"x": x, "z": z, "weight": normal(rng, shape[-1])}


def check(arrays, implementation, **options):
    bounds = tolerance(arrays["x"].dtype)
    return assert_matches_reference(
        "gated_rmsnorm", arrays, bounds, implementation=implementation, **options
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_heads(implementation, dtype):
    (y,), _ = check(norm_inputs(dtype=dtype), implementation)
    assert y.dtype == dtype


@pytest.mark.parametrize("shape", [(192,), (5, 5000), (3, 7, 3), (2, 0, 8)])
def test_other_shapes_with_no_epsilon(implementation, shape):
    check(norm_inputs(shape), implementation, eps=0.0)


def test_sigmoid_without_a_weight(implementation):
    check(norm_inputs() | {"weight": None}, implementation, activation="sigmoid", eps=0.1)


def test_float16_whose_squares_overflow(implementation):
    arrays = norm_inputs(dtype="float16")
    arrays["x"] *= np.float16(200)
    arrays["z"][0, 0] = -6e4
    check(arrays, implementation)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"z": np.zeros((2, 37, 384), np.float32)}, "z must have shape"),
        ({"weight": np.zeros(64, np.float32)}, r"weight must have shape \[D=128\]"),
        ({"eps": -1.0}, "eps must not be negative"),
        ({"activation": None}, "activation must be one of 'silu', 'sigmoid'"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        gated_rmsnorm(**norm_inputs() | change)
