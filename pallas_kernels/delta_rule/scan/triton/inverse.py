"""A chunk's `T = (I + a)⁻¹`, for a strictly lower triangular `a`."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.matmul import Matmul
from pallas_kernels.common.tiles import iota


def invert(a: Array, dot: Matmul) -> Array:
    """T, by doubling the blocks on the diagonal.

    With X the inverse of the diagonal blocks, the block below each pair of them is `−X a X`. The
    shorter `(I − a)(I + a²)(I + a⁴)…` would cancel huge powers of `a` when keys repeat.
    """
    i, j = iota(a.shape, 0), iota(a.shape, 1)
    x = jnp.where(i == j, 1.0, jnp.where(i >> 1 == j >> 1, -a, 0.0)).astype(dot.dtype)
    minus_a = (-a).astype(dot.dtype)
    for level in range(1, a.shape[0].bit_length() - 1):
        below = (i >> level) ^ 1 == j >> level
        step = jnp.where(below, dot(x, minus_a), 0.0)
        x += dot(step, x).astype(dot.dtype)
    return x


def invert_precisely(a: Array) -> Array:
    """T in float32, by a Newton step from float16."""
    dot = Matmul.F16
    x = invert(a, dot)
    missed = jnp.where(iota(a.shape, 0) == iota(a.shape, 1), 1.0, 0.0) - x.astype(jnp.float32)
    for part in dot.with_remainder(a):
        missed -= dot(part, x)
    return x.astype(jnp.float32) + dot(x, missed)
