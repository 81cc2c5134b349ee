"""What the definitions share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def wide_dtype(x: Array) -> Any:
    """The dtype in which sums over `x` are kept."""
    return jnp.promote_types(x.dtype, jnp.float32)


def l2_normalize(x: Array) -> Array:
    return x * lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)


def _membership(cu_seqlens: Array | None, batch: int, length: int) -> tuple[Array, Array, int]:
    """Each token's sequence within its row, whether it is in one at all, and a row's sequences."""
    offsets = jnp.array([0, length]) if cu_seqlens is None else jnp.asarray(cu_seqlens)
    offsets = jnp.broadcast_to(offsets, (batch, offsets.shape[-1]))
    count = offsets.shape[1] - 1
    number = jnp.sum(offsets[:, None, :] <= jnp.arange(length)[:, None], axis=-1) - 1
    real = (number >= 0) & (number < count)
    return jnp.where(real, number, count), real, count


def _without_padding(x: Array, real: Array) -> Array:
    """`x` with 0 for the tokens of padding, whatever they held."""
    return jnp.where(real.reshape(real.shape + (1,) * (x.ndim - 2)), x, 0)


def scan_sequences(
    step: Callable[[Array, Any], tuple[Array, Array]],
    tokens: Sequence[Array],
    state_shape: tuple[int, ...],
    initial_state: Array | None,
    cu_seqlens: Array | None,
    state_indices: Array | None = None,
) -> tuple[Array, Array]:
    """Runs `step(state, token)` along each sequence, for the outputs and the states or pool."""
    (batch, length), wide = tokens[0].shape[:2], wide_dtype(tokens[0])
    number, real, count = _membership(cu_seqlens, batch, length)
    states = jnp.zeros((batch * count, *state_shape), wide)
    if state_indices is not None:
        pool = jnp.asarray(initial_state)
        slots = jnp.where(state_indices < 0, len(pool), state_indices)
        served = jnp.pad((slots < len(pool)).reshape(batch, count), ((0, 0), (0, 1)))
        real &= jnp.take_along_axis(served, number, axis=1)
        states = pool.at[slots].get(mode="fill", fill_value=0).astype(wide)
    elif initial_state is not None:
        states = initial_state.astype(wide)

    def advance(states: Array, numbered: tuple[Array, Any]) -> tuple[Array, Array]:
        state, out = step(states[numbered[0]], numbered[1])
        return states.at[numbered[0]].set(state), out

    # Padding runs as zeros, on a state of its own.
    spare = jnp.zeros((batch, 1, *state_shape), wide)
    states = jnp.concatenate([states.reshape(batch, count, *state_shape), spare], axis=1)
    tokens = [_without_padding(x, real).astype(wide) for x in tokens]
    states, out = jax.vmap(partial(lax.scan, advance))(states, (number, tokens))
    states = states[:, :count].reshape(batch * count, *state_shape)
    if state_indices is not None:
        states = pool.at[slots].set(states.astype(pool.dtype), mode="drop")
    return _without_padding(out, real), states
