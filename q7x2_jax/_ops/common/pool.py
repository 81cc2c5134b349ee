"""Runs an op with states on the slots of a pool."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from q7x2_jax._core.refusals import nan_where
from q7x2_jax._ops.common.sequences import sequence_numbers


def on_slots(
    run: Callable[[Array], tuple[Array, Array | None]],
    pool: Array,
    indices: Array,
    offsets: Array | None,
) -> tuple[Array, Array]:
    """The output and the pool, where `run` takes and gives states as `[B, N, ...]`."""
    named, flat = indices >= 0, indices.reshape(-1)
    is_repeated = jnp.sum(indices[..., None] == flat, axis=-1) > 1
    refused = named & ((indices >= len(pool)) | is_repeated)
    slots = jnp.where(named & ~refused, indices, len(pool))
    states = jnp.zeros(indices.shape + pool.shape[1:], pool.dtype)
    if pool.size:
        states = pool.at[slots].get(mode="clip")
    out, final = run(states)
    assert final is not None
    if out.size and indices.size:
        if offsets is not None:  # From a flag for each sequence to one for each token.
            numbers = sequence_numbers(offsets, out.shape[1]) + 1
            named, refused = (
                jnp.take_along_axis(jnp.pad(x, ((0, 0), (1, 1))), numbers, 1)
                for x in (named, refused)
            )
        out = jnp.where(named.reshape(named.shape + (1,) * (out.ndim - 2)), out, 0)
        out = nan_where(refused, out)
    return out, pool.at[slots].set(final.astype(pool.dtype), mode="drop") if pool.size else pool
