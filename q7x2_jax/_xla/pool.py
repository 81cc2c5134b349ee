"""Runs an op with states on the slots of a pool."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from q7x2_jax._xla.sequences import sequence_numbers


def on_slots(
    run: Callable[[Array], tuple[Array, Array | None]],
    pool: Array,
    indices: Array,
    offsets: Array | None,
) -> tuple[Array, Array]:
    """The output and the pool, where `run` takes and gives states as `[B, N, ...]`."""
    real = (indices >= 0) & (indices < len(pool))
    slots = jnp.where(real, indices, len(pool))
    states = jnp.zeros(indices.shape + pool.shape[1:], pool.dtype)
    if pool.size:
        states = pool.at[slots].get(mode="clip")
    out, final = run(states)
    assert final is not None
    if out.size and real.size:
        if offsets is not None:
            real = jnp.take_along_axis(
                real, sequence_numbers(offsets, out.shape[1]), 1, mode="clip"
            )
        out = jnp.where(real.reshape(real.shape + (1,) * (out.ndim - 2)), out, 0)
    return out, pool.at[slots].set(final.astype(pool.dtype), mode="drop") if pool.size else pool
