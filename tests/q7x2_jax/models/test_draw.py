"""Sampling without a sort, against the distribution that a sort gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from q7x2_jax.models._draw import draw

DRAWS = 2000
draw = jax.jit(draw, static_argnums=3)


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
            tokens = draw(jax.random.key(0), np.tile(row, (DRAWS, 1)), 1.5, top_k, top_p)
            counts = np.bincount(tokens, minlength=len(row))
            wanted = by_sorting(np.float64(row), 1.5, top_k, top_p) * DRAWS
            is_kept = wanted > 1e-6
            assert np.array_equal(counts > 0, is_kept)
            assert is_kept.sum() == 1 or stats.chisquare(counts[is_kept], wanted[is_kept])[1] > 1e-4
