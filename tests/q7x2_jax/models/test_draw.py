"""Sampling without a sort, against the distribution that a sort gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from q7x2_jax.models._sampling import FAILED, Sampler

DRAWS = 2000
pick = jax.jit(Sampler.pick)


def by_sorting(logits, temperature, top_k, top_p):
    order = np.argsort(-logits, kind="stable")[:top_k]
    shares = np.exp((logits[order] - logits.max()) / temperature)
    shares /= shares.sum()
    shares *= np.cumsum(shares) - shares < (top_p or np.inf)
    return np.bincount(order, shares / shares.sum(), len(logits))


def rows():
    """Each has a few likely tokens, in all three blocks."""
    rng = np.random.default_rng(0)

    def among_others(values, others):
        return rng.permutation(np.r_[values, np.full(300 - len(values), others)])

    yield among_others(rng.normal(size=30), -np.inf)
    yield among_others(rng.integers(3, size=40), -50)  # Ties at every threshold.
    yield among_others(-100 - rng.integers(4, size=40) / 2, -200)
    yield among_others([0.0] * 21 + [1e-3], -1e4)


@pytest.mark.parametrize(
    ("dtype", "top_k", "top_ps"),
    [
        ("bfloat16", None, [1e-50, 0.01, 0.37, 0.9, 1 - 1e-9]),
        ("bfloat16", None, [None]),
        ("bfloat16", 2, [None]),
        ("float32", 17, [0.61]),
    ],
)
def test_the_distribution_is_that_of_the_sorted_logits(dtype, top_k, top_ps):
    for top_p in top_ps:
        for row in rows():
            row = row.astype(jnp.dtype(dtype))
            tokens = pick(
                Sampler(jax.random.key(0), 1.5, top_p, top_k), np.tile(row, (DRAWS, 1)), 0
            )
            counts = np.bincount(tokens, minlength=len(row))
            wanted = by_sorting(np.float64(row), 1.5, top_k, top_p) * DRAWS
            is_kept = wanted > 1e-6
            assert np.array_equal(counts > 0, is_kept)
            assert is_kept.sum() == 1 or stats.chisquare(counts[is_kept], wanted[is_kept])[1] > 1e-4


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(0, None, None), (1, None, 0.5), (1, 3, None)]
)
def test_only_a_row_with_no_finite_maximum_fails(temperature, top_k, top_p):
    logits = np.zeros((5, 300), jnp.bfloat16)
    logits[:, 7] = 99
    logits[0, 299], logits[1, 0], logits[2, 150], logits[3] = np.nan, np.nan, np.inf, -np.inf
    sampler = Sampler.checked(jax.random.key(0), temperature, top_k, top_p)
    assert pick(sampler, logits, 0).tolist() == [FAILED] * 4 + [7]
