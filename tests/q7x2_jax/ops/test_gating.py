import numpy as np
import pytest

from q7x2_jax import fused_gdn_gating
from tests.support import DTYPES, assert_matches_reference, cotangents_for, normal, tolerance


def gating_inputs(dtype, length=37, heads=(2, 6), size=96):
    rng = np.random.default_rng(0)
    projection = normal(rng, 2, length, 2 * heads[1], dtype=dtype, scale=3)
    return {
        "q": normal(rng, 2, length, heads[0], size, dtype=dtype),
        "k": normal(rng, 2, length, heads[0], size, dtype=dtype),
        "b": projection[..., : heads[1]],
        "a": projection[..., heads[1] :],
        "a_log": normal(rng, heads[1]),
        "dt_bias": normal(rng, heads[1], dtype=dtype),
    }


def check(arrays, implementation, **options):
    bounds = tolerance(arrays["q"].dtype)
    return assert_matches_reference(
        "fused_gdn_gating", arrays, bounds, implementation=implementation, **options
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_slices_of_one_projection(implementation, dtype):
    results, _ = check(gating_inputs(dtype), implementation)
    assert [x.dtype for x in results] == [dtype, dtype, dtype, "float32"]


@pytest.mark.parametrize("length", [0, 1])
def test_few_tokens_of_one_head(implementation, length):
    check(gating_inputs("float32", length, (1, 1), 128), implementation)


def test_float16_with_larger_values_in_between(implementation):
    arrays = gating_inputs("float16")
    arrays["a_log"] += 12
    arrays["a"][0, 0], arrays["q"][0, 0] = 200, 6e4
    cotangents = cotangents_for(fused_gdn_gating, arrays)
    cotangents[3] *= 1e-5
    (*_, g), _ = check(arrays, implementation, cotangents=cotangents)
    assert g.min() < -1e7


def test_heads_that_do_not_group():
    with pytest.raises(ValueError, match="b's heads must be a multiple of k's, got Hv=6 and Hk=4"):
        fused_gdn_gating(**gating_inputs("float32", heads=(4, 6)))
