"""The thresholds that keep the kernels accurate."""

import jax.numpy as jnp
from jax import Array

NORM_EPSILON = 1e-6

ILL_CONDITIONED = 20.0
"""A chunk of 64 tokens is ill-conditioned if a row of |KKᵀ ∘ G ∘ βᵀ| sums to more than this.

Its keys are then nearly parallel, and its matmuls cancel: most of all where β is near 2, which
flips the state at every token. 16 bits are too few there, so its steps are *compensated*: T and
what is added to the state are held as a rounded value and its remainder. So is the state's gradient
where the keys read it, since it piles up in all directions but theirs.
"""

MIN_LOG_DECAY = -30.0
"""The log decay that leaves nothing of a float32 state.

g is clamped here, since one huge gate would cost its running sum all precision.
"""

SMALL_BETA = 0.125
"""From this β on, dβ comes from `β ∘ dβ = row_sums(E ∘ dV)`, which cancels less."""


def nan_if_growing(g: Array, x: Array) -> Array:
    """x, with NaN where g is positive.

    Clamping g, and dropping a state that has decayed, are exact only if the state never grew.
    """
    return jnp.where(g > 0, jnp.nan, x)
