import jax
import jax.numpy as jnp
import numpy as np
import pytest

from q7x2_jax import chunk_gated_delta_rule, reference
from tests.support import assert_close
from tests.support.rule import rule_inputs


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": zeros(1, 9, 8)}, ValueError, r"q must have shape \[B, T, Hk, K\], got \[1, 9, 8\]"),
        ({"k": zeros(1, 9, 2, 4)}, ValueError, r"k must have shape \[B=1, T=9, Hk=2, K=8\]"),
        ({"v": zeros(1, 8, 4, 6)}, ValueError, r"v must have shape \[B=1, T=9, Hv, V\]"),
        ({"g": zeros(1, 9, 2)}, ValueError, r"g must have shape \[B=1, T=9, Hv=4\]"),
        ({"beta": None}, TypeError, "beta must be an array, got NoneType"),
        ({"q": zeros(1, 9, 3, 8), "k": zeros(1, 9, 3, 8)}, ValueError, "Hv=4 and Hk=3"),
        ({"q": zeros(1, 9, 2, 8, dtype=int)}, TypeError, "q must be float32, bfloat16 or float16"),
        (
            {"v": zeros(1, 9, 4, 6, dtype=np.float16)},
            TypeError,
            "v must have the other activations'",
        ),
        ({"initial_state": zeros(1, 4, 6, 8)}, ValueError, "initial_state must have shape"),
        ({"cu_seqlens": np.array([0, 4, 9])}, ValueError, r"initial_state .*sequences=2"),
        ({"cu_seqlens": [0, 9]}, TypeError, "cu_seqlens must be an array, got list"),
        ({"cu_seqlens": np.array([0.0, 9])}, TypeError, "cu_seqlens must have an integer dtype"),
        ({"cu_seqlens": np.array([5, 2])}, ValueError, "never decrease, got 2 after 5"),
        ({"cu_seqlens": np.array([0, 2**32])}, ValueError, "between 0 and T=9, got 4294967296"),
        ({"cu_seqlens": np.array([-1, 9])}, ValueError, "between 0 and T=9, got -1"),
        ({"cu_seqlens": zeros(0, dtype=int)}, ValueError, "at least one offset"),
        ({"cu_seqlens": zeros(2, 2, dtype=int)}, ValueError, r"cu_seqlens must have shape \[B=1"),
        ({"chunk_size": 48}, ValueError, "chunk_size must be one of 16, 32, 64, got 48"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
        ({"normalize_qk": "yes"}, TypeError, "normalize_qk must be True or False"),
        ({"implementation": "cuda"}, ValueError, "implementation must be one of"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        chunk_gated_delta_rule(**rule_inputs(1, 9, (2, 4), (8, 6)) | change)


def test_flat_offsets_need_a_single_row():
    arrays = rule_inputs(2, 9, sizes=(8, 6), state=False)
    with pytest.raises(ValueError, match=r"cu_seqlens must have shape \[B=2, N\+1\]"):
        chunk_gated_delta_rule(**arrays, cu_seqlens=np.array([0, 9]))


def test_a_traced_scale_has_a_gradient():
    arrays = rule_inputs(1, 9, sizes=(8, 6))

    def derivative(rule):
        return jax.jit(jax.grad(lambda scale: jnp.sum(rule(**arrays, scale=scale)[0] ** 2)))(0.7)

    assert_close(
        derivative(chunk_gated_delta_rule), derivative(reference.chunk_gated_delta_rule), 1e-5
    )


def test_the_definition_on_two_tokens_by_hand():
    q = k = np.float32([[[[1, 0]], [[1, 0]]]])
    v, g, beta = (
        np.float32([[[[4]], [[10]]]]),
        np.log(np.float32([[[1], [0.5]]])),
        np.float32([[[1], [0.25]]]),
    )
    out, state = reference.chunk_gated_delta_rule(
        q, k, v, g=g, beta=beta, scale=2.0, output_final_state=True
    )
    # The state holds 4, decays to 2, and moves a quarter of the way to 10.
    np.testing.assert_allclose(out.ravel(), [8, 8], rtol=1e-6)
    np.testing.assert_allclose(state.ravel(), [4, 0], rtol=1e-6)
