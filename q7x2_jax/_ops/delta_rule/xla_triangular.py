"""Solves small unit lower triangular systems with products alone.

`lax.linalg.triangular_solve` can deadlock on a CPU: each call waits for helpers from XLA's thread
pool, and as many calls at once as the pool has threads leave none.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.custom_vjp
def solve_unit_lower(a: Array, b: Array) -> Array:
    """`(I + strict_lower(a))⁻¹ b`, over any leading axes."""
    return _forward(a, b)[0]


def _forward(a: Array, b: Array) -> tuple[Array, tuple[Array, Array]]:
    size = a.shape[-1]
    padding = (1 << (size - 1).bit_length()) - size
    inverse = _invert(jnp.pad(a, [(0, 0)] * (a.ndim - 2) + [(0, padding)] * 2))[..., :size, :size]
    x = _product(inverse, b)
    return x, (inverse, x)


def _backward(saved: tuple[Array, Array], dx: Array) -> tuple[Array, Array]:
    inverse, x = saved
    db = _product(inverse.mT, dx)
    return -jnp.tril(_product(db, x.mT), -1), db


solve_unit_lower.defvjp(_forward, _backward)


def _invert(a: Array) -> Array:
    """Inverts both halves of the diagonal side by side, and fills in the block below them."""
    half = a.shape[-1] // 2
    if half == 0:
        return jnp.ones_like(a)
    halves = _invert(jnp.stack([a[..., :half, :half], a[..., half:, half:]], axis=-3))
    upper, lower = halves[..., 0, :, :], halves[..., 1, :, :]
    below = -_product(_product(lower, a[..., half:, :half]), upper)
    return jnp.block([[upper, jnp.zeros_like(upper)], [below, lower]])


def _product(a: Array, b: Array) -> Array:
    if a.shape[-1] <= 4:  # A matrix library costs more to call than this takes.
        return sum(
            (a[..., :, i, None] * b[..., None, i, :] for i in range(a.shape[-1])), jnp.float32(0)
        )
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)
