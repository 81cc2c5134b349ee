"""What the definitions share."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def wide_dtype(x: Array) -> Any:
    """The dtype in which sums over `x` are kept."""
    return jnp.promote_types(x.dtype, jnp.float32)


def l2_normalize(x: Array) -> Array:
    return x * lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)


def membership(cu_seqlens: Array | None, batch: int, length: int) -> tuple[Array, Array, int]:
    """Each token's sequence within its row, whether it is in one at all, and a row's sequences."""
    offsets = jnp.array([0, length]) if cu_seqlens is None else jnp.asarray(cu_seqlens)
    offsets = jnp.broadcast_to(offsets, (batch, offsets.shape[-1]))
    count = offsets.shape[1] - 1
    number = jnp.sum(offsets[:, None, :] <= jnp.arange(length)[:, None], axis=-1) - 1
    real = (number >= 0) & (number < count)
    return jnp.where(real, number, count), real, count


def without_padding(x: Array, real: Array) -> Array:
    """`x` with 0 for the tokens of padding, whatever they held."""
    return jnp.where(real.reshape(real.shape + (1,) * (x.ndim - 2)), x, 0)
